//! The sandboxes in one state directory. No daemon stands behind them: each has a supervisor of its own.

use std::io;
use std::path::{self, Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::process::Command;
use weir_limits::backend::LIFECYCLE_TIMEOUT;
use weir_limits::{Deadline, Limits};
use weir_proto::control::{Empty, Exec, Ready, answer, command, request};

use crate::client::{ControlConnection, SandboxClient, ask, lost, refusal};
use crate::directory::SandboxDir;
use crate::remove::{blocking, remove};
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};
use crate::{
    Connected, EXIT_ALREADY_CLAIMED, Sandbox, SandboxError, SandboxSpec, SandboxSummary, Sandboxes, StartKind, Workload,
};

/// This user's sandboxes on this machine.
pub struct LocalSandboxes {
    weir: PathBuf,
    state: PathBuf,
    limits: Limits,
    warn: fn(&str),
    gateway: Option<PathBuf>,
}

/// The state that a sandbox may be in when it is opened.
#[derive(Clone, Copy, PartialEq)]
enum Opening {
    New,
    Awake,
    Any,
}

impl LocalSandboxes {
    /// `weir` is the binary that supervises them.
    pub fn new(weir: PathBuf, state: &Path) -> Self {
        let state = path::absolute(state).unwrap_or_else(|_| state.into());
        let weir = path::absolute(&weir).ok().filter(|_| weir.components().count() > 1).unwrap_or(weir);
        Self { weir, state, limits: Limits::default(), warn: |_| {}, gateway: None }
    }

    /// Has `warn` told what a supervisor warns of as it starts.
    pub fn with_warnings(self, warn: fn(&str)) -> Self {
        Self { warn, ..self }
    }

    /// Has new sandboxes join the gateway that this file leads to, unless their spec names another.
    pub fn with_gateway(self, gateway: Option<PathBuf>) -> Self {
        Self { gateway, ..self }
    }

    /// A sandbox's spec, and the directory in which its supervisor keeps its files.
    pub fn describe(&self, id: &str) -> Result<(SandboxSpec, PathBuf), SandboxError> {
        let folder = SandboxDir::locate(&self.state, id)?;
        Ok((folder.record()?.spec, folder.path))
    }

    /// As [`Sandboxes::connect`], but leaves a suspended sandbox as it is.
    pub async fn connect_unless_suspended(&self, id: &str) -> Result<Connected, SandboxError> {
        self.open(&SandboxDir::locate(&self.state, id)?, Opening::Awake).await
    }

    /// Starts a command in a running sandbox. The stream carries `Input` to it and `Output` from it.
    pub async fn exec(
        &self,
        id: &str,
        exec: Exec,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>, SandboxError> {
        let folder = SandboxDir::locate(&self.state, id)?;
        let ControlConnection { mut stream, .. } = ControlConnection::attach(&folder, &self.limits).await?;
        let answer = ask(&mut stream, command::Kind::Exec(Empty {}), Some(request::Kind::Exec(exec)));
        match self.deadline().run(answer).await.map_err(|late| folder.unreachable(late))? {
            Ok(answer::Kind::Relayed(_)) => Ok(stream),
            Ok(other) => Err(refusal(&folder, other)),
            Err(error) => Err(lost(&folder, error)),
        }
    }

    fn deadline(&self) -> Deadline<'_> {
        Deadline::total(&self.limits, LIFECYCLE_TIMEOUT)
    }

    /// Connects, starting a supervisor if there is none.
    async fn open(&self, folder: &SandboxDir, how: Opening) -> Result<Connected, SandboxError> {
        let failed = |error: io::Error| {
            let SandboxSpec { policy, config, .. } =
                self.describe(&folder.id).map(|(spec, _)| spec).unwrap_or_default();
            let has_moved = how != Opening::New && policy.iter().chain(&config).any(|file| !file.exists());
            let remedy = if has_moved { "; it was made with that path, so put a file back there" } else { "" };
            folder.record().err().unwrap_or_else(|| folder.unreachable(format!("{error}{remedy}")))
        };
        let open = async {
            let mut started = None;
            loop {
                if let Some(connection) = ControlConnection::open(folder, how != Opening::Awake, &self.limits).await? {
                    let found = if connection.attached.resumed { StartKind::Resumed } else { StartKind::Running };
                    let backend = Arc::new(SandboxClient::new(folder.clone(), &self.limits, connection));
                    return Ok(Connected { backend, start: started.unwrap_or(found) });
                }
                if started.is_some() {
                    return Err(folder.unreachable("it ended as soon as it had started"));
                }
                if how == Opening::Awake && folder.snapshot().exists() {
                    return Err(SandboxError::Suspended(folder.id.clone()));
                }
                started = self.start(folder, how == Opening::New).await.map_err(failed)?;
            }
        };
        self.deadline().run(open).await.map_err(|late| folder.unreachable(late))?
    }

