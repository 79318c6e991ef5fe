//! A supervisor's place in a fleet.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use weir_gateway::proto::State;
use weir_gateway::{FleetMember, GatewayLink, PolicyRevision};
use weir_limits::Limits;

use crate::CliError;
use crate::runtime::new_runtime;

/// If this is dropped before its link has run, the gateway is told that the sandbox did not start.
pub(crate) struct Membership {
    /// Its name at the gateway, if that was drawn at random, and so can be its id too.
    pub(super) drawn_name: Option<String>,
    secret_files: Vec<PathBuf>,
    unlinked: Mutex<Option<FleetMember>>,
    link: OnceLock<Arc<GatewayLink>>,
    farewell: Farewell,
}

/// How the sandbox stands once its supervisor has gone.
pub(super) type Farewell = Box<dyn Fn() -> State + Send + Sync>;

/// What messages call a revision.
pub(super) fn name(revision: &PolicyRevision) -> String {
    format!("revision {}", revision.id())
}

/// What to hide for the token in `file`. A gateway's own directory is hidden whole, so that it may be in the project,
/// where a single file could not stay hidden once it was replaced.
fn secret_files(file: PathBuf) -> Vec<PathBuf> {
    let store = ["store.db", "store.db-wal", "store.db-shm"].map(|name| file.with_file_name(name));
    if let Ok(real_store) = store[0].canonicalize()
        && let Some(directory) = real_store.parent()
        && file.canonicalize().is_ok_and(|real| real.starts_with(directory))
        && std::env::current_dir().is_ok_and(|current| !current.starts_with(directory))
    {
        return vec![directory.into()];
    }
    store.into_iter().chain([file]).collect()
}

impl Membership {
    pub(super) fn new(member: FleetMember, drawn_name: Option<String>, gateway: PathBuf, farewell: Farewell) -> Self {
        let secret_files = secret_files(gateway);
        Self { drawn_name, secret_files, unlinked: Some(member).into(), link: OnceLock::new(), farewell }
    }

    /// The file with the token, and the store that a gateway keeps beside its own.
    pub(super) fn secret_files(&self) -> impl Iterator<Item = PathBuf> {
        self.secret_files.iter().cloned()
    }

    /// Makes the link, which takes records from now on.
    pub(super) fn link(&self, limits: &Limits) -> Result<Arc<GatewayLink>, CliError> {
        if let Some(member) = self.unlinked.lock().ok().and_then(|mut member| member.take()) {
            let _ = self.link.set(GatewayLink::new(member, limits)?.into());
        }
        self.link.get().cloned().ok_or_else(|| CliError::new("there is no link to the gateway"))
    }

    /// For after a reload, which may have mended what a revision was refused for.
    pub(super) fn try_again(&self) {
        self.link.get().inspect(|link| link.retry_rejected_revision());
    }

    /// Has the link send what is left, with how the sandbox stands.
    pub(super) fn close(&self) {
        self.link.get().inspect(|link| link.close((self.farewell)()));
    }

    pub(crate) fn set_suspended(&self, suspended: bool) {
        self.link.get().inspect(|link| link.set_state(if suspended { State::Suspended } else { State::Running }));
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(member) = self.unlinked.get_mut().ok().and_then(Option::take)
            && let Ok(runtime) = new_runtime()
        {
            runtime.block_on(member.report_offline_state((self.farewell)()));
        }
    }
}
