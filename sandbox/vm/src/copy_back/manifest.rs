//! The manifest is the host's record of the writable trees (directories or single files) as they
//! were when they were copied into a guest. It shows later whether the host has changed them too.
//!
//! It is written to the run's directory, so its serialized field names are a stored format.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;

use super::git::files::{needs_original, read_original};
use super::staging::{is_staging, staging_name};
use crate::tree::{EntryMetadata, TreeListing, join_relative, path_map};

/// The original state of the writable trees. Every path is an absolute path on the host.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) trees: Vec<WritableTree>,
    /// The paths among git's files that `--rw` names, where the guest may write hooks and any
    /// settings.
    #[serde(rename = "unscreened")]
    pub(crate) exempt_paths: Vec<PathBuf>,
    /// The metadata of every entry in the trees.
    #[serde(rename = "known", with = "path_map")]
    pub(super) entries: TreeListing,
    /// The text of each git configuration file, and the digest of each git index.
    #[serde(with = "path_map")]
    pub(super) originals: BTreeMap<PathBuf, Vec<u8>>,
    /// The text that the guest was given in place of each git configuration file, without its
    /// secrets.
    #[serde(with = "path_map")]
    pub(crate) substitutes: BTreeMap<PathBuf, Vec<u8>>,
}

/// A tree whose changes are copied back.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WritableTree {
    /// The tree's root in the guest.
    #[serde(rename = "inside")]
    pub(crate) guest_path: PathBuf,
    /// The tree's root on the host.
    pub(crate) root: PathBuf,
    /// Whether the guest may write at and under each of these paths. The nearest ancestor decides,
    /// and the default is yes.
    #[serde(with = "path_map")]
    pub(crate) writable: BTreeMap<PathBuf, bool>,
}

impl Manifest {
    /// Adds a tree, whose entries `listing` gives by their relative paths.
    pub(crate) fn add_tree(&mut self, tree: WritableTree, listing: &TreeListing, limits: &Limits) {
        let is_in_git_dir = |path: &Path| {
            path.parent()
                .is_some_and(|parent| listing.contains_key(&parent.join("HEAD")))
        };
        for (relative_path, metadata) in listing {
            let path = join_relative(&tree.root, relative_path);
            if needs_original(relative_path)
                && is_in_git_dir(relative_path)
                && let Some(original) = read_original(&path, limits)
            {
                self.originals.insert(path.clone(), original);
            }
            self.entries.insert(path, *metadata);
        }
        self.trees.push(tree);
    }

    /// Returns whether `current`, which is `None` for a missing entry, is what the manifest records
    /// at `path`.
    pub(super) fn matches(&self, path: &Path, current: Option<EntryMetadata>) -> bool {
        match (self.entries.get(path), current) {
            (None, None) => true,
            (Some(recorded), Some(current)) => recorded.matches(current),
            _ => false,
        }
    }

    /// Records that the host now has `current` at `path`.
    pub(super) fn update(&mut self, path: &Path, current: Option<EntryMetadata>) {
        match current {
            Some(current) => self.entries.insert(path.into(), current),
            None => self.entries.remove(path),
        };
    }

    /// Returns whether the manifest records a directory at `path`.
    pub(super) fn has_directory(&self, path: &Path) -> bool {
        self.entries
            .get(path)
            .is_some_and(|recorded| recorded.is_directory())
    }

    /// Returns whether the manifest records a file or a symbolic link at `path`.
    pub(super) fn has_non_directory(&self, path: &Path) -> bool {
        self.entries
            .get(path)
            .is_some_and(|recorded| !recorded.is_directory())
    }

    /// Returns whether some of this git configuration's settings were withheld from the guest.
    pub(super) fn has_withheld_settings(&self, config: &Path) -> bool {
        self.substitutes
            .get(config)
            .is_some_and(|substitute| Some(substitute) != self.originals.get(config))
    }

    /// Returns whether `path` is the root of one of the trees.
    pub(super) fn is_root(&self, path: &Path) -> bool {
        self.trees.iter().any(|tree| tree.root == path)
    }

    /// Returns the innermost tree that contains `path`.
    pub(super) fn tree_of(&self, path: &Path) -> Option<&WritableTree> {
        self.trees
            .iter()
            .filter(|tree| path.starts_with(&tree.root))
            .max_by_key(|tree| tree.root.as_os_str().len())
    }
}

impl WritableTree {
    /// Returns whether the guest may change `path`. It may never change a staging directory, where
    /// its files wait before they are renamed into place.
    pub(super) fn is_writable(&self, path: &Path) -> bool {
        let nearest_rule = path
            .ancestors()
            .find_map(|ancestor| self.writable.get(ancestor));
        nearest_rule != Some(&false) && !path.iter().any(is_staging)
    }

    /// Returns whether some path at or under `path` is read-only for the guest.
    pub(super) fn contains_read_only(&self, path: &Path) -> bool {
        entries_under(&self.writable, path).any(|(_, is_writable)| !is_writable)
    }
}

/// Removes every staging directory that an attempt of the run `run_id` may have created.
pub(crate) fn remove_staging(run_id: &str, trees: &[WritableTree], scratch_dir: &Path) {
    for parent in trees
        .iter()
        .map(|tree| tree.root.as_path())
        .chain([scratch_dir])
    {
        // Most trees have none, and one that cannot be removed is only clutter.
        let _ = fs::remove_dir_all(parent.join(staging_name(run_id)));
    }
}

/// Returns the entries of `map` whose paths are at or under `directory`.
pub(super) fn entries_under<'m, V>(
    map: &'m BTreeMap<PathBuf, V>,
    directory: &'m Path,
) -> impl Iterator<Item = (&'m PathBuf, &'m V)> {
    map.range(directory.to_owned()..)
        .take_while(move |(path, _)| path.starts_with(directory))
}
