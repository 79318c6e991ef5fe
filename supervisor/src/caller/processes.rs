//! Reading a /proc.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Mode, OFlags, RawDir, openat, readlinkat_raw, statat};

pub(super) struct ProcFs {
    proc: OwnedFd,
    /// The supervisor, if it is among them. It is never a caller, and has two sockets for every connection.
    own_pid: Option<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct ProcessInfo {
    pub(super) pid: u32,
    /// How many it has open. Before Linux 6.2 this is always 0.
    pub(super) descriptors: u64,
}

/// A socket that a process had open.
#[derive(Clone, Copy)]
pub(super) struct OpenSocket {
    pub(super) pid: u32,
    pub(super) descriptor: u32,
    pub(super) inode: u32,
}

impl ProcFs {
    pub(super) fn new(proc: OwnedFd) -> Self {
        let mut name = [0; 16];
        let own_pid = readlinkat_raw(&proc, "self", &mut name[..]).ok();
        Self { own_pid: own_pid.and_then(|length| parse_number(&name[..length])), proc }
    }

    /// Every process, in the order of their ids.
    pub(super) fn list_processes(&self) -> Vec<ProcessInfo> {
        let mut all = Vec::new();
        let Some(directory) = self.open(".", OFlags::DIRECTORY) else { return all };
        all_numeric_entries(&directory, |name| {
            if let Some(pid) = parse_number(name.to_bytes()).filter(|pid| Some(*pid) != self.own_pid)
                && let Ok(stat) = statat(&self.proc, format!("{pid}/fd"), AtFlags::empty())
            {
                all.push(ProcessInfo { pid, descriptors: stat.st_size.unsigned_abs() });
            }
            true
        });
        all
    }

    /// Tells `found` of each of a process's sockets. False if the search was given up.
    pub(super) fn for_each_socket(
        &self,
        pid: u32,
        wanted: &dyn Fn() -> bool,
        mut found: impl FnMut(OpenSocket),
    ) -> bool {
        let Some(descriptors) = self.open(&format!("{pid}/fd"), OFlags::DIRECTORY) else { return wanted() };
        all_numeric_entries(&descriptors, |name| {
            if let Some((descriptor, inode)) = parse_number(name.to_bytes()).zip(socket_inode(&descriptors, name)) {
                found(OpenSocket { pid, descriptor, inode });
            }
            wanted()
        })
    }

    pub(super) fn is_still_open(&self, OpenSocket { pid, descriptor, inode }: OpenSocket) -> bool {
        socket_inode(&self.proc, format!("{pid}/fd/{descriptor}")) == Some(inode)
    }

    /// The open executable and its path. The path is read from that very file, so an exec between the two can't lie.
    pub(super) fn executable(&self, pid: u32) -> Option<(PathBuf, File)> {
        let file = File::from(self.open(&format!("{pid}/exe"), OFlags::RDONLY)?);
        let path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        let path = path.as_os_str().as_bytes();
        Some((OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into(), file))
    }

    pub(super) fn parent(&self, pid: u32) -> Option<u32> {
        let mut stat = [0; 256];
        let length = File::from(self.open(&format!("{pid}/stat"), OFlags::RDONLY)?).read(&mut stat).ok()?;
        // The process chooses its name, which is in parentheses and may hold some itself.
        let after_name = stat[..length].rsplit(|byte| *byte == b')').next()?;
        str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()
    }

    fn open(&self, path: &str, flags: OFlags) -> Option<OwnedFd> {
        openat(&self.proc, path, flags | OFlags::CLOEXEC, Mode::empty()).ok()
    }
}

/// Whether `test` holds for every entry whose name is a number.
fn all_numeric_entries(directory: &impl AsFd, mut test: impl FnMut(&CStr) -> bool) -> bool {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if entry.file_name().to_bytes().first().is_some_and(u8::is_ascii_digit) && !test(entry.file_name()) {
            return false;
        }
    }
    true
}

/// The inode of a descriptor that is a socket.
fn socket_inode(directory: &OwnedFd, link: impl rustix::path::Arg) -> Option<u32> {
    let mut target = [0; 32];
    let length = readlinkat_raw(directory, link, &mut target[..]).ok()?;
    parse_number(target[..length].strip_prefix(b"socket:[")?.strip_suffix(b"]")?)
}

fn parse_number(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok()
}
