//! This module issues bearer tokens, authenticates calls, and decides what each role may do.
//!
//! An *admin* manages every workspace (tenant), and a *user* manages one. An *enroller* may only
//! add sandboxes to one, and a *supervisor* acts for a single sandbox.
//!
//! A handler gets the name of the workspace to act on only from a [`Principal`], so it cannot
//! forget to check access.

use http::HeaderMap;
use http::header::AUTHORIZATION;
use tonic::Status;
use weir_store::fleet::{DEFAULT_WORKSPACE, TokenRecord};
use weir_text::hex;

use super::error::Result;
use super::state::GatewayState;
use crate::clock::now_millis;
use crate::proto::{self, Role};
use crate::text::sha256_hex;

const SECRET_PREFIX: &str = "weir_";
const ID_BYTES: usize = 8;
/// A secret has 256 random bits, so a plain unsalted hash is enough to protect it in the store.
const SECRET_BYTES: usize = 32;

/// The sandbox name in a token of any role other than `Supervisor`.
pub(super) const NO_SANDBOX: &str = "";

/// A newly generated token that has not been stored yet.
pub(super) struct IssuedToken {
    pub(super) token: TokenRecord,
    /// The hash of the secret, which is what the store keeps.
    pub(super) hash: String,
    pub(super) secret: String,
}

impl IssuedToken {
    /// Generates a token with a random id and secret. `sandbox` is [`NO_SANDBOX`] unless the role
    /// is `Supervisor`.
    pub(super) fn new(role: Role, workspace: &str, sandbox: &str, label: &str) -> Self {
        let token = TokenRecord {
            id: random_hex::<ID_BYTES>(),
            role: role.into(),
            workspace: workspace.into(),
            sandbox: sandbox.into(),
            label: label.into(),
            created: now_millis(),
        };
        let secret = format!("{SECRET_PREFIX}{}", random_hex::<SECRET_BYTES>());
        Self {
            token,
            hash: sha256_hex(secret.as_bytes()),
            secret,
        }
    }

    /// Returns the response that gives the client the secret. It cannot be retrieved later.
    pub(super) fn into_response(self) -> proto::Secret {
        proto::Secret {
            token: Some(self.token.into()),
            secret: self.secret,
        }
    }
}

fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    aws_lc_rs::rand::fill(&mut bytes).expect("AWS-LC's generator aborts instead of failing");
    hex(bytes)
}

/// An authenticated client: the holder of a token that was valid when the call began.
#[derive(Clone)]
pub(super) struct Principal {
    token: TokenRecord,
    hash: String,
}

impl Principal {
    /// Authenticates a call by its `Authorization` header. Nothing is cached, so a revoked token
    /// fails at once on every replica.
    pub(super) async fn authenticate(gateway: &GatewayState, headers: &HeaderMap) -> Result<Self> {
        let Some(secret) = bearer_secret(headers) else {
            return Err(Status::unauthenticated("the call carries no token of weir's").into());
        };
        let hash = sha256_hex(secret.as_bytes());
        Ok(Self {
            token: look_up(gateway, &hash).await?,
            hash,
        })
    }

    /// Checks that the token has not been revoked since the call began. A long-lived stream needs
    /// this.
    pub(super) async fn revalidate(&self, gateway: &GatewayState) -> Result<()> {
        look_up(gateway, &self.hash).await?;
        Ok(())
    }

    pub(super) fn token(&self) -> &TokenRecord {
        &self.token
    }

    pub(super) fn has_role(&self, role: Role) -> bool {
        self.token.role == i32::from(role)
    }

    /// Fails unless the client is an admin.
    pub(super) fn require_admin(&self) -> Result<()> {
        if !self.has_role(Role::Admin) {
            return Err(Status::permission_denied("this needs an admin's token").into());
        }
        Ok(())
    }

    /// Fails unless the client is a supervisor. Returns its token, which names its workspace and
    /// sandbox.
    pub(super) fn require_supervisor(&self) -> Result<&TokenRecord> {
        if !self.has_role(Role::Supervisor) {
            return Err(Status::permission_denied("this needs a supervisor's token").into());
        }
        Ok(&self.token)
    }

    /// Returns the workspace that the call acts on, and fails unless the client is an admin or a
    /// user of that workspace.
    ///
    /// An empty `requested` means the token's own workspace, or `default` for an admin.
    pub(super) fn authorize_workspace(
        &self,
        gateway: &GatewayState,
        requested: &str,
    ) -> Result<String> {
        self.authorize_workspace_for(Role::User, gateway, requested)
    }

    /// Works like [`Principal::authorize_workspace`], but also accepts that workspace's tokens with
    /// `extra_role`.
    pub(super) fn authorize_workspace_for(
        &self,
        extra_role: Role,
        gateway: &GatewayState,
        requested: &str,
    ) -> Result<String> {
        if self.has_role(Role::Admin) {
            let workspace = if requested.is_empty() {
                DEFAULT_WORKSPACE
            } else {
                requested
            };
            gateway.validate_name("workspace", workspace)?;
            return Ok(workspace.into());
        }
        if !self.has_role(Role::User) && !self.has_role(extra_role) {
            return Err(
                Status::permission_denied("this needs a user's or an admin's token").into(),
            );
        }
        let workspace = &self.token.workspace;
        if !requested.is_empty() && requested != workspace {
            let message = format!("this token is only for the workspace {workspace:?}");
            return Err(Status::permission_denied(message).into());
        }
        Ok(workspace.clone())
    }
}

/// Returns the bearer token in `headers`, if it looks like one that weir issued.
fn bearer_secret(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") && secret.starts_with(SECRET_PREFIX) {
        Some(secret)
    } else {
        None
    }
}

async fn look_up(gateway: &GatewayState, hash: &str) -> Result<TokenRecord> {
    let token = gateway.fleet.token_by_hash(hash).await?;
    let message = "the gateway does not know this token, which may have been revoked";
    token.ok_or_else(|| Status::unauthenticated(message).into())
}
