//! This module defines [`MountTable`], the plan of a sandbox's file tree, with the operations that
//! share host paths and look them up.
//!
//! Throughout, `as_owner` says whether a sandbox that root starts has the rights of a host path's
//! owner there. Init is the sandbox's first process, which creates the mounts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use weir_sys::path::ResolvedPath;

use super::entry::{Access, Mount, MountSource};

/// The mounts of one sandbox, by their paths inside it. `Display` prints them.
#[derive(Debug)]
pub struct MountTable {
    /// Paths sort by component, so a parent always comes before what is mounted inside it.
    pub(super) entries: BTreeMap<PathBuf, MountSource>,
    /// The path of the sandbox's home.
    pub(super) home: PathBuf,
}

/// A host tree that is mounted at its own path.
#[derive(Clone, Copy)]
pub(super) struct HostTree<'a> {
    pub(super) root: &'a Path,
    pub(super) access: Access,
    pub(super) as_owner: bool,
}

/// One place inside the sandbox at which a host path appears.
pub(super) struct Exposure {
    pub(super) target: PathBuf,
    pub(super) access: Access,
    pub(super) as_owner: bool,
}

impl MountTable {
    /// Creates an empty table for a sandbox whose home is at `home`.
    pub(crate) fn new(home: &Path) -> MountTable {
        MountTable {
            entries: BTreeMap::new(),
            home: home.into(),
        }
    }

    /// Puts `source` at `target`, replacing any entry for that path.
    pub(crate) fn insert(&mut self, target: &Path, source: MountSource) {
        self.entries.insert(target.into(), source);
    }

    /// Makes a host path appear at the same path in the sandbox, along with the symbolic links that
    /// lead to it.
    pub(crate) fn share(&mut self, resolved: &ResolvedPath, access: Access, as_owner: bool) {
        if !resolved.exists {
            return;
        }
        self.insert_links(resolved);
        // The root and /dev must stay the sandbox's own, so their entries are shared one by one.
        if resolved.path.parent().is_none() || resolved.path == Path::new("/dev") {
            self.share_children(&resolved.path, access, as_owner);
        } else {
            self.insert(
                &resolved.path,
                MountSource::host(&resolved.path, access, as_owner),
            );
        }
    }

    /// Adds the symbolic links that lead to a resolved path, where the table has no entry yet.
    pub(crate) fn insert_links(&mut self, resolved: &ResolvedPath) {
        for link in &resolved.links {
            self.entries
                .entry(link.path.clone())
                .or_insert_with(|| MountSource::Symlink(link.target.clone()));
        }
    }

    /// Puts `source` at a path that the host may lack. Returns `false` if that would mean writing
    /// to the host.
    pub(crate) fn try_insert(&mut self, target: &Path, source: MountSource) -> bool {
        if let Some(HostTree {
            access, as_owner, ..
        }) = self.host_tree(target)
            && target.symlink_metadata().is_err()
        {
            if access == Access::Write {
                return false;
            }
            let Some(parent) = target.ancestors().find(|parent| parent.is_dir()) else {
                return false;
            };
            // A mount needs a mount point, so the parent is rebuilt in memory from its entries.
            self.insert(parent, MountSource::Tmpfs { writable: false });
            self.share_children(parent, access, as_owner);
        }
        self.insert(target, source);
        true
    }

