//! This module is the gateway's gRPC server.
//!
//! `listener` accepts connections and authenticates each call, and `service` routes the call to its
//! handler. The handlers are grouped by subject: `accounts`, `templates`, `sandboxes`, `policies`,
//! `proposals`, `logs` and `watch`.

mod accounts;
mod auth;
mod error;
mod listener;
mod logs;
mod policies;
mod proposals;
mod sandboxes;
mod service;
mod state;
mod templates;
mod validate;
mod watch;
mod watch_hub;
mod write_batcher;

use std::sync::Arc;

use tokio::net::TcpListener;
use weir_limits::{Limits, Settings};
use weir_store::fleet::{ADMIN_WORKSPACE, FleetError, FleetStore};

use self::auth::{IssuedToken, NO_SANDBOX};
use self::state::GatewayState;
pub use self::validate::{NameError, check_name};
use crate::access::GatewayAccess;
use crate::proto::Role;
use crate::text::sha256_hex;
use crate::tls::ServerIdentity;

/// The label of the admin tokens that a gateway creates for itself. The store limits how many
/// tokens have it.
const STARTUP_TOKEN_LABEL: &str = "made at start-up";

/// One replica of the gateway. Clones refer to the same replica.
#[derive(Clone)]
pub struct Gateway(Arc<GatewayState>);

impl Gateway {
    /// Creates a replica. Pushed policies must keep within `settings`.
    ///
    /// `warn` receives the store's errors, which clients see only as UNAVAILABLE.
    pub async fn new(
        fleet: &FleetStore,
        settings: &Settings,
        limits: &Limits,
        warn: fn(&str),
    ) -> Result<Self, FleetError> {
        Ok(Self(Arc::new(
            GatewayState::new(fleet, settings, limits, warn).await?,
        )))
    }

    /// Returns the contents of `admin.toml` for this gateway at `address`.
    ///
    /// The token in `previous` is reused if it is still an admin's. Otherwise a new admin token is
    /// created.
    pub async fn admin_access(
        &self,
        address: &str,
        identity: &ServerIdentity,
        previous: Option<GatewayAccess>,
    ) -> Result<GatewayAccess, FleetError> {
        let fleet = &self.0.fleet;
        let mut secret = previous.map(|access| access.token).unwrap_or_default();
        let token = fleet.token_by_hash(&sha256_hex(secret.as_bytes())).await?;
        if token.is_none_or(|token| token.workspace != ADMIN_WORKSPACE) {
            let issued = IssuedToken::new(
                Role::Admin,
                ADMIN_WORKSPACE,
                NO_SANDBOX,
                STARTUP_TOKEN_LABEL,
            );
            fleet
                .create_startup_token(&issued.token, &issued.hash)
                .await?;
            secret = issued.secret;
        }
        Ok(GatewayAccess::new(
            address,
            identity.server_name.clone(),
            identity.ca.clone(),
            secret,
        ))
    }

    /// Serves clients until the future is dropped, which closes every connection.
    pub async fn serve(&self, listener: TcpListener, identity: &ServerIdentity) -> ! {
        tokio::select! {
            never = listener::accept(&self.0, listener, identity) => never,
            never = watch::follow_changes(&self.0) => never,
        }
    }
}
