//! This module keeps a record of each run on disk. If a run is killed or loses its terminal, the
//! project's next run uses the record to finish its work.
//!
//! ```text
//! STATE/reviews/NAME-HASH-RUN/     locked for as long as the run lasts
//!     before.json                  {"version": 2, "files": {PATH: STAMP}, "configs": [GIT DIRECTORY], ...}
//!     config, config.1, ...        each of those configurations, as the sandbox was given it
//!     git/config, git/config.1     the sandbox's copies of them
//!     hooks/0, hooks/1             the sandbox's copies of the directories of hooks in the work tree
//!     findings                     the monitor's report so far
//!     complete                     exists once the monitor has finished its final search
//! STATE/saved/NAME-HASH-RUN/       work that would otherwise be lost, for the user to take or delete
//! ```
//!
//! The monitor is the process that quarantines a sandbox's writes to git's files during the run.
//!
//! A record of version 1 has no monitor and no `configs`. Its one configuration is that of the
//! project's own repository.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use weir_sys::path::resolve_path;

use crate::directory::read_no_follow;
use crate::project::{Project, project_key};
use crate::scan::ProjectScan;
use crate::stamp::ChangeStamp;

const VERSION: u32 = 2;

/// The stamp of each scanned file, by the [`stamp_key`] of its path.
type Stamps = BTreeMap<String, ChangeStamp>;

/// The content of `before.json`. Its field names are a stored format.
#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    files: Stamps,
    #[serde(default, with = "weir_sys::serde_path")]
    configs: Vec<PathBuf>,
    #[serde(default)]
    origins: Vec<RepositoryId>,
    #[serde(default)]
    hooks: Vec<HookCopy>,
}

/// Tells a git directory from a new one at the same path. It has no device number, because that may
/// change at a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct RepositoryId {
    inode: u64,
    #[serde(rename = "born")]
    created: Option<SystemTime>,
}

impl RepositoryId {
    fn of(git: &Path) -> io::Result<RepositoryId> {
        git.metadata().map(|metadata| RepositoryId {
            inode: metadata.ino(),
            created: metadata.created().ok(),
        })
    }
}

/// A hooks directory that the sandbox has a copy of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HookCopy {
    /// The user's real directory.
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) path: PathBuf,
    /// The fingerprint of the copy as the sandbox was given it.
    #[serde(rename = "given")]
    pub(crate) initial_fingerprint: u64,
}

impl HookCopy {
    /// Describes a copy of `path` that does not exist yet. `hooks::make_copies` creates it, and
    /// sets the fingerprint.
    pub(crate) fn planned(path: PathBuf) -> HookCopy {
        HookCopy {
            path,
            initial_fingerprint: 0,
        }
    }
}

/// One run's directory under `STATE/reviews`.
#[derive(Debug)]
pub(crate) struct RunRecord {
    pub(crate) directory: PathBuf,
    /// The git directories whose configuration the sandbox has a copy of.
    pub(crate) configs: Vec<PathBuf>,
    /// The id of each of `configs`. This is empty in a record of version 1.
    origins: Vec<RepositoryId>,
    pub(crate) hooks: Vec<HookCopy>,
    /// The lock that marks the record as in use. This is `None` until the record is created.
    lock: Option<File>,
}

/// The record of a run that ended without finishing its work.
pub(crate) struct AbandonedRun {
    pub(crate) record: RunRecord,
    /// The project's files as that run found them at its start.
    stamps: Stamps,
}

/// The two versions of a configuration that the sandbox had a copy of.
pub(crate) struct ConfigCopy {
    /// The text that the sandbox was given.
    pub(crate) original: Vec<u8>,
    /// The text that the sandbox left, or `None` if that is unreadable.
    pub(crate) modified: Option<Vec<u8>>,
}

