//! Replacing a running supervisor's generation: when a file changes, on SIGHUP, or on a person's or a gateway's word.

mod book;
mod candidate;
mod fixed;
mod watch;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;
use weir_credentials::CommandOutputs;
use weir_l7::Host;
use weir_limits::{Limits, Settings, lock};
use weir_middleware::Registration;
use weir_net::NetworkConfig;
use weir_sandbox::ReadOnlyFiles;
use weir_supervisor::{Generation, Supervisor};

use self::candidate::{Attempt, Candidate, Kept};
use self::fixed::Fixed;
use super::inputs::{ConfigInputs, LoadedConfig, PolicySource};
use super::stamps::Stamps;
use crate::{CliError, config, note, trusted};

/// Follows the links in a path as the supervisor's callers would.
pub(crate) type PathResolver = Box<dyn Fn(&Path) -> Option<PathBuf> + Send + Sync>;

/// What a supervisor was started in, which no reload changes.
#[derive(Default)]
pub(crate) struct StartupContext {
    /// What the audit log and the CA call the sandbox.
    pub(crate) id: String,
    /// Where weir's own files are, if not in the usual place.
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) own_listeners: Vec<SocketAddr>,
    pub(crate) resolve: Option<PathResolver>,
    pub(crate) frozen: Option<ReadOnlyFiles>,
    /// Whether the workload is someone else's to confine.
    pub(crate) is_sidecar: bool,
    /// Whether clients beyond loopback are served with no token, and nobody has said that they may use credentials.
    pub(crate) forbids_credentials: bool,
}

impl StartupContext {
    fn generation(
        &self,
        LoadedConfig { mut config, policy, .. }: LoadedConfig,
        middleware: weir_middleware::Registry,
    ) -> (Generation, NetworkConfig) {
        let network = config.take_network(self.own_listeners.clone());
        let (policy, middleware) = (Arc::new(policy), Arc::new(middleware));
        (Generation { policy, middleware, credentials: Arc::new(config.credentials) }, network)
    }
}

/// Clones are the same reloader.
#[derive(Clone)]
pub(crate) struct Reloader(Arc<Shared>);

struct Shared {
    supervisor: Supervisor,
    limits: Limits,
    surroundings: StartupContext,
    fixed: Fixed,
    /// The files that were watched at the start. They stay watched, so that one that goes is seen to come back.
    first_watched: Stamps,
    /// The files that are read-only inside for delegation's sake.
    protected: Stamps,
    /// Held for the whole of a reload.
    turn: tokio::sync::Mutex<()>,
    commands_due: Notify,
    new_outputs: Notify,
    in_force: Mutex<InForce>,
}

struct InForce {
    inputs: ConfigInputs,
    operator: Settings,
    pins: Vec<(Host, IpAddr)>,
    registrations: Vec<Arc<Registration>>,
    /// What the secrets' commands last printed, which the next generation is given.
    outputs: CommandOutputs,
    /// The files as they were when a reload was last tried.
    tried: Stamps,
}

impl InForce {
    fn of(LoadedConfig { config, inputs, .. }: &LoadedConfig, outputs: CommandOutputs, tried: Stamps) -> Self {
        let pins = config.pins.iter().map(|(host, address)| (host.clone(), *address)).collect();
        let registrations = config.middleware.clone();
        Self { inputs: inputs.clone(), operator: config.settings.clone(), pins, registrations, outputs, tried }
    }
}

