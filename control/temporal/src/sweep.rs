//! The workflow: a sweep's history in, its next commands out. Any replica can so carry on from any other.
//!
//! The first activity claims, on whichever replica is free, and names hosts. Then each of those has one of its own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::delegate::{REAPER_HOSTS, REAPER_PICKUP, REAPER_STEP};

use crate::api::{self, Command, Event, Payloads, named};

const CLAIM_ACTIVITY_ID: &str = "claim";

/// What an activity gives, and a whole sweep.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SweepReport {
    pub(crate) removed: u64,
    pub(crate) failed: u64,
    /// From the claim: the hosts to visit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) hosts: Vec<String>,
    /// The hosts that did not do their part, and why.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) unfinished: BTreeMap<String, String>,
}

impl SweepReport {
    pub(crate) fn encode(&self) -> Option<Payloads> {
        let metadata = [("encoding".into(), b"json/plain".into())].into();
        Some(Payloads { payloads: vec![api::Payload { metadata, data: serde_json::to_vec(self).ok()? }] })
    }

    pub(crate) fn decode(result: Option<Payloads>) -> Option<Self> {
        serde_json::from_slice(&result?.payloads.first()?.data).ok()
    }
}

/// What a history has said so far.
#[derive(Default)]
pub(crate) struct SweepState {
    scheduled: usize,
    /// The activities that have not ended, by the event that scheduled each.
    running: BTreeMap<i64, String>,
    report: SweepReport,
}

/// The task queue that only `host` polls.
pub(crate) fn host_queue(queue: &str, host: &str) -> String {
    format!("{queue}@{host}")
}

impl SweepState {
    pub(crate) fn apply_event(&mut self, event: Event) {
        if let Some(scheduled) = event.scheduled {
            self.scheduled += 1;
            self.running.insert(event.id, scheduled.activity_id);
        } else if let Some(done) = event.completed {
            self.finish_activity(
                done.scheduled_event,
                SweepReport::decode(done.result).ok_or_else(|| "an unreadable result".into()),
            );
        } else if let Some(ended) = event.failed.or(event.timed_out) {
            self.finish_activity(ended.scheduled_event, Err(ended.failure.unwrap_or_default().message));
        }
    }

    fn finish_activity(&mut self, scheduled_event: i64, outcome: Result<SweepReport, String>) {
        let Some(activity) = self.running.remove(&scheduled_event) else { return };
        match outcome {
            Ok(part) => {
                self.report.removed = self.report.removed.saturating_add(part.removed);
                self.report.failed = self.report.failed.saturating_add(part.failed);
                if activity == CLAIM_ACTIVITY_ID {
                    self.report.hosts = part.hosts;
                }
            }
            Err(cause) => drop(self.report.unfinished.insert(activity, cause)),
        }
    }

    pub(crate) fn next_commands(mut self, queue: &str, limits: &Limits) -> Vec<Command> {
        let activity = |id: &str, kind: &str, queue: &str| Command {
            kind: api::SCHEDULE_ACTIVITY,
            schedule_activity: Some(api::ScheduleActivity {
                id: id.into(),
                kind: named(kind),
                task_queue: named(queue),
                schedule_to_start: limits.time(REAPER_PICKUP).try_into().ok(),
                start_to_close: limits.time(REAPER_STEP).try_into().ok(),
                // The next sweep is the retry.
                retry: Some(api::RetryPolicy { maximum_attempts: 1 }),
            }),
            ..Command::default()
        };
        let hosts = std::mem::take(&mut self.report.hosts);
        if self.scheduled == 0 {
            vec![activity(CLAIM_ACTIVITY_ID, "weir-claim", queue)]
        } else if !self.running.is_empty() {
            Vec::new()
        } else if let Some(message) = self.report.unfinished.remove(CLAIM_ACTIVITY_ID) {
            let fail = Some(api::FailWorkflow { failure: Some(api::Failure { message }) });
            vec![Command { kind: api::FAIL_WORKFLOW, fail, ..Command::default() }]
        } else if self.scheduled == 1 && !hosts.is_empty() {
            let visited = hosts.iter().take(limits.size(REAPER_HOSTS));
            visited.map(|host| activity(host, "weir-reap", &host_queue(queue, host))).collect()
        } else {
            let complete = Some(api::CompleteWorkflow { result: self.report.encode() });
            vec![Command { kind: api::COMPLETE_WORKFLOW, complete, ..Command::default() }]
        }
    }
}

/// The hosts of one sweep: first those with claims, then those that may have orphans. Each part is drawn afresh, so
/// that hosts which are gone for good cannot keep the others out.
pub(crate) fn choose_hosts(mut claimed: Vec<String>, mut polling: Vec<String>, limits: &Limits) -> Vec<String> {
    polling.sort();
    polling.dedup();
    polling.retain(|host| !claimed.contains(host));
    fastrand::shuffle(&mut claimed);
    fastrand::shuffle(&mut polling);
    claimed.append(&mut polling);
    if limits.check(REAPER_HOSTS, claimed.len()).is_err() {
        claimed.truncate(limits.size(REAPER_HOSTS));
    }
    claimed
}
