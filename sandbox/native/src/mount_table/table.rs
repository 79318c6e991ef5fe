//! The sandbox's file tree: what is at each path, and how to change that without writing to the host.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::paths::ResolvedPath;
use crate::error::Error;

/// Directories of the home that stay writable even on the way to a project, since programs keep their files there.
const WRITABLE_HOME_DIRECTORIES: [&str; 6] = [".cache", ".config", ".local", ".local/share", ".local/state", "go"];
/// The entries of one directory that are looked at for what earlier runs have left beside the project.
const MAX_LEFTOVER_ENTRIES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Access {
    Read,
    Write,
}

/// What appears at a path inside.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum MountSource {
    /// A host file or tree. With `as_owner`, a sandbox started by root has the rights of its owner there.
    Host {
        path: PathBuf,
        access: Access,
        as_owner: bool,
    },
    /// An empty directory in memory.
    Tmpfs {
        writable: bool,
    },
    /// A read-only file with this text.
    File(String),
    /// Something unreadable, in place of what the host has.
    Mask {
        directory: bool,
    },
    Symlink(PathBuf),
    /// A link that is mounted over a file of the host's.
    SymlinkOverlay(PathBuf),
    TrustBundle,
    Proc,
    Devpts,
}

impl MountSource {
    pub(crate) fn host(path: &Path, access: Access, as_owner: bool) -> MountSource {
        MountSource::Host { path: path.into(), access, as_owner }
    }
}

/// One entry of the layout, as init gets it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Mount {
    pub(crate) target: PathBuf,
    pub(crate) source: MountSource,
    /// Whether init makes the mount point. It never does in a tree of the user's.
    pub(crate) create: bool,
    /// Whether the supervisor opens the tree and sends it.
    pub(crate) is_sent_by_supervisor: bool,
}

/// Paths sort by component, so a parent always comes before what is mounted inside it.
#[derive(Debug)]
pub(crate) struct MountTable {
    entries: BTreeMap<PathBuf, MountSource>,
    home: PathBuf,
}

/// A host tree that is mounted at its own path.
#[derive(Clone, Copy)]
struct HostTree<'a> {
    root: &'a Path,
    access: Access,
    as_owner: bool,
}

impl MountTable {
    pub(super) fn new(home: &Path) -> MountTable {
        MountTable { entries: BTreeMap::new(), home: home.into() }
    }

    pub(crate) fn insert(&mut self, target: &Path, source: MountSource) {
        self.entries.insert(target.into(), source);
    }

    /// Makes a host path appear at the same path, along with the links that lead to it.
    pub(super) fn share(&mut self, resolved: &ResolvedPath, access: Access, as_owner: bool) {
        if !resolved.exists {
            return;
        }
        self.insert_links(resolved);
        if resolved.path.parent().is_none() || resolved.path == Path::new("/dev") {
            self.share_children(&resolved.path, access, as_owner);
        } else {
            self.insert(&resolved.path, MountSource::host(&resolved.path, access, as_owner));
        }
    }

    pub(super) fn insert_links(&mut self, resolved: &ResolvedPath) {
        for (link, text) in &resolved.links {
            self.entries.entry(link.clone()).or_insert_with(|| MountSource::Symlink(text.clone()));
        }
    }

    /// Puts `source` at a path that the host may lack. False when that would mean writing to the host.
    pub(crate) fn try_insert(&mut self, target: &Path, source: MountSource) -> bool {
        if let Some(HostTree { access, as_owner, .. }) = self.host_tree(target)
            && target.symlink_metadata().is_err()
        {
            let parent = target.ancestors().find(|parent| parent.is_dir());
            let Some(parent) = parent.filter(|_| access == Access::Read) else { return false };
            // A mount needs something to sit on, so the parent is rebuilt in memory from its entries.
            self.insert(parent, MountSource::Tmpfs { writable: false });
            self.share_children(parent, access, as_owner);
        }
        self.insert(target, source);
        true
    }

