//! The gateway. `listen` admits and authenticates each call, and `service` hands it to the module for its subject.

mod accounts;
mod auth;
mod error;
mod listener;
mod logs;
mod policies;
mod proposals;
mod sandboxes;
mod service;
mod templates;
mod watch;
mod write_batcher;

use std::sync::{Arc, Mutex};

use tokio::net::TcpListener;
use tokio::time::Instant;
use weir_limits::gateway::{CALL_TIMEOUT, CALL_WAITERS, CALLS};
use weir_limits::{Budget, Limits, Settings};
use weir_store::fleet::{ADMIN_WORKSPACE, FleetError, FleetStore};

pub use self::error::check_name;
use crate::proto::Role;
use crate::{GatewayAccess, ServerIdentity};

/// One replica. Clones share it.
#[derive(Clone)]
pub struct Gateway(Arc<GatewayState>);

struct GatewayState {
    fleet: FleetStore,
    /// What a pushed policy's `limits` must keep within.
    settings: Settings,
    limits: Limits,
    calls: Budget,
    hub: watch::WatchHub,
    intake: write_batcher::WriteBatcher,
    /// Policies are compiled one at a time, off the reactor.
    compile_lock: Arc<tokio::sync::Mutex<()>>,
    warn: fn(&str),
    last_warning: Mutex<Option<Instant>>,
}

impl Gateway {
    /// `warn` is told when the store fails, which callers hear of only as UNAVAILABLE.
    pub async fn new(
        fleet: &FleetStore,
        settings: &Settings,
        limits: &Limits,
        warn: fn(&str),
    ) -> Result<Self, FleetError> {
        Ok(Self(Arc::new(GatewayState {
            fleet: fleet.clone(),
            settings: settings.clone(),
            limits: limits.clone(),
            calls: Budget::with_wait_queue(limits, CALLS, CALL_WAITERS, CALL_TIMEOUT),
            hub: watch::WatchHub::after(fleet.last_change().await?),
            intake: write_batcher::WriteBatcher::default(),
            compile_lock: Arc::default(),
            warn,
            last_warning: Mutex::default(),
        })))
    }

    /// An admin's way to this gateway at `address`, with the token of `earlier` if that is still an admin's.
    pub async fn admin_access(
        &self,
        address: &str,
        identity: &ServerIdentity,
        earlier: Option<GatewayAccess>,
    ) -> Result<GatewayAccess, FleetError> {
        let (fleet, mut secret) = (&self.0.fleet, earlier.map(|access| access.token).unwrap_or_default());
        if fleet
            .token_by_hash(&crate::sha256_hex(secret.as_bytes()))
            .await?
            .is_none_or(|token| token.workspace != ADMIN_WORKSPACE)
        {
            let issued = auth::IssuedToken::new(Role::Admin, ADMIN_WORKSPACE, "", "made at start-up");
            fleet.create_startup_token(&issued.token, &issued.hash).await?;
            secret = issued.secret;
        }
        Ok(GatewayAccess::new(address, identity.server_name.clone(), identity.ca.clone(), secret))
    }

    /// Serves for ever.
    pub async fn serve(&self, listener: TcpListener, identity: &ServerIdentity) -> ! {
        tokio::select! {
            never = listener::accept(&self.0, listener, identity) => never,
            never = watch::follow_store(&self.0) => never,
        }
    }
}
