//! Replacing a running supervisor's generation: when a file changes, on SIGHUP, or on a person's or a gateway's word.

mod book;
mod fixed;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::signal::unix::Signal;
use weir_advisor::Book;
use weir_l7::Host;
use weir_limits::lock;
use weir_limits::reload::POLL;
use weir_limits::{Limits, Settings};
use weir_net::NetworkConfig;
use weir_sandbox::Frozen;
use weir_supervisor::{Generation, Supervisor};

use self::fixed::Fixed;
use super::inputs::{Inputs, Loaded, Origin};
use super::stamps::Stamps;
use crate::config::middleware::{self, Caller};
use crate::{Failure, descriptors, note, trusted};

/// Follows the links in a path as the supervisor's callers would.
pub(crate) type Resolve = Box<dyn Fn(&Path) -> Option<PathBuf> + Send + Sync>;

/// What a supervisor was started in, which no reload changes.
#[derive(Default)]
pub(crate) struct Surroundings {
    /// What the audit log and the CA call the sandbox.
    pub(crate) id: String,
    /// Where weir's own files are, if not in the usual place.
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) own_listeners: Vec<SocketAddr>,
    pub(crate) resolve: Option<Resolve>,
    pub(crate) frozen: Option<Frozen>,
    /// Whether the workload is someone else's to confine.
    pub(crate) is_sidecar: bool,
    /// Whether clients beyond loopback are served with no token, and nobody has said that they may use credentials.
    pub(crate) may_not_lend: bool,
}

impl Surroundings {
    fn generation(
        &self,
        Loaded { mut config, policy, .. }: Loaded,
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
    surroundings: Surroundings,
    fixed: Fixed,
    /// Held for the whole of a reload.
    turn: tokio::sync::Mutex<()>,
    in_force: Mutex<InForce>,
}

struct InForce {
    inputs: Inputs,
    operator: Settings,
    pins: Vec<(Host, IpAddr)>,
    /// The files as they were when a reload was last tried.
    tried: Stamps,
}

/// A generation that has passed every check.
struct Candidate {
    loaded: Loaded,
    settings: Settings,
    middleware: weir_middleware::Registry,
}

impl InForce {
    fn of(Loaded { config, inputs, .. }: &Loaded, tried: Stamps) -> Self {
        let pins = config.pins.iter().map(|(host, address)| (host.clone(), *address)).collect();
        Self { inputs: inputs.clone(), operator: config.settings.clone(), pins, tried }
    }
}

impl Reloader {
    /// `start` makes the supervisor, from the first generation.
    pub(crate) fn start(
        (loaded, middleware): (Loaded, weir_middleware::Registry),
        (limits, surroundings): (&Limits, Surroundings),
        start: impl FnOnce(Generation, NetworkConfig) -> Supervisor,
    ) -> Self {
        let (fixed, in_force) = (Fixed::of(&loaded), InForce::of(&loaded, loaded.stamps.clone()));
        let (generation, network) = surroundings.generation(loaded, middleware);
        let (supervisor, limits) = (start(generation, network), limits.clone());
        Self(Arc::new(Shared {
            supervisor,
            limits,
            surroundings,
            fixed,
            turn: <_>::default(),
            in_force: in_force.into(),
        }))
    }

    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.0.supervisor
    }

    /// Reloads whenever the files have changed and come to rest, and at each `hangup`.
    pub(crate) async fn watch(&self, mut hangup: Signal) -> ! {
        let mut seen = self.in_force().tried.clone();
        loop {
            let asked = tokio::time::timeout(self.0.limits.time(POLL), hangup.recv()).await.is_ok();
            let _turn = self.0.turn.lock().await;
            let (tried, inputs) = {
                let in_force = self.in_force();
                (in_force.tried.clone(), in_force.inputs.clone())
            };
            let now = tried.again();
            let before = std::mem::replace(&mut seen, now.clone());
            if now != before {
                self.freeze();
            }
            if !asked && !now.is_due(&before, &tried) {
                continue;
            }
            let outcome = match now.being_written() {
                Some(path) if asked => Err(Failure::new(format!("{} is still being written", path.display()))),
                Some(_) => continue,
                None => {
                    self.in_force().tried = now.clone();
                    self.prepare(inputs).await
                }
            };
            // What was read may be half of one change and half of the next, whose own turn will come.
            if now.again() != now {
                self.in_force().tried = tried;
            } else if self.conclude(outcome).is_ok() {
                self.in_force().inputs.membership.iter().for_each(|membership| membership.try_again());
            }
        }
    }

