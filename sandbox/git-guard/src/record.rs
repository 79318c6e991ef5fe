//! What a run keeps on disk, so that the next can finish for it if it is killed or its terminal is gone.
//!
//! ```text
//! STATE/reviews/NAME-HASH-RUN/     locked for as long as the run lasts
//!     before.json                  {"version": 2, "files": {PATH: STAMP}, "configs": [GIT DIRECTORY], ...}
//!     config, config.1, ...        each of those configurations, as the sandbox was given it
//!     git/config, git/config.1     the sandbox's copies of them
//!     hooks/0, hooks/1             the sandbox's copies of the directories of hooks in the work tree
//!     findings                     what the guard has to say
//!     complete                     there once the guard has made its last search
//! STATE/saved/NAME-HASH-RUN/       what the run made that would otherwise be lost, for the user to take or delete
//! ```
//!
//! Version 1 has no guard and no `configs`. Its one configuration is that of the project's own repository.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::directory::read_no_follow;
use super::hooks::HookCopy;
use super::survey::{ChangeStamp, GuardScope, ProjectScan};
use crate::plan::home::project_key;

const VERSION: u32 = 2;

pub(super) type Stamps = BTreeMap<String, ChangeStamp>;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    files: Stamps,
    #[serde(default)]
    configs: Vec<PathBuf>,
    #[serde(default)]
    origins: Vec<RepositoryId>,
    #[serde(default)]
    hooks: Vec<HookCopy>,
}

/// What tells a git directory from a new one at the same path. A device's number may change at a restart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct RepositoryId {
    inode: u64,
    born: Option<SystemTime>,
}

impl RepositoryId {
    fn of(git: &Path) -> io::Result<RepositoryId> {
        git.metadata().map(|found| RepositoryId { inode: found.ino(), born: found.created().ok() })
    }
}

#[derive(Debug)]
pub(super) struct RunRecord {
    pub(super) directory: PathBuf,
    /// The git directories whose configuration the sandbox has a copy of.
    pub(super) configs: Vec<PathBuf>,
    /// One for each of `configs`, except in a record of version 1.
    origins: Vec<RepositoryId>,
    pub(super) hooks: Vec<HookCopy>,
    lock: Option<File>,
}

/// One configuration as the sandbox was given it, and as it left it.
pub(super) struct ConfigCopy {
    pub(super) original: Vec<u8>,
    /// `None` if it is unreadable.
    pub(super) modified: Option<Vec<u8>>,
}

