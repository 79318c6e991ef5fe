//! The guest's end of the copy back: how a tree stood when the command began, and what has changed since.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;

use super::{TreeListing, by_path, scan, send};

/// One tree of a guest. It is saved on the guest's disk, so that a later boot can find the same changes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Baseline {
    root: PathBuf,
    /// The other trees, which are left out where they lie inside this one.
    others: Vec<PathBuf>,
    #[serde(with = "by_path")]
    before: TreeListing,
}

impl Baseline {
    pub(crate) fn take(root: PathBuf, others: Vec<PathBuf>, limits: &Limits) -> io::Result<Baseline> {
        let mut baseline = Baseline { root, others, before: TreeListing::new() };
        baseline.before = baseline.scan(limits)?;
        Ok(baseline)
    }

    /// Lists the tree as it is now.
    pub(crate) fn scan(&self, limits: &Limits) -> io::Result<TreeListing> {
        scan(&self.root, |path| self.others.iter().all(|other| other != path), limits)
    }

    /// Sends what differs between the baseline and `now`.
    pub(crate) fn send_changes(&self, now: &TreeListing, to: impl Write) -> io::Result<()> {
        send(&self.root, &self.before, now, to)
    }

    /// Sends all that `now` has at and under `directory`, changed or not.
    pub(crate) fn send_directory(&self, mut now: TreeListing, directory: &Path, to: impl Write) -> io::Result<()> {
        now.retain(|path, _| path.starts_with(directory));
        send(&self.root, &TreeListing::new(), &now, to)
    }
}
