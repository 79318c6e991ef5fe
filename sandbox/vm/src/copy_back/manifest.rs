//! What the host remembers of the trees that it lent to a guest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;

use super::stage::is_staging;
use super::{entries_under, git};
use crate::tree::{TreeListing, by_path, join_relative};

/// The writable trees as they were before the guest had them. Every path is the host's, and absolute.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) trees: Vec<WritableTree>,
    /// What `--rw` names among git's files, where the guest may write hooks and settings.
    pub(crate) unscreened: Vec<PathBuf>,
    #[serde(with = "by_path")]
    pub(super) known: TreeListing,
    /// The text of each of git's configuration files, and the digest of each of its indexes.
    #[serde(with = "by_path")]
    pub(super) originals: BTreeMap<PathBuf, Vec<u8>>,
    /// The text that the guest was given in place of a configuration file.
    #[serde(with = "by_path")]
    pub(crate) substitutes: BTreeMap<PathBuf, Vec<u8>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WritableTree {
    /// Its path in the guest.
    pub(crate) inside: PathBuf,
    pub(crate) root: PathBuf,
    /// Whether the guest may write at and under these paths. The nearest one decides, and the default is yes.
    #[serde(with = "by_path")]
    pub(crate) writable: BTreeMap<PathBuf, bool>,
}

impl Manifest {
    /// Adds a tree, which `survey` lists.
    pub(crate) fn add(&mut self, tree: WritableTree, survey: &TreeListing, limits: &Limits) {
        for (path, stamp) in survey {
            let whole = join_relative(&tree.root, path);
            if path
                .parent()
                .is_some_and(|parent| git::needs_original(path) && survey.contains_key(&parent.join("HEAD")))
            {
                self.originals.extend(git::read_original(&whole, limits).map(|original| (whole.clone(), original)));
            }
            self.known.insert(whole, *stamp);
        }
        self.trees.push(tree);
    }

    pub(super) fn was_edited_for_the_guest(&self, config: &Path) -> bool {
        self.substitutes.get(config).is_some_and(|given| Some(given) != self.originals.get(config))
    }

    pub(super) fn is_root(&self, path: &Path) -> bool {
        self.trees.iter().any(|tree| tree.root == path)
    }

    /// The innermost tree that holds `path`.
    pub(super) fn tree_of(&self, path: &Path) -> Option<&WritableTree> {
        self.trees.iter().filter(|tree| path.starts_with(&tree.root)).max_by_key(|tree| tree.root.as_os_str().len())
    }
}

impl WritableTree {
    pub(super) fn is_writable(&self, path: &Path) -> bool {
        let nearest = path.ancestors().find_map(|above| self.writable.get(above));
        nearest != Some(&false) && !path.iter().any(is_staging)
    }

    /// Whether a link at `path` would decide what is at some path that the guest may not write.
    pub(super) fn leads_to_read_only(&self, path: &Path) -> bool {
        entries_under(&self.writable, path).any(|(_, is_writable)| !is_writable)
    }
}