impl RunRecord {
    /// Chooses the directory for a new record. Nothing is written until [`RunRecord::create`].
    pub(crate) fn new(state: &Path, project: &Path) -> RunRecord {
        let run = format!("{:016x}", fastrand::u64(..));
        let records = resolve_path(&state.join("reviews"));
        let nearest = records
            .ancestors()
            .find(|ancestor| ancestor.exists())
            .unwrap_or(state);
        // A run with `--ephemeral` must work without a writable state directory.
        let records = match rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK) {
            Ok(()) => records,
            Err(_) => resolve_path(&std::env::temp_dir()).join(format!("weir-{run}")),
        };
        RunRecord {
            directory: records.join(format!("{}-{run}", project_key(project))),
            configs: Vec::new(),
            origins: Vec::new(),
            hooks: Vec::new(),
            lock: None,
        }
    }

    /// Returns the directory of configuration copies, which is mounted in the sandbox.
    pub(crate) fn shared_dir(&self) -> PathBuf {
        self.directory.join("git")
    }

    /// Returns the path of the sandbox's copy of `self.hooks[index]`.
    pub(crate) fn hooks_copy(&self, index: usize) -> PathBuf {
        self.directory.join("hooks").join(index.to_string())
    }

    /// Returns the directory for files that must outlive the run. It may not exist yet.
    pub(crate) fn saved_dir(&self) -> PathBuf {
        let all = self
            .directory
            .parent()
            .unwrap_or(&self.directory)
            .with_file_name("saved");
        all.join(self.directory.file_name().unwrap_or_default())
    }

    /// Returns whether `self.configs[index]` is still the repository that the sandbox worked in.
    pub(crate) fn is_same_repository(&self, index: usize) -> bool {
        let Ok(current) = RepositoryId::of(&self.configs[index]) else {
            return false;
        };
        self.origins
            .get(index)
            .is_none_or(|original| *original == current)
    }

    /// Writes and locks the record. `texts` has one configuration for each of `self.configs`.
    pub(crate) fn create(&mut self, before: &ProjectScan, texts: &[Vec<u8>]) -> io::Result<()> {
        // Outside a repository there are no copies to share, and each directory costs time at start
        // and at exit.
        let innermost = if texts.is_empty() {
            self.directory.clone()
        } else {
            self.shared_dir()
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(innermost)?;
        self.lock.insert(File::open(&self.directory)?).lock()?;
        for (index, text) in texts.iter().enumerate() {
            fs::write(self.directory.join(copy_name(index)), text)?;
            fs::write(self.shared_dir().join(copy_name(index)), text)?;
        }

        self.origins = self
            .configs
            .iter()
            .map(|git| RepositoryId::of(git))
            .collect::<io::Result<_>>()?;
        let manifest = Manifest {
            version: VERSION,
            files: stamps(before),
            configs: self.configs.clone(),
            origins: self.origins.clone(),
            hooks: self.hooks.clone(),
        };
        fs::write(
            self.directory.join("before.json"),
            serde_json::to_vec(&manifest)?,
        )
    }

    /// Reads both versions of `self.configs[index]`. Returns `None` once the copy has been merged.
    pub(crate) fn read_config_copy(&self, index: usize, max_bytes: usize) -> Option<ConfigCopy> {
        let original = read_no_follow(&self.directory.join(copy_name(index)), max_bytes)?;
        let modified = read_no_follow(&self.shared_dir().join(copy_name(index)), max_bytes);
        Some(ConfigCopy { original, modified })
    }

    /// Marks a copy as merged, so that its changes are applied only once.
    pub(crate) fn discard_config_copy(&self, index: usize) {
        let _ = fs::remove_file(self.directory.join(copy_name(index)));
    }

    /// Removes the monitor's findings once the user has seen them, in case the record has to stay.
    pub(crate) fn discard_findings(&self) {
        let _ = fs::remove_file(self.directory.join("findings"));
    }

    /// Returns the findings that the monitor saved.
    pub(crate) fn findings(&self, max_bytes: usize) -> String {
        let bytes = read_no_follow(&self.directory.join("findings"), max_bytes).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Returns whether a monitor watched the run to its end, so that none of git's files is left as
    /// the sandbox wrote it.
    pub(crate) fn was_guarded(&self) -> bool {
        self.directory.join("complete").exists()
    }

    /// Locks and returns the records of the same project whose runs have ended.
    pub(crate) fn abandoned(&self, project: &Project, max_bytes: usize) -> Vec<AbandonedRun> {
        let prefix = project_key(&project.root);
        let Some(Ok(entries)) = self.directory.parent().map(fs::read_dir) else {
            return Vec::new();
        };
        let of_project = entries
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        of_project
            .filter_map(|entry| AbandonedRun::claim(entry.path(), project, max_bytes))
            .collect()
    }

    /// Deletes the record, if this process has it locked.
    pub(crate) fn remove(&self) {
        if self.lock.is_none() {
            return;
        }
        // The manifest goes first, because the sandbox may have made the rest hard to remove.
        let _ = fs::remove_file(self.directory.join("before.json"));
        if let Err(error) = fs::remove_dir_all(&self.directory) {
            tracing::debug!(%error, "cannot remove a run's record");
        }
        // A record outside the state directory has a temporary parent of its own.
        if let Some(parent) = self.directory.parent()
            && !parent.ends_with("reviews")
        {
            let _ = fs::remove_dir(parent);
        }
    }
}

impl AbandonedRun {
    /// Returns the stamp that the file at `path` had when the run started, if it existed.
    pub(crate) fn stamp(&self, path: &Path) -> Option<&ChangeStamp> {
        // The records of earlier releases replace the bytes of a path that are not UTF-8.
        self.stamps
            .get(&stamp_key(path))
            .or_else(|| self.stamps.get(&*path.to_string_lossy()))
    }

    /// Locks the record in `directory`. Returns `None` if its run is still going, or if it has a
    /// version that this weir does not know.
    fn claim(directory: PathBuf, project: &Project, max_bytes: usize) -> Option<AbandonedRun> {
        // A run takes its lock before it writes this file, and removes the file before it unlocks.
        let path = directory.join("before.json");
        path.symlink_metadata().ok()?;
        let lock = File::open(&directory).ok()?;
        lock.try_lock().ok()?;

        let manifest: Manifest = serde_json::from_slice(&read_no_follow(&path, max_bytes)?).ok()?;
        let configs = match manifest.version {
            1 => project.git_dir.iter().cloned().collect(),
            VERSION => manifest.configs,
            _ => return None,
        };
        let record = RunRecord {
            directory,
            configs,
            origins: manifest.origins,
            hooks: manifest.hooks,
            lock: Some(lock),
        };
        Some(AbandonedRun {
            record,
            stamps: manifest.files,
        })
    }
}

/// Returns the file name of a configuration's copy, given its index in [`RunRecord::configs`].
pub(crate) fn copy_name(index: usize) -> String {
    if index == 0 {
        "config".into()
    } else {
        format!("config.{index}")
    }
}

/// Saves the monitor's findings in the record at `directory`. The supervisor also gets them
/// directly, so errors are ignored.
pub(crate) fn save_findings(directory: &Path, findings: &str) {
    if !findings.is_empty() {
        let _ = fs::write(directory.join("findings"), findings);
    }
}

/// Notes in the record at `directory` that the monitor has finished its final search. If this
/// fails, the next run only reports more.
pub(crate) fn mark_complete(directory: &Path) {
    let _ = File::create(directory.join("complete"));
}

/// Returns the key of `path` in [`Stamps`], which JSON requires to be a string.
///
/// A path that is not UTF-8 is escaped, and marked with a leading NUL, which no path contains.
fn stamp_key(path: &Path) -> String {
    match path.to_str() {
        Some(text) => text.to_owned(),
        None => format!("\0{}", path.as_os_str().as_bytes().escape_ascii()),
    }
}

fn stamps(scan: &ProjectScan) -> Stamps {
    scan.files
        .iter()
        .map(|(path, file)| (stamp_key(path), file.stamp))
        .collect()
}
