//! These operations take access away: they make paths in a [`MountTable`] read-only, or hide them.
//!
//! To pin a directory is to bind-mount it over itself. A mount point cannot be renamed, so the
//! sandbox cannot move a protected path away and put its own file there.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use weir_sys::path::ResolvedPath;

use super::entry::{Access, MountSource};
use super::table::{Exposure, HostTree, MountTable};

/// These directories of the home stay writable even when the project is below them, because
/// programs keep their files there.
const WRITABLE_HOME_DIRECTORIES: [&str; 6] = [
    ".cache",
    ".config",
    ".local",
    ".local/share",
    ".local/state",
    "go",
];
/// The number of entries in one directory that are examined for what earlier runs have left next to
/// the project.
const MAX_LEFTOVER_ENTRIES: usize = 64;
/// These directories are too large to walk at every start, and contain software rather than
/// secrets.
const UNSEARCHED_FOR_SECRETS: [&str; 5] = ["/usr", "/opt", "/nix", "/gnu", "/sys"];

impl MountTable {
    /// Makes a host file or directory read-only wherever it is writable, and pins the directories
    /// above it.
    pub(crate) fn make_read_only(&mut self, path: &Path) {
        // A pipe, socket or device can be written even on a read-only mount.
        if path
            .metadata()
            .is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
        {
            return;
        }
        for Exposure {
            target,
            access,
            as_owner,
        } in self.exposures(path)
        {
            if access == Access::Write {
                self.pin_parents(&target);
                self.insert(&target, MountSource::host(path, Access::Read, as_owner));
            }
        }
    }

    /// Makes a path read-only without pinning the directories above it, because pinning makes
    /// renames among them fail.
    pub(crate) fn make_read_only_unpinned(&mut self, path: &Path) {
        if let Some(HostTree {
            access: Access::Write,
            as_owner,
            ..
        }) = self.host_tree(path)
        {
            self.insert(path, MountSource::host(path, Access::Read, as_owner));
        }
    }

    /// Shows a host directory as empty and read-only, wherever it appears.
    pub(crate) fn show_as_empty(&mut self, path: &Path) {
        for Exposure { target, .. } in self.exposures(path) {
            self.pin_parents(&target);
            self.insert(&target, MountSource::Tmpfs { writable: false });
        }
    }

    /// Rebuilds a read-only host directory in memory, so that entries which the host later adds or
    /// replaces do not appear.
    pub(crate) fn snapshot_entries(&mut self, directory: &Path) {
        if let Some(HostTree {
            access: Access::Read,
            as_owner,
            ..
        }) = self.host_tree(directory)
        {
            self.insert(directory, MountSource::Tmpfs { writable: false });
            self.share_children(directory, Access::Read, as_owner);
        }
    }

    /// Hides a file in a read-only tree, and any file that replaces it later. The file need not
    /// exist yet.
    pub(crate) fn hide_file(&mut self, file: &Path) {
        if let Some(parent) = file.ancestors().skip(1).find(|parent| parent.is_dir()) {
            self.snapshot_entries(parent);
        }
        if file.exists() {
            self.mask_file(file);
        }
    }

    /// Makes the ancestors of `project` read-only where they would otherwise be private and
    /// writable.
    ///
    /// Without this, `git worktree add ../feature` would succeed, and the work would never reach
    /// the host.
    pub(crate) fn seal_ancestors(&mut self, project: &Path) {
        let Some((top, source)) = project
            .parent()
            .and_then(|parent| self.covering_mount(parent))
        else {
            return;
        };
        // `store` is where the host keeps the sandbox's home, if the project's ancestors are in
        // that home.
        let store = match source {
            MountSource::Host {
                path,
                access: Access::Write,
                ..
            } if *top == self.home && top != path => Some(path),
            MountSource::Tmpfs { writable: true } => None,
            _ => return,
        };

        let is_needed = |ancestor: &Path| {
            WRITABLE_HOME_DIRECTORIES
                .iter()
                .any(|name| ancestor == self.home.join(name))
        };
        let ancestors = project
            .ancestors()
            .skip(1)
            .take_while(|ancestor| ancestor != top && !is_needed(ancestor));
        let ancestors: Vec<&Path> = ancestors.collect();
        let Some(outermost) = ancestors.last() else {
            return;
        };

        // Whatever earlier runs have left in those directories stays visible.
        let mut leftovers = Vec::new();
        if let Some(store) = store {
            for directory in &ancestors {
                let Ok(relative) = directory.strip_prefix(top) else {
                    break;
                };
                leftovers.extend(self.leftovers(directory, &store.join(relative)));
            }
        }
        self.entries.extend(leftovers);
        self.insert(outermost, MountSource::Tmpfs { writable: false });
    }

