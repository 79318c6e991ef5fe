//! A supervisor's place in a fleet: joining before it starts, and the thread that runs its link.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use tokio::runtime::Handle;
use weir_audit::LogFile;
use weir_backend::{Kind, Local, Resident, Sandboxes};
use weir_gateway::proto::{Enrollment, State};
use weir_gateway::{Access, Link, Member, Revision, check_name};
use weir_limits::Limits;
use weir_policy::Policy;

use super::{Workspace, gateway_file};
use crate::assemble::runtime;
use crate::config::Config;
use crate::inputs::Inputs;
use crate::places::state_dir;
use crate::reload::Reloader;
use crate::{Failure, note};

/// In a long-lived sandbox's directory.
const SAVED: &str = "gateway.json";

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Naming {
    /// With WEIR_GATEWAY set, its name there. A named sandbox can start again while the gateway is down
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    #[command(flatten)]
    within: Workspace,
    /// Whether a name that was drawn is kept for the next start.
    #[arg(skip)]
    lasting: bool,
}

/// If this is dropped before its link has run, the gateway is told that the sandbox did not start.
pub(crate) struct Membership {
    /// Its name at the gateway, if that was drawn at random, and so can be its id too.
    pub(crate) drawn_name: Option<String>,
    gateway: PathBuf,
    unlinked: Mutex<Option<Member>>,
    link: OnceLock<Arc<Link>>,
    farewell: Farewell,
}

/// How the sandbox stands once its supervisor has gone.
type Farewell = Box<dyn Fn() -> State + Send + Sync>;

/// A link that its own thread runs, so that nothing it does can hold up a request.
pub(crate) struct Linked {
    membership: Arc<Membership>,
    thread: JoinHandle<bool>,
}

/// Where audit records go: to the gateway, and to the file if there is one.
pub(crate) struct Tee(pub(crate) Arc<Link>, pub(crate) Option<LogFile>);

impl Naming {
    /// For a supervisor whose state directory is its own, and whose workload goes on when it restarts.
    pub(crate) fn lasting(&self, lasting: bool) -> Self {
        Self { lasting, ..self.clone() }
    }

    /// Joins the gateway that `WEIR_GATEWAY` names, if it names one. With no backend, this is a sidecar.
    pub(crate) fn join(&self, backend: Option<Kind>, state: Option<&Path>, inputs: &mut Inputs) -> Result<(), Failure> {
        let Some(gateway) = gateway_file() else {
            let unused = self.name.is_some() || self.within.workspace.is_some();
            return if unused {
                Err(Failure::new("--name and --workspace need WEIR_GATEWAY to be set"))
            } else {
                Ok(())
            };
        };
        // Both become part of a path.
        for (what, name) in [("sandbox", &self.name), ("workspace", &self.within.workspace)] {
            name.iter().try_for_each(|name| check_name(&Limits::default(), what, name)).map_err(Failure::new)?;
        }
        let name = self.name.clone().unwrap_or_else(|| format!("{:016x}", fastrand::u64(..)));
        let (workspace, transient) = (self.within.name(), self.name.is_none());
        let folder = state.map_or_else(state_dir, |state| Ok(state.into()))?.join("gateway");
        let kept_as = self.name.as_deref().or(self.lasting.then_some("_sidecar"));
        let file = kept_as.map(|name| folder.join(format!("{name}@{workspace}.json")));
        let last = if transient || backend.is_some() { State::Ended } else { State::Stopped };
        let backend = backend.map_or_else(|| "proxy".into(), |backend| backend.to_string());
        let enrollment = Enrollment { workspace, name, backend, transient, ..Enrollment::default() };
        join(gateway, (enrollment, file), Box::new(move || last), inputs)
    }
}

/// Joins the gateway that a long-lived sandbox was made under, if there was one.
pub(crate) fn join_as_resident(resident: &Resident, inputs: &mut Inputs) -> Result<(), Failure> {
    let spec = resident.spec();
    let Some(gateway) = spec.gateway.clone() else { return Ok(()) };
    let [workspace, template] = [&spec.workspace, &spec.template].map(|name| name.clone().unwrap_or_default());
    let (name, backend) = (resident.id().into(), spec.backend.to_string());
    let enrollment = Enrollment { workspace, name, backend, template, transient: true, ..Enrollment::default() };
    let (is_removed, snapshot) = (resident.removal(), resident.snapshot());
    let farewell = move || match (is_removed(), snapshot.exists()) {
        (true, _) => State::Ended,
        (false, true) => State::Suspended,
        (false, false) => State::Stopped,
    };
    join(gateway, (enrollment, Some(resident.directory().join(SAVED))), Box::new(farewell), inputs)
}