impl RunRecord {
    /// Touches nothing yet.
    pub(super) fn new(state: &Path, project: &Path) -> RunRecord {
        let (run, all) = (format!("{:016x}", fastrand::u64(..)), crate::plan::resolve_path(&state.join("reviews")));
        let nearest = all.ancestors().find(|above| above.exists()).unwrap_or(state);
        // A run with `--ephemeral` needs no state directory.
        let all = match rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK) {
            Ok(()) => all,
            Err(_) => crate::plan::resolve_path(&std::env::temp_dir()).join(format!("weir-{run}")),
        };
        RunRecord {
            directory: all.join(format!("{}-{run}", project_key(project))),
            configs: Vec::new(),
            origins: Vec::new(),
            hooks: Vec::new(),
            lock: None,
        }
    }

    /// The directory that the sandbox is given.
    pub(super) fn shared_dir(&self) -> PathBuf {
        self.directory.join("git")
    }

    /// Where the sandbox's copy of one of `self.hooks` is.
    pub(super) fn hooks_copy(&self, index: usize) -> PathBuf {
        self.directory.join("hooks").join(index.to_string())
    }

    /// The directory for what must outlast the run. It may not exist yet.
    pub(super) fn saved_dir(&self) -> PathBuf {
        let all = self.directory.parent().unwrap_or(&self.directory).with_file_name("saved");
        all.join(self.directory.file_name().unwrap_or_default())
    }

    /// Whether one of `self.configs` is still the repository that the sandbox worked in.
    pub(super) fn is_same_repository(&self, index: usize) -> bool {
        RepositoryId::of(&self.configs[index]).is_ok_and(|now| self.origins.get(index).is_none_or(|then| *then == now))
    }

    /// `texts` has one configuration for each of `self.configs`.
    pub(super) fn create(&mut self, before: &ProjectScan, texts: &[Vec<u8>]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.shared_dir())?;
        self.lock.insert(File::open(&self.directory)?).lock()?;
        for (index, text) in texts.iter().enumerate() {
            fs::write(self.directory.join(copy_name(index)), text)?;
            fs::write(self.shared_dir().join(copy_name(index)), text)?;
        }
        self.origins = self.configs.iter().map(|git| RepositoryId::of(git)).collect::<io::Result<_>>()?;
        let (configs, origins, hooks) = (self.configs.clone(), self.origins.clone(), self.hooks.clone());
        let before = Manifest { version: VERSION, files: stamps(before), configs, origins, hooks };
        fs::write(self.directory.join("before.json"), serde_json::to_vec(&before)?)
    }

    /// `None` once it has been carried over.
    pub(super) fn read_config_copy(&self, index: usize, max_bytes: usize) -> Option<ConfigCopy> {
        let given = read_no_follow(&self.directory.join(copy_name(index)), max_bytes)?;
        Some(ConfigCopy {
            original: given,
            modified: read_no_follow(&self.shared_dir().join(copy_name(index)), max_bytes),
        })
    }

    /// Once the copy's changes have been applied, so that they are applied only once.
    pub(super) fn discard_config_copy(&self, index: usize) {
        let _ = fs::remove_file(self.directory.join(copy_name(index)));
    }

    /// Once the user has been told, for a record that has to stay.
    pub(super) fn discard_findings(&self) {
        let _ = fs::remove_file(self.directory.join("findings"));
    }

    pub(super) fn findings(&self, max_bytes: usize) -> String {
        String::from_utf8_lossy(&read_no_follow(&self.directory.join("findings"), max_bytes).unwrap_or_default())
            .into_owned()
    }

    /// Whether a guard saw the run to its end, so that none of git's files is left as the sandbox wrote it.
    pub(super) fn was_guarded(&self) -> bool {
        self.directory.join("complete").exists()
    }

    /// The same project's records whose runs have ended. One of an unknown version is left for the weir that knows it.
    pub(super) fn abandoned(&self, scope: &GuardScope, max_bytes: usize) -> Vec<(RunRecord, Stamps)> {
        let prefix = project_key(&scope.root);
        let entries = self.directory.parent().and_then(|all| fs::read_dir(all).ok()).into_iter().flatten().flatten();
        let claim = |directory: PathBuf| {
            // A run takes its lock before it writes this file, and removes the file before it lets go.
            let path = directory.join("before.json");
            path.symlink_metadata().ok()?;
            let lock = File::open(&directory).ok().filter(|lock| lock.try_lock().is_ok())?;
            let before: Manifest = serde_json::from_slice(&read_no_follow(&path, max_bytes)?).ok()?;
            let configs = match before.version {
                1 => scope.git_dir.iter().cloned().collect(),
                VERSION => before.configs,
                _ => return None,
            };
            Some((
                RunRecord { directory, configs, origins: before.origins, hooks: before.hooks, lock: Some(lock) },
                before.files,
            ))
        };
        let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        ours.filter_map(|entry| claim(entry.path())).collect()
    }

    pub(super) fn remove(&self) {
        if self.lock.is_some() {
            // First, as the sandbox may have made the rest hard to remove.
            let _ = fs::remove_file(self.directory.join("before.json"));
            let _ = fs::remove_dir_all(&self.directory);
            let _ = self.directory.parent().filter(|all| !all.ends_with("reviews")).map(fs::remove_dir);
        }
    }
}

/// The name of a configuration's copy, by its place in [`RunRecord::configs`].
pub(super) fn copy_name(index: usize) -> String {
    if index == 0 { "config".into() } else { format!("config.{index}") }
}

/// Keeps the guard's findings in the record at `directory`. They also go to weir directly, so a failure is no loss.
pub(super) fn save_findings(directory: &Path, findings: &str, is_complete: bool) {
    if !findings.is_empty() {
        let _ = fs::write(directory.join("findings"), findings);
    }
    if is_complete {
        let _ = File::create(directory.join("complete"));
    }
}

pub(super) fn stamps(scan: &ProjectScan) -> Stamps {
    scan.files.iter().map(|(path, found)| (path.to_string_lossy().into_owned(), found.stamp)).collect()
}
