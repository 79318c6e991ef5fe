//! Policy revisions. None is stored unless it compiles.

use std::sync::Arc;

use bytes::Bytes;
use tonic::Status;
use weir_limits::gateway::{POLICY_BYTES, TEXT_BYTES};
use weir_policy::{Diagnostic, Policy};
use weir_store::fleet::{self, RevisionContent};

use super::GatewayState;
use super::auth::Principal;
use super::error::{Result, invalid, next_cursor, too_large};
use super::sandboxes::liveness_cutoff;
use crate::proto::{Current, History, Push, Pushed, Revision, Revisions, Role, Which};
use crate::{now_millis, sha256_hex, truncate};

pub(super) async fn push_policy(gateway: &Arc<GatewayState>, caller: &Principal, push: Push) -> Result<Pushed> {
    let workspace = caller.authorize_workspace(gateway, &push.workspace)?;
    gateway.validate_scope(&push.sandbox)?;
    gateway.validate_text("the note", &push.note)?;
    gateway.validate_text("the file's name", &push.file)?;
    let (revision, warnings) = if push.inherit {
        if push.sandbox.is_empty() || !push.text.is_empty() {
            return Err(invalid("to inherit, name a sandbox and give no text"));
        }
        if gateway.fleet.effective_revision(&workspace, "").await?.is_none() {
            return Err(Status::failed_precondition("the workspace has no policy to inherit").into());
        }
        Default::default()
    } else {
        compile(gateway, if push.file.is_empty() { "policy".into() } else { push.file }, push.text).await?
    };
    let revision =
        RevisionContent { author: caller.token().id.clone(), note: push.note, created: now_millis(), ..revision };
    let version = gateway.fleet.push_revision(&workspace, &push.sandbox, &revision).await?;
    gateway.hub.poll_now();
    Ok(Pushed { version, warnings })
}

/// Pushes an old revision again, so that history only grows.
pub(super) async fn rollback_policy(gateway: &Arc<GatewayState>, caller: &Principal, which: Which) -> Result<Pushed> {
    let Which { workspace, sandbox, mut version } = which;
    let workspace = caller.authorize_workspace(gateway, &workspace)?;
    gateway.validate_scope(&sandbox)?;
    if version == 0 {
        let newest = gateway.fleet.revision_history(&workspace, &sandbox, u64::MAX, 2).await?;
        version = newest.get(1).ok_or_else(|| Status::failed_precondition("there is no earlier revision"))?.id.version;
    }
    let RevisionContent { text, sha256, .. } = gateway.fleet.revision(&workspace, &sandbox, version).await?.content;
    let (note, file) = (format!("rollback to {version}"), format!("revision {version}"));
    push_policy(gateway, caller, Push { workspace, sandbox, text: text.into(), note, inherit: sha256.is_empty(), file })
        .await
}

pub(super) async fn get_policy(gateway: &GatewayState, caller: &Principal, mut which: Which) -> Result<Current> {
    let workspace = caller.authorize_workspace_for(Role::Supervisor, gateway, &which.workspace)?;
    if let Ok((_, own)) = caller.require_supervisor() {
        if which.version != 0 || !["", own].contains(&&*which.sandbox) {
            return Err(Status::permission_denied("a supervisor gets only the policy that it should enforce").into());
        }
        which.sandbox = own.into();
    }
    gateway.validate_scope(&which.sandbox)?;
    let found = match which.version {
        0 => gateway.fleet.effective_revision(&workspace, &which.sandbox).await?,
        version => Some(gateway.fleet.revision(&workspace, &which.sandbox, version).await?),
    };
    Ok(Current { revision: found.map(Into::into) })
}

pub(super) async fn list_revisions(gateway: &GatewayState, caller: &Principal, history: History) -> Result<Revisions> {
    let workspace = caller.authorize_workspace(gateway, &history.workspace)?;
    gateway.validate_scope(&history.sandbox)?;
    let (size, before) =
        (gateway.page_size("", history.size)?, if history.before == 0 { u64::MAX } else { history.before });
    let found = gateway.fleet.revision_history(&workspace, &history.sandbox, before, size).await?;
    let uptake = gateway.fleet.rollout(&workspace, &history.sandbox, liveness_cutoff()).await?;
    let describe = |revision: fleet::StoredRevision| {
        let (loaded, failed) = uptake.get(&revision.id.version).copied().unwrap_or_default();
        Revision { loaded, failed, ..revision.into() }
    };
    Ok(Revisions {
        next: next_cursor(&found, size, |last| last.id.version),
        revisions: found.into_iter().map(describe).collect(),
    })
}

/// Gives the text as UTF-8 with its digest, and its first warnings.
pub(super) async fn compile(
    gateway: &Arc<GatewayState>,
    file: String,
    bytes: Bytes,
) -> Result<(RevisionContent, Vec<String>)> {
    gateway.limits.check(POLICY_BYTES, bytes.len()).map_err(too_large("the policy"))?;
    let (guard, gateway) = (Arc::clone(&gateway.compile_lock).lock_owned().await, Arc::clone(gateway));
    let compiling = tokio::task::spawn_blocking(move || {
        let _guard = guard;
        let most = gateway.limits.size(TEXT_BYTES);
        let first = |all: &[Diagnostic], count| -> Vec<String> {
            let more = all.len().checked_sub(count).filter(|more| *more > 0);
            let shown = all.iter().take(count).map(|one| truncate(&one.to_string(), most).to_owned());
            shown.chain(more.map(|more| format!("and {more} more, which `weir policy check` shows"))).collect()
        };
        // An error travels in a header field, so it must be short.
        let policy =
            Policy::parse(&file, &bytes, &gateway.settings).map_err(|all| invalid(first(&all, 2).join("\n")))?;
        let text = weir_policy::decode_text(&file, &bytes).map_err(invalid)?.as_bytes().to_vec();
        gateway.limits.check(POLICY_BYTES, text.len()).map_err(too_large("the policy"))?;
        Ok((
            RevisionContent { sha256: sha256_hex(&text), text, ..RevisionContent::default() },
            first(policy.warnings(), 10),
        ))
    });
    compiling.await.map_err(|_| Status::internal("the policy could not be checked"))?
}

impl From<fleet::StoredRevision> for Revision {
    fn from(fleet::StoredRevision { id, content }: fleet::StoredRevision) -> Self {
        let RevisionContent { text, sha256, author, note, created } = content;
        Self { id: Some(id.into()), text: text.into(), sha256, author, note, created, loaded: 0, failed: 0 }
    }
}
