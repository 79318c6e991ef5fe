//! The implementation of [`Sandboxes`] for one state directory on this machine.
//!
//! There is no shared daemon. Each sandbox has its own supervisor process, which the first client
//! to need it starts.

use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use weir_limits::backend::LIFECYCLE_TIMEOUT;
use weir_limits::{Deadline, Limits};
use weir_proto::control::{Empty, Exec, answer, command, request};

use crate::client::SandboxClient;
use crate::connection::{
    ControlConnection, IfSuspended, error_for_answer, error_for_broken_connection, send_command,
};
use crate::directory::SandboxDir;
use crate::error::SandboxError;
use crate::remove::{remove_sandbox, run_blocking};
use crate::sandbox::Sandbox;
use crate::sandboxes::{Connected, SandboxSummary, Sandboxes, StartKind};
use crate::spawn::SupervisorCommand;
use crate::spec::SandboxSpec;
use crate::workload::Workload;

/// Manages the current user's sandboxes on this machine.
pub struct LocalSandboxes {
    weir_binary: PathBuf,
    state_dir: PathBuf,
    limits: Limits,
    on_warning: fn(&str),
    default_gateway: Option<PathBuf>,
}

/// Selects what [`LocalSandboxes::open`] does with a sandbox that is not running.
#[derive(Clone, Copy, PartialEq)]
enum OpenMode {
    /// Starts a sandbox that has just been created.
    FirstStart,
    /// Starts a stopped sandbox, but fails if the sandbox is suspended.
    StartOnly,
    /// Starts a stopped sandbox, and resumes a suspended one.
    StartOrResume,
}

impl LocalSandboxes {
    /// Creates a manager for the sandboxes in the state directory `state`. `weir` is the binary to
    /// run as their supervisor.
    pub fn new(weir: PathBuf, state: &Path) -> Self {
        // Supervisors run in `/`, so paths must be absolute. A bare program name is looked up on
        // `PATH`.
        let state_dir = path::absolute(state).unwrap_or_else(|_| state.into());
        let is_bare_name = weir.components().count() <= 1;
        let weir_binary = if is_bare_name {
            weir
        } else {
            path::absolute(&weir).unwrap_or(weir)
        };
        Self {
            weir_binary,
            state_dir,
            limits: Limits::default(),
            on_warning: |_| {},
            default_gateway: None,
        }
    }

    /// Sets the function that receives each warning that a supervisor prints while it starts.
    pub fn with_warnings(self, warn: fn(&str)) -> Self {
        Self {
            on_warning: warn,
            ..self
        }
    }

    /// Sets the gateway (a fleet's server) that new sandboxes join, unless their spec names
    /// another. The path is that of a file with the gateway's address and a token.
    pub fn with_gateway(self, gateway: Option<PathBuf>) -> Self {
        Self {
            default_gateway: gateway,
            ..self
        }
    }

    /// Returns a sandbox's spec, and the directory in which its supervisor keeps its files.
    pub fn describe(&self, id: &str) -> Result<(SandboxSpec, PathBuf), SandboxError> {
        let dir = self.locate(id)?;
        Ok((dir.read_record()?.spec, dir.path))
    }

    /// Connects as [`Sandboxes::connect`] does, but fails with [`SandboxError::Suspended`] instead
    /// of resuming.
    pub async fn connect_unless_suspended(&self, id: &str) -> Result<Connected, SandboxError> {
        self.open(&self.locate(id)?, OpenMode::StartOnly).await
    }

