//! This module tells the user about work that the command tried to put next to the project.
//!
//! The project's parent directory is usually not shared, so `git clone URL ../x` either fails or
//! writes to a directory that only the sandbox has.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use weir_limits::Limits;
use weir_limits::sandbox::{REVIEW_ENTRIES, SCRATCH_BYTES};
use weir_text::Escaped;

use crate::mounts::{DirectoryBacking, SandboxMounts};
use crate::tree::FileTree;

/// The number of the directory's entries that are examined.
const MAX_ENTRIES: usize = 4096;
/// The number of new repositories that are saved and reported.
const MAX_REPOSITORIES: usize = 8;

/// The project's parent directory, as the sandbox sees it.
pub(crate) enum ParentDirectory {
    /// It is the host's own directory, so there is nothing to report.
    Shared,
    /// It exists only to contain the project, and a write there fails.
    ReadOnly {
        path: PathBuf,
        /// Whether the command line seems to refer to the directory.
        is_mentioned: bool,
    },
    /// It is the home or a temporary directory, which must stay writable.
    Private(PrivateDirectory),
}

/// A parent directory that the sandbox can write to, but that the host does not see at the same
/// path.
pub(crate) struct PrivateDirectory {
    path: PathBuf,
    /// Where the host stores it, or `None` if it is in memory.
    stored_in: Option<PathBuf>,
    /// The open directory, which keeps an in-memory one alive after the sandbox has ended.
    handle: Option<OwnedFd>,
    /// The entries that it had before the command started.
    initial_entries: HashSet<OsString>,
}

impl ParentDirectory {
    /// Looks up the parent of `project_root` in the sandbox's mounts.
    pub(crate) fn new(
        mounts: &dyn SandboxMounts,
        project_root: &Path,
        command: &[OsString],
    ) -> ParentDirectory {
        let path = project_root.parent().unwrap_or(project_root).to_owned();
        let stored_in = match mounts.backing(&path) {
            DirectoryBacking::Shared => return ParentDirectory::Shared,
            DirectoryBacking::Stored(host_path) => Some(host_path),
            DirectoryBacking::Memory => None,
            DirectoryBacking::ReadOnly => {
                // Only the command learns that its write has failed, so we guess from its
                // arguments.
                let mentions = |word: &OsString| {
                    let word = String::from_utf8_lossy(word.as_bytes())
                        .replace(&*project_root.to_string_lossy(), "");
                    word.contains("../")
                        || word.contains("cd ..")
                        || word.contains(&format!("{}/", path.display()))
                };
                return ParentDirectory::ReadOnly {
                    is_mentioned: command.iter().skip(1).any(mentions),
                    path,
                };
            }
        };
        ParentDirectory::Private(PrivateDirectory {
            path,
            stored_in,
            handle: None,
            initial_entries: HashSet::new(),
        })
    }

    /// Records what a private directory contains before the command starts.
    pub(crate) fn record_entries(&mut self, sandbox_root: BorrowedFd<'_>) {
        let ParentDirectory::Private(private) = self else {
            return;
        };
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        private.handle =
            rustix::fs::openat2(sandbox_root, &private.path, flags, Mode::empty(), resolve).ok();
        private.initial_entries = private.entries().map(|entry| entry.file_name()).collect();
    }

    /// Returns the lines for the report at exit. A new repository that would vanish with the
    /// sandbox is first copied into `saved_dir`.
    pub(crate) fn summary(&self, has_failed: bool, saved_dir: &Path, limits: &Limits) -> String {
        match self {
            ParentDirectory::ReadOnly {
                path,
                is_mentioned: true,
            } if has_failed => format!(
                "weir: {} is read-only inside, as only the project is shared. \
                 To write beside the project, make a directory there and add \
                 --rw DIRECTORY\n",
                Escaped(&path.to_string_lossy())
            ),
            ParentDirectory::Private(private) => {
                let repositories = private
                    .entries()
                    .filter(|entry| private.is_new_repository(entry));
                repositories
                    .take(MAX_REPOSITORIES)
                    .map(|entry| private.save(&entry, saved_dir, limits))
                    .collect()
            }
            _ => String::new(),
        }
    }
}

impl PrivateDirectory {
    fn entries(&self) -> impl Iterator<Item = fs::DirEntry> + use<> {
        let listing = self
            .handle
            .as_ref()
            .and_then(|fd| fs::read_dir(format!("/proc/self/fd/{}", fd.as_raw_fd())).ok());
        listing.into_iter().flatten().flatten().take(MAX_ENTRIES)
    }

    fn is_new_repository(&self, entry: &fs::DirEntry) -> bool {
        let name = entry.file_name();
        !self.initial_entries.contains(&name)
            && !name.as_bytes().starts_with(b".")
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && entry.path().join(".git").symlink_metadata().is_ok()
    }

    /// Makes sure that the repository at `entry` outlives the sandbox, and returns the line that
    /// says where it is.
    fn save(&self, entry: &fs::DirEntry, saved_dir: &Path, limits: &Limits) -> String {
        let name = entry.file_name();
        let outcome = match &self.stored_in {
            Some(host_path) => format!("is kept in {}", host_path.join(&name).display()),
            None => {
                let copy = saved_dir.join(&name);
                let tree = FileTree::list(
                    &entry.path(),
                    limits.size(REVIEW_ENTRIES),
                    limits.get(SCRATCH_BYTES),
                );
                match tree.and_then(|tree| tree.copy_to(&copy)) {
                    Ok(()) => format!("is kept in {}", copy.display()),
                    Err(error) => format!("could not be kept ({error})"),
                }
            }
        };
        format!(
            "weir: {} was made in a directory of the sandbox's own, and {}. \
             To work beside the project, make the directory first and add \
             --rw DIRECTORY\n",
            Escaped(&self.path.join(&name).to_string_lossy()),
            Escaped(&outcome)
        )
    }
}
