//! This module defines the state that all of a replica's handlers share.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::task::JoinError;
use weir_limits::gateway::{CALL_TIMEOUT, CALL_WAITERS, CALLS};
use weir_limits::{Budget, Limits, Settings};
use weir_store::fleet::{FleetError, FleetStore};

use super::error::ErrorReporter;
use super::watch_hub::WatchHub;
use super::write_batcher::WriteBatcher;

/// The shared state of one gateway replica. Nothing in it needs to survive a restart.
pub(super) struct GatewayState {
    pub(super) fleet: FleetStore,
    /// The operator's settings, which a pushed policy's `limits` section must keep within.
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    /// Each call holds one permit from this budget while it is handled.
    pub(super) calls: Budget,
    pub(super) hub: WatchHub,
    pub(super) writes: Arc<WriteBatcher>,
    pub(super) errors: Arc<ErrorReporter>,
    compile_lock: Arc<Mutex<()>>,
}

impl GatewayState {
    pub(super) async fn new(
        fleet: &FleetStore,
        settings: &Settings,
        limits: &Limits,
        warn: fn(&str),
    ) -> Result<Self, FleetError> {
        let errors = Arc::new(ErrorReporter::new(warn));
        Ok(Self {
            fleet: fleet.clone(),
            settings: settings.clone(),
            limits: limits.clone(),
            calls: Budget::with_wait_queue(limits, CALLS, CALL_WAITERS, CALL_TIMEOUT),
            hub: WatchHub::new(fleet.last_change().await?),
            writes: Arc::new(WriteBatcher::new(fleet, &errors)),
            errors,
            compile_lock: Arc::default(),
        })
    }

    /// Runs a job that compiles a policy on a blocking thread, one job at a time. Fails if the job
    /// panics.
    pub(super) async fn run_compile_job<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let guard = Arc::clone(&self.compile_lock).lock_owned().await;
        tokio::task::spawn_blocking(move || {
            // The job owns the lock, so a call that times out does not let a second job start
            // beside it.
            let _guard = guard;
            job()
        })
        .await
    }
}
