//! Putting the checked changes in place, in an order that leaves files and repositories usable after every step.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::check::{Location, is_unchanged};
use super::stage::{StagedFile, create_in, sync_all};
use super::{Conflict, GuestVersion, Phase, Transaction, with_path};
use crate::tree::{self, EntryMetadata, FileKind, sparse};

/// The order of the steps. Within a git directory it is git's own: nothing is named before it exists.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ApplyOrder {
    Directory,
    Object,
    /// What makes git see a pack.
    PackIndex,
    /// A commit graph, or an index of several packs.
    ObjectSummary,
    NewGitFile,
    ReplacedGitFile,
    /// A loose ref hides a packed one, so each ref has its old value or its new one throughout.
    PackedRefs,
    NewFile,
    ReplacedFile,
    Removal,
    /// What takes the place of something of another kind.
    AfterRemovals,
    ObjectRemoval,
}

/// What is left to do to directories once their contents are in place.
#[derive(Default)]
struct TouchedDirectories {
    /// The final modes that would have kept the owner out.
    deferred_modes: BTreeMap<PathBuf, u32>,
    changed: BTreeSet<PathBuf>,
}

impl Transaction<'_> {
    pub(super) fn apply(&mut self) -> io::Result<()> {
        let mut steps: BTreeMap<ApplyOrder, Vec<PathBuf>> = BTreeMap::new();
        for (path, version) in &self.changes {
            steps.entry(self.apply_order(path, version)).or_default().push(path.clone());
        }
        let mut directories = TouchedDirectories::default();
        let applied = steps.into_iter().try_for_each(|(order, mut paths)| {
            if order == ApplyOrder::ObjectRemoval {
                self.keep_objects_in_use(&mut paths)?;
            }
            if matches!(order, ApplyOrder::Removal | ApplyOrder::ObjectRemoval) {
                paths.reverse();
            }
            paths.iter().try_for_each(|path| self.apply_step(path, &mut directories))
        });
        for (path, mode) in directories.deferred_modes.into_iter().rev() {
            if let Err(error) = set_directory_mode(&path, mode) {
                self.conflicts.add(path, Conflict::Io(error), self.attempt.limits);
            }
        }
        applied?;
        (self.attempt.checkpoint)(Phase::Apply)?;
        sync_all(&Vec::from_iter(directories.changed))
    }

    fn apply_order(&self, path: &Path, version: &GuestVersion) -> ApplyOrder {
        let is_new = !self.manifest.known.contains_key(path);
        let in_git = self.git_dirs.innermost(path);
        let objects = in_git.map(|git| git.join("objects")).filter(|objects| path.starts_with(objects));
        let is_summary = path.ends_with("multi-pack-index")
            || objects.as_ref().is_some_and(|objects| path.starts_with(objects.join("info")));
        match version {
            GuestVersion::Absent if objects.is_some() && in_git.is_some_and(|git| !self.removes_repository(git)) => {
                ApplyOrder::ObjectRemoval
            }
            GuestVersion::Absent => ApplyOrder::Removal,
            _ if self.blocked.contains(path) => ApplyOrder::AfterRemovals,
            GuestVersion::Directory { .. } => ApplyOrder::Directory,
            _ if objects.is_some() && is_summary => ApplyOrder::ObjectSummary,
            _ if objects.is_some() && path.extension() == Some("idx".as_ref()) => ApplyOrder::PackIndex,
            _ if objects.is_some() => ApplyOrder::Object,
            _ if in_git.is_some() && path.ends_with("packed-refs") => ApplyOrder::PackedRefs,
            _ if in_git.is_some() && is_new => ApplyOrder::NewGitFile,
            _ if in_git.is_some() => ApplyOrder::ReplacedGitFile,
            _ if is_new => ApplyOrder::NewFile,
            _ => ApplyOrder::ReplacedFile,
        }
    }

    fn apply_step(&mut self, path: &Path, directories: &mut TouchedDirectories) -> io::Result<()> {
        (self.attempt.checkpoint)(Phase::Apply)?;
        let Some(version) = self.changes.get(path).cloned() else { return Ok(()) };
        let conflict = match self.apply_change(path, &version, directories) {
            Ok(()) => return Ok(()),
            Err(Conflict::Io(error)) if is_disk_failure(&error) => return Err(with_path(path)(error)),
            Err(conflict) => conflict,
        };
        if self.git_dirs.innermost(path).is_none() {
            self.reject(path, conflict);
        } else if !matches!((&version, &conflict), (GuestVersion::Absent, Conflict::NotEmpty)) {
            // The later steps in the repository count on this one.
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
        let mut current = EntryMetadata::read_at(&location.directory, location.name)?;
        let (is_absent, is_directory) =
            (matches!(version, GuestVersion::Absent), matches!(version, GuestVersion::Directory { .. }));
        let is_gone_already = is_absent && current.is_none();
        if !is_gone_already && !is_unchanged(self.manifest.known.get(path).copied(), current) {
            return Err(Conflict::ChangedOnHost);
        }
        if let Some(parent) = path.parent().filter(|_| !self.manifest.is_root(path) || !is_directory) {
            directories.make_writable(parent, &location)?;
        }
        if let Some(old) = current {
            self.back_up_replaced(&location, path, old)?;
            if is_absent || old.is_directory() != is_directory {
                remove(&location, old)?;
                directories.deferred_modes.remove(path);
                self.manifest.known.remove(path);
                current = None;
                if !is_absent {
                    (self.attempt.checkpoint)(Phase::Apply)?;
                }
            }
        }
        match version {
            GuestVersion::Absent => {}
            GuestVersion::Directory { mode } => {
                if current.is_none() {
                    rustix::fs::mkdirat(&location.directory, location.name, Mode::RWXU).map_err(io::Error::from)?;
                    set_owner(&location.directory, location.name, &location)?;
                }
                set_directory_mode(path, mode | 0o700)?;
                if mode & 0o700 != 0o700 {
                    directories.deferred_modes.insert(path.into(), *mode);
                }
            }
            GuestVersion::File { staged, mode } => self.put_file(staged, *mode, &location)?,
            GuestVersion::Link { target } => self.put_link(path, target, &location)?,
        }
        match EntryMetadata::read_at(&location.directory, location.name)? {
            Some(new) if !is_absent => self.manifest.known.insert(path.into(), new),
            _ => self.manifest.known.remove(path),
        };
        Ok(())
    }

    fn put_file(&self, staged: &StagedFile, mode: u32, location: &Location<'_>) -> io::Result<()> {
        let publish = |directory: &OwnedFd, name: &str, file: &File| {
            set_owner(directory, name.as_ref(), location)?;
            // A file system that keeps no modes still takes the bytes.
            let _ = rustix::fs::fchmod(file, Mode::from_raw_mode(mode));
            io::Result::Ok(rustix::fs::renameat(directory, name, &location.directory, location.name)?)
        };
        let file = staged.open()?;
        match publish(staged.directory(), &staged.name, &file) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                self.with_sibling_temp_name(location, |draft| {
                    let copy = create_in(&location.directory, draft.as_ref())?;
                    sparse::copy(&file, &copy)?;
                    copy.sync_all()?;
                    publish(&location.directory, draft, &copy)
                })
            }
            published => published,
        }
    }

    fn put_link(&mut self, path: &Path, target: &OsStr, location: &Location<'_>) -> io::Result<()> {
        let publish = |directory: &OwnedFd, name: &str| {
            rustix::fs::symlinkat(target, directory, name)?;
            set_owner(directory, name.as_ref(), location)?;
            io::Result::Ok(rustix::fs::renameat(directory, name, &location.directory, location.name)?)
        };
        let staged = self.staging.reserve(self.manifest.tree_of(path).map_or(path, |tree| &tree.root))?;
        match publish(staged.directory(), &staged.name) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                self.with_sibling_temp_name(location, |draft| publish(&location.directory, draft))
            }
            published => published,
        }
    }

    /// Lends `work` a temporary name in the place's own directory, for a place on another mount than the staged file.
    fn with_sibling_temp_name(
        &self,
        location: &Location<'_>,
        work: impl FnOnce(&str) -> io::Result<()>,
    ) -> io::Result<()> {
        let draft = format!(".weir-draft-{}", self.attempt.id);
        let remove_draft = || {
            let _ = rustix::fs::unlinkat(&location.directory, &draft, AtFlags::empty());
        };
        remove_draft();
        work(&draft).inspect_err(|_| remove_draft())
    }

    /// Keeps the host's version of a file or a link, if the attempt asks for that.
    fn back_up_replaced(&self, location: &Location<'_>, path: &Path, old: EntryMetadata) -> io::Result<()> {
        let Some(replaced_in) = self.attempt.backup_dir.as_ref().filter(|_| !old.is_directory()) else {
            return Ok(());
        };
        let backup = replaced_in.join(path.strip_prefix("/").unwrap_or(path));
        DirBuilder::new().recursive(true).mode(0o700).create(backup.parent().unwrap_or(replaced_in))?;
        // An earlier attempt may have been stopped half way through this.
        let _ = fs::remove_file(&backup);
        if old.kind == FileKind::Link {
            return symlink(fs::read_link(path)?, &backup);
        }
        // A second name would make the file look changed to the next attempt, should this one stop here.
        let copy = File::create_new(&backup)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        sparse::copy(&rustix::fs::openat(&location.directory, location.name, flags, Mode::empty())?.into(), &copy)?;
        let _ = rustix::fs::chmodat(CWD, &backup, Mode::from_raw_mode(old.mode | 0o600), AtFlags::empty());
        copy.sync_all()
    }
}

