//! The trees that the host lends to `weir run`'s guest, from the copy in to the copy back.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use weir_limits::Limits;

use super::{HAS_ENDED, root};
use crate::message::{self, GuestAccount};
use crate::tree::{self, Baseline, TreeListing};

/// On the guest's disk, where a later boot finds it.
const BASELINES: &str = "/.weir-baselines.json";
/// A guest that is killed loses at most about this much of its work.
const SYNC_INTERVAL: Duration = Duration::from_millis(500);
const LISTED_REPOSITORIES: usize = 8;

/// Each tree is known by the host's name for it.
#[derive(Default)]
pub(super) struct Trees {
    /// Where each name led when its tree was made.
    unpacked: BTreeMap<PathBuf, PathBuf>,
    baselines: BTreeMap<PathBuf, Baseline>,
}

impl Trees {
    pub(super) fn unpack(
        &mut self,
        name: &Path,
        from: impl Read,
        user: &GuestAccount,
        limits: &Limits,
    ) -> io::Result<()> {
        let (parent, last) = name.parent().zip(name.file_name()).ok_or_else(message::malformed)?;
        fs::create_dir_all(parent)?;
        let path = fs::canonicalize(name).or_else(|_| fs::canonicalize(parent).map(|parent| parent.join(last)))?;
        root::open_the_way(&path)?;
        tree::unpack(&path, from, (user.uid, user.gid), limits)?;
        self.unpacked.insert(name.into(), path);
        Ok(())
    }

    pub(super) fn take_baseline(&mut self, name: &Path, limits: &Limits) -> io::Result<()> {
        let root = self.unpacked.get(name).ok_or_else(message::malformed)?;
        let baseline = Baseline::take(root.clone(), self.unpacked.values().cloned().collect(), limits)?;
        self.baselines.insert(name.into(), baseline);
        Ok(())
    }

    /// Saves the baselines, and keeps the disk up to date from now on.
    pub(super) fn begin(&self) -> io::Result<()> {
        let mut file = BufWriter::new(File::create(BASELINES)?);
        serde_json::to_writer(&mut file, &self.baselines)?;
        file.into_inner()?;
        rustix::fs::sync();
        let keep_synced = || {
            loop {
                thread::sleep(SYNC_INTERVAL);
                rustix::fs::sync();
            }
        };
        thread::Builder::new().spawn(keep_synced).map(drop)
    }

    /// The names of the first few repositories in `directory` that are not among the trees. Hidden ones are tools' own.
    pub(super) fn others_in(&self, directory: &Path) -> Vec<String> {
        let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        // An empty `.git` stands in for a worktree of the host's.
        let is_repository = |path: &Path| path.join(".git").metadata().is_ok_and(|found| found.len() > 0);
        let others = paths.filter(|path| is_repository(path) && self.unpacked.values().all(|tree| tree != path));
        let names = others.filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        names.filter(|name| !name.starts_with('.')).take(LISTED_REPOSITORIES).collect()
    }

    /// Ends the user's processes, and lists a tree as they left it, which is on the disk by then.
    pub(super) fn finish(&mut self, name: &Path, limits: &Limits) -> io::Result<(&Baseline, TreeListing)> {
        HAS_ENDED.store(true, Ordering::SeqCst);
        weir_sys::signal::send_to_all(libc::SIGKILL);
        rustix::fs::sync();
        if self.baselines.is_empty() {
            self.baselines = serde_json::from_reader(BufReader::new(File::open(BASELINES)?))?;
        }
        let baseline = self.baselines.get(name).ok_or_else(message::malformed)?;
        Ok((baseline, baseline.scan(limits)?))
    }
}
