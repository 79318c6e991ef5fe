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

use super::check::{Place, is_unchanged};
use super::stage::{StagedFile, create_in, sync_all};
use super::{Conflict, Phase, Transaction, Version, at};
use crate::vm::tree::{self, Kind, Stamp, sparse};

/// The order of the steps. Within a git directory it is git's own: nothing is named before it exists.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Order {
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
struct Directories {
    /// The final modes that would have kept the owner out.
    modes: BTreeMap<PathBuf, u32>,
    changed: BTreeSet<PathBuf>,
}

impl Transaction<'_> {
    pub(super) fn apply(&mut self) -> io::Result<()> {
        let mut steps: BTreeMap<Order, Vec<PathBuf>> = BTreeMap::new();
        for (path, version) in &self.changes {
            steps.entry(self.order(path, version)).or_default().push(path.clone());
        }
        let mut directories = Directories::default();
        let applied = steps.into_iter().try_for_each(|(order, mut paths)| {
            if order == Order::ObjectRemoval {
                self.spare_objects_in_use(&mut paths)?;
            }
            if matches!(order, Order::Removal | Order::ObjectRemoval) {
                paths.reverse();
            }
            paths.iter().try_for_each(|path| self.step(path, &mut directories))
        });
        for (path, mode) in directories.modes.into_iter().rev() {
            if let Err(error) = set_directory_mode(&path, mode) {
                self.conflicts.add(path, Conflict::Io(error), self.attempt.limits);
            }
        }
        applied?;
        (self.attempt.checkpoint)(Phase::Apply)?;
        sync_all(&Vec::from_iter(directories.changed))
    }

    fn order(&self, path: &Path, version: &Version) -> Order {
        let is_new = !self.loan.known.contains_key(path);
        let in_git = self.git.innermost(path);
        let objects = in_git.map(|git| git.join("objects")).filter(|objects| path.starts_with(objects));
        let is_summary = path.ends_with("multi-pack-index")
            || objects.as_ref().is_some_and(|objects| path.starts_with(objects.join("info")));
        match version {
            Version::Absent if objects.is_some() && in_git.is_some_and(|git| !self.removes_repository(git)) => {
                Order::ObjectRemoval
            }
            Version::Absent => Order::Removal,
            _ if self.blocked.contains(path) => Order::AfterRemovals,
            Version::Directory { .. } => Order::Directory,
            _ if objects.is_some() && is_summary => Order::ObjectSummary,
            _ if objects.is_some() && path.extension() == Some("idx".as_ref()) => Order::PackIndex,
            _ if objects.is_some() => Order::Object,
            _ if in_git.is_some() && path.ends_with("packed-refs") => Order::PackedRefs,
            _ if in_git.is_some() && is_new => Order::NewGitFile,
            _ if in_git.is_some() => Order::ReplacedGitFile,
            _ if is_new => Order::NewFile,
            _ => Order::ReplacedFile,
        }
    }

    fn step(&mut self, path: &Path, directories: &mut Directories) -> io::Result<()> {
        (self.attempt.checkpoint)(Phase::Apply)?;
        let Some(version) = self.changes.get(path).cloned() else { return Ok(()) };
        let conflict = match self.change(path, &version, directories) {
            Ok(()) => return Ok(()),
            Err(Conflict::Io(error)) if is_disk_failure(&error) => return Err(at(path)(error)),
            Err(conflict) => conflict,
        };
        if self.git.innermost(path).is_none() {
            self.refuse(path, conflict);
        } else if !matches!((&version, &conflict), (Version::Absent, Conflict::NotEmpty)) {
            // The later steps in the repository count on this one.
            self.abandon_repository(path, conflict)?;
        }
        Ok(())
    }

    fn change(&mut self, path: &Path, version: &Version, directories: &mut Directories) -> Result<(), Conflict> {
        let place = self.locate(path)?;
        let mut now = Stamp::at(&place.directory, place.name)?;
        let (is_absent, is_directory) =
            (matches!(version, Version::Absent), matches!(version, Version::Directory { .. }));
        let is_gone_already = is_absent && now.is_none();
        if !is_gone_already && !is_unchanged(self.loan.known.get(path).copied(), now) {
            return Err(Conflict::Newer);
        }
        if let Some(parent) = path.parent().filter(|_| !self.loan.is_root(path) || !is_directory) {
            directories.open_up(parent, &place)?;
        }
        if let Some(old) = now {
            self.keep_replaced(&place, path, old)?;
            if is_absent || old.is_directory() != is_directory {
                remove(&place, old)?;
                directories.modes.remove(path);
                self.loan.known.remove(path);
                now = None;
                if !is_absent {
                    (self.attempt.checkpoint)(Phase::Apply)?;
                }
            }
        }
        match version {
            Version::Absent => {}
            Version::Directory { mode } => {
                if now.is_none() {
                    rustix::fs::mkdirat(&place.directory, place.name, Mode::RWXU).map_err(io::Error::from)?;
                    set_owner(&place.directory, place.name, &place)?;
                }
                set_directory_mode(path, mode | 0o700)?;
                if mode & 0o700 != 0o700 {
                    directories.modes.insert(path.into(), *mode);
                }
            }
            Version::File { staged, mode } => self.put_file(staged, *mode, &place)?,
            Version::Link { target } => self.put_link(path, target, &place)?,
        }
        match Stamp::at(&place.directory, place.name)? {
            Some(new) if !is_absent => self.loan.known.insert(path.into(), new),
            _ => self.loan.known.remove(path),
        };
        Ok(())
    }

    fn put_file(&self, staged: &StagedFile, mode: u32, place: &Place<'_>) -> io::Result<()> {
        let publish = |directory: &OwnedFd, name: &str, file: &File| {
            set_owner(directory, name.as_ref(), place)?;
            // A file system that keeps no modes still takes the bytes.
            let _ = rustix::fs::fchmod(file, Mode::from_raw_mode(mode));
            io::Result::Ok(rustix::fs::renameat(directory, name, &place.directory, place.name)?)
        };
        let file = staged.open()?;
        match publish(staged.directory(), &staged.name, &file) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => self.beside(place, |draft| {
                let copy = create_in(&place.directory, draft.as_ref())?;
                sparse::copy(&file, &copy)?;
                copy.sync_all()?;
                publish(&place.directory, draft, &copy)
            }),
            published => published,
        }
    }

    fn put_link(&mut self, path: &Path, target: &OsStr, place: &Place<'_>) -> io::Result<()> {
        let publish = |directory: &OwnedFd, name: &str| {
            rustix::fs::symlinkat(target, directory, name)?;
            set_owner(directory, name.as_ref(), place)?;
            io::Result::Ok(rustix::fs::renameat(directory, name, &place.directory, place.name)?)
        };
        let staged = self.staging.reserve(self.loan.tree_of(path).map_or(path, |tree| &tree.root))?;
        match publish(staged.directory(), &staged.name) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                self.beside(place, |draft| publish(&place.directory, draft))
            }
            published => published,
        }
    }

    /// Lends `work` a temporary name in the place's own directory, for a place on another mount than the staged file.
    fn beside(&self, place: &Place<'_>, work: impl FnOnce(&str) -> io::Result<()>) -> io::Result<()> {
        let draft = format!(".weir-draft-{}", self.attempt.id);
        let remove_draft = || {
            let _ = rustix::fs::unlinkat(&place.directory, &draft, AtFlags::empty());
        };
        remove_draft();
        work(&draft).inspect_err(|_| remove_draft())
    }

    /// Keeps the host's version of a file or a link, if the attempt asks for that.
    fn keep_replaced(&self, place: &Place<'_>, path: &Path, old: Stamp) -> io::Result<()> {
        let Some(replaced_in) = self.attempt.replaced_in.as_ref().filter(|_| !old.is_directory()) else {
            return Ok(());
        };
        let kept = replaced_in.join(path.strip_prefix("/").unwrap_or(path));
        DirBuilder::new().recursive(true).mode(0o700).create(kept.parent().unwrap_or(replaced_in))?;
        // An earlier attempt may have been stopped half way through this.
        let _ = fs::remove_file(&kept);
        if old.kind == Kind::Link {
            return symlink(fs::read_link(path)?, &kept);
        }
        // A second name would make the file look changed to the next attempt, should this one stop here.
        let copy = File::create_new(&kept)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        sparse::copy(&rustix::fs::openat(&place.directory, place.name, flags, Mode::empty())?.into(), &copy)?;
        let _ = rustix::fs::chmodat(CWD, &kept, Mode::from_raw_mode(old.mode | 0o600), AtFlags::empty());
        copy.sync_all()
    }
}