    fn share_children(&mut self, parent: &Path, access: Access, as_owner: bool) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let path = entry.path();
            let source =
                fs::read_link(&path).map_or_else(|_| MountSource::host(&path, access, as_owner), MountSource::Symlink);
            if path != Path::new("/dev") {
                self.entries.entry(path).or_insert(source);
            }
        }
    }

    /// Keeps a host path from being changed, if it could be.
    pub(crate) fn make_read_only(&mut self, path: &Path) {
        if path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir()) {
            return;
        }
        for (target, access, as_owner) in self.exposures(path) {
            if access == Access::Write {
                self.pin_parents(&target);
                self.insert(&target, MountSource::host(path, Access::Read, as_owner));
            }
        }
    }

    /// Makes a path read-only without pinning the directories above it, which would make renames among them fail.
    pub(crate) fn make_read_only_unpinned(&mut self, path: &Path) {
        if let Some(HostTree { access: Access::Write, as_owner, .. }) = self.host_tree(path) {
            self.insert(path, MountSource::host(path, Access::Read, as_owner));
        }
    }

    /// Shows a host directory as empty and read-only, wherever a mount would show it.
    pub(super) fn show_as_empty(&mut self, path: &Path) {
        for (target, ..) in self.exposures(path) {
            self.pin_parents(&target);
            self.insert(&target, MountSource::Tmpfs { writable: false });
        }
    }

    /// Rebuilds a read-only host directory in memory, so that entries which the host adds or replaces do not show.
    pub(super) fn snapshot_entries(&mut self, directory: &Path) {
        if let Some(HostTree { access: Access::Read, as_owner, .. }) = self.host_tree(directory) {
            self.insert(directory, MountSource::Tmpfs { writable: false });
            self.share_children(directory, Access::Read, as_owner);
        }
    }

    /// Hides a file of a read-only tree, and any that takes its place later. The file need not exist yet.
    pub(super) fn hide_file(&mut self, file: &Path) {
        if let Some(parent) = file.ancestors().skip(1).find(|parent| parent.is_dir()) {
            self.snapshot_entries(parent);
        }
        if file.exists() {
            self.mask(file, false);
        }
    }

    /// The host directory through which the sandbox could write beside `path`, if there is one.
    pub(super) fn writable_source(&self, path: &Path) -> Option<PathBuf> {
        let target = self.writable_targets(path.parent()?).into_iter().next()?;
        match self.covering_mount(&target)? {
            (_, MountSource::Host { path, .. }) => Some(path.clone()),
            _ => None,
        }
    }

    /// Makes the directories that only lead to `project` read-only, where they would be private and writable.
    /// Otherwise `git worktree add ../feature` would succeed, and the work would never reach the host.
    pub(super) fn seal_ancestors(&mut self, project: &Path) {
        let Some((top, source)) = project.parent().and_then(|parent| self.covering_mount(parent)) else { return };
        let store = match source {
            MountSource::Host { path, access: Access::Write, .. } if *top == self.home && top != path => Some(path),
            MountSource::Tmpfs { writable: true } => None,
            _ => return,
        };
        let is_needed = |above: &Path| WRITABLE_HOME_DIRECTORIES.iter().any(|name| above == self.home.join(name));
        let ancestors = project.ancestors().skip(1).take_while(|above| above != top && !is_needed(above));
        let ancestors: Vec<&Path> = ancestors.collect();
        let Some(outermost) = ancestors.last() else { return };
        // What earlier runs have left there stays in sight.
        let mut leftovers = Vec::new();
        for directory in &ancestors {
            let Some(stored) = store.zip(directory.strip_prefix(top).ok()).map(|(store, rest)| store.join(rest)) else {
                break;
            };
            for entry in fs::read_dir(&stored).into_iter().flatten().flatten().take(MAX_LEFTOVER_ENTRIES) {
                let (target, path) = (directory.join(entry.file_name()), entry.path());
                let is_in_use = self.entries.keys().any(|known| known.starts_with(&target));
                let has_content = path.read_dir().is_ok_and(|mut all| all.next().is_some())
                    || path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0);
                if !is_in_use && has_content && path.to_str().is_some() && ResolvedPath::new(&path).links.is_empty() {
                    leftovers.push((target, MountSource::host(&path, Access::Write, true)));
                }
            }
        }
        self.entries.extend(leftovers);
        self.insert(outermost, MountSource::Tmpfs { writable: false });
    }

    /// Puts a link to `to` in place of a host file, which then cannot be changed.
    pub(crate) fn overlay_symlink(&mut self, path: &Path, to: PathBuf) {
        self.pin_parents(path);
        self.insert(path, MountSource::SymlinkOverlay(to));
    }

    /// Where inside a host path would be writable, were it not frozen.
    pub(super) fn writable_targets(&self, path: &Path) -> Vec<PathBuf> {
        let writable = self.exposures(path).into_iter().filter(|(_, access, _)| *access == Access::Write);
        writable.map(|(target, ..)| target).collect()
    }

    /// Hides a host path wherever a mount would show it. True if one would.
    pub(super) fn mask(&mut self, path: &Path, directory: bool) -> bool {
        let exposures = self.exposures(path);
        for (target, ..) in &exposures {
            self.pin_parents(target);
            self.insert(target, MountSource::Mask { directory });
        }
        !exposures.is_empty()
    }

    /// Hides the sockets that `listing` (`/proc/net/unix`) names, except those that were shared by name.
    pub(super) fn mask_sockets(&mut self, listing: &[u8]) {
        for line in listing.split(|&byte| byte == b'\n') {
            let Some(start) = line.windows(2).position(|pair| pair == b" /") else { continue };
            let Ok(path) = Path::new(OsStr::from_bytes(&line[start + 1..])).canonicalize() else { continue };
            if !self.has_entry(&path) && path.metadata().is_ok_and(|metadata| metadata.file_type().is_socket()) {
                self.mask(&path, false);
            }
        }
    }

    /// Hides what not everyone may read in the system's directories, for a sandbox that has root's own uid.
    pub(crate) fn mask_root_only(&mut self) {
        let system = self.entries.values().filter_map(|source| match source {
            // These are too large to walk at every start, and hold software rather than secrets.
            MountSource::Host { path, .. }
                if ["/usr", "/opt", "/nix", "/gnu", "/sys"].iter().any(|p| path.starts_with(p)) =>
            {
                None
            }
            MountSource::Host { path, as_owner: false, .. } => Some(path.clone()),
            _ => None,
        });
        let mut pending: Vec<PathBuf> = system.collect();
        while let Some(path) = pending.pop() {
            let Ok(metadata) = path.symlink_metadata() else { continue };
            if metadata.mode() & libc::S_IROTH == 0 {
                self.mask(&path, metadata.is_dir());
            } else if metadata.is_dir() && self.host_tree(&path).is_some_and(|tree| !tree.as_owner) {
                let entries = fs::read_dir(&path).into_iter().flatten().flatten();
                let not_links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
                pending.extend(not_links.map(|entry| entry.path()));
            }
        }
    }

    /// Keeps in place each read-only path that lies inside a writable tree.
    pub(super) fn pin_read_only(&mut self) {
        let read_only = self.entries.iter().filter(|(target, source)| {
            matches!(source, MountSource::Host { access: Access::Read, .. })
                && target.parent().is_some_and(|parent| self.is_writable(parent))
        });
        for target in read_only.map(|(target, _)| target.clone()).collect::<Vec<_>>() {
            self.pin_parents(&target);
        }
    }

    /// A mount point cannot be renamed, but a directory above it can, which would make room for a forgery.
    fn pin_parents(&mut self, target: &Path) {
        let cover = target.parent().and_then(|parent| self.covering_mount(parent));
        let Some((root, MountSource::Host { path, access: Access::Write, as_owner })) = cover else { return };
        let between = target.strip_prefix(root).into_iter().flat_map(|rest| rest.ancestors().skip(1));
        let pins: Vec<_> = between
            .filter(|rest| !rest.as_os_str().is_empty())
            .map(|rest| (root.join(rest), MountSource::host(&path.join(rest), Access::Write, *as_owner)))
            .collect();
        self.entries.extend(pins);
    }

    /// Where a host path shows inside: at its own path, under the home, or both.
    fn exposures(&self, host_path: &Path) -> Vec<(PathBuf, Access, bool)> {
        let shown = self.entries.iter().filter_map(|(root, source)| {
            let MountSource::Host { path, access, as_owner } = source else { return None };
            let target: PathBuf = root.components().chain(host_path.strip_prefix(path).ok()?.components()).collect();
            (self.covering_mount(&target)?.0 == root).then_some((target, *access, *as_owner))
        });
        shown.collect()
    }

    /// The innermost mount at or above `target`.
    pub(crate) fn covering_mount(&self, target: &Path) -> Option<(&PathBuf, &MountSource)> {
        let entries = target.ancestors().filter_map(|above| self.entries.get_key_value(above));
        entries.into_iter().find(|(_, source)| !matches!(source, MountSource::Symlink(_)))
    }

    fn host_tree(&self, target: &Path) -> Option<HostTree<'_>> {
        match self.covering_mount(target)? {
            (root, MountSource::Host { path, access, as_owner }) if root == path => {
                Some(HostTree { root, access: *access, as_owner: *as_owner })
            }
            _ => None,
        }
    }

    /// Whether `target` has an entry of its own.
    pub(super) fn has_entry(&self, target: &Path) -> bool {
        self.entries.contains_key(target)
    }

    /// Whether the host's `path` is visible inside.
    pub(crate) fn is_visible(&self, path: &Path) -> bool {
        self.host_tree(path).is_some()
    }

    /// The writable host tree that holds `path`.
    pub(super) fn writable_root(&self, path: &Path) -> Option<&Path> {
        self.host_tree(path).filter(|tree| tree.access == Access::Write).map(|tree| tree.root)
    }

    pub(crate) fn is_writable(&self, path: &Path) -> bool {
        self.writable_root(path).is_some()
    }

    pub(super) fn check_utf8(&self) -> Result<(), Error> {
        match self.entries.keys().find(|path| path.to_str().is_none()) {
            Some(path) => Err(Error::NotUtf8(path.clone())),
            None => Ok(()),
        }
    }

    /// The entries in the order of mounting.
    pub(crate) fn mounts(&self) -> Vec<Mount> {
        let mounts = self.entries.iter().filter_map(|(target, source)| {
            let create = match target.parent().and_then(|parent| self.covering_mount(parent)) {
                Some((_, MountSource::Mask { .. } | MountSource::Proc | MountSource::Devpts)) => return None,
                Some((root, MountSource::Host { path, .. })) => *root == self.home && root != path,
                _ => true,
            };
            let is_there_already = match source {
                MountSource::Symlink(_) => !create,
                MountSource::Host { access: Access::Read, as_owner, .. } => {
                    (target.parent().and_then(|p| self.host_tree(p)))
                        .is_some_and(|tree| tree.access == Access::Read && (tree.as_owner || !as_owner))
                }
                _ => false,
            };
            (!is_there_already).then(|| Mount {
                target: target.clone(),
                source: source.clone(),
                create,
                is_sent_by_supervisor: false,
            })
        });
        mounts.collect()
    }
}

