//! This module reads and changes files in a directory that a running sandbox can also write.
//!
//! The sandbox may replace any part of a path with a symbolic link at any moment. So a directory is
//! opened once, without following links, and its files are then reached through the descriptor.
//!
//! To quarantine a file is to rename it so that git ignores it, while the user can still inspect
//! it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions, ReadDir};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, Mode, OFlags, RenameFlags, ResolveFlags};

/// The suffix that quarantining adds to a file's name, after which git ignores the file.
const QUARANTINE_SUFFIX: &str = ".from-sandbox";
/// A quarantined file keeps this much of its name, so that the suffix fits in the 255 bytes that a
/// name may have.
const MAX_STEM_BYTES: usize = 200;

/// An open directory.
#[derive(Debug)]
pub(crate) struct Directory {
    handle: File,
    /// The path that the directory had when it was opened.
    pub(crate) path: PathBuf,
}

/// Identifies a file wherever it is moved. The creation time tells two files apart when an inode
/// number is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
    created: Option<SystemTime>,
}

impl FileId {
    /// Returns the id of the file that `metadata` describes.
    pub(crate) fn of(metadata: &Metadata) -> FileId {
        FileId {
            device: metadata.dev(),
            inode: metadata.ino(),
            created: metadata.created().ok(),
        }
    }
}

