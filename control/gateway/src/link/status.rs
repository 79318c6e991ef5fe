//! The status outbox. Every report holds the whole present state, so old outcomes can be dropped without harm to it.

use std::sync::Mutex;

use tokio::sync::{Notify, SetOnce};
use tokio::time::sleep;
use tonic::Code;
use weir_limits::Limits;
use weir_limits::gateway::{STATUS_BACKOFF, STATUS_OUTBOX, TEXT_BYTES};

use super::backoff::Backoff;
use crate::proto::{Outcome, Report, RevisionId, State};
use crate::{CallError, HEARTBEAT_INTERVAL, lock, now_millis, truncate};

pub(super) struct StatusOutbox {
    limits: Limits,
    /// As it would be sent now.
    report: Mutex<Report>,
    changed: Notify,
}

impl StatusOutbox {
    pub(super) fn new(limits: &Limits) -> Self {
        let run = format!("{:016x}", fastrand::u64(..));
        let report = Report { run, state: State::Running.into(), ..Report::default() };
        Self { limits: limits.clone(), report: report.into(), changed: Notify::new() }
    }

    pub(super) fn set_state(&self, state: State) {
        lock(&self.report).set_state(state);
        self.changed.notify_one();
    }

    pub(super) fn record(&self, revision: RevisionId, outcome: Result<(), String>) {
        let mut report = lock(&self.report);
        let error = match outcome {
            Ok(()) => {
                report.in_force = Some(revision);
                String::new()
            }
            Err(reason) if reason.is_empty() => "it did not load".into(),
            Err(reason) => truncate(&reason, self.limits.size(TEXT_BYTES)).into(),
        };
        if self.limits.check(STATUS_OUTBOX, report.outcomes.len() + 1).is_err() {
            report.outcomes.remove(0);
        }
        report.sequence += 1;
        let outcome = Outcome { sequence: report.sequence, revision: Some(revision), error, time: now_millis() };
        report.outcomes.push(outcome);
        self.limits.level(STATUS_OUTBOX, report.outcomes.len());
        self.changed.notify_one();
    }

    /// Sends one report at a time. After `closing` it tries once more, and says whether that arrived.
    pub(super) async fn deliver(
        &self,
        send: impl AsyncFn(Report) -> Result<(), CallError>,
        closing: &SetOnce<()>,
    ) -> bool {
        let mut backoff = Backoff::new(&self.limits, STATUS_BACKOFF);
        loop {
            let (last, report) = (closing.initialized(), self.next_report());
            let sequence = report.sequence;
            let retry = match send(report).await {
                outcome if last => return outcome.is_ok(),
                Err(error) if error.code() == Code::Unauthenticated => return false,
                Err(error) => error.is_transient(),
                Ok(()) => false,
            };
            if !retry {
                backoff.reset();
                let mut report = lock(&self.report);
                report.outcomes.retain(|outcome| outcome.sequence > sequence);
                self.limits.level(STATUS_OUTBOX, report.outcomes.len());
            }
            tokio::select! {
                () = sleep(if retry { backoff.next_delay() } else { HEARTBEAT_INTERVAL }) => {}
                () = self.changed.notified(), if !retry => {}
                _ = closing.wait() => {}
            }
        }
    }

    fn next_report(&self) -> Report {
        // What this report holds needs no other.
        let _ = futures_util::FutureExt::now_or_never(self.changed.notified());
        let mut report = lock(&self.report);
        report.sequence += 1;
        report.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::time::Duration;

    use tokio::time::Instant;
    use tonic::Status;

    use super::*;

    fn id(version: u64) -> RevisionId {
        RevisionId { own: false, version }
    }

    fn versions(report: &Report) -> Vec<u64> {
        report.outcomes.iter().map(|outcome| outcome.revision.unwrap().version).collect()
    }

    /// Each report and the second in which it was sent, while `events` runs and `answer` answers by the second.
    async fn reports_sent(
        outbox: &StatusOutbox,
        answer: fn(u64) -> Option<Code>,
        events: impl Future,
    ) -> Vec<(u64, Report)> {
        let (started, sent, closing) = (Instant::now(), RefCell::new(Vec::new()), SetOnce::new());
        let send = async |report| {
            sent.borrow_mut().push((started.elapsed().as_secs(), report));
            answer(started.elapsed().as_secs()).map_or(Ok(()), |code| Err(Status::new(code, "").into()))
        };
        tokio::select! {
            biased;
            _ = outbox.deliver(send, &closing) => {}
            _ = events => {}
        }
        sent.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn the_outbox_keeps_the_newest_in_order_through_an_outage() {
        let limits = Limits::default();
        let outbox = StatusOutbox::new(&limits);
        let revisions = async {
            for version in 1..=1000 {
                outbox.record(id(version), if version <= 900 { Ok(()) } else { Err("é".repeat(2000)) });
                sleep(Duration::from_millis(100)).await;
            }
            sleep(Duration::from_secs(60)).await;
        };
        let sent = reports_sent(&outbox, |second| (second < 120).then_some(Code::Unavailable), revisions).await;
        assert_eq!(sent.iter().map(|(second, _)| *second).collect::<Vec<_>>(), [0, 1, 3, 7, 15, 31, 63, 95, 127, 157]);
        let [.., (_, arrived), (_, heartbeat)] = &sent[..] else { unreachable!() };
        assert_eq!(versions(arrived), Vec::from_iter(937..=1000));
        assert_eq!((arrived.in_force, arrived.outcomes[63].error.len()), (Some(id(900)), 1024));
        assert_eq!((heartbeat.in_force, heartbeat.outcomes.len()), (Some(id(900)), 0));
        assert_eq!((limits.reading(STATUS_OUTBOX).peak, limits.reading(STATUS_OUTBOX).hits), (64, 936));
    }

    #[tokio::test(start_paused = true)]
    async fn a_rejected_report_is_dropped_and_a_revoked_token_ends_reporting() {
        let outbox = StatusOutbox::new(&Limits::default());
        outbox.record(id(1), Ok(()));
        let answer = |second| Some(if second == 0 { Code::InvalidArgument } else { Code::Unauthenticated });
        let sent = reports_sent(&outbox, answer, std::future::pending::<()>()).await;
        assert_eq!(
            sent.iter().map(|(at, report)| (*at, versions(report))).collect::<Vec<_>>(),
            [(0, vec![1]), (30, vec![])]
        );
    }
}
