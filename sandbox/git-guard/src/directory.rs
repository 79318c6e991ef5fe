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
const QUARANTINE_SUFFIX: &str = ".from-sandbox";

/// An open directory.
#[derive(Debug)]
pub(crate) struct Directory {
    handle: File,
    /// Where it was when it was opened.
    pub(super) path: PathBuf,
}

/// What tells one file from another, wherever it is moved. The time of birth differs when an inode is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FileId {
    device: u64,
    inode: u64,
    created: Option<SystemTime>,
}

impl FileId {
    pub(super) fn of(metadata: &Metadata) -> FileId {
        FileId { device: metadata.dev(), inode: metadata.ino(), created: metadata.created().ok() }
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
    pub(super) fn fd_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
    }

    pub(super) fn entry_path(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.fd_path().join(name.as_ref())
    }

    pub(super) fn metadata(&self) -> io::Result<Metadata> {
        self.handle.metadata()
    }

    /// The entry itself, not what it links to.
    pub(super) fn entry_metadata(&self, name: impl AsRef<OsStr>) -> Option<Metadata> {
        self.entry_path(name).symlink_metadata().ok()
    }

    /// git can use a directory that may be entered but not listed, so such a one is made readable for its owner.
    pub(super) fn list(&self) -> io::Result<ReadDir> {
        let listed = fs::read_dir(self.fd_path());
        if listed.is_err() && self.metadata()?.mode() & 0o500 == 0o100 {
            self.add_permissions(0o400)?;
            return fs::read_dir(self.fd_path());
        }
        listed
    }

    /// Adds `bits` to the directory's mode.
    pub(super) fn add_permissions(&self, bits: u32) -> io::Result<()> {
        let mode = self.metadata()?.mode();
        if mode & bits == bits {
            return Ok(());
        }
        fs::set_permissions(self.fd_path(), Permissions::from_mode(mode | bits))
    }

    /// The content of a regular file of at most `max_bytes`.
    pub(super) fn read(&self, name: impl AsRef<OsStr>, max_bytes: usize) -> Option<Vec<u8>> {
        self.entry_metadata(&name).filter(|metadata| metadata.is_file() && metadata.len() <= max_bytes as u64)?;
        let mut text = Vec::new();
        self.open_file(name).ok()?.take(max_bytes as u64 + 1).read_to_end(&mut text).ok()?;
        (text.len() <= max_bytes).then_some(text)
    }

    pub(super) fn open_file(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(self.entry_path(name))
    }

    /// Makes a file, or a link if `mode` says so, for the directory's owner. A failure leaves nothing behind.
    pub(super) fn create(&self, name: &OsStr, mode: u32, text: &[u8]) -> io::Result<()> {
        let path = self.entry_path(name);
        if mode & libc::S_IFMT == libc::S_IFLNK {
            symlink(OsStr::from_bytes(text), &path)?;
            return self.chown_to_owner(name);
        }
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        self.write_and_sync(file, mode, text).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Writes a new file of this directory through to the disk.
    pub(super) fn write_and_sync(&self, mut file: File, mode: u32, text: &[u8]) -> io::Result<()> {
        file.write_all(text)?;
        file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        if rustix::process::geteuid().is_root() {
            let owner = self.metadata()?;
            std::os::unix::fs::fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
        }
        file.sync_all()
    }

    /// Makes a directory with this one's owner and mode, unless the name is taken.
    pub(super) fn create_child(&self, name: &str) -> io::Result<()> {
        match fs::create_dir(self.entry_path(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
            made => made?,
        }
        self.child(name)?.add_permissions(self.metadata()?.mode() & 0o2777)?;
        self.chown_to_owner(name.as_ref())
    }

    fn chown_to_owner(&self, name: &OsStr) -> io::Result<()> {
        if !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        let owner = self.metadata()?;
        lchown(self.entry_path(name), Some(owner.uid()), Some(owner.gid()))
    }

    /// Swaps two entries in one step. Some file systems, such as NFS, cannot.
    pub(super) fn exchange(&self, name: &OsStr, other: &Directory, other_name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::renameat_with(&self.handle, name, &other.handle, other_name, RenameFlags::EXCHANGE)?)
    }

    /// An unused name for a version of `name` that git is to ignore.
    pub(super) fn quarantine_name(&self, name: &OsStr) -> OsString {
        // A name has at most 255 bytes.
        let mut new_name = OsStr::from_bytes(&name.as_bytes()[..name.len().min(200)]).to_owned();
        new_name.push(QUARANTINE_SUFFIX);
        if self.entry_metadata(&new_name).is_some() {
            new_name.push(format!("-{:08x}", fastrand::u32(..)));
        }
        new_name
    }

    /// Renames an entry to something that git ignores, and returns its new path.
    pub(super) fn quarantine(&self, name: &OsStr) -> io::Result<PathBuf> {
        self.add_permissions(0o700)?;
        let new_name = self.quarantine_name(name);
        fs::rename(self.entry_path(name), self.entry_path(&new_name))?;
        Ok(self.path.join(new_name))
    }
}

/// Whether `name` is one that [`Directory::aside_name`] gives.
pub(super) fn is_quarantined(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.rsplit_once(QUARANTINE_SUFFIX)
        .is_some_and(|(_, rest)| rest.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit()))
}

/// A regular file of at most `max_bytes`, with no symbolic link on the way to it.
pub(super) fn read_no_follow(path: &Path, max_bytes: usize) -> Option<Vec<u8>> {
    Directory::open(path.parent()?).ok()?.read(path.file_name()?, max_bytes)
}
