//! This module resolves the symbolic links in a path, and records each link that it follows.
//!
//! The links matter to a sandbox: one that lies in a writable directory could have been created by
//! an earlier run.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// The kernel stops after following this many links (`MAXSYMLINKS`).
const MAX_SYMLINKS: usize = 40;

/// An absolute path with every symbolic link followed. Unlike with `canonicalize`, the path need
/// not exist.
pub struct ResolvedPath {
    /// The path after resolution.
    pub path: PathBuf,
    /// Whether every component of the path exists.
    pub exists: bool,
    /// The links that were followed, in order.
    pub links: Vec<Symlink>,
}

/// A symbolic link that was followed on the way to a [`ResolvedPath`].
pub struct Symlink {
    /// The location of the link itself.
    pub path: PathBuf,
    /// The link's content, as `readlink` returns it.
    pub target: PathBuf,
}

impl ResolvedPath {
    /// Resolves `path`, which should be absolute.
    pub fn new(path: &Path) -> ResolvedPath {
        let mut resolved = ResolvedPath {
            path: "/".into(),
            exists: true,
            links: Vec::new(),
        };
        resolved.walk(path);
        resolved
    }

    /// Returns the location of each link that was followed.
    pub fn link_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.links.iter().map(|link| &link.path)
    }

    /// Returns the location of each link that was followed, and then the final path.
    pub fn hops(&self) -> impl Iterator<Item = &PathBuf> {
        self.link_paths().chain([&self.path])
    }

    fn walk(&mut self, path: &Path) {
        for component in path.components() {
            match component {
                Component::RootDir => self.path = "/".into(),
                Component::ParentDir => {
                    self.path.pop();
                }
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    self.path.push(name);
                    match fs::read_link(&self.path) {
                        Ok(target) if self.links.len() < MAX_SYMLINKS => {
                            self.links.push(Symlink {
                                path: self.path.clone(),
                                target: target.clone(),
                            });
                            self.path.pop();
                            self.walk(&target);
                        }
                        // The entry exists, and is not a link.
                        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                        _ => self.exists = false,
                    }
                }
            }
        }
    }
}

/// Returns the absolute `path` with every link followed, as far as the path exists.
pub fn resolve_path(path: &Path) -> PathBuf {
    ResolvedPath::new(path).path
}

/// Opens `path` as a process whose root directory is `root` would. `resolve` adds to
/// `RESOLVE_IN_ROOT`.
pub fn open_in_root(
    root: impl AsFd,
    path: &Path,
    flags: OFlags,
    resolve: ResolveFlags,
) -> Result<OwnedFd, Errno> {
    const MAX_ATTEMPTS: usize = 8;
    for _ in 0..MAX_ATTEMPTS {
        match rustix::fs::openat2(
            &root,
            path,
            flags,
            Mode::empty(),
            resolve | ResolveFlags::IN_ROOT,
        ) {
            // The kernel gives up on `..` when anything on the machine is renamed or mounted during
            // the lookup.
            Err(Errno::AGAIN) => {}
            result => return result,
        }
    }
    Err(Errno::AGAIN)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn follows_links_to_a_missing_end_and_stops_at_a_loop() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        fs::create_dir(dir.join("real")).unwrap();
        symlink("real", dir.join("link")).unwrap();
        symlink("loop", dir.join("loop")).unwrap();

        let resolved = ResolvedPath::new(&dir.join("link/../link/new"));
        assert_eq!(
            (resolved.path, resolved.exists, resolved.links.len()),
            (dir.join("real/new"), false, 2)
        );
        assert!(!ResolvedPath::new(&dir.join("loop")).exists);
    }
}