impl Directory {
    /// Opens a directory. Fails if any part of `path` is a symbolic link.
    pub(crate) fn open(path: &Path) -> io::Result<Directory> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let handle =
            rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        Ok(Directory {
            handle: handle.into(),
            path: path.into(),
        })
    }

    /// Opens a subdirectory. Fails if `name` is a symbolic link.
    pub(crate) fn child(&self, name: impl AsRef<OsStr>) -> io::Result<Directory> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = rustix::fs::openat(&self.handle, name.as_ref(), flags, Mode::empty())?;
        Ok(Directory {
            handle: handle.into(),
            path: self.path.join(name.as_ref()),
        })
    }

    /// Returns a path that leads to this directory, whatever has been renamed since it was opened.
    pub(crate) fn fd_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
    }

    /// Returns the path of an entry below [`Directory::fd_path`].
    pub(crate) fn entry_path(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.fd_path().join(name.as_ref())
    }

    /// Returns the directory's own metadata.
    pub(crate) fn metadata(&self) -> io::Result<Metadata> {
        self.handle.metadata()
    }

    /// Returns an entry's metadata without following a link, or `None` if there is no such entry.
    pub(crate) fn entry_metadata(&self, name: impl AsRef<OsStr>) -> Option<Metadata> {
        self.entry_path(name).symlink_metadata().ok()
    }

    /// Lists the directory. git can use a directory that is searchable but not readable, so this
    /// makes such a directory readable for its owner.
    pub(crate) fn list(&self) -> io::Result<ReadDir> {
        let listed = fs::read_dir(self.fd_path());
        if listed.is_err()
            && self.metadata()?.mode() & (libc::S_IRUSR | libc::S_IXUSR) == libc::S_IXUSR
        {
            self.add_permissions(libc::S_IRUSR)?;
            return fs::read_dir(self.fd_path());
        }
        listed
    }

    /// Adds `bits` to the directory's mode.
    pub(crate) fn add_permissions(&self, bits: u32) -> io::Result<()> {
        let mode = self.metadata()?.mode();
        if mode & bits == bits {
            return Ok(());
        }
        fs::set_permissions(self.fd_path(), Permissions::from_mode(mode | bits))
    }

    /// Returns an entry's content, or `None` unless it is a regular file of at most `max_bytes`.
    pub(crate) fn read(&self, name: impl AsRef<OsStr>, max_bytes: usize) -> Option<Vec<u8>> {
        let metadata = self.entry_metadata(&name)?;
        if !metadata.is_file() || metadata.len() > max_bytes as u64 {
            return None;
        }
        let mut text = Vec::new();
        self.open_file(name)
            .ok()?
            .take(max_bytes as u64 + 1)
            .read_to_end(&mut text)
            .ok()?;
        (text.len() <= max_bytes).then_some(text)
    }

    fn open_file(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
            .open(self.entry_path(name))
    }

    /// Creates a file, or a symbolic link if `mode` says so, that belongs to the directory's owner.
    /// A failure leaves nothing behind.
    pub(crate) fn create(&self, name: &OsStr, mode: u32, text: &[u8]) -> io::Result<()> {
        let path = self.entry_path(name);
        if mode & libc::S_IFMT == libc::S_IFLNK {
            symlink(OsStr::from_bytes(text), &path)?;
            return self.chown_to_owner(name);
        }
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        let written = self.write_and_sync(file, mode, text);
        if written.is_err() {
            let _ = fs::remove_file(&path);
        }
        written
    }

    /// Writes `text` to a new file of this directory, sets its mode and owner, and syncs it to the
    /// disk.
    pub(crate) fn write_and_sync(&self, mut file: File, mode: u32, text: &[u8]) -> io::Result<()> {
        file.write_all(text)?;
        file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        if rustix::process::geteuid().is_root() {
            let owner = self.metadata()?;
            std::os::unix::fs::fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
        }
        file.sync_all()
    }

    /// Creates a subdirectory with this directory's owner and mode, unless the name is taken.
    pub(crate) fn create_child(&self, name: &str) -> io::Result<()> {
        match fs::create_dir(self.entry_path(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
            made => made?,
        }
        // The mask keeps the permissions and the set-gid bit, which a repository that a group
        // shares relies on.
        self.child(name)?
            .add_permissions(self.metadata()?.mode() & 0o2777)?;
        self.chown_to_owner(name.as_ref())
    }

    /// Gives an entry to the directory's owner if we are root, so that root leaves no files of its
    /// own in a user's repository.
    fn chown_to_owner(&self, name: &OsStr) -> io::Result<()> {
        if !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        let owner = self.metadata()?;
        lchown(self.entry_path(name), Some(owner.uid()), Some(owner.gid()))
    }

    /// Swaps two entries atomically. This fails on some file systems, such as NFS.
    pub(crate) fn exchange(
        &self,
        name: &OsStr,
        other: &Directory,
        other_name: &OsStr,
    ) -> io::Result<()> {
        Ok(rustix::fs::renameat_with(
            &self.handle,
            name,
            &other.handle,
            other_name,
            RenameFlags::EXCHANGE,
        )?)
    }

    /// Returns an unused name for the quarantined version of `name`.
    pub(crate) fn quarantine_name(&self, name: &OsStr) -> OsString {
        let mut new_name =
            OsStr::from_bytes(&name.as_bytes()[..name.len().min(MAX_STEM_BYTES)]).to_owned();
        new_name.push(QUARANTINE_SUFFIX);
        if self.entry_metadata(&new_name).is_some() {
            new_name.push(format!("-{:08x}", fastrand::u32(..)));
        }
        new_name
    }

    /// Renames an entry to a name that git ignores, and returns its new path.
    pub(crate) fn quarantine(&self, name: &OsStr) -> io::Result<PathBuf> {
        self.add_permissions(0o700)?;
        let new_name = self.quarantine_name(name);
        fs::rename(self.entry_path(name), self.entry_path(&new_name))?;
        Ok(self.path.join(new_name))
    }
}

/// Returns whether `name` is one that [`Directory::quarantine_name`] produces.
pub(crate) fn is_quarantined(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.rsplit_once(QUARANTINE_SUFFIX)
        .is_some_and(|(_, rest)| {
            rest.bytes()
                .all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
        })
}

/// Reads a regular file of at most `max_bytes`. Returns `None` if any part of `path` is a symbolic
/// link.
pub(crate) fn read_no_follow(path: &Path, max_bytes: usize) -> Option<Vec<u8>> {
    Directory::open(path.parent()?)
        .ok()?
        .read(path.file_name()?, max_bytes)
}
