//! This module handles the RPCs that enrol, list and delete sandboxes, and that store and read
//! their status.

use weir_limits::gateway::{STATUS_OUTBOX, TEXT_BYTES};
use weir_store::fleet::{self, MessageBody, RevisionOutcome, SandboxRecord, StatusReport};

use super::auth::{IssuedToken, Principal};
use super::error::{Result, invalid, too_large};
use super::state::GatewayState;
use super::validate::next_cursor;
use crate::clock::liveness_cutoff;
use crate::proto::{
    Empty, Enrollment, Listing, Named, Outcome, Outcomes, Report, Role, Sandbox, Sandboxes, Secret,
    State,
};

/// Enrols a sandbox, and returns its supervisor token. An admin or a user may take over a name that
/// is in use, but an enroller may not.
pub(super) async fn enroll(
    gateway: &GatewayState,
    principal: &Principal,
    request: Enrollment,
) -> Result<Secret> {
    let Enrollment {
        workspace,
        name,
        host,
        backend,
        template,
        transient,
    } = request;
    let workspace = principal.authorize_workspace_for(Role::Enroller, gateway, &workspace)?;
    gateway.validate_name("sandbox", &name)?;
    gateway.validate_text(
        "the text of the host, backend and template",
        &format!("{host}{backend}{template}"),
    )?;

    let no_label = "";
    let issued = IssuedToken::new(Role::Supervisor, &workspace, &name, no_label);
    let enrollment = fleet::Enrollment {
        host,
        backend,
        template,
        transient,
    };
    let may_replace = !principal.has_role(Role::Enroller);
    gateway
        .fleet
        .enroll(&issued.token, &issued.hash, &enrollment, may_replace)
        .await?;
    Ok(issued.into_response())
}

pub(super) async fn list_sandboxes(
    gateway: &GatewayState,
    principal: &Principal,
    request: Listing,
) -> Result<Sandboxes> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    let page_size = gateway.page_size(&request.after, request.size)?;

    let records = gateway
        .fleet
        .sandboxes(&workspace, &request.after, page_size)
        .await?;
    let cutoff = liveness_cutoff();
    Ok(Sandboxes {
        next: next_cursor(&records, page_size, |record| record.name.clone()),
        sandboxes: records
            .into_iter()
            .map(|record| sandbox_to_proto(&workspace, record, cutoff))
            .collect(),
    })
}

/// Converts a record for a listing. A running sandbox that has not reported since `liveness_cutoff`
/// is shown as unreachable.
fn sandbox_to_proto(workspace: &str, record: SandboxRecord, liveness_cutoff: u64) -> Sandbox {
    let fleet::Enrollment {
        host,
        backend,
        template,
        transient,
    } = record.enrollment;
    let enrollment = Enrollment {
        workspace: workspace.into(),
        name: record.name,
        host,
        backend,
        template,
        transient,
    };
    let is_unreachable = record.state == i32::from(State::Running) && record.seen < liveness_cutoff;
    Sandbox {
        enrollment: Some(enrollment),
        created: record.created,
        seen: record.seen,
        state: if is_unreachable {
            State::Unreachable.into()
        } else {
            record.state
        },
        in_force: record.in_force.map(Into::into),
        failure: record.failure.map(Outcome::from),
        dropped_logs: record.dropped_logs,
    }
}

/// Deletes a sandbox's record and revokes its token. The sandbox itself is not stopped.
pub(super) async fn delete_sandbox(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Empty> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("sandbox", &request.name)?;
    gateway
        .fleet
        .delete_sandbox(&workspace, &request.name)
        .await?;
    gateway.hub.poll_now();
    Ok(Empty {})
}

/// Stores a supervisor's status report, and responds once it has been committed.
pub(super) async fn report_status(
    gateway: &GatewayState,
    principal: &Principal,
    report: Report,
) -> Result<Empty> {
    let token = principal.require_supervisor()?;
    if matches!(report.state(), State::New | State::Unreachable) {
        return Err(invalid(
            "the state must be running, suspended, stopped or ended",
        ));
    }
    let Report {
        run,
        sequence,
        state,
        in_force,
        outcomes,
    } = report;
    gateway.validate_text("the run", &run)?;

    // The supervisor's operator file may set a larger outbox than the gateway's does, so only the
    // limit's ceiling applies.
    let max_outcomes = STATUS_OUTBOX.row().ceiling;
    gateway
        .limits
        .check_within(STATUS_OUTBOX, outcomes.len() as u64, max_outcomes)
        .map_err(too_large("the report"))?;
    let outcomes = outcomes
        .into_iter()
        .map(|outcome| validate_outcome(gateway, outcome))
        .collect::<Result<_>>()?;

    let report = StatusReport {
        run,
        sequence,
        state,
        in_force: in_force.map(Into::into),
        outcomes,
    };
    gateway
        .writes
        .store(token, MessageBody::Status(report))
        .await?;
    Ok(Empty {})
}

/// Checks an outcome from a report, and replaces the control characters in its error, except for
/// line breaks.
fn validate_outcome(gateway: &GatewayState, outcome: Outcome) -> Result<RevisionOutcome> {
    gateway
        .limits
        .check(TEXT_BYTES, outcome.error.len())
        .map_err(too_large("an error"))?;
    let revision = match outcome.revision {
        Some(id) if id.version > 0 => id.into(),
        _ => return Err(invalid("an outcome needs a revision")),
    };
    let error = outcome
        .error
        .replace(|c: char| c.is_control() && c != '\n', " ");
    Ok(RevisionOutcome {
        sequence: outcome.sequence,
        revision,
        error,
        time: outcome.time,
    })
}

/// Returns the outcomes of the last revisions that a sandbox tried, oldest first.
pub(super) async fn list_outcomes(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Outcomes> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("sandbox", &request.name)?;
    let outcomes = gateway.fleet.outcomes(&workspace, &request.name).await?;
    Ok(Outcomes {
        outcomes: outcomes.into_iter().map(Outcome::from).collect(),
    })
}
