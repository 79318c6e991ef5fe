//! Workspaces and tokens, which are an admin's to manage.

use weir_store::fleet::ADMINS;

use super::Shared;
use super::caller::{Caller, Minted, describe};
use super::refusal::{Result, invalid, next};
use crate::proto::{Empty, Listing, Named, NewToken, Role, Secret, Token, Tokens, Workspaces};

pub(super) async fn who_am_i(_: &Shared, caller: &Caller, _: Empty) -> Result<Token> {
    Ok(describe(caller.token().clone()))
}

pub(super) async fn create_workspace(shared: &Shared, caller: &Caller, named: Named) -> Result<Empty> {
    caller.admin()?;
    shared.name("workspace", &named.name)?;
    shared.fleet.create_workspace(&named.name).await?;
    Ok(Empty {})
}

pub(super) async fn delete_workspace(shared: &Shared, caller: &Caller, named: Named) -> Result<Empty> {
    caller.admin()?;
    shared.name("workspace", &named.name)?;
    shared.fleet.delete_workspace(&named.name).await?;
    Ok(Empty {})
}

pub(super) async fn list_workspaces(shared: &Shared, caller: &Caller, listing: Listing) -> Result<Workspaces> {
    caller.admin()?;
    let size = shared.page(&listing.after, listing.size)?;
    let names = shared.fleet.workspaces(&listing.after, size).await?;
    Ok(Workspaces { next: next(&names, size, String::clone), names })
}

pub(super) async fn create_token(shared: &Shared, caller: &Caller, new: NewToken) -> Result<Secret> {
    caller.admin()?;
    shared.text("the label", &new.label)?;
    let workspace = match new.role() {
        Role::Admin if new.workspace.is_empty() => ADMINS.into(),
        Role::Admin => return Err(invalid("an admin's token is for every workspace, and cannot be given one")),
        Role::User | Role::Enroller => caller.workspace(shared, &new.workspace)?,
        Role::Supervisor | Role::Unspecified => return Err(invalid("the role must be admin, user or enroller")),
    };
    let minted = Minted::new(new.role(), &workspace, "", &new.label);
    shared.fleet.create_token(&minted.token, &minted.hash).await?;
    Ok(minted.into_secret())
}

pub(super) async fn list_tokens(shared: &Shared, caller: &Caller, listing: Listing) -> Result<Tokens> {
    caller.admin()?;
    let asked = listing.workspace;
    let workspace = if asked == ADMINS { asked } else { caller.workspace(shared, &asked)? };
    let size = shared.page(&listing.after, listing.size)?;
    let found = shared.fleet.tokens(&workspace, &listing.after, size).await?;
    Ok(Tokens { next: next(&found, size, |token| token.id.clone()), tokens: found.into_iter().map(describe).collect() })
}

pub(super) async fn revoke_token(shared: &Shared, caller: &Caller, named: Named) -> Result<Empty> {
    caller.admin()?;
    shared.name("token", &named.name)?;
    shared.fleet.revoke(&named.name).await?;
    shared.hub.look_now();
    Ok(Empty {})
}
