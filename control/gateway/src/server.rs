//! The gateway. `listen` admits and authenticates each call, and `service` hands it to the module for its subject.

mod accounts;
mod caller;
mod hub;
mod intake;
mod listen;
mod logs;
mod policies;
mod proposals;
mod refusal;
mod sandboxes;
mod service;
mod templates;

use std::sync::{Arc, Mutex};

use tokio::net::TcpListener;
use tokio::time::Instant;
use weir_limits::gateway::{CALL_TIMEOUT, CALL_WAITERS, CALLS};
use weir_limits::{Budget, Limits, Settings};
use weir_store::fleet::{ADMINS, Fleet, FleetError};

pub use self::refusal::check_name;
use crate::proto::Role;
use crate::{Access, Identity};

/// One replica. Clones share it.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    fleet: Fleet,
    /// What a pushed policy's `limits` must keep within.
    settings: Settings,
    limits: Limits,
    calls: Budget,
    hub: hub::Hub,
    intake: intake::Intake,
    /// Policies are compiled one at a time, off the reactor.
    compiling: Arc<tokio::sync::Mutex<()>>,
    warn: fn(&str),
    warned: Mutex<Option<Instant>>,
}

impl Gateway {
    /// `warn` is told when the store fails, which callers hear of only as UNAVAILABLE.
    pub async fn new(fleet: &Fleet, settings: &Settings, limits: &Limits, warn: fn(&str)) -> Result<Self, FleetError> {
        Ok(Self(Arc::new(Shared {
            fleet: fleet.clone(),
            settings: settings.clone(),
            limits: limits.clone(),
            calls: Budget::with_line(limits, CALLS, CALL_WAITERS, CALL_TIMEOUT),
            hub: hub::Hub::after(fleet.last_change().await?),
            intake: intake::Intake::default(),
            compiling: Arc::default(),
            warn,
            warned: Mutex::default(),
        })))
    }

    /// An admin's way to this gateway at `address`, with the token of `earlier` if that is still an admin's.
    pub async fn admin(
        &self,
        address: &str,
        identity: &Identity,
        earlier: Option<Access>,
    ) -> Result<Access, FleetError> {
        let (fleet, mut secret) = (&self.0.fleet, earlier.map(|access| access.token).unwrap_or_default());
        if fleet.token(&crate::sha256(secret.as_bytes())).await?.is_none_or(|token| token.workspace != ADMINS) {
            let minted = caller::Minted::new(Role::Admin, ADMINS, "", "made at start-up");
            fleet.create_first_token(&minted.token, &minted.hash).await?;
            secret = minted.secret;
        }
        Ok(Access::new(address, identity.server_name.clone(), identity.ca.clone(), secret))
    }

    /// Serves for ever.
    pub async fn serve(&self, listener: TcpListener, identity: &Identity) -> ! {
        tokio::select! {
            never = listen::accept(&self.0, listener, identity) => never,
            never = hub::follow_store(&self.0) => never,
        }
    }
}
