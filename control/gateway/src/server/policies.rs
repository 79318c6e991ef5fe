//! This module handles the RPCs that push, roll back and read policy revisions. A policy is stored
//! only if it compiles.
//!
//! A *revision* is one numbered version of a policy. A sandbox's *effective* revision is its own
//! newest one, or its workspace's if it has none or has been told to *inherit*.

use std::sync::Arc;

use bytes::Bytes;
use tonic::Status;
use weir_limits::gateway::{POLICY_BYTES, TEXT_BYTES};
use weir_policy::{Diagnostic, Policy};
use weir_store::fleet::{RevisionContent, StoredRevision, WHOLE_WORKSPACE};

use super::auth::Principal;
use super::error::{Result, invalid, too_large};
use super::state::GatewayState;
use super::validate::next_cursor;
use crate::clock::{liveness_cutoff, now_millis};
use crate::proto::{
    Current, History, Push, Pushed, Revision, Revisions, Role, Which as RevisionSelector,
};
use crate::text::{sha256_hex, truncate};

/// The file name that diagnostics use when the client gives none.
pub(super) const DEFAULT_FILE_NAME: &str = "policy";
/// A gRPC error message travels in a header, so it must be short.
const MAX_ERRORS_SHOWN: usize = 2;
const MAX_WARNINGS_SHOWN: usize = 10;

/// A policy that has compiled. The default value, with no text, is the revision that inherits the
/// workspace's policy.
#[derive(Default)]
pub(super) struct CheckedPolicy {
    /// The policy's text as UTF-8, whatever encoding it came in.
    text: Vec<u8>,
    sha256: String,
    pub(super) warnings: Vec<String>,
}

impl CheckedPolicy {
    /// Returns the revision that records `author` pushing this policy now.
    pub(super) fn to_revision(&self, author: &Principal, note: String) -> RevisionContent {
        RevisionContent {
            text: self.text.clone(),
            sha256: self.sha256.clone(),
            author: author.token().id.clone(),
            note,
            created: now_millis(),
        }
    }
}

/// Stores a new revision for a workspace or for one sandbox.
pub(super) async fn push_policy(
    gateway: &Arc<GatewayState>,
    principal: &Principal,
    request: Push,
) -> Result<Pushed> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_scope(&request.sandbox)?;
    gateway.validate_text("the note", &request.note)?;
    gateway.validate_text("the file's name", &request.file)?;

    let policy = if request.inherit {
        if request.sandbox.is_empty() || !request.text.is_empty() {
            return Err(invalid("to inherit, name a sandbox and give no text"));
        }
        if gateway
            .fleet
            .effective_revision(&workspace, WHOLE_WORKSPACE)
            .await?
            .is_none()
        {
            return Err(
                Status::failed_precondition("the workspace has no policy to inherit").into(),
            );
        }
        CheckedPolicy::default()
    } else {
        let file_name = if request.file.is_empty() {
            DEFAULT_FILE_NAME.into()
        } else {
            request.file
        };
        check_policy(gateway, file_name, request.text).await?
    };

    let revision = policy.to_revision(principal, request.note);
    let version = gateway
        .fleet
        .push_revision(&workspace, &request.sandbox, &revision)
        .await?;
    gateway.hub.poll_now();
    Ok(Pushed {
        version,
        warnings: policy.warnings,
    })
}

/// Pushes an old revision again as a new one, so that history only grows. Version 0 means the
/// revision before the newest.
pub(super) async fn rollback_policy(
    gateway: &Arc<GatewayState>,
    principal: &Principal,
    request: RevisionSelector,
) -> Result<Pushed> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    let sandbox = request.sandbox;
    gateway.validate_scope(&sandbox)?;

    let mut version = request.version;
    if version == 0 {
        let newest_two = gateway
            .fleet
            .revision_history(&workspace, &sandbox, u64::MAX, 2)
            .await?;
        let [_, previous] = &newest_two[..] else {
            return Err(Status::failed_precondition("there is no earlier revision").into());
        };
        version = previous.id.version;
    }

    let content = gateway
        .fleet
        .revision(&workspace, &sandbox, version)
        .await?
        .content;
    let push = Push {
        workspace,
        sandbox,
        inherit: content.inherits(),
        text: content.text.into(),
        note: format!("rollback to {version}"),
        file: format!("revision {version}"),
    };
    push_policy(gateway, principal, push).await
}