impl fmt::Display for MountTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Mount { target, source, .. } in self.mounts() {
            let (kind, origin) = match &source {
                MountSource::Host { path, access: Access::Read, .. } => ("read-only", Some(path)),
                MountSource::Host { path, access: Access::Write, .. } => ("writable", Some(path)),
                MountSource::Tmpfs { writable: true } | MountSource::Proc | MountSource::Devpts => ("private", None),
                MountSource::Tmpfs { writable: false } | MountSource::File(_) | MountSource::TrustBundle => {
                    ("generated", None)
                }
                MountSource::Mask { .. } => ("hidden", None),
                MountSource::Symlink(text) | MountSource::SymlinkOverlay(text) => ("link", Some(text)),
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

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    fn table_sharing(access: Access) -> (tempfile::TempDir, PathBuf, MountTable) {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let mut layout = MountTable::new(Path::new("/home/someone"));
        layout.share(&ResolvedPath::new(&dir), access, false);
        (scratch, dir, layout)
    }

    #[test]
    fn read_only_file_pins_its_parent_directories() {
        let (_scratch, dir, mut layout) = table_sharing(Access::Write);
        layout.make_read_only(&dir.join("a/b/policy.yaml"));
        for (path, access) in [("a", Access::Write), ("a/b", Access::Write), ("a/b/policy.yaml", Access::Read)] {
            assert_eq!(layout.entries[&dir.join(path)], MountSource::host(&dir.join(path), access, false));
        }
        assert!(layout.mounts().iter().skip(1).all(|mount| !mount.create));
    }

    #[test]
    fn missing_path_is_never_created_in_a_writable_host_tree() {
        let (_scratch, dir, mut layout) = table_sharing(Access::Write);
        assert!(!layout.try_insert(&dir.join("new"), MountSource::Tmpfs { writable: true }));
        assert!(!layout.has_entry(&dir.join("new")));
    }

    #[test]
    fn listed_host_sockets_are_masked() {
        let (_scratch, dir, mut layout) = table_sharing(Access::Read);
        let _listener = UnixListener::bind(dir.join("a b.sock")).unwrap();
        layout.mask_sockets(&fs::read("/proc/net/unix").unwrap());
        assert_eq!(layout.entries[&dir.join("a b.sock")], MountSource::Mask { directory: false });
    }
}
