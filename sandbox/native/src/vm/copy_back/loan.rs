//! What the host remembers of the trees that it lent to a guest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;

use super::stage::is_staging;
use super::{git, within};
use crate::vm::tree::{Survey, by_path, under};

/// The writable trees as they were before the guest had them. Every path is the host's, and absolute.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::vm) struct Loan {
    pub(in crate::vm) trees: Vec<LentTree>,
    /// What `--rw` names among git's files, where the guest may write hooks and settings.
    pub(in crate::vm) unscreened: Vec<PathBuf>,
    #[serde(with = "by_path")]
    pub(super) known: Survey,
    /// The text of each of git's configuration files, and the digest of each of its indexes.
    #[serde(with = "by_path")]
    pub(super) originals: BTreeMap<PathBuf, Vec<u8>>,
    /// The text that the guest was given in place of a configuration file.
    #[serde(with = "by_path")]
    pub(in crate::vm) substitutes: BTreeMap<PathBuf, Vec<u8>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::vm) struct LentTree {
    /// Its path in the guest.
    pub(in crate::vm) inside: PathBuf,
    pub(in crate::vm) root: PathBuf,
    /// Whether the guest may write at and under these paths. The nearest one decides, and the default is yes.
    #[serde(with = "by_path")]
    pub(in crate::vm) writable: BTreeMap<PathBuf, bool>,
}

impl Loan {
    /// Adds a tree, which `survey` lists.
    pub(in crate::vm) fn add(&mut self, tree: LentTree, survey: &Survey, limits: &Limits) {
        for (path, stamp) in survey {
            let whole = under(&tree.root, path);
            if path.parent().is_some_and(|parent| git::is_tracked(path) && survey.contains_key(&parent.join("HEAD"))) {
                self.originals.extend(git::original(&whole, limits).map(|original| (whole.clone(), original)));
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
    pub(super) fn tree_of(&self, path: &Path) -> Option<&LentTree> {
        self.trees.iter().filter(|tree| path.starts_with(&tree.root)).max_by_key(|tree| tree.root.as_os_str().len())
    }
}

impl LentTree {
    pub(super) fn is_writable(&self, path: &Path) -> bool {
        let nearest = path.ancestors().find_map(|above| self.writable.get(above));
        nearest != Some(&false) && !path.iter().any(is_staging)
    }

    /// Whether a link at `path` would decide what is at some path that the guest may not write.
    pub(super) fn leads_to_read_only(&self, path: &Path) -> bool {
        within(&self.writable, path).any(|(_, is_writable)| !is_writable)
    }
}