impl TouchedDirectories {
    /// Lets the owner change a directory that is read-only, as the guest must have done, until the end.
    fn make_writable(&mut self, path: &Path, location: &Location<'_>) -> io::Result<()> {
        let found = rustix::fs::fstat(&location.directory)?;
        if found.st_mode & 0o700 != 0o700 && found.st_uid == rustix::process::geteuid().as_raw() {
            set_directory_mode(path, found.st_mode | 0o700)?;
            self.deferred_modes.entry(path.into()).or_insert(found.st_mode);
        }
        self.changed.insert(path.into());
        Ok(())
    }
}

/// Whether the error is not one path's own, and may be gone at the next attempt.
pub(super) fn is_disk_failure(error: &io::Error) -> bool {
    let transient = [Errno::NOSPC, Errno::DQUOT, Errno::IO, Errno::NOMEM, Errno::MFILE, Errno::NFILE, Errno::STALE];
    Errno::from_io_error(error).is_none_or(|errno| transient.contains(&errno))
}

fn remove(location: &Location<'_>, old: EntryMetadata) -> Result<(), Conflict> {
    let flags = if old.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    match rustix::fs::unlinkat(&location.directory, location.name, flags) {
        Err(Errno::NOTEMPTY) => Err(Conflict::NotEmpty),
        removed => Ok(removed.map_err(io::Error::from)?),
    }
}

