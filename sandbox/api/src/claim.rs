//! A supervisor's hold on its sandbox's state, from before the sandbox starts until it has gone.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use tokio::signal::unix::{SignalKind, signal};
use weir_limits::Limits;
use weir_proto::control::Ready;

use crate::directory::SandboxDir;
use crate::server::ControlServer;
use crate::{ControlListener, SandboxError, SandboxInstance, SandboxSpec, wire};

/// The exit status of a supervisor that finds another in its place.
pub const EXIT_ALREADY_CLAIMED: u8 = 75;

/// The right to run one sandbox, which one process has at a time.
pub struct ClaimedSandbox {
    folder: SandboxDir,
    spec: SandboxSpec,
    new: bool,
    _lock: File,
}

impl ClaimedSandbox {
    /// `None` if another supervisor has it. `new` says that the sandbox has never run.
    pub fn claim(state: &Path, id: &str, new: bool) -> Result<Option<Self>, SandboxError> {
        let folder = SandboxDir::locate(state, id)?;
        let lock = weir_files::open(folder.lock()).and_then(|_| File::options().write(true).open(folder.lock()));
        let lock = lock.map_err(|error| folder.record().err().unwrap_or(SandboxError::State(error)))?;
        match rustix::fs::fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
            locked => locked.map_err(|errno| SandboxError::State(errno.into()))?,
        }
        // Read under the lock: whoever removes the sandbox either finds us, or has taken the record away.
        let spec = folder.record()?.spec;
        let _ = fs::remove_file(folder.suspended());
        Ok(Some(Self { folder, spec, new, _lock: lock }))
    }

    /// The sandbox's id.
    pub fn id(&self) -> &str {
        &self.folder.id
    }

    /// What it is made from.
    pub fn spec(&self) -> &SandboxSpec {
        &self.spec
    }

    /// Where its machine keeps its files. All of it goes with the sandbox.
    pub fn directory(&self) -> &Path {
        &self.folder.path
    }

    /// While this exists and no supervisor runs, the sandbox counts as suspended.
    pub fn snapshot_path(&self) -> PathBuf {
        self.folder.snapshot()
    }

    /// Tells, at any later time, whether the sandbox is being removed.
    pub fn removal_check(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let folder = self.folder.clone();
        move || folder.record().is_err()
    }

    /// A native sandbox's home.
    pub fn home_dir(&self) -> PathBuf {
        self.folder.home()
    }

    /// Where to leave a link to the sandbox's control group, so that it can be removed after a crash.
    pub fn cgroup_link(&self) -> PathBuf {
        self.folder.cgroup()
    }

    /// Tells whoever started this process that the sandbox is ready, and serves the control socket until the sandbox
    /// ends, is suspended to disk, or SIGTERM comes. `cold` says that it started without its memory.
    pub async fn serve(
        &self,
        machine: &impl SandboxInstance,
        cold: bool,
        warnings: Vec<String>,
        limits: &Limits,
    ) -> io::Result<()> {
        let mut terminated = signal(SignalKind::terminate())?;
        let listener = ControlListener::bind(&self.folder.path)?;
        self.announce(&Ready { cold, warnings })?;
        let server = ControlServer::new(machine, &self.folder, cold && !self.new, limits);
        tokio::select! {
            () = server.run(&listener, self.spec.suspend_after) => {}
            _ = terminated.recv() => {}
        }
        Ok(())
    }

    /// Then lets go of the starter's pipes, whose ends it waits for.
    fn announce(&self, ready: &Ready) -> io::Result<()> {
        let log = SandboxDir::create_file(&self.folder.path.join("log"))?;
        // The starter may have been killed. The sandbox is listed all the same.
        let _ = File::from(rustix::stdio::stdout().try_clone_to_owned()?).write_all(&wire::append(Vec::new(), ready)?);
        rustix::stdio::dup2_stdout(&log)?;
        Ok(rustix::stdio::dup2_stderr(&log)?)
    }
}
