//! This module tracks the configuration that is in effect, and installs each new generation in the
//! supervisor. A generation is one loaded configuration: a policy with its credentials and
//! middleware.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use weir_credentials::CommandOutputs;
use weir_l7::Host;
use weir_limits::{Limits, Settings, lock};
use weir_middleware::{Registration, Registry, UnreadyEntry};
use weir_net::NetworkConfig;
use weir_policy::MiddlewareConfig;
use weir_supervisor::{Generation, Supervisor};

use super::candidate::{Candidate, CandidateLoader, ConfigParts, LoadAttempt, PreviousGeneration};
use crate::config::inputs::{ConfigInputs, LoadedConfig, PolicySource};
use crate::config::middleware;
use crate::context::StartupContext;
use crate::error::DaemonError;
use crate::file_watch::FileSnapshot;
use crate::report::Reporter;
use crate::trusted;

/// The message for a reload in which the new policy was rejected.
pub(super) const POLICY_NOT_RELOADED: &str = "not reloaded: the last good policy stays in force";

/// Builds new generations for one supervisor and installs them, one reload at a time.
pub(crate) struct Reloader {
    supervisor: Supervisor,
    reporter: Reporter,
    loader: Arc<CandidateLoader>,
    /// The files that were watched at start-up. They are always watched, so that one that is
    /// deleted is seen to return.
    initial_files: FileSnapshot,
    /// The start-up state of the scripts and skills that `[delegate]` names, which are read-only in
    /// the sandbox but never loaded here. They are polled so that their read-only mounts are
    /// renewed when one changes.
    pub(super) protected_files: FileSnapshot,
    /// This lock is held for the whole of a reload.
    pub(super) reload_lock: tokio::sync::Mutex<()>,
    active: Mutex<ActiveConfig>,
}

/// What the reloader remembers about the generation that is in effect.
pub(super) struct ActiveConfig {
    pub(super) inputs: ConfigInputs,
    pub(super) operator_settings: Settings,
    /// The host names that `[network.hosts]` resolves to a fixed address.
    pub(super) pins: Vec<(Host, IpAddr)>,
    registrations: Vec<Arc<Registration>>,
    /// The latest output of each command that prints a secret. The next generation takes its
    /// secrets from here.
    pub(super) command_outputs: CommandOutputs,
    /// The state of the watched files when a reload was last attempted.
    pub(super) attempted_files: FileSnapshot,
}

impl ActiveConfig {
    fn new(
        loaded: &LoadedConfig,
        command_outputs: CommandOutputs,
        attempted_files: FileSnapshot,
    ) -> Self {
        Self {
            inputs: loaded.inputs.clone(),
            operator_settings: loaded.config.settings.clone(),
            pins: loaded
                .config
                .pins
                .iter()
                .map(|(host, address)| (host.clone(), *address))
                .collect(),
            registrations: loaded.config.middleware.clone(),
            command_outputs,
            attempted_files,
        }
    }
}

