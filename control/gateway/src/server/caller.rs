//! Who is calling, and what that allows. A handler gets a workspace's name only by asking here.

use http::HeaderMap;
use http::header::AUTHORIZATION;
use tonic::Status;
use weir_store::fleet::Token;
use weir_text::hex;

use super::Shared;
use super::refusal::Result;
use crate::proto::{self, Role};
use crate::{now, sha256};

const PREFIX: &str = "weir_";

/// The holder of a token that was valid when the call began.
#[derive(Clone)]
pub(super) struct Caller {
    token: Token,
    hash: String,
}

/// A token that is yet to be stored.
pub(super) struct Minted {
    pub(super) token: Token,
    pub(super) hash: String,
    pub(super) secret: String,
}

impl Minted {
    /// The secret is 256 random bits, which a plain hash protects.
    pub(super) fn new(role: Role, workspace: &str, sandbox: &str, label: &str) -> Self {
        let mut random = [0; 40];
        aws_lc_rs::rand::fill(&mut random).expect("AWS-LC's generator aborts sooner than fail");
        let (id, secret) = (hex(&random[..8]), format!("{PREFIX}{}", hex(&random[8..])));
        let (workspace, sandbox, label) = (workspace.into(), sandbox.into(), label.into());
        let token = Token { id, role: role.into(), workspace, sandbox, label, created: now() };
        Self { token, hash: sha256(secret.as_bytes()), secret }
    }

    pub(super) fn into_secret(self) -> proto::Secret {
        proto::Secret { token: Some(describe(self.token)), secret: self.secret }
    }
}

pub(super) fn describe(Token { id, role, workspace, sandbox, label, created }: Token) -> proto::Token {
    proto::Token { id, role, workspace, sandbox, label, created }
}

impl Caller {
    /// Asks the store each time, so that a revoked token fails at once on every gateway.
    pub(super) async fn authenticate(shared: &Shared, headers: &HeaderMap) -> Result<Self> {
        let field = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        match field.filter(|(scheme, secret)| scheme.eq_ignore_ascii_case("bearer") && secret.starts_with(PREFIX)) {
            Some((_, secret)) => Self::with_hash(shared, sha256(secret.as_bytes())).await,
            None => Err(Status::unauthenticated("the call carries no token of weir's").into()),
        }
    }

    /// For a call that lasts.
    pub(super) async fn check_again(&self, shared: &Shared) -> Result<()> {
        Self::with_hash(shared, self.hash.clone()).await.map(drop)
    }

    async fn with_hash(shared: &Shared, hash: String) -> Result<Self> {
        let unknown = || Status::unauthenticated("the gateway does not know this token, which may have been revoked");
        Ok(Self { token: shared.fleet.token(&hash).await?.ok_or_else(unknown)?, hash })
    }

    pub(super) fn token(&self) -> &Token {
        &self.token
    }

    pub(super) fn is(&self, role: Role) -> bool {
        self.token.role == i32::from(role)
    }

    pub(super) fn admin(&self) -> Result<()> {
        if self.is(Role::Admin) { Ok(()) } else { Err(Status::permission_denied("this needs an admin's token").into()) }
    }

    /// The workspace that `asked` means, for an admin or its user.
    pub(super) fn workspace(&self, shared: &Shared, asked: &str) -> Result<String> {
        self.workspace_or(Role::User, shared, asked)
    }

    /// As [`Caller::workspace`], and for its tokens of one more role.
    pub(super) fn workspace_or(&self, role: Role, shared: &Shared, asked: &str) -> Result<String> {
        if self.is(Role::Admin) {
            let name = if asked.is_empty() { "default" } else { asked };
            return shared.name("workspace", name).map(|()| name.into());
        }
        if !self.is(Role::User) && !self.is(role) {
            return Err(Status::permission_denied("this needs a user's or an admin's token").into());
        }
        let own = &self.token.workspace;
        if !asked.is_empty() && asked != own {
            return Err(Status::permission_denied(format!("this token is only for the workspace {own:?}")).into());
        }
        Ok(own.clone())
    }

    /// A supervisor's workspace and sandbox.
    pub(super) fn supervisor(&self) -> Result<(&str, &str)> {
        if !self.is(Role::Supervisor) {
            return Err(Status::permission_denied("this needs a supervisor's token").into());
        }
        Ok((&self.token.workspace, &self.token.sandbox))
    }
}
