//! The second phase of copying a guest's changes back to the host, which compares each staged
//! change with the host as it is now.
//!
//! The manifest records the host's files as they were when they were copied into the guest. A path
//! may be changed only while it is still as the manifest records it. If the host already has the
//! guest's version, that is no conflict.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::attempt::Phase;
use super::host_files::Location;
use super::report::Conflict;
use super::transaction::{RejectedChange, Transaction};
use super::version::GuestVersion;
use crate::tree::{self, EntryMetadata, FileKind, join_relative, sparse};

/// What to do with a change that has no conflict.
#[derive(PartialEq)]
enum Disposition {
    Apply,
    /// The change replaces an entry of another type, which must be removed first.
    ApplyAfterRemovals,
    /// The host already has the guest's version, with this metadata.
    AlreadyApplied(Option<EntryMetadata>),
}

/// The paths of the manifest's directories, by inode number.
type DirectoriesByInode = HashMap<u64, PathBuf>;

impl Transaction<'_> {
    /// Leaves in `changes` only those that can be applied. A directory is evaluated before its
    /// contents.
    pub(super) fn check(&mut self) {
        let directories = self
            .manifest
            .entries
            .iter()
            .filter(|(_, metadata)| metadata.is_directory());
        let by_inode: DirectoriesByInode = directories
            .map(|(path, metadata)| (metadata.inode, path.clone()))
            .collect();
        // These are the directories that the changes will create. Nothing inside them can conflict
        // with the host.
        let mut new_directories = BTreeSet::new();

        for (path, version) in self.changes.clone() {
            if self.attempt.is_resumed {
                self.forget_if_half_replaced(&path, &version);
            }
            let parent = path.parent().unwrap_or(&path);
            let disposition = if path.as_os_str().len() >= libc::PATH_MAX as usize {
                Err(Conflict::Io(Errno::NAMETOOLONG.into()))
            } else if !new_directories.contains(parent) {
                self.evaluate(&path, &version, &by_inode)
            } else if version.is_absent() {
                Ok(Disposition::AlreadyApplied(None))
            } else if self.after_removals.contains(parent) {
                Ok(Disposition::ApplyAfterRemovals)
            } else {
                Ok(Disposition::Apply)
            };

            match disposition {
                Err(conflict) => self.reject(&path, conflict),
                Ok(Disposition::AlreadyApplied(current)) => {
                    self.record_already_applied(path, &version, current)
                }
                Ok(disposition) => {
                    if disposition == Disposition::ApplyAfterRemovals {
                        self.after_removals.insert(path.clone());
                    }
                    if version.is_directory() && !self.manifest.has_directory(&path) {
                        new_directories.insert(path);
                    }
                }
            }
        }
    }

    /// Saves the guest's version of each rejected change, and adds the change to the report.
    pub(super) fn save_rejected(&mut self) -> io::Result<()> {
        for RejectedChange {
            path,
            version,
            conflict,
        } in std::mem::take(&mut self.rejected)
        {
            (self.attempt.checkpoint)(Phase::Check)?;
            // Tools such as husky rewrite the same hooks on every run, which is not worth
            // reporting.
            if matches!(conflict, Conflict::ReadOnly | Conflict::CouldRunProgram)
                && self.is_on_host(&path, &version)
            {
                continue;
            }
            self.conflict_store.save(&path, &version, &self.git_dirs)?;
            self.report.add(path, conflict, self.attempt.limits);
        }
        self.conflict_store.sync()
    }

    /// Accounts for an earlier attempt that stopped between removing a file and creating a
    /// directory in its place, or the reverse.
    fn forget_if_half_replaced(&mut self, path: &Path, version: &GuestVersion) {
        let changes_type = self
            .manifest
            .entries
            .get(path)
            .is_some_and(|recorded| recorded.is_directory() != version.is_directory());
        if changes_type && EntryMetadata::read(path).is_none() {
            self.manifest.update(path, None);
        }
    }

    /// Decides what to do with a change whose parent directory should already exist on the host.
    fn evaluate(
        &self,
        path: &Path,
        version: &GuestVersion,
        by_inode: &DirectoriesByInode,
    ) -> Result<Disposition, Conflict> {
        let location = match self.locate(path) {
            // The host has removed the parent directory, and with it this entry.
            Err(Conflict::ChangedOnHost)
                if version.is_absent() && EntryMetadata::read(path).is_none() =>
            {
                return Ok(Disposition::AlreadyApplied(None));
            }
            located => located?,
        };
        let current = location.metadata()?;

        if !self.manifest.matches(path, current) {
            if is_alias_of_known_directory(current, by_inode)
                || !host_has_version(&location, path, current, version)?
            {
                return Err(Conflict::ChangedOnHost);
            }
            return Ok(Disposition::AlreadyApplied(current));
        }

        let host_has_directory = current.is_some_and(EntryMetadata::is_directory);
        let disposition = match version {
            GuestVersion::Absent if current.is_none() => {
                return Ok(Disposition::AlreadyApplied(None));
            }
            // Only the directory's mode is changing. If the host has changed the mode too, the
            // host's stays.
            GuestVersion::Directory { .. } if host_has_directory => {
                let is_mode_unchanged = self.manifest.entries.get(path).copied() == current;
                return Ok(if is_mode_unchanged {
                    Disposition::Apply
                } else {
                    Disposition::AlreadyApplied(current)
                });
            }
            GuestVersion::Directory { .. } if current.is_some() => Disposition::ApplyAfterRemovals,
            GuestVersion::File { .. } | GuestVersion::Link { .. } if host_has_directory => {
                self.check_will_be_empty(path)?;
                Disposition::ApplyAfterRemovals
            }
            _ => Disposition::Apply,
        };
        location.check_writable()?;
        Ok(disposition)
    }

    fn record_already_applied(
        &mut self,
        path: PathBuf,
        version: &GuestVersion,
        current: Option<EntryMetadata>,
    ) {
        // An earlier attempt may have created the directory without getting as far as its mode, so
        // that change is kept.
        let may_lack_mode = version.is_directory() && self.attempt.is_resumed;
        if !may_lack_mode {
            self.changes.remove(&path);
        }

        if version.is_directory() || self.attempt.is_resumed {
            self.manifest.update(&path, current);
        } else if current.is_none() && self.manifest.has_non_directory(&path) {
            self.removed_by_both.insert(path);
        }
    }

    /// Returns whether the host has exactly this version at `path`.
    fn is_on_host(&self, path: &Path, version: &GuestVersion) -> bool {
        let Ok(location) = self.locate(path) else {
            return false;
        };
        host_has_version(&location, path, EntryMetadata::read(path), version).unwrap_or(false)
    }

    /// Fails unless the guest's removals will leave `directory` empty.
    fn check_will_be_empty(&self, directory: &Path) -> Result<(), Conflict> {
        // The first entry of the listing is the directory itself.
        for (relative_path, current) in tree::scan(directory, |_| true, self.attempt.limits)?
            .into_iter()
            .skip(1)
        {
            let path = join_relative(directory, &relative_path);
            let is_removed = self.changes.get(&path).is_some_and(GuestVersion::is_absent);
            if !is_removed || !self.manifest.matches(&path, Some(current)) {
                return Err(Conflict::NotEmpty);
            }
        }
        Ok(())
    }
}