impl Reloader {
    /// `start` makes the supervisor, from the first generation.
    pub(crate) fn start(
        (loaded, middleware): (LoadedConfig, weir_middleware::Registry),
        (limits, surroundings): (&Limits, StartupContext),
        start: impl FnOnce(Generation, NetworkConfig) -> Supervisor,
    ) -> Self {
        let (fixed, first_watched) = (Fixed::of(&loaded), loaded.stamps.clone());
        let protected = Stamps::of(loaded.config.protected_paths.iter().map(PathBuf::as_path));
        let in_force = InForce::of(&loaded, loaded.config.credentials.command_outputs().clone(), first_watched.clone());
        let (generation, network) = surroundings.generation(loaded, middleware);
        Self(Arc::new(Shared {
            supervisor: start(generation, network),
            limits: limits.clone(),
            surroundings,
            fixed,
            first_watched,
            protected,
            turn: <_>::default(),
            commands_due: Notify::new(),
            new_outputs: Notify::new(),
            in_force: in_force.into(),
        }))
    }

    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.0.supervisor
    }

    /// Puts a change that a person has approved in force, and in the policy file if there is one.
    async fn put_amended(&self, text: String) -> Result<(), String> {
        let _turn = self.0.turn.lock().await;
        let mut inputs = self.in_force().inputs.clone();
        if inputs.governed {
            return Err("the policy is a gateway's revision, and can be changed only there".into());
        }
        let (text, file) = (Arc::<str>::from(text), inputs.policy_file().map(PathBuf::from));
        let old = std::mem::replace(&mut inputs.text, Arc::clone(&text));
        if file.is_none() {
            inputs.policy = PolicySource::Text { name: "policy".into(), text: Arc::clone(&text) };
        }
        let candidate = self.with_policy(inputs).await.map_err(|failure| failure.message())?;
        if let Some(path) = file {
            let write = self.off_reactor(move |_| {
                trusted::rewrite(&path, &old, &text).map_err(CliError::cannot(format!("write {}", path.display())))?;
                Ok(Stamps::of([&*path]))
            });
            let written = write.await.map_err(|failure| failure.message())?;
            self.in_force().tried.extend(&written);
        }
        self.record_refusal(self.install(candidate).as_deref());
        Ok(())
    }

    /// Puts a text in the place of the policy, whose file is ignored from then on.
    pub(crate) async fn replace(&self, name: &str, text: String) -> Result<(), String> {
        let _turn = self.0.turn.lock().await;
        let mut inputs = self.in_force().inputs.clone();
        inputs.govern(name.into(), &text);
        match self.with_policy(inputs).await {
            Ok(candidate) => {
                let problem = self.install(candidate);
                note(if problem.is_none() { "reloaded" } else { "reloaded everything else" });
                self.record_refusal(problem.as_deref());
                Ok(())
            }
            Err(failure) => {
                failure.report();
                note("not reloaded: the last good policy stays in force");
                self.record_refusal(Some(&failure.message()));
                Err(failure.message())
            }
        }
    }

    /// A candidate with the policy of `inputs`, under the operator file that is in force.
    async fn with_policy(&self, inputs: ConfigInputs) -> Result<Candidate, CliError> {
        self.candidate(Attempt { inputs, kept: Kept { policy: false, operator_file: true } }).await
    }

    /// Puts a candidate in force, prints its problems, and gives the first of them.
    fn install(&self, Candidate { loaded, settings, middleware, kept, problems }: Candidate) -> Option<String> {
        if !kept.policy {
            config::policy::print_warnings(&loaded.policy);
        }
        config::print_warnings(&loaded.config.credentials);
        problems.iter().for_each(CliError::report);

        let mut in_force = self.in_force();
        let mut tried = self.0.first_watched.clone();
        tried.extend(&loaded.stamps);
        tried.update(&in_force.tried, &[]);
        *in_force = InForce::of(&loaded, std::mem::take(&mut in_force.outputs), tried);
        let (generation, network) = self.0.surroundings.generation(loaded, middleware);
        self.0.supervisor.reload(generation, &settings, network);
        problems.first().map(CliError::message)
    }

    /// Tells the audit log and the metrics, if some part of a reload did not apply.
    fn record_refusal(&self, cause: Option<&str>) {
        if let Some(cause) = cause {
            self.0.supervisor.record_failed_reload(cause.lines().next().unwrap_or_default());
        }
    }

    /// Runs work that touches files or compiles a policy. It all has one key, so a stalled disk takes only one worker.
    async fn off_reactor<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T, CliError> + Send + 'static,
    ) -> Result<T, CliError> {
        let shared = Arc::clone(&self.0);
        let outcome = self.0.limits.file_workers().run("reload", move || work(&shared)).await;
        outcome.map_err(CliError::cannot("read the files"))?
    }

    fn profile_files(&self) -> Vec<PathBuf> {
        self.supervisor().generation().credentials.profile_files().cloned().collect()
    }

    fn in_force(&self) -> MutexGuard<'_, InForce> {
        lock(&self.0.in_force)
    }
}
