//! This module sends a supervisor's status reports to the gateway: one after each change, and
//! otherwise one for each heartbeat.
//!
//! Every report carries the whole current state, plus the *outcomes* (the results of attempts to
//! load a policy revision) that the gateway has not acknowledged. The oldest outcomes can therefore
//! be dropped during an outage without making the state wrong.

#[cfg(test)]
mod tests;

use std::sync::Mutex;

use futures_util::FutureExt;
use tokio::sync::{Notify, SetOnce};
use tokio::time::sleep;
use weir_limits::gateway::{STATUS_BACKOFF, STATUS_OUTBOX, TEXT_BYTES};
use weir_limits::{Limits, lock};

use super::backoff::Backoff;
use crate::client::CallError;
use crate::clock::{HEARTBEAT_INTERVAL, now_millis};
use crate::proto::{Outcome, Report, RevisionId, State};
use crate::text::truncate;

/// The error text of an outcome whose revision loaded.
const NO_ERROR: &str = "";

/// The status that is waiting to be reported.
pub(super) struct StatusOutbox {
    limits: Limits,
    /// The report as it would be sent now.
    report: Mutex<Report>,
    changed: Notify,
}

/// Returns a random id for one run of a supervisor. Sequence numbers start again in each run.
pub(super) fn new_run_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

impl StatusOutbox {
    /// Creates the outbox of a sandbox that is running.
    pub(super) fn new(limits: &Limits) -> Self {
        let report = Report {
            run: new_run_id(),
            state: State::Running.into(),
            ..Report::default()
        };
        Self {
            limits: limits.clone(),
            report: Mutex::new(report),
            changed: Notify::new(),
        }
    }

    pub(super) fn set_state(&self, state: State) {
        lock(&self.report).set_state(state);
        self.changed.notify_one();
    }

    /// Records that `revision` is now in force.
    pub(super) fn record_loaded(&self, revision: RevisionId) {
        let mut report = lock(&self.report);
        report.in_force = Some(revision);
        self.push_outcome(&mut report, revision, NO_ERROR);
    }

    /// Records that `revision` failed to load.
    pub(super) fn record_failure(&self, revision: RevisionId, reason: &str) {
        // An empty error would mean success.
        let error = if reason.is_empty() {
            "it did not load"
        } else {
            truncate(reason, self.limits.size(TEXT_BYTES))
        };
        self.push_outcome(&mut lock(&self.report), revision, error);
    }

    /// Appends an outcome to the report, and drops the oldest one if the outbox is full.
    fn push_outcome(&self, report: &mut Report, revision: RevisionId, error: &str) {
        if self
            .limits
            .check(STATUS_OUTBOX, report.outcomes.len() + 1)
            .is_err()
        {
            report.outcomes.remove(0);
        }
        report.sequence += 1;
        let outcome = Outcome {
            sequence: report.sequence,
            revision: Some(revision),
            error: error.into(),
            time: now_millis(),
        };
        report.outcomes.push(outcome);
        self.limits.level(STATUS_OUTBOX, report.outcomes.len());
        self.changed.notify_one();
    }

    /// Sends one report at a time until `closing` is set, and then sends one more.
    ///
    /// Returns whether that last report arrived. It returns `false` early if the token is revoked.
    pub(super) async fn deliver(
        &self,
        send: impl AsyncFn(Report) -> Result<(), CallError>,
        closing: &SetOnce<()>,
    ) -> bool {
        let mut backoff = Backoff::new(&self.limits, STATUS_BACKOFF);
        loop {
            let is_closing = closing.initialized();
            let report = self.next_report();
            let sequence = report.sequence;
            let result = send(report).await;
            if is_closing {
                return result.is_ok();
            }

            let must_retry = match result {
                Ok(()) => false,
                Err(error) if error.is_revoked() => return false,
                Err(error) => {
                    tracing::debug!(code = ?error.code(), "cannot send a status report");
                    error.is_transient()
                }
            };
            let delay = if must_retry {
                backoff.next_delay()
            } else {
                // The gateway has either stored these outcomes or will never accept them.
                self.remove_outcomes_through(sequence);
                backoff.reset();
                HEARTBEAT_INTERVAL
            };

            tokio::select! {
                () = sleep(delay) => {}
                () = self.changed.notified(), if !must_retry => {}
                _ = closing.wait() => {}
            }
        }
    }

    /// Returns the current report with a new sequence number.
    fn next_report(&self) -> Report {
        // This report covers every change so far, so any pending notification is consumed.
        let _ = self.changed.notified().now_or_never();
        let mut report = lock(&self.report);
        report.sequence += 1;
        report.clone()
    }

    fn remove_outcomes_through(&self, sequence: u64) {
        let mut report = lock(&self.report);
        report
            .outcomes
            .retain(|outcome| outcome.sequence > sequence);
        self.limits.level(STATUS_OUTBOX, report.outcomes.len());
    }
}
