//! Enrolment and status.

use std::sync::Arc;

use weir_limits::gateway::{STATUS_OUTBOX, TEXT_BYTES};
use weir_store::fleet::{self, News};

use super::caller::{Caller, Minted};
use super::refusal::{Result, invalid, next, too_large};
use super::{Shared, intake};
use crate::proto::{
    Empty, Enrollment, Listing, Named, Outcome, Outcomes, Report, RevisionId, Role, Sandbox, Sandboxes, Secret, State,
};
use crate::{HEARTBEAT, now};

pub(super) async fn enroll(shared: &Shared, caller: &Caller, enrollment: Enrollment) -> Result<Secret> {
    let Enrollment { workspace, name, host, backend, template, transient } = enrollment;
    let workspace = caller.workspace_or(Role::Enroller, shared, &workspace)?;
    shared.name("sandbox", &name)?;
    shared.text("the text of the host, backend and template", &[&*host, &backend, &template].concat())?;
    let minted = Minted::new(Role::Supervisor, &workspace, &name, "");
    let what = fleet::Enrollment { host, backend, template, transient };
    shared.fleet.enroll((&minted.token, &minted.hash), &what, !caller.is(Role::Enroller)).await?;
    Ok(minted.into_secret())
}

pub(super) async fn list_sandboxes(shared: &Shared, caller: &Caller, listing: Listing) -> Result<Sandboxes> {
    let workspace = caller.workspace(shared, &listing.workspace)?;
    let size = shared.page(&listing.after, listing.size)?;
    let (found, since) = (shared.fleet.sandboxes(&workspace, &listing.after, size).await?, heard_since());
    let describe = |one: fleet::Sandbox| {
        let fleet::Enrollment { host, backend, template, transient } = one.enrollment;
        let silent = one.state == i32::from(State::Running) && one.seen < since;
        let failure =
            |(id, error): (fleet::RevisionId, _)| Outcome { revision: Some(id.into()), error, ..Outcome::default() };
        Sandbox {
            enrollment: Some(Enrollment {
                workspace: workspace.clone(),
                name: one.name,
                host,
                backend,
                template,
                transient,
            }),
            created: one.created,
            seen: one.seen,
            state: if silent { State::Unreachable.into() } else { one.state },
            in_force: one.in_force.map(Into::into),
            failure: one.failure.map(failure),
            dropped_logs: one.dropped_logs,
        }
    };
    Ok(Sandboxes {
        next: next(&found, size, |last| last.name.clone()),
        sandboxes: found.into_iter().map(describe).collect(),
    })
}

/// A sandbox that runs has reported since this time.
pub(super) fn heard_since() -> u64 {
    now().saturating_sub(3 * 1000 * HEARTBEAT.as_secs())
}

pub(super) async fn delete_sandbox(shared: &Shared, caller: &Caller, named: Named) -> Result<Empty> {
    let workspace = caller.workspace(shared, &named.workspace)?;
    shared.name("sandbox", &named.name)?;
    shared.fleet.delete_sandbox(&workspace, &named.name).await?;
    shared.hub.look_now();
    Ok(Empty {})
}

pub(super) async fn report_status(shared: &Arc<Shared>, caller: &Caller, report: Report) -> Result<Empty> {
    let sandbox = caller.supervisor()?;
    if matches!(report.state(), State::New | State::Unreachable) {
        return Err(invalid("the state must be running, suspended, stopped or ended"));
    }
    let Report { run, sequence, state, in_force, outcomes } = report;
    shared.text("the run", &run)?;
    // The supervisor's operator file may differ from this one.
    let counted = shared.limits.check_within(STATUS_OUTBOX, outcomes.len() as u64, STATUS_OUTBOX.row().ceiling);
    counted.map_err(too_large("the report"))?;
    let outcomes = outcomes.into_iter().map(|Outcome { sequence, revision, error, time }| {
        shared.limits.check(TEXT_BYTES, error.len()).map_err(too_large("an error"))?;
        let revision = revision.filter(|id| id.version > 0).ok_or_else(|| invalid("an outcome needs a revision"))?;
        let error = error.replace(|c: char| c.is_control() && c != '\n', " ");
        Ok(fleet::Outcome { sequence, revision: revision.into(), error, time })
    });
    let outcomes = outcomes.collect::<Result<_>>()?;
    let report = fleet::Report { run, sequence, state, in_force: in_force.map(Into::into), outcomes };
    intake::keep(shared, sandbox, News::Status(report)).await
}

pub(super) async fn list_outcomes(shared: &Shared, caller: &Caller, named: Named) -> Result<Outcomes> {
    let workspace = caller.workspace(shared, &named.workspace)?;
    shared.name("sandbox", &named.name)?;
    let describe = |fleet::Outcome { sequence, revision, error, time }| Outcome {
        sequence,
        revision: Some(revision.into()),
        error,
        time,
    };
    Ok(Outcomes { outcomes: shared.fleet.outcomes(&workspace, &named.name).await?.into_iter().map(describe).collect() })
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
