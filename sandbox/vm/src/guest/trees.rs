//! The guest's record of the trees (directories and files) that the host copies in for `weir run`,
//! kept until their changes are copied back. A tree's baseline is its listing from before the
//! command started.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use weir_limits::Limits;

use super::{agent, root};
use crate::account::Owner;
use crate::message;
use crate::tree::{self, Baseline, TreeListing};

/// The file on the guest's disk in which a later boot, by `weir recover`, finds the baselines.
const BASELINES_FILE: &str = "/.weir-baselines.json";
/// The time between syncs of the guest's disk, which is about the most work that a killed guest
/// loses.
const SYNC_INTERVAL: Duration = Duration::from_millis(500);
const MAX_LISTED_REPOSITORIES: usize = 8;

/// The copied trees, each under the path by which the host names it.
#[derive(Default)]
pub(super) struct GuestTrees {
    /// The real root of each tree, with the image's symbolic links resolved.
    roots: BTreeMap<PathBuf, PathBuf>,
    baselines: BTreeMap<PathBuf, Baseline>,
}

impl GuestTrees {
    /// Creates the tree at `path` from the entries in `stream`.
    pub(super) fn unpack(
        &mut self,
        path: &Path,
        stream: impl Read,
        owner: Owner,
        limits: &Limits,
    ) -> io::Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(message::malformed());
        };
        fs::create_dir_all(parent)?;
        let real_root = match fs::canonicalize(path) {
            Ok(existing) => existing,
            Err(_) => fs::canonicalize(parent)?.join(name),
        };
        root::make_ancestors_searchable(&real_root)?;
        tree::unpack(&real_root, stream, owner, limits)?;
        self.roots.insert(path.into(), real_root);
        Ok(())
    }

    /// Records the current state of the tree at `path`, which its changes will be measured against.
    pub(super) fn take_baseline(&mut self, path: &Path, limits: &Limits) -> io::Result<()> {
        let real_root = self.roots.get(path).ok_or_else(message::malformed)?;
        let baseline = Baseline::take(
            real_root.clone(),
            self.roots.values().cloned().collect(),
            limits,
        )?;
        self.baselines.insert(path.into(), baseline);
        Ok(())
    }

    /// Writes the baselines to the disk, and starts a thread that syncs the disk regularly from now
    /// on.
    pub(super) fn save_baselines(&self) -> io::Result<()> {
        let mut file = BufWriter::new(File::create(BASELINES_FILE)?);
        serde_json::to_writer(&mut file, &self.baselines)?;
        file.flush()?;
        rustix::fs::sync();

        thread::Builder::new().spawn(|| {
            loop {
                thread::sleep(SYNC_INTERVAL);
                rustix::fs::sync();
            }
        })?;
        Ok(())
    }

    /// Returns the names of the first few git repositories in `directory` that are not copies of
    /// the host's.
    ///
    /// Hidden directories are skipped, because they belong to tools and not to the user.
    pub(super) fn new_repositories_in(&self, directory: &Path) -> Vec<String> {
        let Ok(entries) = fs::read_dir(directory) else {
            return Vec::new();
        };
        // An empty `.git` file is only a placeholder for one of the host's worktrees.
        let is_repository = |path: &Path| {
            path.join(".git")
                .metadata()
                .is_ok_and(|metadata| metadata.len() > 0)
        };
        let is_copy = |path: &Path| self.roots.values().any(|root| root == path);
        entries
            .flatten()
            .filter(|entry| is_repository(&entry.path()) && !is_copy(&entry.path()))
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .filter(|name| !name.starts_with('.'))
            .take(MAX_LISTED_REPOSITORIES)
            .collect()
    }

    /// Kills the user's processes and syncs the disk. Returns the baseline of the tree at `path`,
    /// and its current listing.
    pub(super) fn stop_and_scan(
        &mut self,
        path: &Path,
        limits: &Limits,
    ) -> io::Result<(&Baseline, TreeListing)> {
        agent::kill_user_processes();
        rustix::fs::sync();
        // A guest that `weir recover` has booted has its baselines only on the disk.
        if self.baselines.is_empty() {
            self.baselines = serde_json::from_reader(BufReader::new(File::open(BASELINES_FILE)?))?;
        }
        let baseline = self.baselines.get(path).ok_or_else(message::malformed)?;
        Ok((baseline, baseline.scan(limits)?))
    }
}
