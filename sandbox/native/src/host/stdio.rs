//! The command's standard streams: passed as they are where that is safe, and through a pipe where it is not.

use std::io::{self, IsTerminal};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, Gid, Stat, Uid};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};
use tokio::sync::oneshot;

use super::escapes::EscapeFilter;
use crate::error::{Error, SetupStep, StepContext};
use crate::sys;

const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

pub(super) fn standard_streams() -> [BorrowedFd<'static>; 3] {
    [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()]
}

/// Ready once a thread has written out all that the command wrote to one stream, or has failed to.
pub(super) type OutputRelay = oneshot::Receiver<Result<(), Error>>;

pub(super) struct CommandStreams {
    /// Which streams are terminals. The command gets its own terminal in their place.
    pub(super) terminals: [bool; 3],
    pub(super) relays: Vec<OutputRelay>,
    /// In place of the three, where an agent is handed its calls.
    pub(super) agent: Option<UnixStream>,
}

impl CommandStreams {
    /// Refuses a stream that reaches more of the host than its own bytes.
    pub(super) fn inspect() -> Result<CommandStreams, Error> {
        for fd in standard_streams() {
            let is_safe = match file_type(&rustix::fs::fstat(fd).during(SetupStep::Relay)?) {
                FileType::Directory => false,
                // Any other socket can be pointed at a new address in the host's network namespace.
                FileType::Socket => {
                    sockopt::socket_domain(fd) == Ok(AddressFamily::UNIX)
                        && sockopt::socket_type(fd) == Ok(SocketType::STREAM)
                        && rustix::net::getpeername(fd).is_ok()
                }
                _ => true,
            };
            if !is_safe {
                return Err(Error::UnsafeStream(fd.as_raw_fd()));
            }
        }
        Ok(CommandStreams { terminals: standard_streams().map(|fd| fd.is_terminal()), relays: Vec::new(), agent: None })
    }

    /// For a sandbox that has none of ours, and the agent's end.
    pub(super) fn for_agent() -> io::Result<(CommandStreams, Vec<OwnedFd>)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((CommandStreams { terminals: [false; 3], relays: Vec::new(), agent: Some(ours) }, vec![theirs.into()]))
    }

    /// The descriptors that the command gets for the streams that are not terminals.
    pub(super) fn open(mut self, host_id: Option<u32>) -> io::Result<(CommandStreams, Vec<OwnedFd>)> {
        let mut command_fds: Vec<OwnedFd> = Vec::new();
        let mut relayed = None;
        for (number, fd) in standard_streams().into_iter().enumerate().filter(|(number, _)| !self.terminals[*number]) {
            let stat = rustix::fs::fstat(fd)?;
            let file = Some((stat.st_dev, stat.st_ino));
            let stream = match command_fds.last() {
                _ if number == 0 || !file_type(&stat).is_file() => fd.try_clone_to_owned()?,
                // `>log 2>&1` shares one pipe, which keeps the order of the two.
                Some(stdout) if relayed == file => stdout.try_clone()?,
                // Given the file itself, the command could truncate it, and could not open `/dev/stdout`.
                _ => {
                    let (reader, writer) = io::pipe()?;
                    self.relays.push(spawn_relay(reader.into(), fd)?);
                    relayed = file;
                    writer.into()
                }
            };
            if let Some(id) = host_id
                && rustix::fs::fstatfs(&stream)?.f_type == PIPEFS_MAGIC
            {
                // Only a pipe's owner can open it again, as `echo >/dev/stderr` does. All else works without.
                let _ = rustix::fs::fchown(&stream, Some(Uid::from_raw(id)), Some(Gid::from_raw(id)));
            }
            command_fds.push(stream);
        }
        Ok((self, command_fds))
    }
}

/// Copies on a thread until either side ends, since the host's streams are shared and must stay blocking.
///
/// After a failed write the command loses its reader, and so is not left writing to nowhere.
pub(super) fn spawn_relay(from: OwnedFd, to: BorrowedFd<'static>) -> io::Result<OutputRelay> {
    let (outcome, ended) = oneshot::channel();
    thread::Builder::new().name("weir-output".into()).spawn(move || {
        let stream = if to.as_raw_fd() == libc::STDERR_FILENO { "standard error" } else { "standard output" };
        let copied = if to.is_terminal() {
            // A terminal that fails has hung up, which the command learns from SIGHUP.
            let _ = copy_to_terminal(from, to);
            Ok(())
        } else {
            copy_to_file(from, to)
        };
        let _ = outcome.send(copied.map_err(|source| Error::Output { stream, source }));
    })?;
    Ok(ended)
}

fn copy_to_terminal(from: OwnedFd, to: BorrowedFd<'_>) -> io::Result<()> {
    let mut escapes = EscapeFilter::default();
    copy(from, |bytes| {
        let _turn = super::console::lock_screen();
        write_all(to, &escapes.filter(bytes))
    })
}

fn copy_to_file(from: OwnedFd, to: BorrowedFd<'_>) -> io::Result<()> {
    copy(from, |bytes| write_all(to, bytes))?;
    // A network file system may report a failed write only when a descriptor of the file is closed.
    let duplicate = to.try_clone_to_owned()?.into_raw_fd();
    // SAFETY: nothing else owns the duplicate.
    sys::checked(unsafe { libc::close(duplicate) }).map(drop)
}

fn copy(from: OwnedFd, mut write: impl FnMut(&[u8]) -> Result<(), Errno>) -> io::Result<()> {
    let mut buffer = [0; 16 * libc::PIPE_BUF];
    loop {
        match rustix::io::retry_on_intr(|| rustix::io::read(&from, &mut buffer))? {
            0 => return Ok(()),
            count => write(&buffer[..count])?,
        }
    }
}

/// Writes all of `bytes`, also when another program has left the stream non-blocking.
pub fn write_all(to: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(to, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => drop(rustix::event::poll(&mut [PollFd::new(&to, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}
