//! Reading and changing files in a directory that a running sandbox can write.
//!
//! The sandbox may swap any part of a path for a symbolic link at any moment. So a directory is opened once, without
//! following links, and its files are then reached through the descriptor.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions, ReadDir};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, Mode, OFlags, RenameFlags, ResolveFlags};

/// What weir adds to the name of a file that it takes out of effect.
const ASIDE: &str = ".from-sandbox";

/// An open directory.
#[derive(Debug)]
pub(crate) struct Directory {
    handle: File,
    /// Where it was when it was opened.
    pub(super) path: PathBuf,
}

/// What tells one file from another, wherever it is moved. The time of birth differs when an inode is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    device: u64,
    inode: u64,
    born: Option<SystemTime>,
}

impl Identity {
    pub(super) fn of(found: &Metadata) -> Identity {
        Identity { device: found.dev(), inode: found.ino(), born: found.created().ok() }
    }
}

impl Directory {
    /// Fails if any part of `path` is a symbolic link.
    pub(super) fn open(path: &Path) -> io::Result<Directory> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let handle = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        Ok(Directory { handle: handle.into(), path: path.into() })
    }

    pub(super) fn child(&self, name: impl AsRef<OsStr>) -> io::Result<Directory> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = rustix::fs::openat(&self.handle, name.as_ref(), flags, Mode::empty())?;
        Ok(Directory { handle: handle.into(), path: self.path.join(name.as_ref()) })
    }

    /// A path that leads to this directory whatever has been renamed since it was opened.
    pub(super) fn itself(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
    }

    pub(super) fn at(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.itself().join(name.as_ref())
    }

    pub(super) fn metadata(&self) -> io::Result<Metadata> {
        self.handle.metadata()
    }

    /// The entry itself, not what it links to.
    pub(super) fn entry(&self, name: impl AsRef<OsStr>) -> Option<Metadata> {
        self.at(name).symlink_metadata().ok()
    }

    /// git can use a directory that may be entered but not listed, so such a one is made readable for its owner.
    pub(super) fn list(&self) -> io::Result<ReadDir> {
        let listed = fs::read_dir(self.itself());
        if listed.is_err() && self.metadata()?.mode() & 0o500 == 0o100 {
            self.permit(0o400)?;
            return fs::read_dir(self.itself());
        }
        listed
    }

    /// Adds `bits` to the directory's mode.
    pub(super) fn permit(&self, bits: u32) -> io::Result<()> {
        let mode = self.metadata()?.mode();
        if mode & bits == bits {
            return Ok(());
        }
        fs::set_permissions(self.itself(), Permissions::from_mode(mode | bits))
    }

    /// The content of a regular file of at most `max_bytes`.
    pub(super) fn read(&self, name: impl AsRef<OsStr>, max_bytes: usize) -> Option<Vec<u8>> {
        self.entry(&name).filter(|found| found.is_file() && found.len() <= max_bytes as u64)?;
        let mut text = Vec::new();
        self.open_file(name).ok()?.take(max_bytes as u64 + 1).read_to_end(&mut text).ok()?;
        (text.len() <= max_bytes).then_some(text)
    }

    pub(super) fn open_file(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(self.at(name))
    }

    /// Makes a file, or a link if `mode` says so, for the directory's owner. A failure leaves nothing behind.
    pub(super) fn create(&self, name: &OsStr, mode: u32, text: &[u8]) -> io::Result<()> {
        let path = self.at(name);
        if mode & libc::S_IFMT == libc::S_IFLNK {
            symlink(OsStr::from_bytes(text), &path)?;
            return self.give_to_owner(name);
        }
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        self.fill(file, mode, text).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Writes a new file of this directory through to the disk.
    pub(super) fn fill(&self, mut file: File, mode: u32, text: &[u8]) -> io::Result<()> {
        file.write_all(text)?;
        file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        if rustix::process::geteuid().is_root() {
            let owner = self.metadata()?;
            std::os::unix::fs::fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
        }
        file.sync_all()
    }

    /// Makes a directory with this one's owner and mode, unless the name is taken.
    pub(super) fn make_child(&self, name: &str) -> io::Result<()> {
        match fs::create_dir(self.at(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
            made => made?,
        }
        self.child(name)?.permit(self.metadata()?.mode() & 0o2777)?;
        self.give_to_owner(name.as_ref())
    }

    fn give_to_owner(&self, name: &OsStr) -> io::Result<()> {
        if !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        let owner = self.metadata()?;
        lchown(self.at(name), Some(owner.uid()), Some(owner.gid()))
    }

    /// Swaps two entries in one step. Some file systems, such as NFS, cannot.
    pub(super) fn exchange(&self, name: &OsStr, other: &Directory, other_name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::renameat_with(&self.handle, name, &other.handle, other_name, RenameFlags::EXCHANGE)?)
    }

    /// An unused name for a version of `name` that git is to ignore.
    pub(super) fn aside_name(&self, name: &OsStr) -> OsString {
        // A name has at most 255 bytes.
        let mut aside = OsStr::from_bytes(&name.as_bytes()[..name.len().min(200)]).to_owned();
        aside.push(ASIDE);
        if self.entry(&aside).is_some() {
            aside.push(format!("-{:08x}", fastrand::u32(..)));
        }
        aside
    }

    /// Renames an entry to something that git ignores, and returns its new path.
    pub(super) fn set_aside(&self, name: &OsStr) -> io::Result<PathBuf> {
        self.permit(0o700)?;
        let aside = self.aside_name(name);
        fs::rename(self.at(name), self.at(&aside))?;
        Ok(self.path.join(aside))
    }
}

/// Whether `name` is one that [`Directory::aside_name`] gives.
pub(super) fn is_aside(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.rsplit_once(ASIDE).is_some_and(|(_, rest)| rest.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit()))
}

/// A regular file of at most `max_bytes`, with no symbolic link on the way to it.
pub(super) fn read(path: &Path, max_bytes: usize) -> Option<Vec<u8>> {
    Directory::open(path.parent()?).ok()?.read(path.file_name()?, max_bytes)
}
