//! The audit log's file, which gives way to a new one at a bounded size.

use std::ffi::{OsStr, OsString};
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use weir_limits::Limits;
use weir_limits::reload::{AUDIT_FILE_BYTES, AUDIT_FILES};

/// Appends whole lines to `NAME`. When that is full it becomes `NAME.1`, which becomes `NAME.2`, and so on.
pub struct LogFile {
    file: File,
    /// Its folder, held open so that nobody can put another in its place, and its name. A pipe or a device has none.
    place: Option<(File, OsString)>,
    limits: Limits,
}

impl LogFile {
    /// Opens or creates the file. Several processes may share one.
    pub fn open(path: &Path, limits: &Limits) -> io::Result<Self> {
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
        let mut place = None;
        // `/dev/stdout` may lead to a file, which belongs to whoever redirected it.
        if file.metadata()?.is_file() && !["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|special| path.starts_with(special)) {
            let real = path.canonicalize()?;
            if let Some((folder, name)) = real.parent().zip(real.file_name()) {
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                place = Some((rustix::fs::open(folder, flags, Mode::empty())?.into(), name.into()));
            }
        }
        Ok(Self { file, place, limits: limits.clone() })
    }

    /// The lock keeps two processes from each moving the files on for the same full one.
    fn rotate(&mut self) -> io::Result<()> {
        let Some((folder, name)) = &self.place else { return Ok(()) };
        let locked = self.file.try_lock().is_ok();
        if !locked {
            std::thread::sleep(crate::queue::BATCH_TIME);
        }
        let next = self.shift(folder, name).and_then(|()| {
            let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
            // The folder may be one that a sandbox can put a link or a pipe in.
            let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK;
            let file = File::from(rustix::fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?);
            if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
        });
        let _ = self.file.unlock();
        self.file = next?;
        Ok(())
    }

    fn shift(&self, folder: &File, name: &OsStr) -> io::Result<()> {
        let named = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
        if !named.is_ok_and(|named| self.file.metadata().is_ok_and(|ours| ours.ino() == named.st_ino)) {
            return Ok(());
        }
        self.limits.hit(AUDIT_FILE_BYTES);
        let oldest = self.limits.get(AUDIT_FILES) - 1;
        if rustix::fs::unlinkat(folder, numbered(name, oldest), AtFlags::empty()).is_ok() {
            self.limits.hit(AUDIT_FILES);
        }
        for age in (0..oldest).rev() {
            match rustix::fs::renameat(folder, numbered(name, age), folder, numbered(name, age + 1)) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// The name of the file that is so many rotations old.
pub fn numbered(name: &OsStr, age: u64) -> OsString {
    let mut numbered = name.to_owned();
    if age > 0 {
        numbered.push(format!(".{age}"));
    }
    numbered
}

impl Write for LogFile {
    /// Takes as many whole lines as fit.
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        if self.place.is_none() {
            return self.file.write(lines);
        }
        let fitting = |file: &File, limits: &Limits| {
            let room = limits.get(AUDIT_FILE_BYTES).saturating_sub(file.metadata()?.len());
            let most = &lines[..lines.len().min(usize::try_from(room).unwrap_or(usize::MAX))];
            io::Result::Ok(most.iter().rposition(|byte| *byte == b'\n').map(|last| last + 1))
        };
        let mut length = fitting(&self.file, &self.limits)?;
        if length.is_none() {
            self.rotate()?;
            length = fitting(&self.file, &self.limits)?;
        }
        self.file.write(&lines[..length.unwrap_or(lines.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use weir_limits::{Layer, Settings};

    use super::*;

    const MIB: usize = 1 << 20;

    fn limits() -> Limits {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, "audit.file_bytes", "1MiB").unwrap();
        Limits::new(&settings)
    }

    /// A mebibyte of lines that start with `mark`.
    fn lines(mark: char) -> String {
        format!("{mark:-<1023}\n").repeat(1024)
    }

    #[test]
    fn files_rotate_between_lines_and_the_oldest_goes() {
        let (folder, limits) = (tempfile::tempdir().unwrap(), limits());
        let read = |name: &str| fs::read_to_string(folder.path().join(name)).ok();
        let mut log = LogFile::open(&folder.path().join("log"), &limits).unwrap();
        log.write_all(lines('a').as_bytes()).unwrap();
        assert_eq!((read("log").unwrap().len(), read("log.1")), (MIB, None));
        log.write_all((lines('b') + &lines('c')).as_bytes()).unwrap();
        assert!([("log.2", 'a'), ("log.1", 'b'), ("log", 'c')].iter().all(|(name, mark)| read(name) == Some(lines(*mark))));
        log.write_all(b"d\n").unwrap();
        assert!(read("log").unwrap() == "d\n" && read("log.2") == Some(lines('b')) && read("log.3").is_none());
        assert_eq!((limits.reading(AUDIT_FILE_BYTES).hits, limits.reading(AUDIT_FILES).hits), (3, 1));
    }

    #[test]
    fn two_writers_rotate_a_full_file_once() {
        let (folder, limits) = (tempfile::tempdir().unwrap(), limits());
        let path = folder.path().join("log");
        let [mut one, mut other] = [(); 2].map(|()| LogFile::open(&path, &limits).unwrap());
        one.write_all((lines('a') + "b\n").as_bytes()).unwrap();
        other.write_all(b"c\n").unwrap();
        assert_eq!((fs::read_to_string(&path).unwrap().as_str(), fs::read_dir(&folder).unwrap().count()), ("b\nc\n", 2));
    }

    #[test]
    fn a_link_in_the_place_of_the_next_file_is_not_followed() {
        let folder = tempfile::tempdir().unwrap();
        let (path, victim) = (folder.path().join("log"), folder.path().join("victim"));
        let mut log = LogFile::open(&path, &limits()).unwrap();
        log.write_all(lines('a').as_bytes()).unwrap();
        fs::remove_file(&path).unwrap();
        std::os::unix::fs::symlink(&victim, &path).unwrap();
        assert!(log.write_all(b"b\n").is_err() && !victim.exists());
    }
}