impl Directories {
    /// Lets the owner change a directory that is read-only, as the guest must have done, until the end.
    fn open_up(&mut self, path: &Path, place: &Place<'_>) -> io::Result<()> {
        let found = rustix::fs::fstat(&place.directory)?;
        if found.st_mode & 0o700 != 0o700 && found.st_uid == rustix::process::geteuid().as_raw() {
            set_directory_mode(path, found.st_mode | 0o700)?;
            self.modes.entry(path.into()).or_insert(found.st_mode);
        }
        self.changed.insert(path.into());
        Ok(())
    }
}

/// Whether the error is not one path's own, and may be gone at the next attempt.
pub(super) fn is_disk_failure(error: &io::Error) -> bool {
    let passing = [Errno::NOSPC, Errno::DQUOT, Errno::IO, Errno::NOMEM, Errno::MFILE, Errno::NFILE, Errno::STALE];
    Errno::from_io_error(error).is_none_or(|errno| passing.contains(&errno))
}

fn remove(place: &Place<'_>, old: Stamp) -> Result<(), Conflict> {
    let flags = if old.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    match rustix::fs::unlinkat(&place.directory, place.name, flags) {
        Err(Errno::NOTEMPTY) => Err(Conflict::NotEmpty),
        removed => Ok(removed.map_err(io::Error::from)?),
    }
}

