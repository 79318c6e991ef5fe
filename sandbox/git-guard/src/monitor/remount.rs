//! This module restores a mount that protects one of git's files from a sandbox, after the host has
//! replaced the file under it. It runs in the monitor, the host process that watches those files
//! during a run.
//!
//! While a mount is in place the sandbox can neither change nor replace the file, so every change
//! is the user's. The kernel removes the mount when the host renames another file over it, as some
//! editors do.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use weir_sys::file::is_being_written;
use weir_sys::mount::protect_path;

use super::enforcer::{Author, Enforcer};
use super::protocol::MonitorConfig;
use super::watches::WatchKind;
use crate::directory::{Directory, FileId};
use crate::project::ProjectMove;
use crate::relocation::ConfigRelocation;
use crate::sensitive::{GitRole, ProtectedPath};

/// git replaces a file in the work tree by removing it and then writing it, which takes less time
/// than this.
const RECREATE_DELAY: Duration = Duration::from_millis(50);

/// The mounts that protect git's files in one sandbox.
pub(crate) struct ProtectiveMounts {
    all: Vec<ProtectiveMount>,
    /// The pidfd of the sandbox's first process, while it runs.
    init: Option<OwnedFd>,
}

struct ProtectiveMount {
    mounted: ProtectedPath,
    /// For a `config`, this keeps the real file in its hidden directory even if weir's main process
    /// is killed.
    relocation: Option<ConfigRelocation>,
    /// The file that the mount is on. This is `None` once the mount is gone for good, and the path
    /// is only watched.
    mount_point: Option<MountPoint>,
}

/// Identifies the file at a path, and the directory that contains it.
#[derive(Clone, Copy, PartialEq)]
struct MountPoint {
    parent: FileId,
    entry: Option<FileId>,
}

impl ProtectiveMounts {
    /// Starts watching the protected paths, and records their current versions as trusted.
    pub(crate) fn new(
        config: &MonitorConfig,
        enforcer: &mut Enforcer,
    ) -> io::Result<ProtectiveMounts> {
        let mut all = Vec::new();
        for mounted in &config.mounted {
            let path = &mounted.sensitive.path;
            let parent = path.parent().unwrap_or(path);
            let mut relocation = None;
            if mounted.remount_symlink.is_some() {
                relocation = Some(ConfigRelocation::acquire(
                    parent,
                    config.limits.lock_timeout,
                )?);
            }
            enforcer
                .watcher
                .watch(&Directory::open(parent)?, WatchKind::GitFiles);
            enforcer.protected.insert(path.clone());
            let mount = ProtectiveMount {
                mounted: mounted.clone(),
                relocation,
                mount_point: MountPoint::of(path),
            };
            mount.trust_current_version(enforcer);
            all.push(mount);
        }
        Ok(ProtectiveMounts { all, init: None })
    }

    /// Verifies each mount in the sandbox and restores any that is missing, since the host may have
    /// replaced a file while the sandbox was being built.
    pub(crate) fn attach(mut self, init: &OwnedFd, root: &OwnedFd) -> io::Result<ProtectiveMounts> {
        for mount in &mut self.all {
            let path = &mount.mounted.sensitive.path;
            if mount.mount_point != MountPoint::of(path) || !is_mount_point(root, path) {
                mount.protect(init)?;
            }
        }
        Ok(ProtectiveMounts {
            init: Some(init.try_clone()?),
            ..self
        })
    }

    /// Stops restoring mounts, because the sandbox has ended.
    pub(crate) fn detach(&mut self) {
        self.init = None;
    }

    /// Updates the paths after the project has moved.
    pub(crate) fn follow_move(&mut self, moved: &ProjectMove) {
        self.all
            .iter_mut()
            .for_each(|mount| moved.apply(&mut mount.mounted.sensitive.path));
    }

    /// Checks whether any protected file has been replaced, and deals with it.
    pub(crate) fn check(&mut self, enforcer: &mut Enforcer) {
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
        let earlier_writes = 0;
        self.handle_replacement(enforcer, init, mount_point, earlier_writes);
    }

    /// Checks a file that has lost its mount, and mounts it again if that is safe.
    ///
    /// The first write after the mount vanished was the host's. Any further write may have been the
    /// sandbox's.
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

        // A mount moves along when the sandbox renames a directory above it, so the path is no
        // longer protected.
        if MountPoint::of(path)
            .is_none_or(|current| current.parent != mount_point.parent || current.entry.is_none())
        {
            return enforcer.check_sensitive_path(&sensitive, Author::Unknown);
        }

        let is_open =
            path.is_file() && weir_files::open(path).is_ok_and(|file| is_being_written(&file));
        let writes = earlier_writes + enforcer.watcher.take_writes(path);
        let is_by_user = writes <= 1 && !is_open;
        enforcer.check_sensitive_path(
            &sensitive,
            if is_by_user {
                Author::UserUnprotected
            } else {
                Author::Unknown
            },
        );

        // A descriptor that is already open could keep writing under the new mount.
        if !is_open && init.is_some_and(|init| self.protect(init).is_ok()) {
            // A write between the check above and the new mount has not been seen yet.
            enforcer.check_sensitive_path(&sensitive, Author::Unknown);
            enforcer.protected.insert(path.clone());
        } else {
            self.mount_point = None;
        }
    }

    fn protect(&mut self, init: &OwnedFd) -> io::Result<()> {
        let path = &self.mounted.sensitive.path;
        self.relocation
            .iter()
            .try_for_each(ConfigRelocation::relocate)?;
        protect_path(init.as_fd(), path, self.mounted.remount_symlink.as_deref())?;
        self.mount_point = MountPoint::of(path);
        Ok(())
    }

    /// Records the file's current version, to restore if the sandbox tampers with a replacement.
    fn trust_current_version(&self, enforcer: &mut Enforcer) {
        let sensitive = &self.mounted.sensitive;
        if sensitive.role == GitRole::Config || sensitive.path.is_file() {
            enforcer.trust_protected_file(sensitive, || {
                MountPoint::of(&sensitive.path) == self.mount_point
            });
        }
    }
}

impl MountPoint {
    fn of(path: &Path) -> Option<MountPoint> {
        let parent = Directory::open(path.parent()?).ok()?;
        let entry = parent
            .entry_metadata(path.file_name()?)
            .map(|metadata| FileId::of(&metadata));
        Some(MountPoint {
            parent: FileId::of(&parent.metadata().ok()?),
            entry,
        })
    }
}

/// Returns whether `path` is a mount point in the sandbox whose root directory is `root`.
fn is_mount_point(root: &OwnedFd, path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let inside = rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    let stat = inside
        .and_then(|file| rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty()));
    stat.is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
