//! Finding the git repository around the working directory, without running git.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::paths::read_pointer;

pub(super) struct Repository {
    /// The top of the work tree, or the working directory when there is none.
    pub(super) root: PathBuf,
    /// Where the objects, refs and hooks are.
    pub(super) git_dir: Option<PathBuf>,
}

impl Repository {
    /// A repository that holds one of `private` (a home full of dotfiles), or is someone else's, does not count.
    pub(super) fn discover(cwd: &Path, private: &[&Path]) -> Repository {
        let owner = cwd.metadata().map(|found| found.uid()).ok();
        for root in cwd.ancestors().take_while(|root| !private.iter().any(|path| path.starts_with(root))) {
            let git = root.join(".git");
            let Ok(found) = git.symlink_metadata() else { continue };
            if Some(found.uid()) != owner && found.uid() != rustix::process::geteuid().as_raw() {
                break;
            }
            return Repository {
                root: root.into(),
                git_dir: if found.is_dir() { Some(git) } else { linked_git_dir(root) },
            };
        }
        Repository { root: cwd.into(), git_dir: None }
    }
}

/// The git directory of a linked worktree or a submodule.
///
/// An earlier sandbox could have rewritten the `.git` file, so its target counts only if it points back.
pub(crate) fn linked_git_dir(root: &Path) -> Option<PathBuf> {
    let git = gitfile_target(root)?;
    if let Some(back) = read_pointer(&git.join("gitdir")) {
        let worktrees = git.parent().filter(|parent| parent.ends_with("worktrees"))?;
        let points_back = git.join(back.trim()).canonicalize().ok()? == root.join(".git");
        return worktrees.parent().filter(|_| points_back && !git.starts_with(root)).map(Path::to_owned);
    }
    // A run in the superproject keeps the file behind a link.
    let config = read_pointer(&git.join("config")).or_else(|| read_pointer(&git.join("weir/config")))?;
    let back = config.lines().find_map(|line| line.trim().strip_prefix("worktree = "))?;
    (git.join(back).canonicalize().ok()? == root).then_some(git)
}

/// The `.git` files of a repository's linked worktrees, among the first `most` that it lists.
pub(crate) fn worktree_gitfiles(git: &Path, max_entries: usize) -> impl Iterator<Item = PathBuf> {
    git.join("worktrees").read_dir().into_iter().flatten().flatten().take(max_entries).filter_map(|entry| {
        let entry = entry.path();
        let pointer = entry.join(read_pointer(&entry.join("gitdir"))?.trim()).canonicalize().ok()?;
        (pointer.ends_with(".git") && gitfile_target(pointer.parent()?)? == entry).then_some(pointer)
    })
}

/// Where the `.git` file in `root` leads, if it is a file.
pub(crate) fn gitfile_target(root: &Path) -> Option<PathBuf> {
    let pointer = read_pointer(&root.join(".git"))?;
    root.join(pointer.strip_prefix("gitdir:")?.trim()).canonicalize().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn gitfile_is_followed_only_when_its_target_points_back() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let (tree, entry) = (dir.join("tree"), dir.join("main/.git/worktrees/tree"));
        fs::create_dir_all(tree.join("src")).unwrap();
        fs::create_dir_all(&entry).unwrap();
        fs::write(tree.join(".git"), format!("gitdir: {}\n", entry.display())).unwrap();
        assert_eq!(Repository::discover(&tree.join("src"), &[]).git_dir, None);
        fs::write(entry.join("gitdir"), format!("{}/.git\n", tree.display())).unwrap();
        let found = Repository::discover(&tree.join("src"), &[]);
        assert_eq!((found.root, found.git_dir), (tree.clone(), Some(dir.join("main/.git"))));
        assert_eq!(Repository::discover(&tree.join("src"), &[&tree]).root, tree.join("src"));
    }
}