    /// Returns mounts for the non-empty entries of the host directory `stored`, which stores the
    /// sandbox's `directory`.
    fn leftovers(&self, directory: &Path, stored: &Path) -> Vec<(PathBuf, MountSource)> {
        let mut leftovers = Vec::new();
        for entry in fs::read_dir(stored)
            .into_iter()
            .flatten()
            .flatten()
            .take(MAX_LEFTOVER_ENTRIES)
        {
            let target = directory.join(entry.file_name());
            let path = entry.path();
            let is_in_use = self.entries.keys().any(|known| known.starts_with(&target));
            let has_content = path.read_dir().is_ok_and(|mut all| all.next().is_some())
                || path
                    .metadata()
                    .is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0);
            // A symbolic link could lead out of the home.
            if !is_in_use && has_content && ResolvedPath::new(&path).links.is_empty() {
                leftovers.push((target, MountSource::writable_as_owner(&path)));
            }
        }
        leftovers
    }

    /// Mounts a symbolic link to `to` over a host file, which then cannot be changed.
    pub(crate) fn overlay_symlink(&mut self, path: &Path, to: PathBuf) {
        self.pin_parents(path);
        self.insert(path, MountSource::SymlinkOverlay(to));
    }

    /// Hides a host path that is not a directory, wherever it appears.
    pub(crate) fn mask_file(&mut self, path: &Path) {
        self.mask(path, &MountSource::Mask { directory: false });
    }

    /// Hides a host directory wherever it appears. Returns whether it appeared anywhere.
    pub(crate) fn mask_directory(&mut self, path: &Path) -> bool {
        self.mask(path, &MountSource::Mask { directory: true })
    }

    /// Puts `mask` at each place where a host path appears. Returns whether there is any.
    pub(crate) fn mask(&mut self, path: &Path, mask: &MountSource) -> bool {
        let exposures = self.exposures(path);
        for Exposure { target, .. } in &exposures {
            self.pin_parents(target);
            self.insert(target, mask.clone());
        }
        !exposures.is_empty()
    }

    /// Hides the Unix sockets that `listing`, the content of `/proc/net/unix`, names. A socket that
    /// was shared by name stays.
    pub(crate) fn mask_sockets(&mut self, listing: &[u8]) {
        for line in listing.split(|&byte| byte == b'\n') {
            // A socket's path, if it has one, is the line's last field, and may contain spaces.
            let Some(start) = line.windows(2).position(|pair| pair == b" /") else {
                continue;
            };
            let Ok(path) = Path::new(OsStr::from_bytes(&line[start + 1..])).canonicalize() else {
                continue;
            };
            if !self.has_entry(&path)
                && path
                    .metadata()
                    .is_ok_and(|metadata| metadata.file_type().is_socket())
            {
                self.mask_file(&path);
            }
        }
    }

    /// Hides whatever is not world-readable in the system's directories, for a sandbox that has
    /// root's own uid.
    pub(crate) fn mask_root_only(&mut self) {
        let is_searched = |path: &Path| {
            !UNSEARCHED_FOR_SECRETS
                .iter()
                .any(|prefix| path.starts_with(prefix))
        };
        let system = self.entries.values().filter_map(|source| match source {
            MountSource::Host {
                path,
                as_owner: false,
                ..
            } if is_searched(path) => Some(path.clone()),
            _ => None,
        });

        let mut pending: Vec<PathBuf> = system.collect();
        while let Some(path) = pending.pop() {
            let Ok(metadata) = path.symlink_metadata() else {
                continue;
            };
            if metadata.mode() & libc::S_IROTH == 0 {
                self.mask(
                    &path,
                    &MountSource::Mask {
                        directory: metadata.is_dir(),
                    },
                );
            } else if metadata.is_dir() && self.host_tree(&path).is_some_and(|tree| !tree.as_owner)
            {
                let entries = fs::read_dir(&path).into_iter().flatten().flatten();
                let not_links =
                    entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
                pending.extend(not_links.map(|entry| entry.path()));
            }
        }
    }

    /// Pins the directories above each read-only path that lies inside a writable tree.
    pub(crate) fn pin_read_only(&mut self) {
        let read_only = self.entries.iter().filter(|(target, source)| {
            matches!(
                source,
                MountSource::Host {
                    access: Access::Read,
                    ..
                }
            ) && target
                .parent()
                .is_some_and(|parent| self.is_writable(parent))
        });
        for target in read_only
            .map(|(target, _)| target.clone())
            .collect::<Vec<_>>()
        {
            self.pin_parents(&target);
        }
    }

    /// Makes each directory between `target` and the root of its writable tree a mount point.
    ///
    /// A mount point cannot be renamed, but an ordinary directory above it can. The sandbox could
    /// then create its own file at the protected path.
    fn pin_parents(&mut self, target: &Path) {
        let cover = target
            .parent()
            .and_then(|parent| self.covering_mount(parent));
        let Some((
            root,
            MountSource::Host {
                path,
                access: Access::Write,
                as_owner,
            },
        )) = cover
        else {
            return;
        };
        let between = target
            .strip_prefix(root)
            .into_iter()
            .flat_map(|rest| rest.ancestors().skip(1));
        let pins: Vec<_> = between
            .filter(|rest| !rest.as_os_str().is_empty())
            .map(|rest| {
                (
                    root.join(rest),
                    MountSource::host(&path.join(rest), Access::Write, *as_owner),
                )
            })
            .collect();
        self.entries.extend(pins);
    }
}
