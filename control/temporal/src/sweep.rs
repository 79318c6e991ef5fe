//! This module is the sweep workflow, written as a pure function from the workflow's history to its
//! next commands. Any worker can therefore continue a sweep that another began.
//!
//! A *sweep* removes idle conversations and their sandboxes from every host, in two steps. The
//! *claim* activity runs on any worker: it claims the idle conversations, and returns the hosts to
//! visit. One *reap* activity then runs on each of those hosts, and kills that host's sandboxes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::delegate::{REAPER_HOSTS, REAPER_PICKUP, REAPER_STEP};

use crate::api::{self, Command, HistoryEvent, Payloads, named};

/// The id of the claim activity. A reap activity's id is its host's id.
const CLAIM_ACTIVITY_ID: &str = "claim";
const CLAIM_ACTIVITY_TYPE: &str = "weir-claim";
const REAP_ACTIVITY_TYPE: &str = "weir-reap";

/// The result of one activity or of a whole sweep. Temporal stores it as JSON.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SweepReport {
    /// The number of conversations and orphaned sandboxes that were removed.
    pub(crate) removed: u64,
    /// The number that could not be removed.
    pub(crate) failed: u64,
    /// The hosts to visit. Only the claim activity sets this.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) hosts: Vec<String>,
    /// The error of each activity that failed or timed out, by activity id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) unfinished: BTreeMap<String, String>,
}

impl SweepReport {
    /// Encodes the report as a result payload.
    pub(crate) fn encode(&self) -> Option<Payloads> {
        let metadata = [("encoding".into(), b"json/plain".into())].into();
        let data = serde_json::to_vec(self).ok()?;
        Some(Payloads {
            payloads: vec![api::Payload { metadata, data }],
        })
    }

    /// Decodes a result payload, or returns `None` if it is missing or malformed.
    pub(crate) fn decode(result: Option<Payloads>) -> Option<Self> {
        serde_json::from_slice(&result?.payloads.first()?.data).ok()
    }
}

/// The state of a sweep, rebuilt by replaying its history.
#[derive(Default)]
pub(crate) struct SweepState {
    /// The number of activities that have been scheduled.
    scheduled: usize,
    /// The ids of the activities that have not ended, keyed by the id of the event that scheduled
    /// each.
    running: BTreeMap<i64, String>,
    report: SweepReport,
}

impl SweepState {
    /// Applies the next event of the history. Events that are not about activities are ignored.
    pub(crate) fn apply_event(&mut self, event: HistoryEvent) {
        if let Some(scheduled) = event.activity_scheduled {
            self.scheduled += 1;
            self.running.insert(event.event_id, scheduled.activity_id);
        } else if let Some(completed) = event.activity_completed {
            match SweepReport::decode(completed.result) {
                Some(result) => self.complete_activity(completed.scheduled_event_id, result),
                None => {
                    self.fail_activity(completed.scheduled_event_id, "an unreadable result".into())
                }
            }
        } else if let Some(failed) = event.activity_failed.or(event.activity_timed_out) {
            self.fail_activity(
                failed.scheduled_event_id,
                failed.failure.unwrap_or_default().message,
            );
        }
    }

    fn complete_activity(&mut self, scheduled_event_id: i64, result: SweepReport) {
        let Some(activity_id) = self.running.remove(&scheduled_event_id) else {
            return;
        };
        self.report.removed = self.report.removed.saturating_add(result.removed);
        self.report.failed = self.report.failed.saturating_add(result.failed);
        if activity_id == CLAIM_ACTIVITY_ID {
            self.report.hosts = result.hosts;
        }
    }

    fn fail_activity(&mut self, scheduled_event_id: i64, message: String) {
        if let Some(activity_id) = self.running.remove(&scheduled_event_id) {
            self.report.unfinished.insert(activity_id, message);
        }
    }

    /// Returns the commands that continue the sweep. `queue` is the task queue that all workers
    /// poll.
    pub(crate) fn next_commands(mut self, queue: &str, limits: &Limits) -> Vec<Command> {
        if self.scheduled == 0 {
            return vec![schedule_activity(
                CLAIM_ACTIVITY_ID,
                CLAIM_ACTIVITY_TYPE,
                queue,
                limits,
            )];
        }
        if !self.running.is_empty() {
            return Vec::new();
        }
        if let Some(message) = self.report.unfinished.remove(CLAIM_ACTIVITY_ID) {
            return vec![fail_workflow(message)];
        }

        let hosts = std::mem::take(&mut self.report.hosts);
        let only_claim_has_run = self.scheduled == 1;
        if only_claim_has_run && !hosts.is_empty() {
            let reap_on = |host: &String| {
                schedule_activity(host, REAP_ACTIVITY_TYPE, &host_queue(queue, host), limits)
            };
            return hosts
                .iter()
                .take(limits.size(REAPER_HOSTS))
                .map(reap_on)
                .collect();
        }
        vec![complete_workflow(&self.report)]
    }
}

/// Returns the name of the task queue that only `host` polls.
pub(crate) fn host_queue(queue: &str, host: &str) -> String {
    format!("{queue}@{host}")
}

/// Chooses the hosts that one sweep visits, up to `reaper.hosts`: first those `with_claims`, and
/// then those that are `polling`, which may have orphans.
///
/// Each group is shuffled, so that hosts that will never return cannot crowd out the others.
pub(crate) fn choose_hosts(
    mut with_claims: Vec<String>,
    mut polling: Vec<String>,
    limits: &Limits,
) -> Vec<String> {
    polling.sort();
    polling.dedup();
    polling.retain(|host| !with_claims.contains(host));
    fastrand::shuffle(&mut with_claims);
    fastrand::shuffle(&mut polling);

    let mut hosts = with_claims;
    hosts.append(&mut polling);
    if limits.check(REAPER_HOSTS, hosts.len()).is_err() {
        hosts.truncate(limits.size(REAPER_HOSTS));
    }
    hosts
}

fn schedule_activity(id: &str, activity_type: &str, queue: &str, limits: &Limits) -> Command {
    let activity = api::ScheduleActivity {
        activity_id: id.into(),
        activity_type: named(activity_type),
        task_queue: named(queue),
        schedule_to_start_timeout: limits.time(REAPER_PICKUP).try_into().ok(),
        start_to_close_timeout: limits.time(REAPER_STEP).try_into().ok(),
        // An activity is not retried, because the next sweep repeats its work.
        retry_policy: Some(api::RetryPolicy {
            maximum_attempts: 1,
        }),
    };
    Command {
        command_type: api::COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK,
        schedule_activity: Some(activity),
        ..Command::default()
    }
}

fn complete_workflow(report: &SweepReport) -> Command {
    Command {
        command_type: api::COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION,
        complete_workflow: Some(api::CompleteWorkflow {
            result: report.encode(),
        }),
        ..Command::default()
    }
}

fn fail_workflow(message: String) -> Command {
    let failure = api::Failure {
        message,
        application_failure_info: None,
    };
    Command {
        command_type: api::COMMAND_TYPE_FAIL_WORKFLOW_EXECUTION,
        fail_workflow: Some(api::FailWorkflow {
            failure: Some(failure),
        }),
        ..Command::default()
    }
}
