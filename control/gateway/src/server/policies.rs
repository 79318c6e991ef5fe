//! Policy revisions. None is stored unless it compiles.

use std::sync::Arc;

use bytes::Bytes;
use tonic::Status;
use weir_limits::gateway::{POLICY_BYTES, TEXT_BYTES};
use weir_policy::{Diagnostic, Policy};
use weir_store::fleet::{self, NewRevision};

use super::Shared;
use super::caller::Caller;
use super::refusal::{Result, invalid, next, too_large};
use super::sandboxes::heard_since;
use crate::proto::{Current, History, Push, Pushed, Revision, Revisions, Role, Which};
use crate::{cut, now, sha256};

pub(super) async fn push_policy(shared: &Arc<Shared>, caller: &Caller, push: Push) -> Result<Pushed> {
    let workspace = caller.workspace(shared, &push.workspace)?;
    shared.scope(&push.sandbox)?;
    shared.text("the note", &push.note)?;
    shared.text("the file's name", &push.file)?;
    let (revision, warnings) = if push.inherit {
        if push.sandbox.is_empty() || !push.text.is_empty() {
            return Err(invalid("to inherit, name a sandbox and give no text"));
        }
        if shared.fleet.effective(&workspace, "").await?.is_none() {
            return Err(Status::failed_precondition("the workspace has no policy to inherit").into());
        }
        Default::default()
    } else {
        compile(shared, if push.file.is_empty() { "policy".into() } else { push.file }, push.text).await?
    };
    let revision = NewRevision { author: caller.token().id.clone(), note: push.note, created: now(), ..revision };
    let version = shared.fleet.push(&workspace, &push.sandbox, &revision).await?;
    shared.hub.look_now();
    Ok(Pushed { version, warnings })
}

/// Pushes an old revision again, so that history only grows.
pub(super) async fn rollback_policy(shared: &Arc<Shared>, caller: &Caller, which: Which) -> Result<Pushed> {
    let Which { workspace, sandbox, mut version } = which;
    let workspace = caller.workspace(shared, &workspace)?;
    shared.scope(&sandbox)?;
    if version == 0 {
        let newest = shared.fleet.history(&workspace, &sandbox, u64::MAX, 2).await?;
        version = newest.get(1).ok_or_else(|| Status::failed_precondition("there is no earlier revision"))?.id.version;
    }
    let NewRevision { text, sha256, .. } = shared.fleet.revision(&workspace, &sandbox, version).await?.content;
    let (note, file) = (format!("rollback to {version}"), format!("revision {version}"));
    push_policy(shared, caller, Push { workspace, sandbox, text: text.into(), note, inherit: sha256.is_empty(), file })
        .await
}

pub(super) async fn get_policy(shared: &Shared, caller: &Caller, mut which: Which) -> Result<Current> {
    let workspace = caller.workspace_or(Role::Supervisor, shared, &which.workspace)?;
    if let Ok((_, own)) = caller.supervisor() {
        if which.version != 0 || !["", own].contains(&&*which.sandbox) {
            return Err(Status::permission_denied("a supervisor gets only the policy that it should enforce").into());
        }
        which.sandbox = own.into();
    }
    shared.scope(&which.sandbox)?;
    let found = match which.version {
        0 => shared.fleet.effective(&workspace, &which.sandbox).await?,
        version => Some(shared.fleet.revision(&workspace, &which.sandbox, version).await?),
    };
    Ok(Current { revision: found.map(Into::into) })
}

pub(super) async fn list_revisions(shared: &Shared, caller: &Caller, history: History) -> Result<Revisions> {
    let workspace = caller.workspace(shared, &history.workspace)?;
    shared.scope(&history.sandbox)?;
    let (size, before) = (shared.page("", history.size)?, if history.before == 0 { u64::MAX } else { history.before });
    let found = shared.fleet.history(&workspace, &history.sandbox, before, size).await?;
    let uptake = shared.fleet.uptake(&workspace, &history.sandbox, heard_since()).await?;
    let describe = |revision: fleet::Revision| {
        let (loaded, failed) = uptake.get(&revision.id.version).copied().unwrap_or_default();
        Revision { loaded, failed, ..revision.into() }
    };
    Ok(Revisions {
        next: next(&found, size, |last| last.id.version),
        revisions: found.into_iter().map(describe).collect(),
    })
}

/// Gives the text as UTF-8 with its digest, and its first warnings.
pub(super) async fn compile(shared: &Arc<Shared>, file: String, bytes: Bytes) -> Result<(NewRevision, Vec<String>)> {
    shared.limits.check(POLICY_BYTES, bytes.len()).map_err(too_large("the policy"))?;
    let (turn, shared) = (Arc::clone(&shared.compiling).lock_owned().await, Arc::clone(shared));
    let compiling = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        let most = shared.limits.size(TEXT_BYTES);
        let first = |all: &[Diagnostic], count| -> Vec<String> {
            let more = all.len().checked_sub(count).filter(|more| *more > 0);
            let shown = all.iter().take(count).map(|one| cut(&one.to_string(), most).to_owned());
            shown.chain(more.map(|more| format!("and {more} more, which `weir policy check` shows"))).collect()
        };
        // An error travels in a header field, so it must be short.
        let policy =
            Policy::parse(&file, &bytes, &shared.settings).map_err(|all| invalid(first(&all, 2).join("\n")))?;
        let text = weir_policy::decode(&file, &bytes).map_err(invalid)?.as_bytes().to_vec();
        shared.limits.check(POLICY_BYTES, text.len()).map_err(too_large("the policy"))?;
        Ok((NewRevision { sha256: sha256(&text), text, ..NewRevision::default() }, first(policy.warnings(), 10)))
    });
    compiling.await.map_err(|_| Status::internal("the policy could not be checked"))?
}

impl From<fleet::Revision> for Revision {
    fn from(fleet::Revision { id, content }: fleet::Revision) -> Self {
        let NewRevision { text, sha256, author, note, created } = content;
        Self { id: Some(id.into()), text: text.into(), sha256, author, note, created, loaded: 0, failed: 0 }
    }
}
