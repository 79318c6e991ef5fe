//! What a run keeps on disk, so that the next can report for it if it is killed or its terminal is gone.
//!
//! ```text
//! STATE/reviews/NAME-HASH-RUN/     locked for as long as the run lasts
//!     before.json                  {"version": 1, "files": {PATH: STAMP}}
//!     config                       the repository's configuration as it was
//!     git/config                   the sandbox's copy of it
//! ```

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::survey::{Stamp, Survey, read};
use crate::plan::home::entry_name;

const VERSION: u32 = 1;

pub(super) type Stamps = BTreeMap<String, Stamp>;

#[derive(Serialize, Deserialize)]
struct Before {
    version: u32,
    files: Stamps,
}

#[derive(Debug)]
pub(super) struct Record {
    directory: PathBuf,
    lock: Option<File>,
}

impl Record {
    /// Touches nothing yet.
    pub(super) fn new(state: &Path, project: &Path) -> Record {
        let (run, all) = (format!("{:016x}", fastrand::u64(..)), state.join("reviews"));
        let nearest = all.ancestors().find(|above| above.exists()).unwrap_or(state);
        // A run with `--ephemeral` needs no state directory.
        let all = match rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK) {
            Ok(()) => all,
            Err(_) => crate::plan::resolved(&std::env::temp_dir()).join(format!("weir-{run}")),
        };
        Record { directory: all.join(format!("{}-{run}", entry_name(project))), lock: None }
    }

    /// The directory that the sandbox is given.
    pub(super) fn shared(&self) -> PathBuf {
        self.directory.join("git")
    }

    pub(super) fn create(&mut self, before: &Survey, config: Option<&[u8]>) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.shared())?;
        self.lock.insert(File::open(&self.directory)?).lock()?;
        if let Some(text) = config {
            fs::write(self.directory.join("config"), text)?;
            fs::write(self.shared().join("config"), text)?;
        }
        let before = Before { version: VERSION, files: stamps(before) };
        fs::write(self.directory.join("before.json"), serde_json::to_vec(&before)?)
    }

    /// The configuration as it was, and as the sandbox left it.
    pub(super) fn configs(&self, most: usize) -> Option<(Vec<u8>, Option<Vec<u8>>)> {
        Some((read(&self.directory.join("config"), most)?, read(&self.shared().join("config"), most)))
    }

    /// The same project's records whose runs have ended. One of an unknown version is left for the weir that knows it.
    pub(super) fn abandoned(&self, project: &Path, most: usize) -> Vec<(Record, Stamps)> {
        let prefix = entry_name(project);
        let entries = self.directory.parent().and_then(|all| fs::read_dir(all).ok()).into_iter().flatten().flatten();
        let claim = |directory: PathBuf| {
            let before: Before = serde_json::from_slice(&read(&directory.join("before.json"), most)?).ok()?;
            let lock =
                File::open(&directory).ok().filter(|lock| before.version == VERSION && lock.try_lock().is_ok())?;
            Some((Record { directory, lock: Some(lock) }, before.files))
        };
        let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        ours.filter_map(|entry| claim(entry.path())).collect()
    }

    /// Once the copy's changes have been applied, so that they are applied only once.
    pub(super) fn forget_config(&self) {
        let _ = fs::remove_file(self.directory.join("config"));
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

pub(super) fn stamps(survey: &Survey) -> Stamps {
    survey.files.iter().map(|(path, found)| (path.to_string_lossy().into_owned(), found.stamp)).collect()
}