/// Returns one revision, or the effective one for version 0. A supervisor may ask only for its own
/// effective revision.
pub(super) async fn get_policy(
    gateway: &GatewayState,
    principal: &Principal,
    request: RevisionSelector,
) -> Result<Current> {
    let workspace =
        principal.authorize_workspace_for(Role::Supervisor, gateway, &request.workspace)?;
    let mut sandbox = &request.sandbox;
    if principal.has_role(Role::Supervisor) {
        let own_sandbox = &principal.token().sandbox;
        if request.version != 0 || (!sandbox.is_empty() && sandbox != own_sandbox) {
            return Err(Status::permission_denied(
                "a supervisor gets only the policy that it should enforce",
            )
            .into());
        }
        sandbox = own_sandbox;
    }
    gateway.validate_scope(sandbox)?;

    let revision = match request.version {
        0 => {
            gateway
                .fleet
                .effective_revision(&workspace, sandbox)
                .await?
        }
        version => Some(gateway.fleet.revision(&workspace, sandbox, version).await?),
    };
    Ok(Current {
        revision: revision.map(Revision::from),
    })
}

/// Returns a page of history, newest first, with the number of sandboxes that loaded or rejected
/// each revision.
pub(super) async fn list_revisions(
    gateway: &GatewayState,
    principal: &Principal,
    request: History,
) -> Result<Revisions> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_scope(&request.sandbox)?;
    // This listing's cursor is a version, so there is no text cursor to validate.
    let page_size = gateway.clamp_page_size(request.size);
    let before = if request.before == 0 {
        u64::MAX
    } else {
        request.before
    };

    let revisions = gateway
        .fleet
        .revision_history(&workspace, &request.sandbox, before, page_size)
        .await?;
    let rollouts = gateway
        .fleet
        .rollout(&workspace, &request.sandbox, liveness_cutoff())
        .await?;
    let with_rollout = |revision: StoredRevision| {
        let rollout = rollouts
            .get(&revision.id.version)
            .copied()
            .unwrap_or_default();
        Revision {
            loaded: rollout.loaded,
            failed: rollout.failed,
            ..revision.into()
        }
    };
    Ok(Revisions {
        next: next_cursor(&revisions, page_size, |revision| revision.id.version),
        revisions: revisions.into_iter().map(with_rollout).collect(),
    })
}

/// Compiles a policy off the reactor thread. Fails with its first errors if it does not compile.
pub(super) async fn check_policy(
    gateway: &Arc<GatewayState>,
    file_name: String,
    bytes: Bytes,
) -> Result<CheckedPolicy> {
    gateway
        .limits
        .check(POLICY_BYTES, bytes.len())
        .map_err(too_large("the policy"))?;
    let state = Arc::clone(gateway);
    let job = gateway.run_compile_job(move || compile(&state, &file_name, &bytes));
    job.await
        .map_err(|_| Status::internal("the policy could not be checked"))?
}

fn compile(gateway: &GatewayState, file_name: &str, bytes: &[u8]) -> Result<CheckedPolicy> {
    let max_bytes = gateway.limits.size(TEXT_BYTES);
    let policy = Policy::parse(file_name, bytes, &gateway.settings)
        .map_err(|errors| invalid(summarize(&errors, MAX_ERRORS_SHOWN, max_bytes).join("\n")))?;

    // Converting to UTF-8 can make the text longer, so its size is checked again.
    let text = weir_policy::decode_text(file_name, bytes)
        .map_err(invalid)?
        .as_bytes()
        .to_vec();
    gateway
        .limits
        .check(POLICY_BYTES, text.len())
        .map_err(too_large("the policy"))?;

    let warnings = summarize(policy.warnings(), MAX_WARNINGS_SHOWN, max_bytes);
    Ok(CheckedPolicy {
        sha256: sha256_hex(&text),
        text,
        warnings,
    })
}

/// Renders the first `max_count` diagnostics, each truncated to `max_bytes`, followed by a count of
/// the rest.
fn summarize(diagnostics: &[Diagnostic], max_count: usize, max_bytes: usize) -> Vec<String> {
    let shown = diagnostics.iter().take(max_count);
    let mut messages: Vec<_> = shown
        .map(|diagnostic| truncate(&diagnostic.to_string(), max_bytes).to_owned())
        .collect();
    if diagnostics.len() > max_count {
        messages.push(format!(
            "and {} more, which `weir policy check` shows",
            diagnostics.len() - max_count
        ));
    }
    messages
}
