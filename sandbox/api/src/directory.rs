//! The directory in which a long-lived sandbox's state is kept.
//!
//! ```text
//! STATE/sandboxes/ID/
//!     record.json  format, creation time and spec. Written last and removed first
//!     lock         locked by the supervisor, so the kernel knows whether one is running
//!     control      the supervisor's control socket
//!     suspended    exists while the running supervisor has the sandbox suspended
//!     snapshot     the sandbox's memory, while it is suspended with no supervisor
//!     cgroup       a symbolic link to the sandbox's cgroup
//!     log          the output of the latest supervisor
//!     home/        a native sandbox's /home/user
//! ```
//!
//! A directory without a record is what is left of a sandbox that is gone.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::process::{Flock, FlockType, Pid};
use serde::{Deserialize, Serialize};
use weir_limits::backend::FRAME_BYTES;

use crate::error::SandboxError;
use crate::sandboxes::{SandboxState, SandboxSummary};
use crate::spec::{BackendKind, SandboxSpec};
use crate::wire::MAX_SMALL_FRAME_BYTES;

const RECORD_FORMAT: u32 = 1;
const RECORD_FILE: &str = "record.json";
const SANDBOXES_DIRECTORY: &str = "sandboxes";
const MAX_ID_BYTES: usize = 64;
/// A new id is 12 hexadecimal digits.
const NEW_ID_BITS: u32 = 48;

/// The contents of `record.json`.
#[derive(Serialize, Deserialize)]
pub(crate) struct SandboxRecord {
    format: u32,
    created_ms: u64,
    pub(crate) spec: SandboxSpec,
}

/// The process that holds a sandbox's lock, which is the sandbox's supervisor.
#[derive(Clone, Copy)]
pub(crate) struct LockHolder {
    /// The process id, or `None` if the process is outside this PID namespace.
    pub(crate) pid: Option<Pid>,
}

/// The location of one sandbox's directory, which may not exist.
#[derive(Clone)]
pub(crate) struct SandboxDir {
    pub(crate) id: String,
    pub(crate) path: PathBuf,
}

impl SandboxDir {
    /// Returns the location for `id` without touching the disk. An id that is not safe as a file
    /// name is unknown.
    pub(crate) fn locate(state_dir: &Path, id: &str) -> Result<Self, SandboxError> {
        let is_valid = (1..=MAX_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !is_valid {
            return Err(SandboxError::Unknown(id.into()));
        }
        Ok(Self {
            id: id.into(),
            path: state_dir.join(SANDBOXES_DIRECTORY).join(id),
        })
    }

    /// Returns the directories of all the sandboxes in `state_dir`.
    pub(crate) fn list(state_dir: &Path) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(state_dir.join(SANDBOXES_DIRECTORY)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        // An entry whose name is not a valid id is not a sandbox.
        let ids = entries
            .iter()
            .filter_map(|entry| entry.file_name().into_string().ok());
        Ok(ids
            .filter_map(|id| Self::locate(state_dir, &id).ok())
            .collect())
    }

    /// Creates the directory of a new sandbox, with a random id. It survives a power failure only
    /// after [`SandboxDir::sync`].
    pub(crate) fn create(state_dir: &Path, spec: SandboxSpec) -> Result<Self, SandboxError> {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let created_ms = since_epoch.as_millis().try_into().unwrap_or(0);
        let record = SandboxRecord {
            format: RECORD_FORMAT,
            created_ms,
            spec,
        };
        let json = serde_json::to_vec_pretty(&record)
            .map_err(|error| SandboxError::NotCreated(error.to_string()))?;
        if json.len() as u64 > MAX_SMALL_FRAME_BYTES {
            return Err(SandboxError::Exceeded {
                limit: FRAME_BYTES,
                figure: MAX_SMALL_FRAME_BYTES,
            });
        }

        let dir = Self::locate(
            state_dir,
            &format!("{:012x}", fastrand::u64(..1 << NEW_ID_BITS)),
        )?;
        let parent = state_dir.join(SANDBOXES_DIRECTORY);
        private_directory()
            .recursive(true)
            .create(parent)
            .map_err(SandboxError::State)?;
        private_directory()
            .create(&dir.path)
            .map_err(SandboxError::State)?;

        if let Err(error) = dir.populate(record.spec.backend, json) {
            let _ = fs::remove_dir_all(&dir.path);
            return Err(SandboxError::State(error));
        }
        Ok(dir)
    }

    fn populate(&self, backend: BackendKind, record_json: Vec<u8>) -> io::Result<()> {
        File::create(self.lock_path())?;
        if backend == BackendKind::Native {
            private_directory().create(self.home_dir())?;
        }
        weir_files::replace(self.record_path(), record_json, 0o600)
    }

    /// Syncs the record and the three directories above it, up to the state directory.
    pub(crate) fn sync(&self) -> io::Result<()> {
        self.record_path()
            .ancestors()
            .take(4)
            .try_for_each(|path| File::open(path)?.sync_all())
    }

    /// Reads the sandbox's record. A missing record is [`SandboxError::Unknown`], and a damaged one
    /// is [`SandboxError::Unreachable`].
    pub(crate) fn read_record(&self) -> Result<SandboxRecord, SandboxError> {
        /// The part of a record that every format has.
        #[derive(Deserialize)]
        struct FormatOnly {
            format: u32,
        }

        let path = self.record_path();
        let unreadable =
            |cause: &dyn Display| self.unreachable(format_args!("{}: {cause}", path.display()));
        let json = match weir_files::read(&path, MAX_SMALL_FRAME_BYTES) {
            Ok(json) => json,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(SandboxError::Unknown(self.id.clone()));
            }
            Err(error) => return Err(unreadable(&error)),
        };

        let FormatOnly { format } =
            serde_json::from_slice(&json).map_err(|error| unreadable(&error))?;
        if format != RECORD_FORMAT {
            return Err(unreadable(&format_args!(
                "this weir does not know format {format}; upgrade it"
            )));
        }
        serde_json::from_slice(&json).map_err(|error| unreadable(&error))
    }