/// Removes a long-lived sandbox, and tells its gateway, since it may have no supervisor to do that.
pub(crate) async fn remove(local: &Local, id: &str) -> Result<(), weir_backend::Error> {
    let member = local.describe(id).ok().and_then(|(spec, directory)| {
        Member::recall(&Access::read(&spec.gateway?).ok()?, directory.join(SAVED), &Limits::default())
    });
    local.kill(id).await?;
    if let Some(member) = member
        && !member.leave(State::Ended).await
    {
        note(format_args!("the gateway has not heard that {id} is gone"));
    }
    Ok(())
}

/// Enrols, and puts the gateway's policy and the membership in `inputs`.
fn join(
    gateway: PathBuf,
    (what, file): (Enrollment, Option<PathBuf>),
    farewell: Farewell,
    inputs: &mut Inputs,
) -> Result<(), Failure> {
    let (access, operator) = (Access::read(&gateway).map_err(Failure::new)?, Config::load(inputs.config.as_deref())?);
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let check = |revision: &Revision| {
        let parsed = Policy::parse(&name(revision), revision.text.as_bytes(), &operator.settings);
        parsed.map(drop).map_err(|errors| Failure::from(errors).cause())
    };
    let (limits, drawn) = (Limits::new(&operator.settings), what.transient.then(|| what.name.clone()));
    let joining = Member::join(&access, (Enrollment { host, ..what }, file), &limits, check);
    let member = runtime()?.block_on(joining).map_err(Failure::new)?;
    if let Some(revision) = member.revision() {
        if let Some(path) = inputs.policy_file() {
            note(format_args!("{} is not used: the gateway's {} takes its place", path.display(), name(revision)));
        }
        inputs.govern(name(revision), &revision.text);
    }
    let (drawn_name, unlinked) = (drawn.filter(|drawn| drawn == member.name().1), Some(member).into());
    inputs.membership = Some(Membership { drawn_name, gateway, unlinked, link: OnceLock::new(), farewell }.into());
    Ok(())
}

fn name(revision: &Revision) -> String {
    format!("revision {}", revision.id())
}

impl Membership {
    /// The file with the token, and the store that a gateway keeps beside its own.
    pub(crate) fn secret_files(&self) -> impl Iterator<Item = PathBuf> {
        let store = ["store.db", "store.db-wal", "store.db-shm"].map(|name| self.gateway.with_file_name(name));
        store.into_iter().chain([self.gateway.clone()])
    }

    /// Makes the link, which takes records from now on.
    pub(crate) fn link(&self, limits: &Limits) -> Result<Arc<Link>, Failure> {
        if let Some(member) = self.unlinked.lock().ok().and_then(|mut member| member.take()) {
            let _ = self.link.set(Link::new(member, limits)?.into());
        }
        self.link.get().cloned().ok_or_else(|| Failure::new("there is no link to the gateway"))
    }

    /// For after a reload, which may have mended what a revision was refused for.
    pub(crate) fn try_again(&self) {
        self.link.get().inspect(|link| link.try_again());
    }

    pub(crate) fn set_suspended(&self, suspended: bool) {
        self.link.get().inspect(|link| link.set_state(if suspended { State::Suspended } else { State::Running }));
    }

    /// Revisions are put in force on `main`, the supervisor's runtime.
    pub(crate) fn start(self: Arc<Self>, reloader: &Reloader, main: Handle) -> Result<Linked, Failure> {
        let (own, link, reloader) = (runtime()?, self.link(&Limits::default())?, reloader.clone());
        let advisor = Arc::clone(reloader.supervisor().advisor());
        let apply = async move |revision: &Revision| {
            let (reloader, name, text) = (reloader.clone(), name(revision), revision.text.clone());
            match main.spawn(async move { reloader.replace(&name, text).await }).await {
                Ok(outcome) => outcome,
                Err(error) if error.is_panic() => Err("weir failed while loading it".into()),
                // The supervisor is exiting, which is no fault of the revision's.
                Err(_) => std::future::pending().await,
            }
        };
        let run = move || {
            let complete = own.block_on(async {
                let mut main = std::pin::pin!(link.run(apply, |text| note(text)));
                tokio::select! {
                    complete = &mut main => complete,
                    () = link.offer(&advisor) => main.await,
                }
            });
            own.shutdown_background();
            complete
        };
        let thread = std::thread::Builder::new().name("gateway".into()).spawn(run);
        Ok(Linked { membership: self, thread: thread.map_err(Failure::to("start the link to the gateway"))? })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(member) = self.unlinked.get_mut().ok().and_then(Option::take)
            && let Ok(runtime) = runtime()
        {
            runtime.block_on(member.leave((self.farewell)()));
        }
    }
}

impl Linked {
    /// Sends what is left, for at most `link.final_flush`.
    pub(crate) fn finish(self) {
        self.membership.link.get().inspect(|link| link.close((self.membership.farewell)()));
        if !self.thread.join().unwrap_or(false) {
            note("the gateway may have missed this sandbox's last records and status");
        }
    }
}

impl Write for Tee {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.log(lines);
        self.1.iter_mut().try_for_each(|file| file.write_all(lines)).map(|()| lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.iter_mut().try_for_each(Write::flush)
    }
}
