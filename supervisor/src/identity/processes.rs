//! Reading a /proc.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags, RawDir, openat, readlinkat_raw};

pub(super) struct Processes {
    proc: OwnedFd,
    /// The supervisor, if it is among them. It is never a caller, and has two sockets for every connection.
    own: Option<u32>,
}

impl Processes {
    pub(super) fn new(proc: OwnedFd) -> Self {
        let mut name = [0; 16];
        let own = readlinkat_raw(&proc, "self", &mut name[..]).ok();
        Self { own: own.and_then(|length| str::from_utf8(&name[..length]).ok()?.parse().ok()), proc }
    }

    /// Every process that has the socket open, in the order of their ids. `None` if the search was given up.
    pub(super) fn holding(&self, inode: u32, wanted: &dyn Fn() -> bool) -> Option<Vec<u32>> {
        let link = format!("socket:[{inode}]");
        let mut owners = Vec::new();
        let given_up = any_entry(&self.open(".", OFlags::DIRECTORY)?, |name| {
            let pid = name.to_str().ok().and_then(|name| name.parse().ok());
            owners.extend(pid.filter(|pid| Some(*pid) != self.own && self.has_link(*pid, &link)));
            !wanted()
        });
        (!given_up).then_some(owners)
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

    fn has_link(&self, pid: u32, link: &str) -> bool {
        let Some(descriptors) = self.open(&format!("{pid}/fd"), OFlags::DIRECTORY) else { return false };
        any_entry(&descriptors, |name| {
            let mut target = [0; 32];
            readlinkat_raw(&descriptors, name, &mut target[..]).is_ok_and(|length| target[..length] == *link.as_bytes())
        })
    }

    fn open(&self, path: &str, flags: OFlags) -> Option<OwnedFd> {
        openat(&self.proc, path, flags | OFlags::CLOEXEC, Mode::empty()).ok()
    }
}

/// Whether `test` holds for some entry whose name is a number.
fn any_entry(directory: &impl AsFd, mut test: impl FnMut(&CStr) -> bool) -> bool {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if entry.file_name().to_bytes().first().is_some_and(u8::is_ascii_digit) && test(entry.file_name()) {
            return true;
        }
    }
    false
}
