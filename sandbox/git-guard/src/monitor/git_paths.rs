//! These functions classify paths by what git does with them. The monitor process uses them to
//! decide which of a sandbox's new files and symbolic links could affect the host's git.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use weir_limits::sandbox::GIT_DEPTH;

use crate::directory::is_quarantined;
use crate::project::Project;

/// The subdirectories of a git directory in which git writes files. It also writes to the files at
/// the top level.
const WRITTEN_BY_GIT: [&str; 12] = [
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "rebase-apply",
    "rebase-merge",
    "refs",
    "reftable",
    "rr-cache",
    "sequencer",
    "worktrees",
];
/// These entries are checked together with their repository (see `enforcer`), and they may
/// legitimately be symbolic links.
const CHECKED_WITH_REPOSITORY: [&str; 5] =
    ["commondir", "config", "config.worktree", "hooks", "weir"];
/// A longer path than this leaves no space for git's own names below it.
const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize - 512;

/// Returns whether git may open `path`, or a file below it, for writing.
pub(crate) fn is_written_by_git(path: &Path, project: &Project) -> bool {
    let Some(relative) = relative_to_git_dir(path, project) else {
        return false;
    };
    // Below `logs` and `refs`, such a name is only part of a branch's name.
    let is_checked = relative
        .iter()
        .any(|part| CHECKED_WITH_REPOSITORY.iter().any(|name| part == *name))
        && !relative.starts_with("logs")
        && !relative.starts_with("refs");
    let is_written = relative.iter().count() == 1
        || WRITTEN_BY_GIT.iter().any(|name| relative.starts_with(name));
    is_written && !is_checked && !relative.file_name().is_some_and(is_quarantined)
}

/// Returns `path` relative to the project's git directory, or else to the nearest `.git` directory
/// in the project.
fn relative_to_git_dir<'a>(path: &'a Path, project: &Project) -> Option<&'a Path> {
    if let Some(relative) = project
        .git_dir
        .as_ref()
        .and_then(|git| path.strip_prefix(git).ok())
    {
        return Some(relative);
    }
    let git = path
        .ancestors()
        .skip(1)
        .find(|ancestor| ancestor.ends_with(".git") && ancestor.starts_with(&project.root))?;
    path.strip_prefix(git).ok()
}

/// Returns whether `path` is where a repository keeps the git directories of its submodules or
/// worktrees.
pub(crate) fn is_in_modules_or_worktrees(path: &Path) -> bool {
    let is_container =
        |ancestor: &Path| ancestor.ends_with("modules") || ancestor.ends_with("worktrees");
    let is_repository = |ancestor: &Path| ancestor.join("HEAD").symlink_metadata().is_ok();
    // This test of the names alone spares most paths the file system calls below.
    if !path.ancestors().any(is_container) {
        return false;
    }
    let relative = path
        .ancestors()
        .find(|ancestor| is_repository(ancestor))
        .and_then(|git| path.strip_prefix(git).ok());
    relative.is_some_and(|relative| {
        relative.starts_with("modules") || relative.starts_with("worktrees")
    })
}

/// Returns whether `path` is deeper than the monitor's search goes.
pub(crate) fn is_too_deep(path: &Path, project: &Project) -> bool {
    let depth = path
        .strip_prefix(&project.root)
        .unwrap_or(path)
        .components()
        .count();
    depth as u64 > GIT_DEPTH.row().default || path.as_os_str().len() > MAX_PATH_BYTES
}

/// Returns whether `path` is the link with which `git init` tests whether links work, and which it
/// removes at once. If that link were quarantined first, git would conclude that links do not work.
pub(crate) fn is_symlink_probe(path: &Path) -> bool {
    let has_its_name = path
        .file_name()
        .is_some_and(|name| name.len() == "tXXXXXX".len() && name.as_bytes()[0] == b't');
    has_its_name
        && fs::read_link(path)
            .ok()
            .is_none_or(|target| target == Path::new("testing"))
}
