//! This module tracks a supervisor's membership in a fleet, from its enrolment at the fleet's
//! server (the gateway) until the supervisor exits.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use weir_gateway::proto::State;
use weir_gateway::{FleetMember, GatewayLink, PolicyRevision};
use weir_limits::Limits;

use crate::error::DaemonError;
use crate::runtime::new_runtime;

/// A function that returns the state to report to the gateway when the supervisor exits.
pub(super) type FinalState = Box<dyn Fn() -> State + Send + Sync>;

/// A supervisor's enrolment at a gateway.
///
/// If it is dropped before its link has been created, it tells the gateway that the sandbox did not
/// start.
pub struct Membership {
    /// The sandbox's name at the gateway, if that name was generated at random and so can also
    /// serve as its id.
    pub(crate) generated_name: Option<String>,
    /// The paths to hide from the sandbox: the access file, which holds the gateway's address and a
    /// token, and any gateway database that is beside that file.
    pub(crate) secret_files: Vec<PathBuf>,
    /// The enrolled member, until [`Membership::link`] turns it into a link.
    member: Mutex<Option<FleetMember>>,
    link: OnceLock<Arc<GatewayLink>>,
    final_state: FinalState,
}

impl Membership {
    pub(super) fn new(
        member: FleetMember,
        generated_name: Option<String>,
        access_file: PathBuf,
        final_state: FinalState,
    ) -> Self {
        Self {
            generated_name,
            secret_files: secret_files(access_file),
            member: Mutex::new(Some(member)),
            link: OnceLock::new(),
            final_state,
        }
    }

    /// Returns the link to the gateway. The first call creates the link, which queues audit records
    /// from then on.
    pub(crate) fn link(&self, limits: &Limits) -> Result<Arc<GatewayLink>, DaemonError> {
        if let Some(member) = self.member.lock().ok().and_then(|mut member| member.take()) {
            let link = GatewayLink::new(member, limits).map_err(DaemonError::other)?;
            let _ = self.link.set(Arc::new(link));
        }
        self.link.get().cloned().ok_or(DaemonError::NoGatewayLink)
    }

    /// Tries a rejected revision again. Call this after a reload, which may have removed the reason
    /// for the rejection.
    pub(crate) fn retry_rejected_revision(&self) {
        if let Some(link) = self.link.get() {
            link.retry_rejected_revision();
        }
    }

    /// Tells the link to send its remaining records and the sandbox's final state, and then to
    /// stop.
    pub(super) fn close(&self) {
        if let Some(link) = self.link.get() {
            link.close((self.final_state)());
        }
    }

    /// Reports to the gateway that the sandbox has been suspended or resumed.
    pub fn set_suspended(&self, suspended: bool) {
        if let Some(link) = self.link.get() {
            link.set_state(if suspended {
                State::Suspended
            } else {
                State::Running
            });
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(member) = self.member.get_mut().ok().and_then(Option::take)
            && let Ok(runtime) = new_runtime()
        {
            runtime.block_on(member.report_offline_state((self.final_state)()));
        }
    }
}

/// Returns the name by which messages refer to a policy revision.
pub(super) fn revision_name(revision: &PolicyRevision) -> String {
    format!("revision {}", revision.id())
}

/// Returns the paths to hide in order to protect the token in `access_file`.
///
/// If the file is in a gateway's own state directory, the whole directory is hidden. That lets the
/// directory be inside the project, where a single file could not stay hidden after it was
/// replaced.
fn secret_files(access_file: PathBuf) -> Vec<PathBuf> {
    let store_files =
        ["store.db", "store.db-wal", "store.db-shm"].map(|name| access_file.with_file_name(name));
    if let Ok(store) = store_files[0].canonicalize()
        && let Some(gateway_dir) = store.parent()
        && access_file.canonicalize().is_ok_and(|file| file.starts_with(gateway_dir))
        // Hiding a directory that contains the working directory would hide the project too.
        && std::env::current_dir().is_ok_and(|workdir| !workdir.starts_with(gateway_dir))
    {
        return vec![gateway_dir.into()];
    }
    store_files.into_iter().chain([access_file]).collect()
}
