//! Workspaces and tokens, which are an admin's to manage.

use weir_store::fleet::ADMIN_WORKSPACE;

use super::GatewayState;
use super::auth::{IssuedToken, Principal, token_to_proto};
use super::error::{Result, invalid, next_cursor};
use crate::proto::{Empty, Listing, Named, NewToken, Role, Secret, Token, Tokens, Workspaces};

pub(super) async fn who_am_i(_: &GatewayState, caller: &Principal, _: Empty) -> Result<Token> {
    Ok(token_to_proto(caller.token().clone()))
}

pub(super) async fn create_workspace(gateway: &GatewayState, caller: &Principal, request: Named) -> Result<Empty> {
    caller.require_admin()?;
    gateway.validate_name("workspace", &request.name)?;
    gateway.fleet.create_workspace(&request.name).await?;
    Ok(Empty {})
}

pub(super) async fn delete_workspace(gateway: &GatewayState, caller: &Principal, request: Named) -> Result<Empty> {
    caller.require_admin()?;
    gateway.validate_name("workspace", &request.name)?;
    gateway.fleet.delete_workspace(&request.name).await?;
    Ok(Empty {})
}

pub(super) async fn list_workspaces(
    gateway: &GatewayState,
    caller: &Principal,
    listing: Listing,
) -> Result<Workspaces> {
    caller.require_admin()?;
    let size = gateway.page_size(&listing.after, listing.size)?;
    let names = gateway.fleet.workspaces(&listing.after, size).await?;
    Ok(Workspaces { next: next_cursor(&names, size, String::clone), names })
}

pub(super) async fn create_token(gateway: &GatewayState, caller: &Principal, request: NewToken) -> Result<Secret> {
    caller.require_admin()?;
    gateway.validate_text("the label", &request.label)?;
    let workspace = match request.role() {
        Role::Admin if request.workspace.is_empty() => ADMIN_WORKSPACE.into(),
        Role::Admin => return Err(invalid("an admin's token is for every workspace, and cannot be given one")),
        Role::User | Role::Enroller => caller.authorize_workspace(gateway, &request.workspace)?,
        Role::Supervisor | Role::Unspecified => return Err(invalid("the role must be admin, user or enroller")),
    };
    let issued = IssuedToken::new(request.role(), &workspace, "", &request.label);
    gateway.fleet.create_token(&issued.token, &issued.hash).await?;
    Ok(issued.into_secret())
}

pub(super) async fn list_tokens(gateway: &GatewayState, caller: &Principal, listing: Listing) -> Result<Tokens> {
    caller.require_admin()?;
    let requested = listing.workspace;
    let workspace =
        if requested == ADMIN_WORKSPACE { requested } else { caller.authorize_workspace(gateway, &requested)? };
    let size = gateway.page_size(&listing.after, listing.size)?;
    let found = gateway.fleet.tokens(&workspace, &listing.after, size).await?;
    Ok(Tokens {
        next: next_cursor(&found, size, |token| token.id.clone()),
        tokens: found.into_iter().map(token_to_proto).collect(),
    })
}

pub(super) async fn revoke_token(gateway: &GatewayState, caller: &Principal, request: Named) -> Result<Empty> {
    caller.require_admin()?;
    gateway.validate_name("token", &request.name)?;
    gateway.fleet.revoke_token(&request.name).await?;
    gateway.hub.poll_now();
    Ok(Empty {})
}
