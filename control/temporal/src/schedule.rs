//! This module makes the reaper's schedule in Temporal match the operator file. Any number of
//! workers may do this at once.
//!
//! The schedule periodically starts a *sweep*, the workflow that removes idle conversations and
//! their sandboxes from every host.

use tonic::{Code, Status};
use weir_limits::Limits;
use weir_limits::delegate::{REAPER_INTERVAL, REAPER_SWEEP};

use crate::api::{self, Ignored, named};
use crate::client::TemporalClient;

const WORKFLOW_TYPE: &str = "weir-sweep";

/// Returns the id of a deployment's schedule. The schedule's workflows and their task queue have
/// the same name.
pub(crate) fn schedule_id(deployment: &str) -> String {
    if deployment == "default" {
        "weir-reaper".into()
    } else {
        format!("weir-reaper-{deployment}")
    }
}

/// Creates or updates the schedule. A schedule that an operator has paused stays paused.
pub(crate) async fn reconcile(
    client: &TemporalClient,
    id: &str,
    identity: &str,
    limits: &Limits,
) -> Result<(), Status> {
    let mut schedule = desired_schedule(id, limits);
    let existing = client
        .call::<api::DescribeScheduleResponse>("DescribeSchedule", id_request(client, id))
        .await;
    let method = match existing {
        Ok(response) => {
            schedule.state = response.schedule.and_then(|existing| existing.state);
            "UpdateSchedule"
        }
        // A worker that loses the race to create the schedule fails, and updates it when it
        // retries.
        Err(status) if status.code() == Code::NotFound => "CreateSchedule",
        Err(status) => return Err(status),
    };

    let request = api::PutScheduleRequest {
        namespace: client.namespace(),
        schedule_id: id.into(),
        schedule: Some(schedule),
        identity: identity.into(),
        request_id: format!("{:032x}", fastrand::u128(..)),
    };
    client.call::<Ignored>(method, request).await?;
    Ok(())
}

/// Deletes the schedule, if it exists.
pub(crate) async fn remove(client: &TemporalClient, id: &str) -> Result<(), Status> {
    match client
        .call::<Ignored>("DeleteSchedule", id_request(client, id))
        .await
    {
        Err(status) if status.code() != Code::NotFound => Err(status),
        _ => Ok(()),
    }
}

/// Returns a schedule that starts a sweep every `reaper.interval`, unless the previous sweep is
/// still running.
fn desired_schedule(id: &str, limits: &Limits) -> api::Schedule {
    let workflow = api::NewWorkflowExecutionInfo {
        workflow_id: id.into(),
        workflow_type: named(WORKFLOW_TYPE),
        task_queue: named(id),
        workflow_execution_timeout: limits.time(REAPER_SWEEP).try_into().ok(),
    };
    let interval = api::IntervalSpec {
        interval: limits.time(REAPER_INTERVAL).try_into().ok(),
    };
    api::Schedule {
        spec: Some(api::ScheduleSpec {
            interval: vec![interval],
        }),
        action: Some(api::ScheduleAction {
            start_workflow: Some(workflow),
        }),
        policies: Some(api::SchedulePolicies {
            overlap_policy: api::SCHEDULE_OVERLAP_POLICY_SKIP,
        }),
        state: None,
    }
}

fn id_request(client: &TemporalClient, id: &str) -> api::ScheduleIdRequest {
    api::ScheduleIdRequest {
        namespace: client.namespace(),
        schedule_id: id.into(),
    }
}
