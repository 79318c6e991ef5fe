//! What is kept of a sandbox on disk.
//!
//! ```text
//! STATE/sandboxes/ID/
//!     record.json    its format, age and spec. Made last and removed first: without it, the sandbox is gone
//!     lock           locked by its supervisor, so that the kernel says whether one runs
//!     control        the supervisor's socket
//!     suspended      there while the supervisor that holds the lock has it suspended
//!     snapshot       its memory, there while it is suspended with no supervisor
//!     cgroup         a link to its control group
//!     log            what its supervisor last had to say
//!     home/          a native sandbox's /home/user
//! ```

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::process::{Flock, FlockType, Pid};
use serde::{Deserialize, Serialize};
use weir_limits::backend::FRAME_BYTES;

use crate::wire::MAX_SMALL_FRAME_BYTES;
use crate::{BackendKind, SandboxError, SandboxSpec, SandboxState, SandboxSummary};

const FORMAT: u32 = 1;
const RECORD: &str = "record.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    format: u32,
    created_ms: u64,
    pub(crate) spec: SandboxSpec,
}

/// One sandbox's directory, which may not exist.
#[derive(Clone)]
pub(crate) struct SandboxDir {
    pub(crate) id: String,
    pub(crate) path: PathBuf,
}

impl SandboxDir {
    pub(crate) fn locate(state: &Path, id: &str) -> Result<Self, SandboxError> {
        if id.is_empty() || id.len() > 64 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(SandboxError::Unknown(id.into()));
        }
        Ok(Self { id: id.into(), path: state.join("sandboxes").join(id) })
    }

    pub(crate) fn all(state: &Path) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(state.join("sandboxes")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        Ok(entries.iter().filter_map(|entry| Self::locate(state, entry.file_name().to_str()?).ok()).collect())
    }

    /// Makes a new sandbox's directory. It outlasts a power cut only after [`SandboxDir::sync`].
    pub(crate) fn create(state: &Path, spec: SandboxSpec) -> Result<Self, SandboxError> {
        let age = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let record = Record { format: FORMAT, created_ms: age.as_millis().try_into().unwrap_or(0), spec };
        let text = serde_json::to_vec_pretty(&record).map_err(|error| SandboxError::NotCreated(error.to_string()))?;
        if text.len() as u64 > MAX_SMALL_FRAME_BYTES {
            return Err(SandboxError::Exceeded { limit: FRAME_BYTES, figure: MAX_SMALL_FRAME_BYTES });
        }
        let folder = Self::locate(state, &format!("{:012x}", fastrand::u64(..1 << 48)))?;
        let private = |path: &Path, recursive| DirBuilder::new().recursive(recursive).mode(0o700).create(path);
        private(&state.join("sandboxes"), true)
            .and_then(|()| private(&folder.path, false))
            .map_err(SandboxError::State)?;
        let fill = || {
            File::create(folder.lock())?;
            if record.spec.backend == BackendKind::Native {
                private(&folder.home(), false)?;
            }
            weir_files::replace(folder.path.join(RECORD), text, 0o600)
        };
        fill().inspect_err(|_| drop(fs::remove_dir_all(&folder.path))).map_err(SandboxError::State)?;
        Ok(folder)
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.path.join(RECORD).ancestors().take(4).try_for_each(|path| File::open(path)?.sync_all())
    }

    pub(crate) fn record(&self) -> Result<Record, SandboxError> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let path = self.path.join(RECORD);
        let unreadable = |cause: &dyn std::fmt::Display| self.unreachable(format_args!("{}: {cause}", path.display()));
        let text = match weir_files::read(&path, MAX_SMALL_FRAME_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(SandboxError::Unknown(self.id.clone()));
            }
            read => read.map_err(|error| unreadable(&error))?,
        };
        match serde_json::from_slice(&text).map_err(|error| unreadable(&error))? {
            Version { format: FORMAT } => serde_json::from_slice(&text).map_err(|error| unreadable(&error)),
            Version { format } => Err(unreadable(&format_args!("this weir does not know format {format}; upgrade it"))),
        }
    }

    /// From here on no supervisor starts for it.
    pub(crate) fn forget(&self) -> io::Result<()> {
        match fs::remove_file(self.path.join(RECORD)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => File::open(&self.path)?.sync_all(),
        }
    }

    /// `Some` while a supervisor runs, with its pid if that can be seen from here.
    pub(crate) fn supervisor(&self) -> io::Result<Option<Option<Pid>>> {
        let lock = match weir_files::open(self.lock()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            lock => lock?,
        };
        Ok(rustix::process::fcntl_getlk(lock, &Flock::from(FlockType::WriteLock))?.map(|held| held.pid))
    }

    /// The mark of a supervisor that has died means nothing.
    pub(crate) fn is_suspended(&self) -> bool {
        if matches!(self.supervisor(), Ok(Some(_))) { self.suspended() } else { self.snapshot() }.exists()
    }

    pub(crate) fn summary(self) -> Option<SandboxSummary> {
        let supervisor = self.supervisor().ok().flatten();
        let pid = supervisor.flatten().map(|pid| pid.as_raw_nonzero().get().unsigned_abs());
        let Ok(Record { created_ms, spec, .. }) = self.record() else {
            let created = self.path.metadata().and_then(|found| found.modified()).ok()?;
            return Some(SandboxSummary {
                id: self.id,
                state: SandboxState::Broken,
                created,
                spec: SandboxSpec::default(),
                pid,
            });
        };
        let state = match supervisor {
            _ if self.is_suspended() => SandboxState::Suspended,
            Some(_) => SandboxState::Running,
            None => SandboxState::Stopped,
        };
        let created = SystemTime::UNIX_EPOCH + Duration::from_millis(created_ms);
        Some(SandboxSummary { id: self.id, state, created, spec, pid })
    }

    /// Makes one of its files anew. What was there is not opened, since it could be a pipe that nobody reads.
    pub(crate) fn create_file(path: &Path) -> io::Result<File> {
        let _ = fs::remove_file(path);
        File::create_new(path)
    }

    pub(crate) fn unreachable(&self, cause: impl std::fmt::Display) -> SandboxError {
        SandboxError::Unreachable { id: self.id.clone(), cause: cause.to_string() }
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.path.join("lock")
    }

    pub(crate) fn suspended(&self) -> PathBuf {
        self.path.join("suspended")
    }

    pub(crate) fn snapshot(&self) -> PathBuf {
        self.path.join("snapshot")
    }

    pub(crate) fn cgroup(&self) -> PathBuf {
        self.path.join("cgroup")
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.path.join("home")
    }
}