/// Returns whether `current` is a directory that the manifest knows under another name, as on a
/// file system that ignores case.
///
/// The guest must not be able to adopt such a directory, because the rules for its real name would
/// then not apply.
fn is_alias_of_known_directory(
    current: Option<EntryMetadata>,
    by_inode: &DirectoriesByInode,
) -> bool {
    match current {
        Some(directory) if directory.is_directory() => by_inode
            .get(&directory.inode)
            .is_some_and(|known_path| EntryMetadata::read(known_path) == current),
        _ => false,
    }
}

/// Returns whether the host's entry at `path`, whose metadata is `current`, has the same content as
/// the guest's version.
fn host_has_version(
    location: &Location<'_>,
    path: &Path,
    current: Option<EntryMetadata>,
    version: &GuestVersion,
) -> io::Result<bool> {
    let Some(current) = current else {
        return Ok(version.is_absent());
    };
    match (version, current.kind) {
        (GuestVersion::Directory { .. }, FileKind::Directory) => Ok(true),
        (GuestVersion::Link { target }, FileKind::Link) => {
            let host_target =
                rustix::fs::readlinkat(&location.directory, location.name, Vec::new())?;
            Ok(host_target.as_bytes() == target.as_encoded_bytes())
        }
        (GuestVersion::File { staged, mode }, FileKind::File) => {
            // Only the executable bit is compared, because the rest of the mode depends on each
            // side's umask.
            let is_equally_executable = current.mode & libc::S_IXUSR == mode & libc::S_IXUSR;
            let Ok(host_file) = tree::open_regular_file(path) else {
                return Ok(false);
            };
            Ok(is_equally_executable && sparse::are_equal(&staged.open()?, &host_file)?)
        }
        _ => Ok(false),
    }
}
