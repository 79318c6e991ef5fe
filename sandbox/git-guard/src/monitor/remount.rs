//! Putting a protecting mount back after the host has replaced the file under it.
//!
//! While a mount is in place the sandbox can neither change nor replace the file, so every change is the user's. The
//! kernel removes the mount when the host renames another file over it, as some editors do.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};

use super::judge::{Author, Enforcer};
use super::watcher::WatchKind;
use super::{MonitorConfig, ProtectedPath};
use crate::host::frozen::{is_being_written, remount};
use crate::review::directory::{Directory, FileId};
use crate::review::obeyed::GitRole;
use crate::review::shelter::ConfigRelocation;
use crate::review::survey::ProjectMove;

/// git replaces a file of the work tree by removing it and then writing it, which takes less than this.
const RECREATE_DELAY: Duration = Duration::from_millis(50);

pub(super) struct ProtectiveMounts {
    all: Vec<ProtectiveMount>,
    /// The sandbox's first process, while it runs.
    init: Option<OwnedFd>,
}

struct ProtectiveMount {
    mounted: ProtectedPath,
    relocation: Option<ConfigRelocation>,
    /// What the mount sits on. `None` once it is gone for good, and the path is only watched.
    mount_point: Option<MountPoint>,
}

#[derive(Clone, Copy, PartialEq)]
struct MountPoint {
    parent: FileId,
    entry: Option<FileId>,
}

impl ProtectiveMounts {
    pub(super) fn new(config: &MonitorConfig, enforcer: &mut Enforcer) -> io::Result<ProtectiveMounts> {
        let mut all = Vec::new();
        for mounted in &config.mounted {
            let path = &mounted.sensitive.path;
            let parent = path.parent().unwrap_or(path);
            let relocation =
                mounted.link.as_ref().map(|_| ConfigRelocation::acquire(parent, config.limits.lock_timeout));
            enforcer.watcher.watch(&Directory::open(parent)?, WatchKind::GitFiles);
            enforcer.protected.insert(path.clone());
            let mount = ProtectiveMount {
                mounted: mounted.clone(),
                relocation: relocation.transpose()?,
                mount_point: MountPoint::of(path),
            };
            mount.trust_current_version(enforcer);
            all.push(mount);
        }
        Ok(ProtectiveMounts { all, init: None })
    }

    /// Makes sure of each mount, since the host may have replaced a file while the sandbox was being built.
    pub(super) fn attach(mut self, init: &OwnedFd, root: &OwnedFd) -> io::Result<ProtectiveMounts> {
        for mount in &mut self.all {
            let path = &mount.mounted.sensitive.path;
            if mount.mount_point != MountPoint::of(path) || !is_mount_point(root, path) {
                mount.protect(init)?;
            }
        }
        Ok(ProtectiveMounts { init: Some(init.try_clone()?), ..self })
    }

    /// For when the sandbox has ended.
    pub(super) fn detach(&mut self) {
        self.init = None;
    }

    pub(super) fn follow_move(&mut self, moved: &ProjectMove) {
        self.all.iter_mut().for_each(|mount| moved.apply(&mut mount.mounted.sensitive.path));
    }

    pub(super) fn check(&mut self, enforcer: &mut Enforcer) {
        for mount in &mut self.all {
            mount.check(enforcer, self.init.as_ref());
        }
    }
}

impl ProtectiveMount {
    fn check(&mut self, enforcer: &mut Enforcer, init: Option<&OwnedFd>) {
        let sensitive = self.mounted.sensitive.clone();
        let Some(mount_point) = self.mount_point else {
            return enforcer.check_sensitive_path(&sensitive, Author::Unknown);
        };
        let mut current = MountPoint::of(&sensitive.path);
        if current == Some(mount_point) {
            // The count is cleared first, so that no write after a replacement is missed.
            let writes = enforcer.watcher.take_writes(&sensitive.path);
            current = MountPoint::of(&sensitive.path);
            if current == Some(mount_point) {
                return self.trust_current_version(enforcer);
            }
            return self.handle_replacement(enforcer, init, mount_point, writes);
        }
        if current.is_some_and(|current| current.entry.is_none()) {
            std::thread::sleep(RECREATE_DELAY);
        }
        self.handle_replacement(enforcer, init, mount_point, 0);
    }

    /// The first write after the mount went was the host's. Any further one may have been the sandbox's.
    fn handle_replacement(
        &mut self,
        enforcer: &mut Enforcer,
        init: Option<&OwnedFd>,
        mount_point: MountPoint,
        earlier_writes: usize,
    ) {
        let sensitive = self.mounted.sensitive.clone();
        let path = &sensitive.path;
        enforcer.protected.remove(path);
        self.mount_point = None;
        // A mount moves along when the sandbox renames a directory above it.
        if MountPoint::of(path).is_none_or(|current| current.parent != mount_point.parent || current.entry.is_none()) {
            return enforcer.check_sensitive_path(&sensitive, Author::Unknown);
        }
        let is_open = path.is_file() && weir_files::open(path).is_ok_and(|file| is_being_written(&file));
        let writes = earlier_writes + enforcer.watcher.take_writes(path);
        let is_by_user = writes <= 1 && !is_open;
        enforcer.check_sensitive_path(&sensitive, if is_by_user { Author::UserUnprotected } else { Author::Unknown });
        // A descriptor that is open already would go on writing under the new mount.
        if !is_open && init.is_some_and(|init| self.protect(init).is_ok()) {
            // Whatever came between the look above and the mount was not seen yet.
            enforcer.check_sensitive_path(&sensitive, Author::Unknown);
            enforcer.protected.insert(path.clone());
        } else {
            self.mount_point = None;
        }
    }

    fn protect(&mut self, init: &OwnedFd) -> io::Result<()> {
        let path = &self.mounted.sensitive.path;
        self.relocation.iter().try_for_each(ConfigRelocation::relocate)?;
        remount(init, path, self.mounted.link.as_deref())?;
        self.mount_point = MountPoint::of(path);
        Ok(())
    }

    /// Remembers the file as it is, to go back to should the sandbox get at its replacement.
    fn trust_current_version(&self, enforcer: &mut Enforcer) {
        let sensitive = &self.mounted.sensitive;
        if sensitive.role == GitRole::Config || sensitive.path.is_file() {
            enforcer.trust_protected_file(sensitive, || MountPoint::of(&sensitive.path) == self.mount_point);
        }
    }
}

impl MountPoint {
    fn of(path: &Path) -> Option<MountPoint> {
        let parent = Directory::open(path.parent()?).ok()?;
        let entry = parent.entry_metadata(path.file_name()?).map(|found| FileId::of(&found));
        Some(MountPoint { parent: FileId::of(&parent.metadata().ok()?), entry })
    }
}

fn is_mount_point(root: &OwnedFd, path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let inside = rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    let found = inside.and_then(|file| rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty()));
    found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
