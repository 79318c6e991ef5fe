//! Making Temporal's schedule match the operator file. Any number of replicas may do this at once.

use tonic::{Code, Status};
use weir_limits::Limits;
use weir_limits::delegate::{REAPER_INTERVAL, REAPER_SWEEP};

use crate::api::{self, Ignored, named};
use crate::client::TemporalClient;

/// The id of a deployment's schedule, which also names its workflows and their task queue.
pub(crate) fn schedule_id(deployment: &str) -> String {
    if deployment == "default" { "weir-reaper".into() } else { format!("weir-reaper-{deployment}") }
}

/// Creates or updates it. One that an operator has paused stays paused.
pub(crate) async fn reconcile(
    client: &TemporalClient,
    id: &str,
    identity: &str,
    limits: &Limits,
) -> Result<(), Status> {
    let workflow = api::NewWorkflow {
        id: id.into(),
        kind: named("weir-sweep"),
        task_queue: named(id),
        execution_timeout: limits.time(REAPER_SWEEP).try_into().ok(),
    };
    let interval = api::IntervalSpec { interval: limits.time(REAPER_INTERVAL).try_into().ok() };
    let wanted = api::Schedule {
        spec: Some(api::ScheduleSpec { interval: vec![interval] }),
        action: Some(api::ScheduleAction { start_workflow: Some(workflow) }),
        policies: Some(api::SchedulePolicies { overlap: api::OVERLAP_SKIP }),
        state: None,
    };
    let found = client.call::<api::Described>("DescribeSchedule", schedule_name(client, id)).await;
    let (namespace, id, identity) = (client.server.namespace.clone(), id.into(), identity.into());
    let request_id = format!("{:032x}", fastrand::u128(..));
    let outcome: Result<Ignored, _> = match found {
        Ok(found) => {
            let schedule = Some(api::Schedule { state: found.schedule.and_then(|found| found.state), ..wanted });
            client.call("UpdateSchedule", api::UpdateSchedule { namespace, id, schedule, identity, request_id }).await
        }
        // The replica that loses a race to create it fails here, and updates it at its next try.
        Err(status) if status.code() == Code::NotFound => {
            let schedule = Some(wanted);
            client.call("CreateSchedule", api::CreateSchedule { namespace, id, schedule, identity, request_id }).await
        }
        Err(status) => Err(status),
    };
    outcome.map(drop)
}

pub(crate) async fn remove(client: &TemporalClient, id: &str) -> Result<(), Status> {
    match client.call::<Ignored>("DeleteSchedule", schedule_name(client, id)).await {
        Err(status) if status.code() != Code::NotFound => Err(status),
        _ => Ok(()),
    }
}

fn schedule_name(client: &TemporalClient, id: &str) -> api::ScheduleName {
    api::ScheduleName { namespace: client.server.namespace.clone(), id: id.into() }
}
