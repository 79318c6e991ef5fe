//! Enrolment and status.

use std::sync::Arc;

use weir_limits::gateway::{STATUS_OUTBOX, TEXT_BYTES};
use weir_store::fleet::{self, MessageBody};

use super::auth::{IssuedToken, Principal};
use super::error::{Result, invalid, next_cursor, too_large};
use super::{GatewayState, write_batcher};
use crate::proto::{
    Empty, Enrollment, Listing, Named, Outcome, Outcomes, Report, RevisionId, Role, Sandbox, Sandboxes, Secret, State,
};
use crate::{HEARTBEAT_INTERVAL, now_millis};

pub(super) async fn enroll(gateway: &GatewayState, caller: &Principal, enrollment: Enrollment) -> Result<Secret> {
    let Enrollment { workspace, name, host, backend, template, transient } = enrollment;
    let workspace = caller.authorize_workspace_for(Role::Enroller, gateway, &workspace)?;
    gateway.validate_name("sandbox", &name)?;
    gateway.validate_text("the text of the host, backend and template", &[&*host, &backend, &template].concat())?;
    let issued = IssuedToken::new(Role::Supervisor, &workspace, &name, "");
    let what = fleet::Enrollment { host, backend, template, transient };
    gateway.fleet.enroll((&issued.token, &issued.hash), &what, !caller.has_role(Role::Enroller)).await?;
    Ok(issued.into_secret())
}

pub(super) async fn list_sandboxes(gateway: &GatewayState, caller: &Principal, listing: Listing) -> Result<Sandboxes> {
    let workspace = caller.authorize_workspace(gateway, &listing.workspace)?;
    let size = gateway.page_size(&listing.after, listing.size)?;
    let (found, since) = (gateway.fleet.sandboxes(&workspace, &listing.after, size).await?, liveness_cutoff());
    let describe = |record: fleet::SandboxRecord| {
        let fleet::Enrollment { host, backend, template, transient } = record.enrollment;
        let is_silent = record.state == i32::from(State::Running) && record.seen < since;
        let failure =
            |(id, error): (fleet::RevisionId, _)| Outcome { revision: Some(id.into()), error, ..Outcome::default() };
        Sandbox {
            enrollment: Some(Enrollment {
                workspace: workspace.clone(),
                name: record.name,
                host,
                backend,
                template,
                transient,
            }),
            created: record.created,
            seen: record.seen,
            state: if is_silent { State::Unreachable.into() } else { record.state },
            in_force: record.in_force.map(Into::into),
            failure: record.failure.map(failure),
            dropped_logs: record.dropped_logs,
        }
    };
    Ok(Sandboxes {
        next: next_cursor(&found, size, |last| last.name.clone()),
        sandboxes: found.into_iter().map(describe).collect(),
    })
}

/// A sandbox that runs has reported since this time.
pub(super) fn liveness_cutoff() -> u64 {
    now_millis().saturating_sub(3 * 1000 * HEARTBEAT_INTERVAL.as_secs())
}

pub(super) async fn delete_sandbox(gateway: &GatewayState, caller: &Principal, request: Named) -> Result<Empty> {
    let workspace = caller.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("sandbox", &request.name)?;
    gateway.fleet.delete_sandbox(&workspace, &request.name).await?;
    gateway.hub.poll_now();
    Ok(Empty {})
}

pub(super) async fn report_status(gateway: &Arc<GatewayState>, caller: &Principal, report: Report) -> Result<Empty> {
    let sandbox = caller.require_supervisor()?;
    if matches!(report.state(), State::New | State::Unreachable) {
        return Err(invalid("the state must be running, suspended, stopped or ended"));
    }
    let Report { run, sequence, state, in_force, outcomes } = report;
    gateway.validate_text("the run", &run)?;
    // The supervisor's operator file may differ from this one.
    let counted = gateway.limits.check_within(STATUS_OUTBOX, outcomes.len() as u64, STATUS_OUTBOX.row().ceiling);
    counted.map_err(too_large("the report"))?;
    let outcomes = outcomes.into_iter().map(|Outcome { sequence, revision, error, time }| {
        gateway.limits.check(TEXT_BYTES, error.len()).map_err(too_large("an error"))?;
        let revision = revision.filter(|id| id.version > 0).ok_or_else(|| invalid("an outcome needs a revision"))?;
        let error = error.replace(|c: char| c.is_control() && c != '\n', " ");
        Ok(fleet::RevisionOutcome { sequence, revision: revision.into(), error, time })
    });
    let outcomes = outcomes.collect::<Result<_>>()?;
    let report = fleet::StatusReport { run, sequence, state, in_force: in_force.map(Into::into), outcomes };
    write_batcher::store_message(gateway, sandbox, MessageBody::Status(report)).await
}

pub(super) async fn list_outcomes(gateway: &GatewayState, caller: &Principal, request: Named) -> Result<Outcomes> {
    let workspace = caller.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("sandbox", &request.name)?;
    let describe = |fleet::RevisionOutcome { sequence, revision, error, time }| Outcome {
        sequence,
        revision: Some(revision.into()),
        error,
        time,
    };
    Ok(Outcomes {
        outcomes: gateway.fleet.outcomes(&workspace, &request.name).await?.into_iter().map(describe).collect(),
    })
}

impl From<RevisionId> for fleet::RevisionId {
    fn from(RevisionId { own, version }: RevisionId) -> Self {
        Self { own, version }
    }
}

impl From<fleet::RevisionId> for RevisionId {
    fn from(fleet::RevisionId { own, version }: fleet::RevisionId) -> Self {
        Self { own, version }
    }
}
