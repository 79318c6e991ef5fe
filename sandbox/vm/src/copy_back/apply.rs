//! The last phase of copying a guest's changes back to the host, which puts the checked changes in
//! place. Each change is one step.
//!
//! The steps are ordered so that the host's files and repositories are usable after every one of
//! them. Each step also checks its own path again, because the host may have changed since the
//! check phase.
//!
//! The manifest records the host's files as they were when they were copied into the guest, and is
//! updated as each step is applied.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode};
use rustix::io::Errno;

use super::attempt::Phase;
use super::host_files::{self, Location, OWNER_BITS, OWNER_READ_WRITE, set_directory_mode};
use super::report::Conflict;
use super::staging::StagedFile;
use super::transaction::Transaction;
use super::version::GuestVersion;
use crate::tree::{EntryMetadata, FileKind, sparse, with_path};

/// The order in which changes are applied. Within a git directory it is git's own order: nothing is
/// referred to before it exists.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ApplyOrder {
    Directory,
    GitObject,
    /// A pack's index, which is what makes git see the pack.
    GitPackIndex,
    /// A commit graph or a multi-pack index, which refers to other objects.
    GitObjectSummary,
    NewGitFile,
    ReplacedGitFile,
    /// A loose ref hides a packed one, so with this after the loose refs, each ref always has its
    /// old value or its new one.
    GitPackedRefs,
    NewFile,
    ReplacedFile,
    Removal,
    /// An entry that replaces one of another type.
    AfterRemovals,
    GitObjectRemoval,
}

/// The work that is left to do on directories once their contents are in place.
#[derive(Default)]
struct TouchedDirectories {
    /// The final modes that would have kept the owner from changing the contents.
    deferred_modes: BTreeMap<PathBuf, u32>,
    unsynced: BTreeSet<PathBuf>,
}

