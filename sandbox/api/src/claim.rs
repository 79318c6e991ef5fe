//! A supervisor's exclusive claim on one long-lived sandbox, held from before the sandbox starts
//! until it has exited.
//!
//! Each sandbox has a directory with a lock file and a record, which stores its spec. The claim is
//! a lock on that file. A sandbox is removed by first deleting its record.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use tokio::signal::unix::{SignalKind, signal};
use weir_limits::Limits;
use weir_proto::control::Ready;

use crate::directory::{SandboxDir, recreate_file};
use crate::error::SandboxError;
use crate::instance::SandboxInstance;
use crate::server::ControlServer;
use crate::socket::ControlListener;
use crate::spec::SandboxSpec;
use crate::wire;

/// The exit status of a supervisor that finds its sandbox claimed by another supervisor
/// (`EX_TEMPFAIL`).
pub const EXIT_ALREADY_CLAIMED: u8 = 75;

/// A long-lived sandbox whose lock this process holds, which makes this process its only
/// supervisor.
pub struct ClaimedSandbox {
    dir: SandboxDir,
    spec: SandboxSpec,
    is_new: bool,
    _lock: File,
}

impl ClaimedSandbox {
    /// Locks the sandbox `id` and reads its spec, or returns `None` if another supervisor holds the
    /// lock.
    ///
    /// `is_new` tells that the sandbox has never run before.
    pub fn claim(state_dir: &Path, id: &str, is_new: bool) -> Result<Option<Self>, SandboxError> {
        let dir = SandboxDir::locate(state_dir, id)?;
        let lock = match open_lock_file(&dir.lock_path()) {
            Ok(lock) => lock,
            Err(error) => {
                // A missing or damaged record is the better explanation.
                dir.check_record()?;
                return Err(SandboxError::State(error));
            }
        };
        match rustix::fs::fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => {}
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
            Err(errno) => return Err(SandboxError::State(errno.into())),
        }

        // The record is read under the lock, so a concurrent removal either sees this supervisor or
        // has already deleted the record.
        let spec = dir.read_record()?.spec;
        // A supervisor that died while the sandbox was suspended has left its marker behind.
        let _ = fs::remove_file(dir.suspended_marker());
        Ok(Some(Self {
            dir,
            spec,
            is_new,
            _lock: lock,
        }))
    }

    /// Returns the sandbox's id.
    pub fn id(&self) -> &str {
        &self.dir.id
    }

    /// Returns the spec that the sandbox was created from.
    pub fn spec(&self) -> &SandboxSpec {
        &self.spec
    }

    /// Returns the directory in which the backend may keep files. They are deleted with the
    /// sandbox.
    pub fn directory(&self) -> &Path {
        &self.dir.path
    }

    /// Returns the path for a memory snapshot. The sandbox counts as suspended while that file
    /// exists and no supervisor runs.
    pub fn snapshot_path(&self) -> PathBuf {
        self.dir.snapshot_path()
    }

    /// Returns a function that tells, at any later time, whether the sandbox is being removed.
    pub fn removal_check(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let dir = self.dir.clone();
        move || dir.check_record().is_err()
    }

    /// Returns the host directory that is a native sandbox's home.
    pub fn home_dir(&self) -> PathBuf {
        self.dir.home_dir()
    }

    /// Returns the path at which to leave a symbolic link to the sandbox's cgroup, so that the
    /// cgroup can be removed after a crash.
    pub fn cgroup_link(&self) -> PathBuf {
        self.dir.cgroup_link()
    }

    /// Tells the client that started this process that the sandbox is ready, and then serves the
    /// control socket.
    ///
    /// It returns when the sandbox exits or is suspended to disk, or on SIGTERM. `started_cold`
    /// tells that the sandbox started without its memory, and `warnings` are passed to that client.
    pub async fn serve(
        &self,
        instance: &impl SandboxInstance,
        started_cold: bool,
        warnings: Vec<String>,
        limits: &Limits,
    ) -> io::Result<()> {
        let mut sigterm = signal(SignalKind::terminate())?;
        let listener = ControlListener::bind(&self.dir.path)?;
        self.announce_ready(&Ready {
            cold: started_cold,
            warnings,
        })?;
        tracing::debug!(id = self.id(), started_cold, "serving the control socket");

        // A sandbox that has run before, and starts without its memory, has lost its Python
        // variables.
        let lost_variables = started_cold && !self.is_new;
        let server = ControlServer::new(instance, &self.dir, lost_variables, limits);
        tokio::select! {
            () = server.run(&listener, self.spec.suspend_after) => {}
            _ = sigterm.recv() => {}
        }
        Ok(())
    }

    /// Writes `ready` to standard output, and then redirects standard output and standard error to
    /// the log file. That closes the pipes that the client is reading to their end.
    fn announce_ready(&self, ready: &Ready) -> io::Result<()> {
        let log = recreate_file(&self.dir.log_path())?;
        let mut stdout = File::from(rustix::stdio::stdout().try_clone_to_owned()?);
        // The client may have been killed. The sandbox runs and is listed all the same.
        let _ = stdout.write_all(&wire::append(Vec::new(), ready)?);

        rustix::stdio::dup2_stdout(&log)?;
        rustix::stdio::dup2_stderr(&log)?;
        Ok(())
    }
}

fn open_lock_file(path: &Path) -> io::Result<File> {
    // This first open rejects a FIFO, on which the second would block.
    weir_files::open(path)?;
    File::options().write(true).open(path)
}
