//! The directory `STATE/vm-runs`, which has a subdirectory for each `weir run` whose changes are
//! not yet back on the host.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use weir_sys::path::resolve_path;

use crate::error::{ErrorContext, VmError};
use crate::run::{RECORD_FILE, VmRun};

const ID_DIGITS: usize = 12;
const BITS_PER_HEX_DIGIT: usize = 4;

/// The VM runs in one state directory.
pub struct RunStore {
    state_dir: PathBuf,
    runs_dir: PathBuf,
}

/// A run that was interrupted before all of its changes were on the host.
pub struct UnfinishedRun {
    /// The id to pass to `weir recover`.
    pub id: String,
    /// The command's working directory, or `None` if the run's record cannot be read.
    pub workdir: Option<PathBuf>,
}

impl RunStore {
    /// Returns the store in `state_dir`, without creating anything.
    pub fn new(state_dir: &Path) -> RunStore {
        // The copy back opens paths without following symbolic links, so this path must have none.
        let state_dir =
            resolve_path(&path::absolute(state_dir).unwrap_or_else(|_| state_dir.into()));
        RunStore {
            runs_dir: state_dir.join("vm-runs"),
            state_dir,
        }
    }

    /// Creates and locks the directory of a new run.
    pub fn create(&self) -> Result<VmRun, VmError> {
        let create = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.runs_dir)?;
            // Until the new directory is locked, `unfinished` would mistake it for a killed run's,
            // and delete it.
            let store_lock = File::open(&self.runs_dir)?;
            store_lock.lock_shared()?;

            let id = format!(
                "{:0ID_DIGITS$x}",
                fastrand::u64(..1 << (BITS_PER_HEX_DIGIT * ID_DIGITS))
            );
            DirBuilder::new()
                .mode(0o700)
                .create(self.runs_dir.join(&id))?;
            self.try_lock(&id)?
                .ok_or(io::Error::from(io::ErrorKind::WouldBlock))
        };
        create().context_at("write to", &self.runs_dir)
    }

    /// Lists the unfinished runs, sorted by id. It also deletes the leftovers of runs that never
    /// reached their command.
    pub fn unfinished(&self) -> Vec<UnfinishedRun> {
        let Ok(entries) = fs::read_dir(&self.runs_dir) else {
            return Vec::new();
        };
        let store_lock = File::open(&self.runs_dir).ok();
        let is_exclusive = store_lock
            .as_ref()
            .is_some_and(|lock| lock.try_lock().is_ok());

        let mut runs = Vec::new();
        for id in entries
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
        {
            // Without the store's lock, a directory with no record may be one that `create` has
            // only just made.
            if !is_exclusive && !self.runs_dir.join(&id).join(RECORD_FILE).exists() {
                continue;
            }
            // Dropping a run that has no changes deletes its directory.
            if let Ok(Some(run)) = self.try_lock(&id)
                && run.may_have_changes()
            {
                runs.push(UnfinishedRun {
                    id,
                    workdir: run.workdir().ok(),
                });
            }
        }
        runs.sort_by(|a, b| a.id.cmp(&b.id));
        runs
    }

    /// Locks an unfinished run, so that it can be recovered or discarded.
    pub fn open(&self, id: &str) -> Result<VmRun, VmError> {
        let directory = self.runs_dir.join(id);
        if !is_valid_id(id) || !directory.join(RECORD_FILE).exists() {
            return Err(VmError::UnknownRun(id.into()));
        }
        self.try_lock(id)
            .context_at("lock", &directory)?
            .ok_or_else(|| VmError::RunInUse(id.into()))
    }

    /// Locks the run `id`, or returns `None` if another process holds its lock.
    fn try_lock(&self, id: &str) -> io::Result<Option<VmRun>> {
        let directory = self.runs_dir.join(id);
        if !is_valid_id(id) || !directory.is_dir() {
            return Err(io::ErrorKind::NotFound.into());
        }
        VmRun::try_lock(id, directory, &self.state_dir)
    }
}

fn is_valid_id(id: &str) -> bool {
    id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}