    /// Fails as [`SandboxDir::read_record`] does if the sandbox has been removed or its record is
    /// damaged.
    pub(crate) fn check_record(&self) -> Result<(), SandboxError> {
        self.read_record()?;
        Ok(())
    }

    /// Durably removes the record, after which no supervisor can start for the sandbox.
    pub(crate) fn remove_record(&self) -> io::Result<()> {
        match fs::remove_file(self.record_path()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => File::open(&self.path)?.sync_all(),
        }
    }

    /// Returns the running supervisor, or `None` if no process holds the sandbox's lock.
    pub(crate) fn lock_holder(&self) -> io::Result<Option<LockHolder>> {
        let lock_file = match weir_files::open(self.lock_path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let conflict = rustix::process::fcntl_getlk(lock_file, &Flock::from(FlockType::WriteLock))?;
        Ok(conflict.map(|lock| LockHolder { pid: lock.pid }))
    }

    /// Returns whether the sandbox is suspended. A marker that a dead supervisor left behind does
    /// not count.
    pub(crate) fn is_suspended(&self) -> bool {
        match self.lock_holder() {
            Ok(Some(_)) => self.suspended_marker().exists(),
            _ => self.snapshot_path().exists(),
        }
    }

    /// Describes the sandbox for a listing, or returns `None` if its directory has just been
    /// removed.
    pub(crate) fn summary(self) -> Option<SandboxSummary> {
        let supervisor = self.lock_holder().ok().flatten();
        let pid = supervisor
            .and_then(|holder| holder.pid)
            .map(|pid| pid.as_raw_nonzero().get().unsigned_abs());
        let Ok(SandboxRecord {
            created_ms, spec, ..
        }) = self.read_record()
        else {
            let created = self.path.metadata().ok()?.modified().ok()?;
            let spec = SandboxSpec::default();
            return Some(SandboxSummary {
                id: self.id,
                state: SandboxState::Broken,
                created,
                spec,
                pid,
            });
        };

        let state = if self.is_suspended() {
            SandboxState::Suspended
        } else if supervisor.is_some() {
            SandboxState::Running
        } else {
            SandboxState::Stopped
        };
        let created = SystemTime::UNIX_EPOCH + Duration::from_millis(created_ms);
        Some(SandboxSummary {
            id: self.id,
            state,
            created,
            spec,
            pid,
        })
    }

    /// Returns a [`SandboxError::Unreachable`] for this sandbox.
    pub(crate) fn unreachable(&self, cause: impl Display) -> SandboxError {
        SandboxError::Unreachable {
            id: self.id.clone(),
            cause: cause.to_string(),
        }
    }

    /// Like [`SandboxDir::unreachable`], but returns the record's error instead if the record is
    /// gone or damaged.
    pub(crate) fn unreachable_unless_gone(&self, cause: impl Display) -> SandboxError {
        match self.check_record() {
            Ok(()) => self.unreachable(cause),
            Err(error) => error,
        }
    }

    fn record_path(&self) -> PathBuf {
        self.path.join(RECORD_FILE)
    }

    pub(crate) fn lock_path(&self) -> PathBuf {
        self.path.join("lock")
    }

    pub(crate) fn suspended_marker(&self) -> PathBuf {
        self.path.join("suspended")
    }

    pub(crate) fn snapshot_path(&self) -> PathBuf {
        self.path.join("snapshot")
    }

    pub(crate) fn cgroup_link(&self) -> PathBuf {
        self.path.join("cgroup")
    }

    pub(crate) fn log_path(&self) -> PathBuf {
        self.path.join("log")
    }

    pub(crate) fn home_dir(&self) -> PathBuf {
        self.path.join("home")
    }
}

/// Replaces `path` with a new, empty file. The old file is never opened, because opening a FIFO
/// would block.
pub(crate) fn recreate_file(path: &Path) -> io::Result<File> {
    let _ = fs::remove_file(path);
    File::create_new(path)
}

/// Returns a builder for directories that only their owner can enter.
fn private_directory() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    builder
}
