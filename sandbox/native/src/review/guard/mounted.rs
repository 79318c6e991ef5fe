//! Putting a protecting mount back after the host has replaced the file under it.
//!
//! While a mount is in place the sandbox can neither change nor replace the file, so every change is the user's. The
//! kernel removes the mount when the host renames another file over it, as some editors do.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};

use super::judge::{Author, Judge};
use super::watcher::Interest;
use super::{Assignment, Mounted};
use crate::host::frozen::{is_being_written, remount};
use crate::review::directory::{Directory, Identity};
use crate::review::obeyed::Role;
use crate::review::shelter::Shelter;
use crate::review::survey::Move;

/// git replaces a file of the work tree by removing it and then writing it, which takes less than this.
const REAPPEARANCE: Duration = Duration::from_millis(50);

pub(super) struct Mounts {
    all: Vec<Mount>,
    /// The sandbox's first process, while it runs.
    init: Option<OwnedFd>,
}

struct Mount {
    mounted: Mounted,
    shelter: Option<Shelter>,
    /// What the mount sits on. `None` once it is gone for good, and the path is only watched.
    seat: Option<Seat>,
}

#[derive(Clone, Copy, PartialEq)]
struct Seat {
    parent: Identity,
    entry: Option<Identity>,
}

impl Mounts {
    pub(super) fn new(assignment: &Assignment, judge: &mut Judge) -> io::Result<Mounts> {
        let mut all = Vec::new();
        for mounted in &assignment.mounted {
            let path = &mounted.obeyed.path;
            let parent = path.parent().unwrap_or(path);
            let shelter = mounted.link.as_ref().map(|_| Shelter::enter(parent, assignment.bounds.lock_timeout));
            judge.watcher.watch(&Directory::open(parent)?, Interest::Files);
            judge.protected.insert(path.clone());
            let mount = Mount { mounted: mounted.clone(), shelter: shelter.transpose()?, seat: Seat::of(path) };
            mount.note_users_version(judge);
            all.push(mount);
        }
        Ok(Mounts { all, init: None })
    }

    /// Makes sure of each mount, since the host may have replaced a file while the sandbox was being built.
    pub(super) fn attach(mut self, init: &OwnedFd, root: &OwnedFd) -> io::Result<Mounts> {
        for mount in &mut self.all {
            let path = &mount.mounted.obeyed.path;
            if mount.seat != Seat::of(path) || !is_mount_point(root, path) {
                mount.protect(init)?;
            }
        }
        Ok(Mounts { init: Some(init.try_clone()?), ..self })
    }

    /// For when the sandbox has ended.
    pub(super) fn detach(&mut self) {
        self.init = None;
    }

    pub(super) fn follow(&mut self, moved: &Move) {
        self.all.iter_mut().for_each(|mount| moved.apply(&mut mount.mounted.obeyed.path));
    }

    pub(super) fn check(&mut self, judge: &mut Judge) {
        for mount in &mut self.all {
            mount.check(judge, self.init.as_ref());
        }
    }
}

impl Mount {
    fn check(&mut self, judge: &mut Judge, init: Option<&OwnedFd>) {
        let obeyed = self.mounted.obeyed.clone();
        let Some(seat) = self.seat else { return judge.obeyed(&obeyed, Author::Unknown) };
        let mut now = Seat::of(&obeyed.path);
        if now == Some(seat) {
            // The count is cleared first, so that no write after a replacement is missed.
            let writes = judge.watcher.take_writes(&obeyed.path);
            now = Seat::of(&obeyed.path);
            if now == Some(seat) {
                return self.note_users_version(judge);
            }
            return self.take_replacement(judge, init, seat, writes);
        }
        if now.is_some_and(|now| now.entry.is_none()) {
            std::thread::sleep(REAPPEARANCE);
        }
        self.take_replacement(judge, init, seat, 0);
    }

    /// The first write after the mount went was the host's. Any further one may have been the sandbox's.
    fn take_replacement(&mut self, judge: &mut Judge, init: Option<&OwnedFd>, seat: Seat, earlier_writes: usize) {
        let obeyed = self.mounted.obeyed.clone();
        let path = &obeyed.path;
        judge.protected.remove(path);
        self.seat = None;
        // A mount moves along when the sandbox renames a directory above it.
        if Seat::of(path).is_none_or(|now| now.parent != seat.parent || now.entry.is_none()) {
            return judge.obeyed(&obeyed, Author::Unknown);
        }
        let is_open = path.is_file() && weir_files::open(path).is_ok_and(|file| is_being_written(&file));
        let writes = earlier_writes + judge.watcher.take_writes(path);
        let is_users = writes <= 1 && !is_open;
        judge.obeyed(&obeyed, if is_users { Author::UserUnprotected } else { Author::Unknown });
        // A descriptor that is open already would go on writing under the new mount.
        if !is_open && init.is_some_and(|init| self.protect(init).is_ok()) {
            // Whatever came between the look above and the mount was not seen yet.
            judge.obeyed(&obeyed, Author::Unknown);
            judge.protected.insert(path.clone());
        } else {
            self.seat = None;
        }
    }

    fn protect(&mut self, init: &OwnedFd) -> io::Result<()> {
        let path = &self.mounted.obeyed.path;
        self.shelter.iter().try_for_each(Shelter::move_in)?;
        remount(init, path, self.mounted.link.as_deref())?;
        self.seat = Seat::of(path);
        Ok(())
    }

    /// Remembers the file as it is, to go back to should the sandbox get at its replacement.
    fn note_users_version(&self, judge: &mut Judge) {
        let obeyed = &self.mounted.obeyed;
        if obeyed.role == Role::Config || obeyed.path.is_file() {
            judge.remember(obeyed, || Seat::of(&obeyed.path) == self.seat);
        }
    }
}

impl Seat {
    fn of(path: &Path) -> Option<Seat> {
        let parent = Directory::open(path.parent()?).ok()?;
        let entry = parent.entry(path.file_name()?).map(|found| Identity::of(&found));
        Some(Seat { parent: Identity::of(&parent.metadata().ok()?), entry })
    }
}

fn is_mount_point(root: &OwnedFd, path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let inside = rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    let found = inside.and_then(|file| rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty()));
    found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