impl Reloader {
    /// Makes the first generation, calls `new_supervisor` with it, and returns the reloader of that
    /// supervisor.
    pub(crate) fn start(
        loaded: LoadedConfig,
        middleware: Registry,
        limits: &Limits,
        context: StartupContext,
        new_supervisor: impl FnOnce(Generation, NetworkConfig) -> Supervisor,
    ) -> Arc<Self> {
        let reporter = loaded.inputs.reporter().clone();
        let loader = Arc::new(CandidateLoader::new(&loaded, limits.clone(), context));
        let initial_files = loaded.files.clone();
        let protected_files =
            FileSnapshot::of(loaded.config.protected_paths.iter().map(PathBuf::as_path));
        let command_outputs = loaded.config.credentials.command_outputs().clone();
        let active = ActiveConfig::new(&loaded, command_outputs, initial_files.clone());

        let (generation, network) = into_generation(loaded, middleware, &loader.context);
        Arc::new(Self {
            supervisor: new_supervisor(generation, network),
            reporter,
            loader,
            initial_files,
            protected_files,
            reload_lock: tokio::sync::Mutex::default(),
            active: Mutex::new(active),
        })
    }

    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.supervisor
    }

    pub(crate) fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.loader.limits
    }

    /// Locks and returns the state of the active generation. The guard must not be held across an
    /// `await`.
    pub(super) fn active(&self) -> MutexGuard<'_, ActiveConfig> {
        lock(&self.active)
    }

    /// Returns the provider profile files from which the active generation was loaded.
    pub(super) fn profile_files(&self) -> Vec<PathBuf> {
        self.supervisor
            .generation()
            .credentials
            .profile_files()
            .cloned()
            .collect()
    }

    /// Installs a policy text that a person has approved, and writes it to the policy file if there
    /// is one.
    pub(super) async fn apply_approved_policy(&self, text: String) -> Result<(), DaemonError> {
        let _reloading = self.reload_lock.lock().await;
        let mut inputs = self.active().inputs.clone();
        if inputs.is_gateway_policy {
            return Err(DaemonError::PolicyManagedByGateway);
        }

        let new_text = Arc::<str>::from(text);
        let old_text = std::mem::replace(&mut inputs.policy_text, Arc::clone(&new_text));
        let policy_file = inputs.policy_file().map(PathBuf::from);
        if policy_file.is_none() {
            inputs.options.policy = PolicySource::Text {
                name: "policy".into(),
                text: Arc::clone(&new_text),
            };
        }
        let candidate = self.load_policy_change(inputs).await?;

        if let Some(path) = policy_file {
            let write = move |_: &CandidateLoader| {
                trusted::rewrite(&path, &old_text, &new_text)
                    .map_err(DaemonError::cannot(format!("write {}", path.display())))?;
                Ok::<_, DaemonError>(FileSnapshot::of([path.as_path()]))
            };
            let written = self.run_blocking(write).await??;
            // The file watcher must not take this write for an edit.
            self.active().attempted_files.extend(&written);
        }
        if let Some(problem) = self.install(candidate) {
            self.record_failure(&problem);
        }
        Ok(())
    }

    /// Installs a policy revision from the fleet's gateway. Any policy file is ignored from then
    /// on.
    pub(crate) async fn apply_gateway_revision(
        &self,
        name: String,
        text: &str,
    ) -> Result<(), DaemonError> {
        let _reloading = self.reload_lock.lock().await;
        let mut inputs = self.active().inputs.clone();
        inputs.set_gateway_policy(name, text);

        match self.load_policy_change(inputs).await {
            Ok(candidate) => {
                let problem = self.install(candidate);
                self.report_reloaded(problem.is_none());
                if let Some(problem) = problem {
                    self.record_failure(&problem);
                }
                Ok(())
            }
            Err(error) => {
                self.reporter.error(&error);
                self.reporter.note(POLICY_NOT_RELOADED);
                self.record_failure(&error);
                Err(error)
            }
        }
    }

    /// Reads the files, and returns the best candidate that loads, with the errors that ruled out
    /// better ones.
    ///
    /// `unsettled` lists the files that are still being written. The policy or the operator file is
    /// not read again while one of its files is in that list.
    pub(super) async fn load_best_candidate(
        &self,
        unsettled: Vec<Arc<Path>>,
    ) -> (Option<Candidate>, Vec<DaemonError>) {
        let inputs = self.active().inputs.clone();
        let profiles = self.profile_files();
        let planned = self
            .run_blocking(move |loader| loader.plan_attempts(&inputs, &profiles, &unsettled))
            .await;
        let (attempts, mut errors) = match planned {
            Ok(planned) => planned,
            Err(error) => return (None, vec![error]),
        };

        for attempt in attempts {
            match self.load_candidate(attempt).await {
                Ok(candidate) => return (Some(candidate), errors),
                // One broken part fails every attempt that includes it, and is reported only once.
                Err(error)
                    if errors
                        .iter()
                        .any(|earlier| earlier.to_string() == error.to_string()) => {}
                Err(error) => errors.push(error),
            }
        }
        (None, errors)
    }

    /// Loads the policy in `inputs` under the operator file that is already in effect.
    async fn load_policy_change(&self, inputs: ConfigInputs) -> Result<Candidate, DaemonError> {
        let reused = ConfigParts {
            policy: false,
            operator_file: true,
        };
        self.load_candidate(LoadAttempt { inputs, reused }).await
    }

    /// Compiles an attempt on a worker thread, and then checks its middleware services.
    async fn load_candidate(&self, attempt: LoadAttempt) -> Result<Candidate, DaemonError> {
        let generation = self.supervisor.generation();
        let has_same_operator_file =
            attempt.inputs.operator_file == self.active().inputs.operator_file;
        let previous = {
            let active = self.active();
            PreviousGeneration {
                generation: Arc::clone(&generation),
                command_outputs: active.command_outputs.clone(),
                registrations: if has_same_operator_file {
                    active.registrations.clone()
                } else {
                    Vec::new()
                },
            }
        };
        let candidate = self
            .run_blocking(move |loader| loader.load(attempt, &previous))
            .await??;

        // If a service has started to reject an entry that is already in effect, this change is not
        // the cause.
        let is_unchanged = |unready: &UnreadyEntry<'_>| {
            has_same_operator_file
                && generation
                    .policy
                    .middlewares()
                    .iter()
                    .any(|old| is_same_entry(old, unready.entry))
        };
        middleware::connect_services(
            &candidate.middleware,
            &candidate.loaded.policy,
            &self.reporter,
            is_unchanged,
        )
        .await?;
        Ok(candidate)
    }

    /// Makes a candidate the active generation, reports its warnings and problems, and returns the
    /// first problem. A problem is something that was left out or that needs a restart, and the
    /// rest is installed regardless.
    pub(super) fn install(&self, candidate: Candidate) -> Option<DaemonError> {
        let Candidate {
            loaded,
            settings,
            middleware,
            reused,
            problems,
        } = candidate;
        if !reused.policy {
            self.reporter.diagnostics(loaded.policy.warnings());
        }
        self.reporter
            .diagnostics(loaded.config.credentials.warnings());
        for problem in &problems {
            self.reporter.error(problem);
        }

        let mut active = self.active();
        // A file that was already watched keeps its stamp from the last attempt, so that a change
        // since then is still noticed.
        let mut attempted_files = self.initial_files.clone();
        attempted_files.extend(&loaded.files);
        attempted_files.update(&active.attempted_files, &[]);
        let command_outputs = std::mem::take(&mut active.command_outputs);
        *active = ActiveConfig::new(&loaded, command_outputs, attempted_files);

        let (generation, network) = into_generation(loaded, middleware, &self.loader.context);
        self.supervisor.reload(generation, &settings, network);
        tracing::debug!(problems = problems.len(), "installed a new generation");
        problems.into_iter().next()
    }

    /// Tells the user that a generation was installed. `is_complete` says that no part of the
    /// change was left out.
    pub(super) fn report_reloaded(&self, is_complete: bool) {
        self.reporter.note(if is_complete {
            "reloaded"
        } else {
            "reloaded everything else"
        });
    }

    /// Records in the audit log and the metrics that some part of a reload was not applied.
    pub(super) fn record_failure(&self, error: &DaemonError) {
        self.supervisor
            .record_failed_reload(error.to_string().lines().next().unwrap_or_default());
    }

    /// Runs work that reads files or compiles a policy on a worker thread. It fails only if no
    /// worker is available.
    ///
    /// All such work shares one queue key, so a stalled disk ties up only one worker.
    pub(super) async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&CandidateLoader) -> T + Send + 'static,
    ) -> Result<T, DaemonError> {
        let loader = Arc::clone(&self.loader);
        let result = self
            .limits()
            .file_workers()
            .run("reload", move || work(&loader))
            .await;
        result.map_err(DaemonError::cannot("read the files"))
    }
}

/// Splits a loaded configuration into the two values that a supervisor takes.
fn into_generation(
    loaded: LoadedConfig,
    middleware: Registry,
    context: &StartupContext,
) -> (Generation, NetworkConfig) {
    let LoadedConfig {
        mut config, policy, ..
    } = loaded;
    let network = config.take_network(context.own_listeners.clone());
    let generation = Generation {
        policy: Arc::new(policy),
        middleware: Arc::new(middleware),
        credentials: Arc::new(config.credentials),
    };
    (generation, network)
}

fn is_same_entry(a: &MiddlewareConfig, b: &MiddlewareConfig) -> bool {
    a.middleware == b.middleware && a.config == b.config
}
