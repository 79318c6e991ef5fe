//! Who is calling, and what that allows. A handler gets a workspace's name only by asking here.

use http::HeaderMap;
use http::header::AUTHORIZATION;
use tonic::Status;
use weir_store::fleet::TokenRecord;
use weir_text::hex;

use super::GatewayState;
use super::error::Result;
use crate::proto::{self, Role};
use crate::{now_millis, sha256_hex};

const SECRET_PREFIX: &str = "weir_";

/// The holder of a token that was valid when the call began.
#[derive(Clone)]
pub(super) struct Principal {
    token: TokenRecord,
    hash: String,
}

/// A token that is yet to be stored.
pub(super) struct IssuedToken {
    pub(super) token: TokenRecord,
    pub(super) hash: String,
    pub(super) secret: String,
}

impl IssuedToken {
    /// The secret is 256 random bits, which a plain hash protects.
    pub(super) fn new(role: Role, workspace: &str, sandbox: &str, label: &str) -> Self {
        let mut random = [0; 40];
        aws_lc_rs::rand::fill(&mut random).expect("AWS-LC's generator aborts sooner than fail");
        let (id, secret) = (hex(&random[..8]), format!("{SECRET_PREFIX}{}", hex(&random[8..])));
        let (workspace, sandbox, label) = (workspace.into(), sandbox.into(), label.into());
        let token = TokenRecord { id, role: role.into(), workspace, sandbox, label, created: now_millis() };
        Self { token, hash: sha256_hex(secret.as_bytes()), secret }
    }

    pub(super) fn into_secret(self) -> proto::Secret {
        proto::Secret { token: Some(token_to_proto(self.token)), secret: self.secret }
    }
}

pub(super) fn token_to_proto(
    TokenRecord { id, role, workspace, sandbox, label, created }: TokenRecord,
) -> proto::Token {
    proto::Token { id, role, workspace, sandbox, label, created }
}

impl Principal {
    /// Asks the store each time, so that a revoked token fails at once on every gateway.
    pub(super) async fn authenticate(gateway: &GatewayState, headers: &HeaderMap) -> Result<Self> {
        let field = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        match field
            .filter(|(scheme, secret)| scheme.eq_ignore_ascii_case("bearer") && secret.starts_with(SECRET_PREFIX))
        {
            Some((_, secret)) => Self::look_up(gateway, sha256_hex(secret.as_bytes())).await,
            None => Err(Status::unauthenticated("the call carries no token of weir's").into()),
        }
    }

    /// For a call that lasts.
    pub(super) async fn revalidate(&self, gateway: &GatewayState) -> Result<()> {
        Self::look_up(gateway, self.hash.clone()).await.map(drop)
    }

    async fn look_up(gateway: &GatewayState, hash: String) -> Result<Self> {
        let unknown = || Status::unauthenticated("the gateway does not know this token, which may have been revoked");
        Ok(Self { token: gateway.fleet.token_by_hash(&hash).await?.ok_or_else(unknown)?, hash })
    }

    pub(super) fn token(&self) -> &TokenRecord {
        &self.token
    }

    pub(super) fn has_role(&self, role: Role) -> bool {
        self.token.role == i32::from(role)
    }

    pub(super) fn require_admin(&self) -> Result<()> {
        if self.has_role(Role::Admin) {
            Ok(())
        } else {
            Err(Status::permission_denied("this needs an admin's token").into())
        }
    }

    /// The workspace that `asked` means, for an admin or its user.
    pub(super) fn authorize_workspace(&self, gateway: &GatewayState, requested: &str) -> Result<String> {
        self.authorize_workspace_for(Role::User, gateway, requested)
    }

    /// As [`Principal::workspace`], and for its tokens of one more role.
    pub(super) fn authorize_workspace_for(
        &self,
        role: Role,
        gateway: &GatewayState,
        requested: &str,
    ) -> Result<String> {
        if self.has_role(Role::Admin) {
            let name = if requested.is_empty() { "default" } else { requested };
            return gateway.validate_name("workspace", name).map(|()| name.into());
        }
        if !self.has_role(Role::User) && !self.has_role(role) {
            return Err(Status::permission_denied("this needs a user's or an admin's token").into());
        }
        let own = &self.token.workspace;
        if !requested.is_empty() && requested != own {
            return Err(Status::permission_denied(format!("this token is only for the workspace {own:?}")).into());
        }
        Ok(own.clone())
    }

    /// A supervisor's workspace and sandbox.
    pub(super) fn require_supervisor(&self) -> Result<(&str, &str)> {
        if !self.has_role(Role::Supervisor) {
            return Err(Status::permission_denied("this needs a supervisor's token").into());
        }
        Ok((&self.token.workspace, &self.token.sandbox))
    }
}
