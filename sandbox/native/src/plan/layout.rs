//! The sandbox's file tree: what is at each path, and how to change that without writing to the host.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::paths::Resolved;
use crate::error::Error;

/// Directories of the home that stay writable even on the way to a project, since programs keep their files there.
const PROGRAMS_WRITE: [&str; 6] = [".cache", ".config", ".local", ".local/share", ".local/state", "go"];
/// The entries of one directory that are looked at for what earlier runs have left beside the project.
const LEFT_BESIDE: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Access {
    Read,
    Write,
}

/// What appears at a path inside.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Source {
    /// A host file or tree. With `as_owner`, a sandbox started by root has the rights of its owner there.
    Host {
        path: PathBuf,
        access: Access,
        as_owner: bool,
    },
    /// An empty directory in memory.
    Scratch {
        writable: bool,
    },
    /// A read-only file with this text.
    File(String),
    /// Something unreadable, in place of what the host has.
    Mask {
        directory: bool,
    },
    Link(PathBuf),
    /// A link that is mounted over a file of the host's.
    Redirect(PathBuf),
    Bundle,
    Proc,
    Terminals,
}

impl Source {
    pub(crate) fn host(path: &Path, access: Access, as_owner: bool) -> Source {
        Source::Host { path: path.into(), access, as_owner }
    }
}

/// One entry of the layout, as init gets it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Mount {
    pub(crate) target: PathBuf,
    pub(crate) source: Source,
    /// Whether init makes the mount point. It never does in a tree of the user's.
    pub(crate) create: bool,
    /// Whether the supervisor opens the tree and sends it.
    pub(crate) handed_over: bool,
}

/// Paths sort by component, so a parent always comes before what is mounted inside it.
#[derive(Debug)]
pub(crate) struct Layout {
    entries: BTreeMap<PathBuf, Source>,
    home: PathBuf,
}

/// A host tree that is mounted at its own path.
#[derive(Clone, Copy)]
struct Shared<'a> {
    root: &'a Path,
    access: Access,
    as_owner: bool,
}

impl Layout {
    pub(super) fn new(home: &Path) -> Layout {
        Layout { entries: BTreeMap::new(), home: home.into() }
    }

    pub(crate) fn put(&mut self, target: &Path, source: Source) {
        self.entries.insert(target.into(), source);
    }

    /// Makes a host path appear at the same path, along with the links that lead to it.
    pub(super) fn share(&mut self, found: &Resolved, access: Access, as_owner: bool) {
        if !found.exists {
            return;
        }
        self.put_links(found);
        if found.path.parent().is_none() || found.path == Path::new("/dev") {
            self.share_children(&found.path, access, as_owner);
        } else {
            self.put(&found.path, Source::host(&found.path, access, as_owner));
        }
    }

    pub(super) fn put_links(&mut self, found: &Resolved) {
        for (link, text) in &found.links {
            self.entries.entry(link.clone()).or_insert_with(|| Source::Link(text.clone()));
        }
    }

    /// Puts `source` at a path that the host may lack. False when that would mean writing to the host.
    pub(crate) fn make(&mut self, target: &Path, source: Source) -> bool {
        if let Some(Shared { access, as_owner, .. }) = self.shared(target)
            && target.symlink_metadata().is_err()
        {
            let parent = target.ancestors().find(|parent| parent.is_dir());
            let Some(parent) = parent.filter(|_| access == Access::Read) else { return false };
            // A mount needs something to sit on, so the parent is rebuilt in memory from its entries.
            self.put(parent, Source::Scratch { writable: false });
            self.share_children(parent, access, as_owner);
        }
        self.put(target, source);
        true
    }

