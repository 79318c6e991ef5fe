//! Reads files with a limit on their size, and with a timeout for pipes.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};
use weir_limits::process::PIPE_READ;
use weir_limits::{Quantity, Unit};

/// Reads a whole file, and fails with [`ErrorKind::FileTooLarge`] if it has more than `max_bytes`.
///
/// A pipe, such as the shell's `<(command)`, is read too, provided that it has a writer and ends
/// within `files.pipe_read`. No error names the path or quotes the content.
pub fn read(path: impl AsRef<Path>, max_bytes: u64) -> io::Result<Vec<u8>> {
    read_with_timeout(
        path.as_ref(),
        max_bytes,
        Duration::from_millis(PIPE_READ.row().default),
    )
}

/// Reads a whole file of UTF-8 text, as [`read`] does.
pub fn read_to_string(path: impl AsRef<Path>, max_bytes: u64) -> io::Result<String> {
    String::from_utf8(read(path, max_bytes)?)
        .map_err(|_| io::Error::new(ErrorKind::InvalidData, "it is not UTF-8 text"))
}

/// Opens a regular file for a caller that streams it. Any other type of file is rejected, since
/// reading it could block or never end.
pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
    let file = open_nonblocking(path.as_ref())?;
    let file_type = file.metadata()?.file_type();
    if file_type.is_dir() {
        return Err(rustix::io::Errno::ISDIR.into());
    }
    if !file_type.is_file() {
        return Err(io::Error::new(
            ErrorKind::InvalidInput,
            "it is not a regular file",
        ));
    }
    Ok(file)
}

/// Opens `path` without waiting for a pipe to have a writer. `NONBLOCK` has no effect on a regular
/// file.
fn open_nonblocking(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

fn read_with_timeout(path: &Path, max_bytes: u64, timeout: Duration) -> io::Result<Vec<u8>> {
    let file = open_nonblocking(path)?;
    let metadata = file.metadata()?;
    let too_large = || {
        let limit = Quantity {
            value: max_bytes,
            unit: Unit::Bytes,
        };
        io::Error::new(
            ErrorKind::FileTooLarge,
            format!("it is larger than {limit}"),
        )
    };
    if metadata.is_file() && metadata.len() > max_bytes {
        return Err(too_large());
    }

    // The buffer is allocated once, because growing it would leave a partial copy of a secret in
    // freed memory.
    let mut bytes = Vec::with_capacity(usize::try_from(metadata.len().min(max_bytes)).unwrap_or(0));
    // One byte beyond the limit is read, which reveals that a pipe or a device has too much.
    let mut reader = (&file).take(max_bytes.saturating_add(1));
    let deadline = monotonic_now() + timeout;
    while let Err(error) = reader.read_to_end(&mut bytes) {
        if error.kind() != ErrorKind::WouldBlock {
            return Err(error);
        }
        wait_until_readable(&file, deadline)?;
    }

    if bytes.len() as u64 > max_bytes {
        return Err(too_large());
    }
    // A pipe without a writer reads as empty, which must not be mistaken for an empty file.
    if bytes.is_empty() && metadata.file_type().is_fifo() {
        return Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "it is a pipe that nothing writes to",
        ));
    }
    Ok(bytes)
}

fn wait_until_readable(file: &File, deadline: Duration) -> io::Result<()> {
    let ready_count = rustix::io::retry_on_intr(|| {
        let Some(remaining) = deadline.checked_sub(monotonic_now()) else {
            return Ok(0);
        };
        let timeout = Timespec::try_from(remaining).unwrap_or_default();
        poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&timeout))
    })?;
    if ready_count == 0 {
        let timeout = PIPE_READ.quantity(PIPE_READ.row().default);
        let message = format!("it did not end within {} ({timeout})", PIPE_READ.id());
        return Err(io::Error::new(ErrorKind::TimedOut, message));
    }
    Ok(())
}

/// Reads the kernel's monotonic clock. `poll` waits in real time, even while a test has paused
/// tokio's clock.
fn monotonic_now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_file_is_read_up_to_its_limit_and_an_endless_one_is_rejected() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "four").unwrap();
        assert_eq!(read(&file, 4).unwrap(), b"four");
        assert_eq!(read(&file, 3).unwrap_err().kind(), ErrorKind::FileTooLarge);
        assert_eq!(
            read("/dev/zero", 1024).unwrap_err().to_string(),
            "it is larger than 1KiB"
        );
        assert_eq!(read("/dev/null", 1024).unwrap(), b"");
        assert_eq!(
            open("/dev/zero").unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }

    #[test]
    fn a_pipe_without_a_writer_is_rejected_immediately() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("pipe");
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
        assert_eq!(
            read(&path, 10).unwrap_err().to_string(),
            "it is a pipe that nothing writes to"
        );
        assert_eq!(open(&path).unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    #[test]
    fn a_pipe_is_read_until_eof_or_timeout() {
        let (reader, mut writer) = io::pipe().unwrap();
        let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
        writer.write_all(b"never ended").unwrap();
        let stalled = read_with_timeout(Path::new(&path), 100, Duration::from_millis(1));
        assert_eq!(stalled.unwrap_err().kind(), ErrorKind::TimedOut);

        let writer_thread = std::thread::spawn(move || writer.write_all(b"ended").unwrap());
        assert_eq!(read(&path, 100).unwrap(), b"ended");
        writer_thread.join().unwrap();
    }
}
