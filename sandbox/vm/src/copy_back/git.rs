//! What the copy back knows of git: which directories are git's, and what in them needs more than a rename.

mod diverged;
mod index;
mod rescue;
mod screen;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use weir_limits::Limits;

use super::{GuestVersion, Manifest};
use crate::tree;
use weir_git_guard::{max_config_bytes, read_config};

/// The names by which git recognises a directory of its own.
const GIT_MARKERS: [&str; 4] = ["HEAD", "objects", "refs", "commondir"];
/// The directory that a native sandbox keeps in a git directory.
pub(crate) const WEIR_GIT_SUBDIR: &str = "weir";
const CONFIG_FILES: [&str; 2] = ["config", "config.worktree"];

/// The directories above the changes that git could take for its own, before the changes, after them or in between.
#[derive(Default)]
pub(super) struct GitDirectories(BTreeSet<PathBuf>);

impl GitDirectories {
    fn find<'p>(changes: impl Iterator<Item = (&'p PathBuf, &'p GuestVersion)>, loan: &Manifest) -> GitDirectories {
        // Each directory that holds a change, with the markers that the changes give it.
        let mut added: BTreeMap<&Path, Vec<&str>> = BTreeMap::new();
        for (path, version) in changes {
            let directories = path.ancestors().skip(usize::from(!matches!(version, GuestVersion::Directory { .. })));
            for directory in directories {
                if added.contains_key(directory) || loan.tree_of(directory).is_none() {
                    break;
                }
                added.insert(directory, Vec::new());
            }
            let marker = GIT_MARKERS.into_iter().find(|marker| is_named(path, marker));
            if let (Some(marker), Some(markers)) = (marker, path.parent().and_then(|parent| added.get_mut(parent))) {
                markers.push(marker);
            }
        }
        let is_git = |(directory, markers): &(&Path, Vec<&str>)| {
            is_named(directory, ".git") || has_git_markers(|name| markers.contains(&name) || exists(directory, name))
        };
        GitDirectories(added.into_iter().filter(is_git).map(|(directory, _)| directory.into()).collect())
    }

    /// Those at and above `path`, the innermost first.
    fn enclosing<'p>(&self, path: &'p Path) -> impl Iterator<Item = &'p Path> {
        path.ancestors().filter(|above| self.0.contains(*above))
    }

    pub(super) fn innermost<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        self.enclosing(path).next()
    }

    fn outermost<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        self.enclosing(path).last()
    }

    /// Whether git might act on a copy of the file at `path`, in a copy of the directories around it.
    pub(super) fn might_be_executable_config(&self, path: &Path) -> bool {
        let Some(inner) = self.outermost(path).and_then(|git| path.strip_prefix(git).ok()) else {
            return is_named(path, ".git");
        };
        let names = [".git", "config", "config.worktree", "commondir", "alternates", "git-rebase-todo"];
        names.iter().any(|name| is_named(path, name)) || inner.iter().any(|part| fold_case(part) == "hooks")
    }
}

/// Whether [`original`] is wanted for a file of this name in a git directory.
pub(super) fn needs_original(path: &Path) -> bool {
    path.ends_with("index") || CONFIG_FILES.iter().any(|name| path.ends_with(name))
}

/// What is remembered of a configuration file or an index, to tell later what each side did to it.
pub(super) fn read_original(path: &Path, limits: &Limits) -> Option<Vec<u8>> {
    if path.ends_with("index") { index::digest(&tree::open_file(path).ok()?) } else { read_host_text(path, limits) }
}

/// The whole of one of git's small files on the host.
pub(crate) fn read_host_text(path: &Path, limits: &Limits) -> Option<Vec<u8>> {
    match path.parent() {
        // While a native sandbox runs in a repository, its configuration is a link into weir's own directory there.
        Some(git) if path.ends_with("config") => read_config(git, max_config_bytes(limits)),
        _ => read_text(tree::open_file(path).ok()?, limits),
    }
}

/// The whole of one of git's small files, unless it is too large to be one.
fn read_text(file: File, limits: &Limits) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    file.take(max_config_bytes(limits) as u64 + 1).read_to_end(&mut text).ok()?;
    (text.len() <= max_config_bytes(limits)).then_some(text)
}

fn has_git_markers(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}

fn exists(directory: &Path, name: &str) -> bool {
    directory.join(name).symlink_metadata().is_ok()
}

/// Ignores case, as the host's file system may.
fn is_named(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|own| fold_case(own).eq_ignore_ascii_case(name))
}

fn fold_case(name: &OsStr) -> String {
    name.to_string_lossy().to_uppercase().to_lowercase()
}