    /// Runs a supervisor until it is ready. `None` if another got there first.
    async fn start(&self, folder: &SandboxDir, new: bool) -> io::Result<Option<StartKind>> {
        let mut command = Command::new(&self.weir);
        command.args(["sandbox", "supervise", &folder.id]).args(new.then_some("--new"));
        command.env("WEIR_STATE_DIR", &self.state).current_dir("/");
        let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            spawned.map_err(|error| io::Error::other(format!("cannot run {}: {error}", self.weir.display())))?;
        let (mut stdout, mut stderr) = child.stdout.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let mut said = Vec::new();
        let listen = async {
            (&mut stderr).take(MAX_SMALL_FRAME_BYTES).read_to_end(&mut said).await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await
        };
        let (ready, _) = tokio::join!(wire::receive::<Ready>(&mut stdout, MAX_SMALL_FRAME_BYTES), listen);
        let said = String::from_utf8_lossy(&said);
        if let Ok(ready) = ready {
            let lines = said.lines().map(|line| line.strip_prefix("weir: ").unwrap_or(line));
            lines.for_each(self.warn);
            ready.warnings.iter().for_each(|warning| (self.warn)(&format!("warning: {warning}")));
            return Ok(Some(if ready.cold { StartKind::Cold } else { StartKind::Resumed }));
        }
        match (child.wait().await?, said.trim_end()) {
            (status, _) if status.code() == Some(EXIT_ALREADY_CLAIMED.into()) => Ok(None),
            (status, "") => Err(io::Error::other(format!("its supervisor ended ({status})"))),
            (_, said) => Err(io::Error::other(said.strip_prefix("weir: ").unwrap_or(said))),
        }
    }
}

#[async_trait]
impl Sandboxes for LocalSandboxes {
    async fn create(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>, SandboxError> {
        Workload::from(spec).check(&self.limits).map_err(|error| SandboxError::NotCreated(error.to_string()))?;
        let mut spec = SandboxSpec { gateway: spec.gateway.clone().or_else(|| self.gateway.clone()), ..spec.clone() };
        for path in [&mut spec.policy, &mut spec.config, &mut spec.audit_log, &mut spec.gateway].into_iter().flatten() {
            *path = path::absolute(&path).map_err(|error| SandboxError::NotCreated(format!("{path:?}: {error}")))?;
        }
        // The supervisor runs elsewhere, so a profile's file needs its whole path.
        for profile in spec.providers.iter_mut().filter(|name| name.contains(['/', '.']) && Path::new(name).exists()) {
            *profile = path::absolute(&profile).map_err(SandboxError::State)?.to_string_lossy().into();
        }
        let folder = SandboxDir::create(&self.state, spec)?;
        // The disk catches up while the sandbox starts.
        let (synced, opened) = tokio::join!(blocking(&folder, SandboxDir::sync), self.open(&folder, Opening::New));
        let cause = match (opened, synced) {
            (Ok(connected), Ok(())) => return Ok(connected.backend),
            (Err(SandboxError::Unreachable { cause, .. }), _) => cause,
            (Err(error), _) => error.to_string(),
            (_, Err(error)) => SandboxError::State(error).to_string(),
        };
        match remove(&folder, &self.limits).await {
            Ok(()) | Err(SandboxError::Unknown(_)) => Err(SandboxError::NotCreated(cause)),
            Err(left) => Err(folder.unreachable(format_args!("{cause}; {left}"))),
        }
    }

    async fn connect(&self, id: &str) -> Result<Connected, SandboxError> {
        self.open(&SandboxDir::locate(&self.state, id)?, Opening::Any).await
    }

    async fn attach(&self, id: &str) -> Result<Arc<dyn Sandbox>, SandboxError> {
        let folder = SandboxDir::locate(&self.state, id)?;
        let connection = ControlConnection::attach(&folder, &self.limits).await?;
        Ok(Arc::new(SandboxClient::new(folder, &self.limits, connection)))
    }

    async fn suspend(&self, id: &str) -> Result<(), SandboxError> {
        let folder = SandboxDir::locate(&self.state, id)?;
        let mut stream = match ControlConnection::open(&folder, false, &self.limits).await {
            Ok(Some(connection)) => connection.stream,
            Ok(None) | Err(SandboxError::Suspended(_)) => return Ok(()),
            Err(error) => return Err(error),
        };
        let answer = ask(&mut stream, command::Kind::Suspend(Empty {}), None);
        match self.deadline().run(answer).await.map_err(|late| folder.unreachable(late))? {
            Ok(answer::Kind::Done(_)) => Ok(()),
            Ok(other) => Err(refusal(&folder, other)),
            // Another caller's suspension ended the supervisor.
            Err(_) if folder.snapshot().exists() => Ok(()),
            Err(_) => folder.record().and(Err(folder.unreachable("it ended while it was being suspended"))),
        }
    }

    async fn kill(&self, id: &str) -> Result<(), SandboxError> {
        remove(&SandboxDir::locate(&self.state, id)?, &self.limits).await
    }

    async fn spec(&self, id: &str) -> Result<SandboxSpec, SandboxError> {
        self.describe(id).map(|(spec, _)| spec)
    }

    async fn list(&self) -> Result<Vec<SandboxSummary>, SandboxError> {
        let state = self.state.clone();
        let read =
            move || io::Result::Ok(SandboxDir::all(&state)?.into_iter().filter_map(SandboxDir::summary).collect());
        let listed = tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.into()));
        let mut all: Vec<SandboxSummary> = listed.map_err(SandboxError::State)?;
        all.sort_by(|a, b| (a.created, &a.id).cmp(&(b.created, &b.id)));
        Ok(all)
    }
}
