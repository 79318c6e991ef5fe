//! This module prepares the command's standard streams. Each is passed as it is where that is safe,
//! and is relayed through a pipe where it is not.

use std::io::{self, IsTerminal};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::fs::{FileType, Gid, Stat, Uid};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};
use tokio::sync::oneshot;
use weir_sys::file::{close, write_all};

use super::console;
use super::escape_filter::EscapeFilter;
use crate::error::{Error, StepContext};
use crate::setup_step::SetupStep;

const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

/// Returns this process's standard input, output and error.
pub(super) fn standard_streams() -> [BorrowedFd<'static>; 3] {
    [
        rustix::stdio::stdin(),
        rustix::stdio::stdout(),
        rustix::stdio::stderr(),
    ]
}

/// Completes once a relay thread has written everything that the command wrote to one stream, or
/// has failed to.
pub(super) type OutputRelay = oneshot::Receiver<Result<(), Error>>;

/// The supervisor's side of the command's standard streams.
pub(super) struct CommandStreams {
    /// Which of the three streams are terminals. The command gets its own pseudo-terminal in their
    /// place.
    pub(super) terminals: [bool; 3],
    pub(super) relays: Vec<OutputRelay>,
    /// A long-lived sandbox has no standard streams. It has this socket instead, on which calls are
    /// handed to the agent process that serves them.
    pub(super) agent: Option<UnixStream>,
}

impl CommandStreams {
    /// Checks this process's standard streams, and rejects one that would give access to more of
    /// the host than its own bytes.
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
        Ok(CommandStreams {
            terminals: standard_streams().map(|fd| fd.is_terminal()),
            relays: Vec::new(),
            agent: None,
        })
    }

    /// Returns the streams of a long-lived sandbox, and the descriptor to send to its agent.
    pub(super) fn for_agent() -> io::Result<(CommandStreams, Vec<OwnedFd>)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((
            CommandStreams {
                terminals: [false; 3],
                relays: Vec::new(),
                agent: Some(ours),
            },
            vec![theirs.into()],
        ))
    }

    /// Starts the relays that are needed. Returns the descriptors that the command gets for the
    /// streams that are not terminals.
    ///
    /// `host_id` is the sandbox's own uid on the host, if it has one.
    pub(super) fn open(
        mut self,
        host_id: Option<u32>,
    ) -> io::Result<(CommandStreams, Vec<OwnedFd>)> {
        let mut command_fds: Vec<OwnedFd> = Vec::new();
        // This is the device and inode of the file that standard output is relayed to.
        let mut relayed = None;
        for (fd, is_terminal) in standard_streams().into_iter().zip(self.terminals) {
            if is_terminal {
                continue;
            }
            let stat = rustix::fs::fstat(fd)?;
            let file = Some((stat.st_dev, stat.st_ino));
            let stream = match command_fds.last() {
                _ if fd.as_raw_fd() == libc::STDIN_FILENO || !file_type(&stat).is_file() => {
                    fd.try_clone_to_owned()?
                }
                // `>log 2>&1` shares one pipe, which keeps the order of the two.
                Some(stdout) if relayed == file => stdout.try_clone()?,
                // If the command had the file itself, it could truncate it, and could not open
                // `/dev/stdout`.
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
                // Only a pipe's owner can open it again, as `echo >/dev/stderr` does. Everything
                // else works even if this fails.
                let _ =
                    rustix::fs::fchown(&stream, Some(Uid::from_raw(id)), Some(Gid::from_raw(id)));
            }
            command_fds.push(stream);
        }
        Ok((self, command_fds))
    }
}

/// Copies `from` to one of the host's streams until either side ends. It uses a thread, because the
/// host's streams are shared with other programs and must stay blocking.
///
/// After a failed write, the thread closes `from`, so the command gets SIGPIPE instead of writing
/// to nowhere.
pub(super) fn spawn_relay(from: OwnedFd, to: BorrowedFd<'static>) -> io::Result<OutputRelay> {
    let (outcome, ended) = oneshot::channel();
    thread::Builder::new()
        .name("weir-output".into())
        .spawn(move || {
            let stream = if to.as_raw_fd() == libc::STDERR_FILENO {
                "standard error"
            } else {
                "standard output"
            };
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
        let _screen = console::lock_screen();
        write_all(to, &escapes.filter(bytes))
    })
}

fn copy_to_file(from: OwnedFd, to: BorrowedFd<'_>) -> io::Result<()> {
    copy(from, |bytes| write_all(to, bytes))?;
    // A network file system may report a failed write only when a descriptor of the file is closed.
    close(to.try_clone_to_owned()?)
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

fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}
