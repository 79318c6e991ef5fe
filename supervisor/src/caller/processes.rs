//! This module reads processes, their sockets and their executables from /proc.
//!
//! Processes can exit at any moment, and some may not be inspected, so a failure is normal here and
//! yields `None`.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Read;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Mode, OFlags, RawDir, openat, readlinkat_raw, statat};

const DIRECTORY_BUFFER_BYTES: usize = 8192;

/// A scan offers its core to other threads after this many directory entries.
const ENTRIES_BETWEEN_YIELDS: usize = 128;
/// This is enough for a link whose target is a process id, or `socket:[INODE]`.
const LINK_BYTES: usize = 32;
/// This is enough of `/proc/PID/stat` to include the parent's id.
const STAT_PREFIX_BYTES: usize = 256;

/// An open /proc directory, which may be that of a sandbox's PID namespace.
pub(super) struct ProcFs {
    proc: OwnedFd,
    /// The supervisor's id, if it is visible there. It is never a caller, and has two sockets for
    /// every connection.
    own_pid: Option<u32>,
}

/// A process, with an estimate of how much work it is to search.
#[derive(Clone, Copy)]
pub(super) struct ProcessInfo {
    /// The process id.
    pub(super) pid: u32,
    /// The number of its open descriptors. Before Linux 6.2 this is always 0.
    pub(super) descriptors: u64,
}

/// A socket that a process had open when it was inspected.
#[derive(Clone, Copy)]
pub(super) struct OpenSocket {
    /// The process that had the socket open.
    pub(super) pid: u32,
    /// The number of its descriptor for the socket.
    pub(super) descriptor: u32,
    /// The inode that identifies the socket.
    pub(super) inode: u32,
}

/// The file that a process is executing.
pub(super) struct Executable {
    /// The path of the file, as the process sees it.
    pub(super) path: PathBuf,
    /// The file itself, open for reading.
    pub(super) file: File,
}

impl ProcFs {
    /// Wraps a descriptor of a /proc directory.
    pub(super) fn new(proc: OwnedFd) -> Self {
        let mut target = [0; LINK_BYTES];
        let own_pid = read_link(&proc, "self", &mut target).and_then(parse_number);
        Self { proc, own_pid }
    }

    /// Returns every process except the supervisor, in the order of their ids.
    pub(super) fn list_processes(&self) -> Vec<ProcessInfo> {
        let mut processes = Vec::new();
        let Some(directory) = self.open(".", OFlags::DIRECTORY) else {
            return processes;
        };
        let _ = for_each_numeric_entry(&directory, |pid, _name| {
            // The kernel reports the number of descriptors as the size of their directory.
            if Some(pid) != self.own_pid
                && let Ok(stat) = statat(&self.proc, format!("{pid}/fd"), AtFlags::empty())
            {
                processes.push(ProcessInfo {
                    pid,
                    descriptors: stat.st_size.unsigned_abs(),
                });
            }
            ControlFlow::Continue(())
        });
        processes
    }

    /// Calls `visit` for each socket of a process. Breaks as soon as `is_cancelled` returns true.
    pub(super) fn for_each_socket(
        &self,
        pid: u32,
        is_cancelled: &dyn Fn() -> bool,
        mut visit: impl FnMut(OpenSocket),
    ) -> ControlFlow<()> {
        let check_cancelled = || {
            if is_cancelled() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let Some(directory) = self.open(&format!("{pid}/fd"), OFlags::DIRECTORY) else {
            return check_cancelled();
        };
        for_each_numeric_entry(&directory, |descriptor, name| {
            if let Some(inode) = socket_inode(&directory, name) {
                visit(OpenSocket {
                    pid,
                    descriptor,
                    inode,
                });
            }
            check_cancelled()
        })
    }

    /// Returns whether the process has the same socket open under the same descriptor now.
    pub(super) fn is_still_open(&self, socket: OpenSocket) -> bool {
        socket_inode(
            &self.proc,
            format!("{}/fd/{}", socket.pid, socket.descriptor),
        ) == Some(socket.inode)
    }

    /// Opens the executable of a process.
    ///
    /// The path is read from the open file, so it is that file's path even if the process calls
    /// exec in between.
    pub(super) fn executable(&self, pid: u32) -> Option<Executable> {
        let file = File::from(self.open(&format!("{pid}/exe"), OFlags::RDONLY)?);
        let link = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        let link = link.as_os_str().as_bytes();
        let path = OsStr::from_bytes(link.strip_suffix(b" (deleted)").unwrap_or(link)).into();
        Some(Executable { path, file })
    }

    /// Returns the id of a process's parent.
    pub(super) fn parent(&self, pid: u32) -> Option<u32> {
        let mut file = File::from(self.open(&format!("{pid}/stat"), OFlags::RDONLY)?);
        let mut stat = [0; STAT_PREFIX_BYTES];
        let length = file.read(&mut stat).ok()?;

        // The line is `PID (NAME) STATE PARENT ...`. The process chooses its name, which may
        // contain parentheses.
        let after_name = stat[..length].rsplit(|byte| *byte == b')').next()?;
        let parent = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
        parent.parse().ok()
    }

    fn open(&self, path: &str, flags: OFlags) -> Option<OwnedFd> {
        openat(&self.proc, path, flags | OFlags::CLOEXEC, Mode::empty()).ok()
    }
}

/// Calls `visit` with the number and the name of each entry whose name is a number, until `visit`
/// breaks.
///
/// A scan of /proc spends nearly all of its time in this loop.
fn for_each_numeric_entry(
    directory: &OwnedFd,
    mut visit: impl FnMut(u32, &CStr) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let mut buffer = [MaybeUninit::uninit(); DIRECTORY_BUFFER_BYTES];
    let mut entries = RawDir::new(directory, &mut buffer);
    let mut visited = 0_usize;
    while let Some(Ok(entry)) = entries.next() {
        // The kernel would otherwise let a long scan keep the core from the reactor until its next
        // tick.
        visited += 1;
        if visited.is_multiple_of(ENTRIES_BETWEEN_YIELDS) {
            std::thread::yield_now();
        }
        if let Some(number) = parse_number(entry.file_name().to_bytes()) {
            visit(number, entry.file_name())?;
        }
    }
    ControlFlow::Continue(())
}

/// Returns the inode of the socket that a descriptor's link points to, or `None` if it is not a
/// socket.
fn socket_inode(directory: &OwnedFd, link: impl rustix::path::Arg) -> Option<u32> {
    let mut buffer = [0; LINK_BYTES];
    let target = read_link(directory, link, &mut buffer)?;
    parse_number(target.strip_prefix(b"socket:[")?.strip_suffix(b"]")?)
}

fn read_link<'a>(
    directory: &OwnedFd,
    link: impl rustix::path::Arg,
    buffer: &'a mut [u8],
) -> Option<&'a [u8]> {
    let length = readlinkat_raw(directory, link, &mut *buffer).ok()?;
    Some(&buffer[..length])
}

fn parse_number(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok()
}
