//! This module handles the RPCs for workspaces and tokens. All except `WhoAmI` need an admin's
//! token.
//!
//! A *workspace* is one tenant's share of the gateway. A user's token manages one workspace, and an
//! enroller's token can only add sandboxes to one.

use weir_store::fleet::ADMIN_WORKSPACE;

use super::auth::{IssuedToken, NO_SANDBOX, Principal};
use super::error::{Result, invalid};
use super::state::GatewayState;
use super::validate::next_cursor;
use crate::proto::{Empty, Listing, Named, NewToken, Role, Secret, Token, Tokens, Workspaces};

/// Describes the client's own token.
pub(super) async fn who_am_i(_: &GatewayState, principal: &Principal, _: Empty) -> Result<Token> {
    Ok(principal.token().clone().into())
}

pub(super) async fn create_workspace(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Empty> {
    principal.require_admin()?;
    gateway.validate_name("workspace", &request.name)?;
    gateway.fleet.create_workspace(&request.name).await?;
    Ok(Empty {})
}

pub(super) async fn delete_workspace(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Empty> {
    principal.require_admin()?;
    gateway.validate_name("workspace", &request.name)?;
    gateway.fleet.delete_workspace(&request.name).await?;
    Ok(Empty {})
}

pub(super) async fn list_workspaces(
    gateway: &GatewayState,
    principal: &Principal,
    request: Listing,
) -> Result<Workspaces> {
    principal.require_admin()?;
    let page_size = gateway.page_size(&request.after, request.size)?;
    let names = gateway.fleet.workspaces(&request.after, page_size).await?;
    Ok(Workspaces {
        next: next_cursor(&names, page_size, String::clone),
        names,
    })
}

/// Creates an admin's, user's or enroller's token. A supervisor's token comes only from `Enroll`.
pub(super) async fn create_token(
    gateway: &GatewayState,
    principal: &Principal,
    request: NewToken,
) -> Result<Secret> {
    principal.require_admin()?;
    gateway.validate_text("the label", &request.label)?;
    let workspace = match request.role() {
        Role::Admin if request.workspace.is_empty() => ADMIN_WORKSPACE.into(),
        Role::Admin => {
            return Err(invalid(
                "an admin's token is for every workspace, and cannot be given one",
            ));
        }
        Role::User | Role::Enroller => {
            principal.authorize_workspace(gateway, &request.workspace)?
        }
        Role::Supervisor | Role::Unspecified => {
            return Err(invalid("the role must be admin, user or enroller"));
        }
    };

    let issued = IssuedToken::new(request.role(), &workspace, NO_SANDBOX, &request.label);
    gateway
        .fleet
        .create_token(&issued.token, &issued.hash)
        .await?;
    Ok(issued.into_response())
}

/// Lists a workspace's tokens. The workspace `*` selects the admins' tokens.
pub(super) async fn list_tokens(
    gateway: &GatewayState,
    principal: &Principal,
    request: Listing,
) -> Result<Tokens> {
    principal.require_admin()?;
    let workspace = if request.workspace == ADMIN_WORKSPACE {
        request.workspace
    } else {
        principal.authorize_workspace(gateway, &request.workspace)?
    };
    let page_size = gateway.page_size(&request.after, request.size)?;

    let tokens = gateway
        .fleet
        .tokens(&workspace, &request.after, page_size)
        .await?;
    let next = next_cursor(&tokens, page_size, |token| token.id.clone());
    Ok(Tokens {
        next,
        tokens: tokens.into_iter().map(Token::from).collect(),
    })
}

pub(super) async fn revoke_token(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Empty> {
    principal.require_admin()?;
    gateway.validate_name("token", &request.name)?;
    gateway.fleet.revoke_token(&request.name).await?;
    gateway.hub.poll_now();
    Ok(Empty {})
}