impl Transaction<'_> {
    /// Applies every pending change, and syncs the directories that it touched.
    pub(super) fn apply(&mut self) -> io::Result<()> {
        let mut directories = TouchedDirectories::default();
        let applied = self.apply_in_order(&mut directories);

        // The modes are set even after an error, so that no read-only directory is left writable.
        for (path, mode) in directories.deferred_modes.into_iter().rev() {
            if let Err(error) = set_directory_mode(&path, mode) {
                self.report
                    .add(path, Conflict::Io(error), self.attempt.limits);
            }
        }
        applied?;

        (self.attempt.checkpoint)(Phase::Apply)?;
        host_files::sync_all(&Vec::from_iter(directories.unsynced))
    }

    fn apply_in_order(&mut self, directories: &mut TouchedDirectories) -> io::Result<()> {
        let mut groups: BTreeMap<ApplyOrder, Vec<PathBuf>> = BTreeMap::new();
        for (path, version) in &self.changes {
            groups
                .entry(self.apply_order(path, version))
                .or_default()
                .push(path.clone());
        }

        for (order, mut paths) in groups {
            if order == ApplyOrder::GitObjectRemoval {
                self.keep_objects_in_use(&mut paths)?;
            }
            // A directory's contents are removed before the directory.
            if matches!(order, ApplyOrder::Removal | ApplyOrder::GitObjectRemoval) {
                paths.reverse();
            }
            for path in &paths {
                self.apply_step(path, directories)?;
            }
        }
        Ok(())
    }

    fn apply_order(&self, path: &Path, version: &GuestVersion) -> ApplyOrder {
        let git_dir = self.git_dirs.innermost(path);
        let is_under =
            |name: &str| git_dir.is_some_and(|git_dir| path.starts_with(git_dir.join(name)));
        let is_object = is_under("objects");

        if version.is_absent() {
            let repository_stays =
                || git_dir.is_some_and(|git_dir| !self.removes_repository(git_dir));
            return if is_object && repository_stays() {
                ApplyOrder::GitObjectRemoval
            } else {
                ApplyOrder::Removal
            };
        }
        if self.after_removals.contains(path) {
            return ApplyOrder::AfterRemovals;
        }
        if version.is_directory() {
            return ApplyOrder::Directory;
        }

        let is_new = !self.manifest.entries.contains_key(path);
        if git_dir.is_none() {
            if is_new {
                ApplyOrder::NewFile
            } else {
                ApplyOrder::ReplacedFile
            }
        } else if is_object && (is_under("objects/info") || path.ends_with("multi-pack-index")) {
            ApplyOrder::GitObjectSummary
        } else if is_object && path.extension() == Some("idx".as_ref()) {
            ApplyOrder::GitPackIndex
        } else if is_object {
            ApplyOrder::GitObject
        } else if path.ends_with("packed-refs") {
            ApplyOrder::GitPackedRefs
        } else if is_new {
            ApplyOrder::NewGitFile
        } else {
            ApplyOrder::ReplacedGitFile
        }
    }

    /// Applies the change at `path`. A conflict rejects the change, and only a transient error
    /// stops the transaction.
    fn apply_step(&mut self, path: &Path, directories: &mut TouchedDirectories) -> io::Result<()> {
        (self.attempt.checkpoint)(Phase::Apply)?;
        // The change is gone if an earlier step abandoned its repository.
        let Some(version) = self.changes.get(path).cloned() else {
            return Ok(());
        };
        let conflict = match self.apply_change(path, &version, directories) {
            Ok(()) => return Ok(()),
            Err(Conflict::Io(error)) if host_files::is_transient(&error) => {
                return Err(with_path(path)(error));
            }
            Err(conflict) => conflict,
        };

        let is_leftover_directory = version.is_absent() && matches!(conflict, Conflict::NotEmpty);
        if self.git_dirs.innermost(path).is_none() {
            self.reject(path, conflict);
        } else if !is_leftover_directory {
            // The later steps in the repository depend on this one.
            self.abandon_repository(path, conflict)?;
        }
        Ok(())
    }

    fn apply_change(
        &mut self,
        path: &Path,
        version: &GuestVersion,
        directories: &mut TouchedDirectories,
    ) -> Result<(), Conflict> {
        let location = self.locate(path)?;
        let mut current = location.metadata()?;
        let is_already_gone = version.is_absent() && current.is_none();
        if !is_already_gone && !self.manifest.matches(path, current) {
            return Err(Conflict::ChangedOnHost);
        }

        // Changing the mode of a tree's root directory does not touch its parent, which is outside
        // the tree.
        let is_root_directory = self.manifest.is_root(path) && version.is_directory();
        if !is_root_directory && let Some(parent) = path.parent() {
            directories.prepare_for_change(parent, &location.directory)?;
        }

        if let Some(existing) = current {
            self.back_up(&location, path, existing)?;
            // A rename replaces a file or a link atomically. Anything else must be removed first.
            if version.is_absent() || existing.is_directory() != version.is_directory() {
                remove_entry(&location, existing)?;
                directories.deferred_modes.remove(path);
                self.manifest.update(path, None);
                current = None;
                // The attempt may stop between the removal and the creation, so that is a
                // checkpoint too.
                if !version.is_absent() {
                    (self.attempt.checkpoint)(Phase::Apply)?;
                }
            }
        }

        match version {
            GuestVersion::Absent => {}
            GuestVersion::Directory { mode } => {
                if current.is_none() {
                    rustix::fs::mkdirat(&location.directory, location.name, Mode::RWXU)
                        .map_err(io::Error::from)?;
                    location.set_owner_of(&location.directory, location.name)?;
                }
                directories.set_mode(path, *mode)?;
            }
            GuestVersion::File { staged, mode } => self.install_file(staged, *mode, &location)?,
            GuestVersion::Link { target } => self.install_link(path, target, &location)?,
        }

        let installed = location.metadata()?;
        self.manifest
            .update(path, if version.is_absent() { None } else { installed });
        Ok(())
    }

    fn install_file(
        &self,
        staged: &StagedFile,
        mode: u32,
        location: &Location<'_>,
    ) -> io::Result<()> {
        let rename_into_place = |directory: &OwnedFd, name: &str, file: &File| {
            location.set_owner_of(directory, name.as_ref())?;
            // The copy is still good on a file system that does not store modes.
            let _ = rustix::fs::fchmod(file, Mode::from_raw_mode(mode));
            location.replace_with(directory, name)
        };

        let file = staged.open()?;
        match rename_into_place(staged.directory(), &staged.name, &file) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => self
                .with_temporary_sibling(location, |name| {
                    let copy = host_files::create_private_file(&location.directory, name)?;
                    sparse::copy(&file, &copy)?;
                    copy.sync_all()?;
                    rename_into_place(&location.directory, name, &copy)
                }),
            renamed => renamed,
        }
    }

    fn install_link(
        &mut self,
        path: &Path,
        target: &OsStr,
        location: &Location<'_>,
    ) -> io::Result<()> {
        let create_and_rename = |directory: &OwnedFd, name: &str| {
            rustix::fs::symlinkat(target, directory, name)?;
            location.set_owner_of(directory, name.as_ref())?;
            location.replace_with(directory, name)
        };

        let tree_root = self.manifest.tree_of(path).map_or(path, |tree| &tree.root);
        let staged = self.staging.reserve_name(tree_root)?;
        match create_and_rename(staged.directory(), &staged.name) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => self
                .with_temporary_sibling(location, |name| {
                    create_and_rename(&location.directory, name)
                }),
            renamed => renamed,
        }
    }

    /// Calls `install` with a free name in the location's own directory, for a location on another
    /// mount than the staging directory.
    fn with_temporary_sibling(
        &self,
        location: &Location<'_>,
        install: impl FnOnce(&str) -> io::Result<()>,
    ) -> io::Result<()> {
        let name = format!(".weir-draft-{}", self.attempt.run_id);
        let remove_temporary = || {
            let _ = rustix::fs::unlinkat(&location.directory, &name, AtFlags::empty());
        };
        remove_temporary();
        install(&name).inspect_err(|_| remove_temporary())
    }

    /// Copies the host's file or link at `path` to the backup directory, if the attempt has one.
    fn back_up(
        &self,
        location: &Location<'_>,
        path: &Path,
        existing: EntryMetadata,
    ) -> io::Result<()> {
        let Some(backup_dir) = &self.attempt.backup_dir else {
            return Ok(());
        };
        if existing.is_directory() {
            return Ok(());
        }
        let backup = host_files::mirror_under(backup_dir, path);
        host_files::create_private_directories(backup.parent().unwrap_or(backup_dir))?;
        // An earlier attempt may have stopped halfway through this backup.
        let _ = fs::remove_file(&backup);
        if existing.kind == FileKind::Link {
            return symlink(fs::read_link(path)?, &backup);
        }

        // A hard link would be cheaper, but would make the file look changed to the next attempt if
        // this one stopped here.
        let copy = File::create_new(&backup)?;
        sparse::copy(
            &host_files::open_file_at(&location.directory, location.name)?,
            &copy,
        )?;
        // The backup is still good on a file system that does not store modes.
        let _ = rustix::fs::chmodat(
            CWD,
            &backup,
            Mode::from_raw_mode(existing.mode | OWNER_READ_WRITE),
            AtFlags::empty(),
        );
        copy.sync_all()
    }
}

