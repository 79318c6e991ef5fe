//! This module finds the git repository around a directory, and its linked worktrees, without
//! running git.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The location of a repository.
pub struct Repository {
    /// The top of the work tree, or the working directory when there is no repository.
    pub root: PathBuf,
    /// The directory that has the objects, refs and hooks.
    pub git_dir: Option<PathBuf>,
}

impl Repository {
    /// Finds the repository that contains `cwd`.
    ///
    /// It ignores a repository that belongs to another user, or that contains one of the `private`
    /// paths, as a repository of dotfiles contains the home.
    pub fn discover(cwd: &Path, private: &[&Path]) -> Repository {
        let owner = cwd.metadata().map(|metadata| metadata.uid()).ok();
        for root in cwd
            .ancestors()
            .take_while(|root| !private.iter().any(|path| path.starts_with(root)))
        {
            let git = root.join(".git");
            let Ok(metadata) = git.symlink_metadata() else {
                continue;
            };
            if Some(metadata.uid()) != owner
                && metadata.uid() != rustix::process::geteuid().as_raw()
            {
                break;
            }
            let git_dir = if metadata.is_dir() {
                Some(git)
            } else {
                linked_git_dir(root)
            };
            return Repository {
                root: root.into(),
                git_dir,
            };
        }
        Repository {
            root: cwd.into(),
            git_dir: None,
        }
    }
}

/// Returns the git directory of the linked worktree or submodule at `root`.
///
/// An earlier sandbox could have rewritten the `.git` file, so its target counts only if it points
/// back.
pub(crate) fn linked_git_dir(root: &Path) -> Option<PathBuf> {
    let git = gitfile_target(root)?;
    if let Some(back) = read_pointer(&git.join("gitdir")) {
        let worktrees = git
            .parent()
            .filter(|parent| parent.ends_with("worktrees"))?;
        if !points_back_to(&git, &back, root) || git.starts_with(root) {
            return None;
        }
        return worktrees.parent().map(Path::to_owned);
    }

    // A submodule names its work tree in its configuration. While a sandbox runs in the
    // superproject, that file is at `weir/config`.
    let config =
        read_pointer(&git.join("config")).or_else(|| read_pointer(&git.join("weir/config")))?;
    let back = config
        .split(|&byte| byte == b'\n')
        .find_map(|line| line.trim_ascii().strip_prefix(b"worktree = "))?;
    (git.join(trimmed_path(back)).canonicalize().ok()? == root).then_some(git)
}

/// Returns whether `gitdir`, the text of that file in the worktree entry `git`, names the `.git`
/// file in `root`.
fn points_back_to(git: &Path, gitdir: &[u8], root: &Path) -> bool {
    git.join(trimmed_path(gitdir))
        .canonicalize()
        .is_ok_and(|gitfile| gitfile == root.join(".git"))
}

/// Returns the `.git` files of a repository's linked worktrees, looking at no more than
/// `max_entries` of them.
pub(crate) fn worktree_gitfiles(git: &Path, max_entries: usize) -> impl Iterator<Item = PathBuf> {
    git.join("worktrees")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .take(max_entries)
        .filter_map(|entry| {
            let entry = entry.path();
            let pointer = entry
                .join(trimmed_path(&read_pointer(&entry.join("gitdir"))?))
                .canonicalize()
                .ok()?;
            (pointer.ends_with(".git") && gitfile_target(pointer.parent()?)? == entry)
                .then_some(pointer)
        })
}

/// Returns the directory that the `.git` file in `root` names, or `None` if `.git` is not such a
/// file.
pub(crate) fn gitfile_target(root: &Path) -> Option<PathBuf> {
    let pointer = read_pointer(&root.join(".git"))?;
    root.join(trimmed_path(pointer.strip_prefix(b"gitdir:")?))
        .canonicalize()
        .ok()
}

/// Returns `text` as a path, without the white space around it.
fn trimmed_path(text: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(text.trim_ascii()))
}

/// Reads the beginning of a file that names a path. A sandbox may have written the file, so it may
/// be huge, or a pipe.
fn read_pointer(path: &Path) -> Option<Vec<u8>> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
        .open(path)
        .ok()?;
    if !file.metadata().ok()?.is_file() {
        return None;
    }
    let mut text = Vec::new();
    file.take(libc::PATH_MAX as u64)
        .read_to_end(&mut text)
        .ok()?;
    Some(text)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn gitfile_is_followed_only_when_its_target_points_back() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let tree = dir.join("tree");
        let entry = dir.join("main/.git/worktrees/tree");
        fs::create_dir_all(tree.join("src")).unwrap();
        fs::create_dir_all(&entry).unwrap();
        fs::write(tree.join(".git"), format!("gitdir: {}\n", entry.display())).unwrap();
        assert_eq!(Repository::discover(&tree.join("src"), &[]).git_dir, None);

        fs::write(entry.join("gitdir"), format!("{}/.git\n", tree.display())).unwrap();
        let repository = Repository::discover(&tree.join("src"), &[]);
        assert_eq!(
            (repository.root, repository.git_dir),
            (tree.clone(), Some(dir.join("main/.git")))
        );
        assert_eq!(
            Repository::discover(&tree.join("src"), &[&tree]).root,
            tree.join("src")
        );
    }
}