    fn share_children(&mut self, parent: &Path, access: Access, as_owner: bool) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let path = entry.path();
            let source = fs::read_link(&path).map_or_else(|_| Source::host(&path, access, as_owner), Source::Link);
            if path != Path::new("/dev") {
                self.entries.entry(path).or_insert(source);
            }
        }
    }

    /// Keeps a host path from being changed, if it could be.
    pub(crate) fn freeze(&mut self, path: &Path) {
        if path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            return;
        }
        for (target, access, as_owner) in self.appearances(path) {
            if access == Access::Write {
                self.pin_parents(&target);
                self.put(&target, Source::host(path, Access::Read, as_owner));
            }
        }
    }

    /// Makes a path read-only without pinning the directories above it, which would make renames among them fail.
    pub(crate) fn freeze_in_place(&mut self, path: &Path) {
        if let Some(Shared { access: Access::Write, as_owner, .. }) = self.shared(path) {
            self.put(path, Source::host(path, Access::Read, as_owner));
        }
    }

    /// Shows a host directory as empty and read-only, wherever a mount would show it.
    pub(super) fn empty(&mut self, path: &Path) {
        for (target, ..) in self.appearances(path) {
            self.pin_parents(&target);
            self.put(&target, Source::Scratch { writable: false });
        }
    }

    /// Rebuilds a read-only host directory in memory, so that entries which the host adds or replaces do not show.
    pub(super) fn fix_entries(&mut self, directory: &Path) {
        if let Some(Shared { access: Access::Read, as_owner, .. }) = self.shared(directory) {
            self.put(directory, Source::Scratch { writable: false });
            self.share_children(directory, Access::Read, as_owner);
        }
    }

    /// Hides a file of a read-only tree, and any that takes its place later. The file need not exist yet.
    pub(super) fn leave_out(&mut self, file: &Path) {
        if let Some(parent) = file.ancestors().skip(1).find(|parent| parent.is_dir()) {
            self.fix_entries(parent);
        }
        if file.exists() {
            self.mask(file, false);
        }
    }

    /// The host directory through which the sandbox could write beside `path`, if there is one.
    pub(super) fn writable_holder(&self, path: &Path) -> Option<PathBuf> {
        let target = self.writable_appearances(path.parent()?).into_iter().next()?;
        match self.cover(&target)? {
            (_, Source::Host { path, .. }) => Some(path.clone()),
            _ => None,
        }
    }

    /// Makes the directories that only lead to `project` read-only, where they would be private and writable.
    /// Otherwise `git worktree add ../feature` would succeed, and the work would never reach the host.
    pub(super) fn seal_way_to(&mut self, project: &Path) {
        let Some((top, source)) = project.parent().and_then(|parent| self.cover(parent)) else { return };
        let store = match source {
            Source::Host { path, access: Access::Write, .. } if *top == self.home && top != path => Some(path),
            Source::Scratch { writable: true } => None,
            _ => return,
        };
        let is_needed = |above: &Path| PROGRAMS_WRITE.iter().any(|name| above == self.home.join(name));
        let way = project.ancestors().skip(1).take_while(|above| above != top && !is_needed(above));
        let way: Vec<&Path> = way.collect();
        let Some(outermost) = way.last() else { return };
        // What earlier runs have left there stays in sight.
        let mut left = Vec::new();
        for directory in &way {
            let Some(kept) = store.zip(directory.strip_prefix(top).ok()).map(|(store, rest)| store.join(rest)) else {
                break;
            };
            for entry in fs::read_dir(&kept).into_iter().flatten().flatten().take(LEFT_BESIDE) {
                let (target, path) = (directory.join(entry.file_name()), entry.path());
                let is_in_use = self.entries.keys().any(|known| known.starts_with(&target));
                let has_content = path.read_dir().is_ok_and(|mut all| all.next().is_some())
                    || path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
                if !is_in_use && has_content && path.to_str().is_some() && Resolved::new(&path).links.is_empty() {
                    left.push((target, Source::host(&path, Access::Write, true)));
                }
            }
        }
        self.entries.extend(left);
        self.put(outermost, Source::Scratch { writable: false });
    }

    /// Puts a link to `to` in place of a host file, which then cannot be changed.
    pub(crate) fn redirect(&mut self, path: &Path, to: PathBuf) {
        self.pin_parents(path);
        self.put(path, Source::Redirect(to));
    }

    /// Where inside a host path would be writable, were it not frozen.
    pub(super) fn writable_appearances(&self, path: &Path) -> Vec<PathBuf> {
        let writable = self.appearances(path).into_iter().filter(|(_, access, _)| *access == Access::Write);
        writable.map(|(target, ..)| target).collect()
    }

    /// Hides a host path wherever a mount would show it. True if one would.
    pub(super) fn mask(&mut self, path: &Path, directory: bool) -> bool {
        let appearances = self.appearances(path);
        for (target, ..) in &appearances {
            self.pin_parents(target);
            self.put(target, Source::Mask { directory });
        }
        !appearances.is_empty()
    }

    /// Hides the sockets that `listing` (`/proc/net/unix`) names, except those that were shared by name.
    pub(super) fn mask_sockets(&mut self, listing: &[u8]) {
        for line in listing.split(|&byte| byte == b'\n') {
            let Some(start) = line.windows(2).position(|pair| pair == b" /") else { continue };
            let Ok(path) = Path::new(OsStr::from_bytes(&line[start + 1..])).canonicalize() else { continue };
            if !self.names(&path) && path.metadata().is_ok_and(|found| found.file_type().is_socket()) {
                self.mask(&path, false);
            }
        }
    }

    /// Hides what not everyone may read in the system's directories, for a sandbox that has root's own uid.
    pub(crate) fn mask_root_only(&mut self) {
        let system = self.entries.values().filter_map(|source| match source {
            // These are too large to walk at every start, and hold software rather than secrets.
            Source::Host { path, .. }
                if ["/usr", "/opt", "/nix", "/gnu", "/sys"].iter().any(|p| path.starts_with(p)) =>
            {
                None
            }
            Source::Host { path, as_owner: false, .. } => Some(path.clone()),
            _ => None,
        });
        let mut pending: Vec<PathBuf> = system.collect();
        while let Some(path) = pending.pop() {
            let Ok(found) = path.symlink_metadata() else { continue };
            if found.mode() & libc::S_IROTH == 0 {
                self.mask(&path, found.is_dir());
            } else if found.is_dir() && self.shared(&path).is_some_and(|by| !by.as_owner) {
                let entries = fs::read_dir(&path).into_iter().flatten().flatten();
                let not_links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
                pending.extend(not_links.map(|entry| entry.path()));
            }
        }
    }

    /// Keeps in place each read-only path that lies inside a writable tree.
    pub(super) fn pin_read_only(&mut self) {
        let read_only = self.entries.iter().filter(|(target, source)| {
            matches!(source, Source::Host { access: Access::Read, .. })
                && target.parent().is_some_and(|parent| self.is_writable(parent))
        });
        for target in read_only.map(|(target, _)| target.clone()).collect::<Vec<_>>() {
            self.pin_parents(&target);
        }
    }

    /// A mount point cannot be renamed, but a directory above it can, which would make room for a forgery.
    fn pin_parents(&mut self, target: &Path) {
        let cover = target.parent().and_then(|parent| self.cover(parent));
        let Some((root, Source::Host { path, access: Access::Write, as_owner })) = cover else { return };
        let between = target.strip_prefix(root).into_iter().flat_map(|rest| rest.ancestors().skip(1));
        let pins: Vec<_> = between
            .filter(|rest| !rest.as_os_str().is_empty())
            .map(|rest| (root.join(rest), Source::host(&path.join(rest), Access::Write, *as_owner)))
            .collect();
        self.entries.extend(pins);
    }

    /// Where a host path shows inside: at its own path, under the home, or both.
    fn appearances(&self, host_path: &Path) -> Vec<(PathBuf, Access, bool)> {
        let shown = self.entries.iter().filter_map(|(root, source)| {
            let Source::Host { path, access, as_owner } = source else { return None };
            let target: PathBuf = root.components().chain(host_path.strip_prefix(path).ok()?.components()).collect();
            (self.cover(&target)?.0 == root).then_some((target, *access, *as_owner))
        });
        shown.collect()
    }

    /// The innermost mount at or above `target`.
    pub(crate) fn cover(&self, target: &Path) -> Option<(&PathBuf, &Source)> {
        let entries = target.ancestors().filter_map(|above| self.entries.get_key_value(above));
        entries.into_iter().find(|(_, source)| !matches!(source, Source::Link(_)))
    }

    fn shared(&self, target: &Path) -> Option<Shared<'_>> {
        match self.cover(target)? {
            (root, Source::Host { path, access, as_owner }) if root == path => {
                Some(Shared { root, access: *access, as_owner: *as_owner })
            }
            _ => None,
        }
    }

    /// Whether `target` has an entry of its own.
    pub(super) fn names(&self, target: &Path) -> bool {
        self.entries.contains_key(target)
    }

    /// Whether the host's `path` is visible inside.
    pub(crate) fn shows(&self, path: &Path) -> bool {
        self.shared(path).is_some()
    }

    /// The writable host tree that holds `path`.
    pub(super) fn writable_root(&self, path: &Path) -> Option<&Path> {
        self.shared(path).filter(|by| by.access == Access::Write).map(|by| by.root)
    }

    pub(crate) fn is_writable(&self, path: &Path) -> bool {
        self.writable_root(path).is_some()
    }

    pub(super) fn check_names(&self) -> Result<(), Error> {
        match self.entries.keys().find(|path| path.to_str().is_none()) {
            Some(path) => Err(Error::NotUtf8(path.clone())),
            None => Ok(()),
        }
    }

    /// The entries in the order of mounting.
    pub(crate) fn mounts(&self) -> Vec<Mount> {
        let mounts = self.entries.iter().filter_map(|(target, source)| {
            let create = match target.parent().and_then(|parent| self.cover(parent)) {
                Some((_, Source::Mask { .. } | Source::Proc | Source::Terminals)) => return None,
                Some((root, Source::Host { path, .. })) => *root == self.home && root != path,
                _ => true,
            };
            let is_there_already = match source {
                Source::Link(_) => !create,
                Source::Host { access: Access::Read, as_owner, .. } => (target.parent().and_then(|p| self.shared(p)))
                    .is_some_and(|by| by.access == Access::Read && (by.as_owner || !as_owner)),
                _ => false,
            };
            (!is_there_already).then(|| Mount {
                target: target.clone(),
                source: source.clone(),
                create,
                handed_over: false,
            })
        });
        mounts.collect()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Mount { target, source, .. } in self.mounts() {
            let (kind, origin) = match &source {
                Source::Host { path, access: Access::Read, .. } => ("read-only", Some(path)),
                Source::Host { path, access: Access::Write, .. } => ("writable", Some(path)),
                Source::Scratch { writable: true } | Source::Proc | Source::Terminals => ("private", None),
                Source::Scratch { writable: false } | Source::File(_) | Source::Bundle => ("generated", None),
                Source::Mask { .. } => ("hidden", None),
                Source::Link(text) | Source::Redirect(text) => ("link", Some(text)),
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

    fn sharing(access: Access) -> (tempfile::TempDir, PathBuf, Layout) {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let mut layout = Layout::new(Path::new("/home/someone"));
        layout.share(&Resolved::new(&dir), access, false);
        (scratch, dir, layout)
    }

    #[test]
    fn a_frozen_file_pins_the_directories_above_it() {
        let (_scratch, dir, mut layout) = sharing(Access::Write);
        layout.freeze(&dir.join("a/b/policy.yaml"));
        for (path, access) in [("a", Access::Write), ("a/b", Access::Write), ("a/b/policy.yaml", Access::Read)] {
            assert_eq!(layout.entries[&dir.join(path)], Source::host(&dir.join(path), access, false));
        }
        assert!(layout.mounts().iter().skip(1).all(|mount| !mount.create));
    }

    #[test]
    fn a_missing_path_is_never_made_in_a_writable_host_tree() {
        let (_scratch, dir, mut layout) = sharing(Access::Write);
        assert!(!layout.make(&dir.join("new"), Source::Scratch { writable: true }));
        assert!(!layout.names(&dir.join("new")));
    }

    #[test]
    fn listed_host_sockets_are_masked() {
        let (_scratch, dir, mut layout) = sharing(Access::Read);
        let _listener = UnixListener::bind(dir.join("a b.sock")).unwrap();
        layout.mask_sockets(&fs::read("/proc/net/unix").unwrap());
        assert_eq!(layout.entries[&dir.join("a b.sock")], Source::Mask { directory: false });
    }
}
