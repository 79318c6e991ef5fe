//! Following a host path to its end, remembering the links on the way.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use weir_limits::sandbox::HOST_FILE_BYTES;

/// The kernel gives up after as many (`MAXSYMLINKS`).
const LINKS: usize = 40;

/// An absolute path with every link followed. Unlike `canonicalize`, its end need not exist.
pub(crate) struct ResolvedPath {
    pub(crate) path: PathBuf,
    pub(super) exists: bool,
    /// Each link that was followed, with its text.
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
}

impl ResolvedPath {
    pub(crate) fn new(path: &Path) -> ResolvedPath {
        let mut found = ResolvedPath { path: "/".into(), exists: true, links: Vec::new() };
        found.walk(path);
        found
    }

    fn walk(&mut self, path: &Path) {
        for component in path.components() {
            match component {
                Component::RootDir => self.path = "/".into(),
                Component::ParentDir => drop(self.path.pop()),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    self.path.push(name);
                    match fs::read_link(&self.path) {
                        Ok(text) if self.links.len() < LINKS => {
                            self.links.push((self.path.clone(), text.clone()));
                            self.path.pop();
                            self.walk(&text);
                        }
                        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                        _ => self.exists = false,
                    }
                }
            }
        }
    }
}

pub(super) fn is_real_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

/// A regular file of the host's that the sandbox is to get an edited copy of.
pub(super) fn read_host_file(path: &Path) -> io::Result<Vec<u8>> {
    // Nothing of the kind is ever a pipe, so there is no reason to wait for one.
    weir_files::open(path)?;
    weir_files::read(path, HOST_FILE_BYTES.row().default)
}

/// The start of a file that names a path. A sandbox may have written it, so it may be huge, or a pipe.
pub(super) fn read_pointer(path: &Path) -> Option<String> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path).ok()?;
    file.metadata().ok().filter(|found| found.is_file())?;
    let mut text = String::new();
    file.take(libc::PATH_MAX as u64).read_to_string(&mut text).ok()?;
    Some(text)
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
        let found = ResolvedPath::new(&dir.join("link/../link/new"));
        assert_eq!((found.path, found.exists, found.links.len()), (dir.join("real/new"), false, 2));
        assert!(!ResolvedPath::new(&dir.join("loop")).exists);
    }
}
