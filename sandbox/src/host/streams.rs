//! The command's standard streams: passed as they are where that is safe, and through a pipe where it is not.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, Gid, Stat, Uid};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};
use tokio::sync::oneshot;

use crate::error::{During, Error, Step};

const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

pub(super) fn standard() -> [BorrowedFd<'static>; 3] {
    [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()]
}

pub(super) struct Streams {
    /// Which streams are terminals. The command gets its own terminal in their place.
    pub(super) terminals: [bool; 3],
    /// Each ends once a thread has written out all that the command wrote.
    pub(super) relays: Vec<oneshot::Receiver<()>>,
    /// In place of the three, where an agent is handed its calls.
    pub(super) agent: Option<UnixStream>,
}

impl Streams {
    /// Refuses a stream that reaches more of the host than its own bytes.
    pub(super) fn inspect() -> Result<Streams, Error> {
        for fd in standard() {
            let is_safe = match kind(&rustix::fs::fstat(fd).during(Step::Relay)?) {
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
        Ok(Streams { terminals: standard().map(|fd| fd.is_terminal()), relays: Vec::new(), agent: None })
    }

    /// For a sandbox that has none of ours, and the agent's end.
    pub(super) fn for_agent() -> io::Result<(Streams, Vec<OwnedFd>)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((Streams { terminals: [false; 3], relays: Vec::new(), agent: Some(ours) }, vec![theirs.into()]))
    }

    /// The descriptors that the command gets for the streams that are not terminals.
    pub(super) fn open(mut self, shifted: Option<u32>) -> io::Result<(Streams, Vec<OwnedFd>)> {
        let mut inside: Vec<OwnedFd> = Vec::new();
        let mut relayed = None;
        for (number, fd) in standard().into_iter().enumerate().filter(|(number, _)| !self.terminals[*number]) {
            let found = rustix::fs::fstat(fd)?;
            let file = Some((found.st_dev, found.st_ino));
            let stream = match inside.last() {
                _ if number == 0 || !kind(&found).is_file() => fd.try_clone_to_owned()?,
                // `>log 2>&1` shares one pipe, which keeps the order of the two.
                Some(stdout) if relayed == file => stdout.try_clone()?,
                // Given the file itself, the command could truncate it, and could not open `/dev/stdout`.
                _ => {
                    let (reader, writer) = io::pipe()?;
                    self.relays.push(relay(reader.into(), fd)?);
                    relayed = file;
                    writer.into()
                }
            };
            if let Some(id) = shifted
                && rustix::fs::fstatfs(&stream)?.f_type == PIPEFS_MAGIC
            {
                // Only a pipe's owner can open it again, as `echo >/dev/stderr` does. All else works without.
                let _ = rustix::fs::fchown(&stream, Some(Uid::from_raw(id)), Some(Gid::from_raw(id)));
            }
            inside.push(stream);
        }
        Ok((self, inside))
    }
}

/// Copies on a thread until either side ends, since the host's streams are shared and must stay blocking.
pub(super) fn relay(from: OwnedFd, to: BorrowedFd<'static>) -> io::Result<oneshot::Receiver<()>> {
    let (running, ended) = oneshot::channel();
    thread::Builder::new().name("weir-output".into()).spawn(move || {
        let _running = running;
        let mut from = File::from(from);
        let mut buffer = [0; 16 * libc::PIPE_BUF];
        let is_screen = to.is_terminal();
        let write = |bytes: &[u8]| {
            let _turn = is_screen.then(super::console::screen);
            write_all(to, bytes)
        };
        loop {
            match from.read(&mut buffer) {
                Ok(count @ 1..) if write(&buffer[..count]).is_ok() => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => break,
            }
        }
    })?;
    Ok(ended)
}

/// Writes all of `bytes`, also when another program has left the stream non-blocking.
pub(super) fn write_all(to: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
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

fn kind(found: &Stat) -> FileType {
    FileType::from_raw_mode(found.st_mode)
}