/// Gives `name` the owner and group that suit `place`. Root leaves it to the owner of what it replaces, or of the
/// directory. Anyone else gives it the group of a set-group-id directory, as making it there would have.
fn set_owner(directory: &OwnedFd, name: &OsStr, location: &Location<'_>) -> io::Result<()> {
    let parent_stat = rustix::fs::fstat(&location.directory)?;
    let chown = |uid, gid| rustix::fs::chownat(directory, name, uid, Some(gid), AtFlags::SYMLINK_NOFOLLOW);
    if rustix::process::geteuid().is_root() {
        let old = rustix::fs::statat(&location.directory, location.name, AtFlags::SYMLINK_NOFOLLOW);
        let template = old.ok().filter(|old| !EntryMetadata::from_stat(old).is_directory()).unwrap_or(parent_stat);
        chown(Some(Uid::from_raw(template.st_uid)), Gid::from_raw(template.st_gid))?;
    } else if parent_stat.st_mode & libc::S_ISGID != 0 {
        // The user may not be in that group.
        let _ = chown(None, Gid::from_raw(parent_stat.st_gid));
    }
    Ok(())
}

/// The set-group-id and sticky bits stay as they are: they are neither the guest's to give nor to take.
fn set_directory_mode(path: &Path, mode: u32) -> io::Result<()> {
    let directory = tree::open_no_symlinks(path, OFlags::DIRECTORY)?;
    let current = rustix::fs::fstat(&directory)?.st_mode;
    if current & 0o777 != mode & 0o777 {
        rustix::fs::fchmod(directory, Mode::from_raw_mode(current & 0o7000 | mode & 0o777))?;
    }
    Ok(())
}