impl TouchedDirectories {
    /// Notes that the directory's entries are about to change. If it is read-only, it is made
    /// writable until the end, as the guest must have made it.
    fn prepare_for_change(&mut self, path: &Path, handle: &OwnedFd) -> io::Result<()> {
        let stat = rustix::fs::fstat(handle)?;
        if stat.st_mode & OWNER_BITS != OWNER_BITS
            && stat.st_uid == rustix::process::geteuid().as_raw()
        {
            set_directory_mode(path, stat.st_mode | OWNER_BITS)?;
            self.deferred_modes
                .entry(path.into())
                .or_insert(stat.st_mode);
        }
        self.unsynced.insert(path.into());
        Ok(())
    }

    /// Sets a directory's mode, but leaves its owner full access until the end.
    fn set_mode(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        set_directory_mode(path, mode | OWNER_BITS)?;
        if mode & OWNER_BITS != OWNER_BITS {
            self.deferred_modes.insert(path.into(), mode);
        }
        Ok(())
    }
}

fn remove_entry(location: &Location<'_>, existing: EntryMetadata) -> Result<(), Conflict> {
    let flags = if existing.is_directory() {
        AtFlags::REMOVEDIR
    } else {
        AtFlags::empty()
    };
    match rustix::fs::unlinkat(&location.directory, location.name, flags) {
        Ok(()) => Ok(()),
        Err(Errno::NOTEMPTY) => Err(Conflict::NotEmpty),
        Err(errno) => Err(Conflict::Io(errno.into())),
    }
}