    /// Puts a change that a person has approved in force, and in the policy file if there is one.
    async fn put_amended(&self, text: String) -> Result<(), String> {
        let _turn = self.0.turn.lock().await;
        if self.in_force().inputs.governed {
            return Err("the policy is a gateway's revision, and can be changed only there".into());
        }
        let (file, old) = (self.file(), self.text());
        let name = file.as_ref().map_or_else(|| "policy".to_owned(), |path| path.display().to_string());
        let mut candidate = self.prepare(self.with_text(&name, &text)).await.map_err(|failure| failure.cause())?;
        if let Some(path) = file {
            trusted::rewrite(&path, &old, &text).map_err(|error| format!("cannot write {name}: {error}"))?;
            let mut in_force = self.in_force();
            in_force.tried.refresh(&path);
            candidate.loaded.inputs.policy = Origin::File(path);
        }
        self.install(candidate);
        Ok(())
    }

    /// Puts a text in the place of the policy, whose file is ignored from then on.
    pub(crate) async fn replace(&self, name: &str, text: String) -> Result<(), String> {
        let _turn = self.0.turn.lock().await;
        let mut inputs = self.in_force().inputs.clone();
        inputs.govern(name.into(), &text);
        self.conclude(self.prepare(inputs).await)
    }

    fn with_text(&self, name: &str, text: &str) -> Inputs {
        Inputs { policy: Origin::Text { name: name.into(), text: text.into() }, ..self.in_force().inputs.clone() }
    }

    async fn prepare(&self, inputs: Inputs) -> Result<Candidate, Failure> {
        if let Some(path) = inputs.config.as_ref().filter(|path| path.exists() && !path.is_file()) {
            return Err(Failure::new(format!("{} is not a regular file, and can be read only once", path.display())));
        }
        let shared = Arc::clone(&self.0);
        let read = tokio::task::spawn_blocking(move || {
            let mut loaded = inputs.load()?;
            shared.fixed.admits(&Fixed::of(&loaded), &shared.surroundings)?;
            shared.surroundings.resolve.iter().for_each(|resolve| loaded.policy.resolve_binaries(resolve));
            Ok::<_, Failure>(loaded)
        });
        let loaded = read.await.map_err(Failure::to("read the files"))??;
        let Surroundings { id, state_dir, .. } = &self.0.surroundings;
        let caller = Caller { limits: &self.0.limits, id, state_dir: state_dir.as_deref() };
        let middleware = middleware::registry(&loaded.policy, &loaded.config, &caller).await?;
        Ok(Candidate { settings: descriptors::fit_supervisor(loaded.policy.settings())?, loaded, middleware })
    }

    fn conclude(&self, outcome: Result<Candidate, Failure>) -> Result<(), String> {
        match outcome {
            Ok(candidate) => {
                self.install(candidate);
                note("reloaded");
                Ok(())
            }
            Err(failure) => {
                failure.report();
                note("not reloaded: the last good policy and settings stay in force");
                let cause = failure.cause();
                self.0.supervisor.keep_generation(cause.lines().next().unwrap_or_default());
                Err(cause)
            }
        }
    }

    fn install(&self, Candidate { loaded, settings, middleware }: Candidate) {
        let mut in_force = self.in_force();
        in_force.tried.follow(loaded.inputs.watched(&loaded.config));
        *in_force = InForce::of(&loaded, std::mem::take(&mut in_force.tried));
        let (generation, network) = self.0.surroundings.generation(loaded, middleware);
        self.0.supervisor.reload(generation, &settings, network);
    }

    fn freeze(&self) {
        if let Some(Err(error)) = self.0.surroundings.frozen.as_ref().map(Frozen::renew) {
            note(format_args!(
                "warning: a replaced file is writable inside, though no change to it will apply: {error}"
            ));
        }
    }

    fn in_force(&self) -> MutexGuard<'_, InForce> {
        lock(&self.0.in_force)
    }
}