/// Gives `name` the owner and group that suit `place`. Root leaves it to the owner of what it replaces, or of the
/// directory. Anyone else gives it the group of a set-group-id directory, as making it there would have.
fn set_owner(directory: &OwnedFd, name: &OsStr, place: &Place<'_>) -> io::Result<()> {
    let above = rustix::fs::fstat(&place.directory)?;
    let chown = |uid, gid| rustix::fs::chownat(directory, name, uid, Some(gid), AtFlags::SYMLINK_NOFOLLOW);
    if rustix::process::geteuid().is_root() {
        let old = rustix::fs::statat(&place.directory, place.name, AtFlags::SYMLINK_NOFOLLOW);
        let model = old.ok().filter(|old| !Stamp::of(old).is_directory()).unwrap_or(above);
        chown(Some(Uid::from_raw(model.st_uid)), Gid::from_raw(model.st_gid))?;
    } else if above.st_mode & libc::S_ISGID != 0 {
        // The user may not be in that group.
        let _ = chown(None, Gid::from_raw(above.st_gid));
    }
    Ok(())
}

/// The set-group-id and sticky bits stay as they are: they are neither the guest's to give nor to take.
fn set_directory_mode(path: &Path, mode: u32) -> io::Result<()> {
    let directory = tree::open(path, OFlags::DIRECTORY)?;
    let now = rustix::fs::fstat(&directory)?.st_mode;
    if now & 0o777 != mode & 0o777 {
        rustix::fs::fchmod(directory, Mode::from_raw_mode(now & 0o7000 | mode & 0o777))?;
    }
    Ok(())
}
