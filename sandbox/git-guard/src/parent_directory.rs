//! Telling the user about work that was meant for a directory beside the project, which is not shared.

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

use super::tree::FileTree;
use crate::plan::SandboxPlan;
use crate::plan::layout::MountSource;

/// The entries of the directory that are looked at.
const MAX_ENTRIES: usize = 4096;

/// What the directory that holds the project is inside.
pub(super) enum ParentDirectory {
    /// It is the host's own.
    Shared,
    /// It only leads to the project, and a write there fails.
    ReadOnly { directory: PathBuf, is_mentioned: bool },
    /// It is the home or a temporary directory, which must stay writable.
    Private { directory: PathBuf, kept_in: Option<PathBuf>, inside: Option<OwnedFd>, known: HashSet<OsString> },
}

impl ParentDirectory {
    pub(super) fn new(plan: &SandboxPlan, root: &Path) -> ParentDirectory {
        let directory = root.parent().unwrap_or(root).to_owned();
        let kept_in = match plan.layout.covering_mount(&directory) {
            _ if plan.layout.is_visible(&directory) => return ParentDirectory::Shared,
            Some((top, MountSource::Host { path, .. })) => directory.strip_prefix(top).ok().map(|rest| path.join(rest)),
            Some((_, MountSource::Tmpfs { writable: true })) => None,
            _ => {
                // The kernel tells only the command that its write has failed.
                let mentions = |word: &OsString| {
                    let word = String::from_utf8_lossy(word.as_bytes()).replace(&*root.to_string_lossy(), "");
                    word.contains("../")
                        || word.contains("cd ..")
                        || word.contains(&format!("{}/", directory.display()))
                };
                return ParentDirectory::ReadOnly {
                    is_mentioned: plan.command.iter().skip(1).any(mentions),
                    directory,
                };
            }
        };
        ParentDirectory::Private { directory, kept_in, inside: None, known: HashSet::new() }
    }

    /// Notes what is there before the command starts. `root` is the sandbox's.
    pub(super) fn record_entries(&mut self, root: BorrowedFd<'_>) {
        if let ParentDirectory::Private { directory, inside, known, .. } = self {
            let (flags, within) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS);
            *inside = rustix::fs::openat2(root, &*directory, flags, Mode::empty(), within).ok();
            known.extend(inside.iter().flat_map(entries).map(|entry| entry.file_name()));
        }
    }

    /// The lines for the summary at exit. A repository that would go with the sandbox is first copied into `saved`.
    pub(super) fn summary(&self, has_failed: bool, saved: &Path, limits: &Limits) -> String {
        match self {
            ParentDirectory::ReadOnly { directory, is_mentioned: true } if has_failed => format!(
                "weir: {} is read-only inside, as only the project is shared. To write beside the project, make a \
                 directory there and add --rw DIRECTORY\n",
                Escaped(&directory.to_string_lossy())
            ),
            ParentDirectory::Private { directory, kept_in, inside, known } => {
                let is_new_repository = |entry: &fs::DirEntry| {
                    let name = entry.file_name();
                    let is_new = !known.contains(&name) && !name.as_bytes().starts_with(b".");
                    is_new
                        && entry.file_type().is_ok_and(|kind| kind.is_dir())
                        && entry.path().join(".git").symlink_metadata().is_ok()
                };
                let describe = |entry: fs::DirEntry| {
                    let fate = match kept_in {
                        Some(home) => format!("is kept in {}", home.join(entry.file_name()).display()),
                        None => {
                            let copy = saved.join(entry.file_name());
                            let tree =
                                FileTree::list(&entry.path(), limits.size(REVIEW_ENTRIES), limits.get(SCRATCH_BYTES));
                            match tree.and_then(|tree| tree.copy_to(&copy)) {
                                Ok(()) => format!("is kept in {}", copy.display()),
                                Err(error) => format!("could not be kept ({error})"),
                            }
                        }
                    };
                    format!(
                        "weir: {} was made in a directory of the sandbox's own, and {}. To work beside the project, make \
                         the directory first and add --rw DIRECTORY\n",
                        Escaped(&directory.join(entry.file_name()).to_string_lossy()),
                        Escaped(&fate)
                    )
                };
                inside.iter().flat_map(entries).filter(is_new_repository).take(8).map(describe).collect()
            }
            _ => String::new(),
        }
    }
}

fn entries(directory: &OwnedFd) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(format!("/proc/self/fd/{}", directory.as_raw_fd())).into_iter().flatten().flatten().take(MAX_ENTRIES)
}