    /// Starts a command in a running sandbox. The returned stream carries `Input` frames to it and
    /// `Output` frames from it.
    pub async fn exec(
        &self,
        id: &str,
        exec: Exec,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>, SandboxError> {
        let dir = self.locate(id)?;
        let mut stream = ControlConnection::open_running(&dir, &self.limits)
            .await?
            .stream;
        let answer = send_command(
            &mut stream,
            command::Kind::Exec(Empty {}),
            Some(request::Kind::Exec(exec)),
        );
        match self.with_lifecycle_timeout(&dir, answer).await? {
            Ok(answer::Kind::Relayed(_)) => Ok(stream),
            Ok(other) => Err(error_for_answer(&dir, other)),
            Err(error) => Err(error_for_broken_connection(&dir, error)),
        }
    }

    fn locate(&self, id: &str) -> Result<SandboxDir, SandboxError> {
        SandboxDir::locate(&self.state_dir, id)
    }

    /// Runs `work`, and reports the sandbox as unreachable if it outlasts
    /// `backend.lifecycle_timeout`.
    async fn with_lifecycle_timeout<T>(
        &self,
        dir: &SandboxDir,
        work: impl Future<Output = T>,
    ) -> Result<T, SandboxError> {
        Deadline::total(&self.limits, LIFECYCLE_TIMEOUT)
            .run(work)
            .await
            .map_err(|timeout| dir.unreachable(timeout))
    }

    /// Connects to a sandbox, first starting a supervisor for it if it has none.
    async fn open(&self, dir: &SandboxDir, mode: OpenMode) -> Result<Connected, SandboxError> {
        let if_suspended = if mode == OpenMode::StartOnly {
            IfSuspended::Fail
        } else {
            IfSuspended::Resume
        };
        let supervisor = SupervisorCommand {
            weir_binary: &self.weir_binary,
            state_dir: &self.state_dir,
            id: &dir.id,
            is_new: mode == OpenMode::FirstStart,
            on_warning: self.on_warning,
        };

        let connect = async {
            // This says how the sandbox started, once a supervisor that this call spawned is ready.
            // It stays `None` if another client's supervisor wins the race to start.
            let mut spawned_start: Option<StartKind> = None;
            loop {
                if let Some(connection) =
                    ControlConnection::open(dir, if_suspended, &self.limits).await?
                {
                    let start = match spawned_start {
                        Some(start) => start,
                        None if connection.resumed_sandbox() => StartKind::Resumed,
                        None => StartKind::Running,
                    };
                    let client = SandboxClient::new(dir.clone(), &self.limits, connection);
                    return Ok(Connected {
                        backend: Arc::new(client),
                        start,
                    });
                }

                // No supervisor is running.
                if spawned_start.is_some() {
                    return Err(dir.unreachable("it ended as soon as it had started"));
                }
                if if_suspended == IfSuspended::Fail && dir.snapshot_path().exists() {
                    return Err(SandboxError::Suspended(dir.id.clone()));
                }
                spawned_start = supervisor
                    .spawn()
                    .await
                    .map_err(|error| start_error(dir, mode, &error))?;
            }
        };
        self.with_lifecycle_timeout(dir, connect).await?
    }

    /// Returns the spec to store: it has the default gateway, and absolute paths, because a
    /// supervisor runs in `/`.
    fn resolve_spec(&self, spec: &SandboxSpec) -> Result<SandboxSpec, SandboxError> {
        let mut spec = spec.clone();
        if spec.gateway.is_none() {
            spec.gateway = self.default_gateway.clone();
        }
        for path in [
            &mut spec.policy,
            &mut spec.config,
            &mut spec.audit_log,
            &mut spec.gateway,
        ]
        .into_iter()
        .flatten()
        {
            *path = path::absolute(&path)
                .map_err(|error| SandboxError::NotCreated(format!("{path:?}: {error}")))?;
        }
        // A credential provider is given either by a name or by the path of a profile file.
        for provider in &mut spec.providers {
            let is_profile_file = provider.contains(['/', '.']) && Path::new(provider).exists();
            if is_profile_file {
                *provider = path::absolute(&provider)
                    .map_err(SandboxError::State)?
                    .to_string_lossy()
                    .into();
            }
        }
        Ok(spec)
    }
}

/// Explains why a supervisor did not start, with a hint if one of its configuration files has since
/// been moved.
fn start_error(dir: &SandboxDir, mode: OpenMode, error: &io::Error) -> SandboxError {
    let spec = match dir.read_record() {
        Ok(record) => record.spec,
        Err(gone) => return gone,
    };
    let is_file_missing = spec
        .policy
        .iter()
        .chain(&spec.config)
        .any(|file| !file.exists());
    if is_file_missing && mode != OpenMode::FirstStart {
        dir.unreachable(format_args!(
            "{error}; it was made with that path, so put a file back there"
        ))
    } else {
        dir.unreachable(error)
    }
}

#[async_trait]
impl Sandboxes for LocalSandboxes {
    async fn create(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>, SandboxError> {
        Workload::from(spec)
            .check(&self.limits)
            .map_err(|error| SandboxError::NotCreated(error.to_string()))?;
        let dir = SandboxDir::create(&self.state_dir, self.resolve_spec(spec)?)?;

        // The record is synced while the sandbox starts, so that the sync adds no latency.
        let (synced, opened) = tokio::join!(
            run_blocking(&dir, SandboxDir::sync),
            self.open(&dir, OpenMode::FirstStart)
        );
        let cause = match (opened, synced) {
            (Ok(connected), Ok(())) => return Ok(connected.backend),
            (Err(SandboxError::Unreachable { cause, .. }), _) => cause,
            (Err(error), _) => error.to_string(),
            (_, Err(error)) => SandboxError::State(error).to_string(),
        };

        // `NotCreated` promises that nothing is left behind.
        match remove_sandbox(&dir, &self.limits).await {
            Ok(()) | Err(SandboxError::Unknown(_)) => Err(SandboxError::NotCreated(cause)),
            Err(cleanup_error) => Err(dir.unreachable(format_args!("{cause}; {cleanup_error}"))),
        }
    }

    async fn connect(&self, id: &str) -> Result<Connected, SandboxError> {
        self.open(&self.locate(id)?, OpenMode::StartOrResume).await
    }

    async fn attach(&self, id: &str) -> Result<Arc<dyn Sandbox>, SandboxError> {
        let dir = self.locate(id)?;
        let connection = ControlConnection::open_running(&dir, &self.limits).await?;
        Ok(Arc::new(SandboxClient::new(dir, &self.limits, connection)))
    }

    async fn suspend(&self, id: &str) -> Result<(), SandboxError> {
        let dir = self.locate(id)?;
        let mut stream = match ControlConnection::open(&dir, IfSuspended::Fail, &self.limits).await
        {
            Ok(Some(connection)) => connection.stream,
            Ok(None) | Err(SandboxError::Suspended(_)) => return Ok(()),
            Err(error) => return Err(error),
        };

        let answer = send_command(&mut stream, command::Kind::Suspend(Empty {}), None);
        match self.with_lifecycle_timeout(&dir, answer).await? {
            Ok(answer::Kind::Done(_)) => Ok(()),
            Ok(other) => Err(error_for_answer(&dir, other)),
            // Another client suspended the sandbox to disk, which ended the supervisor.
            Err(_) if dir.snapshot_path().exists() => Ok(()),
            Err(_) => Err(dir.unreachable_unless_gone("it ended while it was being suspended")),
        }
    }

    async fn kill(&self, id: &str) -> Result<(), SandboxError> {
        remove_sandbox(&self.locate(id)?, &self.limits).await
    }

    async fn spec(&self, id: &str) -> Result<SandboxSpec, SandboxError> {
        Ok(self.locate(id)?.read_record()?.spec)
    }

    async fn list(&self) -> Result<Vec<SandboxSummary>, SandboxError> {
        let state_dir = self.state_dir.clone();
        let read_summaries = move || -> io::Result<Vec<SandboxSummary>> {
            Ok(SandboxDir::list(&state_dir)?
                .into_iter()
                .filter_map(SandboxDir::summary)
                .collect())
        };
        let listed = tokio::task::spawn_blocking(read_summaries)
            .await
            .unwrap_or_else(|error| Err(error.into()));
        let mut summaries = listed.map_err(SandboxError::State)?;
        summaries.sort_by(|a, b| (a.created, &a.id).cmp(&(b.created, &b.id)));
        Ok(summaries)
    }
}
