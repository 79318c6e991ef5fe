//! A baseline is the state of a directory tree in a guest when the command began. The guest
//! compares the tree with it to find the changes to send back to the host.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;

use super::listing::{TreeListing, scan};
use super::path_map;
use super::stream::{send_changes, send_whole};

/// The original listing of one tree in a guest. It is saved on the guest's disk, so that
/// `weir recover` finds the same changes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Baseline {
    root: PathBuf,
    /// The roots of the guest's trees. Any that lies inside this tree is left out of its listing.
    #[serde(rename = "others")]
    tree_roots: Vec<PathBuf>,
    #[serde(rename = "before", with = "path_map")]
    original: TreeListing,
}

impl Baseline {
    /// Records the current state of the tree at `root`.
    pub(crate) fn take(
        root: PathBuf,
        tree_roots: Vec<PathBuf>,
        limits: &Limits,
    ) -> io::Result<Baseline> {
        let mut baseline = Baseline {
            root,
            tree_roots,
            original: TreeListing::new(),
        };
        baseline.original = baseline.scan(limits)?;
        Ok(baseline)
    }

    /// Lists the tree as it is now.
    pub(crate) fn scan(&self, limits: &Limits) -> io::Result<TreeListing> {
        scan(
            &self.root,
            |path| self.tree_roots.iter().all(|root| root != path),
            limits,
        )
    }

    /// Sends the differences between the baseline and `current`.
    pub(crate) fn send_changes(&self, current: &TreeListing, writer: impl Write) -> io::Result<()> {
        send_changes(&self.root, &self.original, current, writer)
    }

    /// Sends every entry of `current` at and under `directory`, whether or not it has changed.
    pub(crate) fn send_directory(
        &self,
        mut current: TreeListing,
        directory: &Path,
        writer: impl Write,
    ) -> io::Result<()> {
        current.retain(|path, _| path.starts_with(directory));
        send_whole(&self.root, &current, writer)
    }
}
