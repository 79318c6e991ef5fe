//! This module reads one of git's files while the sandbox may be changing it, and quarantines it by
//! renaming it so that git ignores it.
//!
//! It runs in the monitor, the host process that undoes a sandbox's changes to git's hooks and
//! settings. A pointer is a `.git` file or a `commondir`, which leads git to a git directory.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use weir_sys::path::ResolvedPath;

use crate::config::{Config, Settings};
use crate::directory::{Directory, FileId};
use crate::sensitive::GitRole;
use crate::stamp::ChangeStamp;

/// The number of times that a file which keeps changing is read or replaced, before the monitor
/// goes ahead regardless.
pub(crate) const MAX_ATTEMPTS: usize = 8;

/// Identifies a file by its directory and its name, so that it is still found after the directory
/// has moved.
pub(crate) type FileKey = (FileId, OsString);

/// What [`GitFile::quarantine`] does while a git is writing the file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfBusy {
    /// It fails with `WouldBlock`, because that git's harmless change would be lost.
    Fail,
    /// It replaces the file regardless.
    Proceed,
}

/// A file that git runs or reads, reached through its open directory.
pub(crate) struct GitFile {
    pub(crate) directory: Directory,
    pub(crate) name: OsString,
    pub(crate) role: GitRole,
    /// The path by which git knows the file. For a `config` that weir has moved aside, this is the
    /// path of the symlink to it.
    pub(crate) path: PathBuf,
    pub(crate) key: FileKey,
}

/// The state of a [`GitFile`] at one moment.
#[derive(Clone)]
pub(crate) struct FileVersion {
    /// The file's content or the link's target, or `None` if it is too large to keep.
    pub(crate) text: Option<Vec<u8>>,
    pub(crate) mode: u32,
    pub(crate) stamp: ChangeStamp,
    /// The place that a pointer leads to, which can change even when its text does not.
    pub(crate) target: Option<PathBuf>,
}

impl GitFile {
    /// Reads the current version, keeping at most `max_bytes` of text. Returns `None` if there is
    /// nothing that git would read.
    pub(crate) fn read(&self, max_bytes: usize) -> Option<FileVersion> {
        let GitFile {
            directory, name, ..
        } = self;
        let mut version = None;
        for _ in 0..MAX_ATTEMPTS {
            let before = directory
                .entry_metadata(name)
                .filter(|metadata| !metadata.is_dir())?;
            let text = if before.is_symlink() {
                fs::read_link(directory.entry_path(name))
                    .ok()
                    .map(|target| target.into_os_string().into_vec())
            } else {
                directory.read(name, max_bytes)
            };
            // The stamp is taken afterwards, so that it is never older than the text.
            let stamp = ChangeStamp::of(&directory.entry_metadata(name)?);
            let target = text
                .as_deref()
                .and_then(|text| self.pointer_target(text, before.is_file()));
            version = Some(FileVersion {
                text,
                mode: before.mode(),
                stamp,
                target,
            });
            if stamp == ChangeStamp::of(&before) {
                break;
            }
        }
        version
    }

    /// Returns where a pointer with this text leads. Returns `None` for other files, and if git
    /// might resolve it differently.
    fn pointer_target(&self, text: &[u8], is_file: bool) -> Option<PathBuf> {
        if self.role != GitRole::Pointer {
            return None;
        }
        let mut line = text;
        if is_file {
            line = line.strip_suffix(b"\n").unwrap_or(line);
        }
        if is_file && self.name == ".git" {
            line = line.strip_prefix(b"gitdir: ").unwrap_or(line);
        }

        let resolved = ResolvedPath::new(&self.path.parent()?.join(OsStr::from_bytes(line)));
        // git drops a CR or whatever follows a NUL, and a link such as /proc/self/cwd differs from
        // process to process.
        let is_certain = !line.iter().any(u8::is_ascii_control)
            && resolved.link_paths().all(|link| !link.starts_with("/proc"));
        is_certain.then_some(resolved.path)
    }

    /// Quarantines the file, whose version `checked` is not allowed, and puts `replacement` in its
    /// place. Returns the quarantined file's path.
    pub(crate) fn quarantine(
        &self,
        checked: &FileVersion,
        replacement: Option<&FileVersion>,
        if_busy: IfBusy,
    ) -> io::Result<PathBuf> {
        let GitFile {
            directory, name, ..
        } = self;
        let Some(FileVersion {
            text: Some(text),
            mode,
            ..
        }) = replacement
        else {
            return directory.quarantine(name);
        };
        directory.add_permissions(0o700)?;
        let staged = directory.quarantine_name(name);
        if directory.create(&staged, *mode, text).is_err() {
            // On a full disk, a rename still takes the file out of effect and loses nothing.
            return directory.quarantine(name);
        }

        let mut lock = name.clone();
        lock.push(".lock");
        let is_unchanged = directory
            .entry_metadata(name)
            .is_some_and(|metadata| ChangeStamp::of(&metadata) == checked.stamp);
        if if_busy == IfBusy::Fail && (!is_unchanged || directory.entry_metadata(lock).is_some()) {
            fs::remove_file(directory.entry_path(&staged))?;
            return Err(ErrorKind::WouldBlock.into());
        }

        if directory.exchange(&staged, directory, name).is_ok() {
            return Ok(directory.path.join(staged));
        }
        // The file system cannot swap two files, so the name is briefly missing.
        let new_path = directory.quarantine(name);
        fs::rename(directory.entry_path(&staged), directory.entry_path(name)).and(new_path)
    }
}

impl FileVersion {
    /// Returns whether this is a regular file.
    pub(crate) fn is_file(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFREG
    }

    /// Returns whether the two versions are the same to git. It compares stamps if either text is
    /// missing.
    pub(crate) fn matches(&self, other: &FileVersion) -> bool {
        let same_content = match (&self.text, &other.text) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.stamp == other.stamp,
        };
        same_content && self.mode == other.mode && self.target == other.target
    }

    /// Parses the version as a configuration. Returns `None` if it is a link, is too large, or is
    /// not valid.
    pub(crate) fn config(&self) -> Option<Config<'_>> {
        if !self.is_file() {
            return None;
        }
        Config::parse(self.text.as_deref()?)
    }

    /// Returns the version's settings, which are empty if it is not a valid configuration.
    pub(crate) fn settings(&self) -> Settings {
        self.config()
            .map(|config| config.settings())
            .unwrap_or_default()
    }
}