    /// Shares each entry of the host directory `parent` that the table has no entry for yet.
    pub(super) fn share_children(&mut self, parent: &Path, access: Access, as_owner: bool) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let path = entry.path();
            let source = fs::read_link(&path).map_or_else(
                |_| MountSource::host(&path, access, as_owner),
                MountSource::Symlink,
            );
            if path != Path::new("/dev") {
                self.entries.entry(path).or_insert(source);
            }
        }
    }

    /// Returns the innermost mount at or above `target`, with its path.
    pub fn covering_mount(&self, target: &Path) -> Option<(&PathBuf, &MountSource)> {
        let mut entries = target
            .ancestors()
            .filter_map(|ancestor| self.entries.get_key_value(ancestor));
        entries.find(|(_, source)| !matches!(source, MountSource::Symlink(_)))
    }

    /// Returns the host tree through which the host's `target` appears at its own path.
    pub(super) fn host_tree(&self, target: &Path) -> Option<HostTree<'_>> {
        match self.covering_mount(target)? {
            (
                root,
                MountSource::Host {
                    path,
                    access,
                    as_owner,
                },
            ) if root == path => Some(HostTree {
                root,
                access: *access,
                as_owner: *as_owner,
            }),
            _ => None,
        }
    }

    /// Returns each place at which a host path appears in the sandbox: at its own path, under the
    /// home, or both.
    pub(super) fn exposures(&self, host_path: &Path) -> Vec<Exposure> {
        let shown = self.entries.iter().filter_map(|(root, source)| {
            let MountSource::Host {
                path,
                access,
                as_owner,
            } = source
            else {
                return None;
            };
            let target: PathBuf = root
                .components()
                .chain(host_path.strip_prefix(path).ok()?.components())
                .collect();
            let (covering_root, _) = self.covering_mount(&target)?;
            (covering_root == root).then_some(Exposure {
                target,
                access: *access,
                as_owner: *as_owner,
            })
        });
        shown.collect()
    }

    /// Returns whether `target` has an entry of its own.
    pub(crate) fn has_entry(&self, target: &Path) -> bool {
        self.entries.contains_key(target)
    }

    /// Returns whether the host's `path` is visible in the sandbox, at the same path.
    pub(crate) fn is_visible(&self, path: &Path) -> bool {
        self.host_tree(path).is_some()
    }

    /// Returns the root of the writable host tree that contains `path`.
    pub(crate) fn writable_root(&self, path: &Path) -> Option<&Path> {
        self.host_tree(path)
            .filter(|tree| tree.access == Access::Write)
            .map(|tree| tree.root)
    }

    /// Returns whether the sandbox can write to the host's `path`.
    pub(crate) fn is_writable(&self, path: &Path) -> bool {
        self.writable_root(path).is_some()
    }

    /// Returns the paths inside the sandbox through which it can write to the host's `path`.
    pub(crate) fn writable_targets(&self, path: &Path) -> Vec<PathBuf> {
        let writable = self
            .exposures(path)
            .into_iter()
            .filter(|exposure| exposure.access == Access::Write);
        writable.map(|exposure| exposure.target).collect()
    }

    /// Returns the shared host directory through which the sandbox could create files next to
    /// `path`, if there is one.
    pub(crate) fn writable_source(&self, path: &Path) -> Option<PathBuf> {
        let target = self.writable_targets(path.parent()?).into_iter().next()?;
        match self.covering_mount(&target)? {
            (_, MountSource::Host { path, .. }) => Some(path.clone()),
            _ => None,
        }
    }

    /// Returns the mounts that init must create, in order.
    pub fn mounts(&self) -> Vec<Mount> {
        self.entries
            .iter()
            .filter_map(|(target, source)| self.to_mount(target, source))
            .collect()
    }

    /// Converts one entry. Returns `None` if the entry is hidden, or if an outer mount already
    /// provides the same thing.
    fn to_mount(&self, target: &Path, source: &MountSource) -> Option<Mount> {
        let create = match target
            .parent()
            .and_then(|parent| self.covering_mount(parent))
        {
            Some((_, MountSource::Mask { .. } | MountSource::Proc | MountSource::Devpts)) => {
                return None;
            }
            // Of the host's directories, weir creates mount points only in the one that stores the
            // home.
            Some((root, MountSource::Host { path, .. })) => *root == self.home && root != path,
            _ => true,
        };
        // A link in a host tree is there already. So is a read-only tree inside another that gives
        // at least the same rights.
        let is_redundant = match source {
            MountSource::Symlink(_) => !create,
            MountSource::Host {
                access: Access::Read,
                as_owner,
                ..
            } => {
                let outer = target.parent().and_then(|parent| self.host_tree(parent));
                outer
                    .is_some_and(|tree| tree.access == Access::Read && (tree.as_owner || !as_owner))
            }
            _ => false,
        };
        if is_redundant {
            return None;
        }
        Some(Mount {
            target: target.into(),
            source: source.clone(),
            create,
            is_sent_by_supervisor: false,
        })
    }
}

impl fmt::Display for MountTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Mount { target, source, .. } in self.mounts() {
            let (kind, origin) = match &source {
                MountSource::Host {
                    path,
                    access: Access::Read,
                    ..
                } => ("read-only", Some(path)),
                MountSource::Host {
                    path,
                    access: Access::Write,
                    ..
                } => ("writable", Some(path)),
                MountSource::Tmpfs { writable: true } | MountSource::Proc | MountSource::Devpts => {
                    ("private", None)
                }
                MountSource::Tmpfs { writable: false }
                | MountSource::File(_)
                | MountSource::TrustBundle => ("generated", None),
                MountSource::Mask { .. } => ("hidden", None),
                MountSource::Symlink(text) | MountSource::SymlinkOverlay(text) => {
                    ("link", Some(text))
                }
            };
            write!(f, "  {kind:<10}{}", target.display())?;
            match origin.filter(|origin| **origin != target) {
                Some(origin) => writeln!(f, " -> {}", origin.display())?,
                None => writeln!(f)?,
            }
        }
        Ok(())
    }
}
