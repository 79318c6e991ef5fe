//! These tests check the status outbox's bound, retries and heartbeat on a paused clock.

use std::cell::RefCell;
use std::time::Duration;

use tokio::time::Instant;
use tonic::{Code, Status};

use super::*;

struct SentReport {
    second: u64,
    report: Report,
}

fn workspace_revision(version: u64) -> RevisionId {
    RevisionId {
        own: false,
        version,
    }
}

fn outcome_versions(report: &Report) -> Vec<u64> {
    report
        .outcomes
        .iter()
        .map(|outcome| outcome.revision.unwrap().version)
        .collect()
}

/// Delivers `outbox` to a mock gateway while `scenario` runs, and returns every report that was
/// sent. `code_at` gives the gateway's status code for each second.
async fn deliver_during(
    outbox: &StatusOutbox,
    code_at: fn(u64) -> Code,
    scenario: impl Future,
) -> Vec<SentReport> {
    let started = Instant::now();
    let sent = RefCell::new(Vec::new());
    let closing = SetOnce::new();
    let send = async |report| {
        let second = started.elapsed().as_secs();
        sent.borrow_mut().push(SentReport { second, report });
        match code_at(second) {
            Code::Ok => Ok(()),
            code => Err(Status::new(code, "").into()),
        }
    };
    tokio::select! {
        biased;
        _ = outbox.deliver(send, &closing) => {}
        _ = scenario => {}
    }
    sent.into_inner()
}

#[tokio::test(start_paused = true)]
async fn the_outbox_keeps_the_newest_in_order_through_an_outage() {
    let limits = Limits::default();
    let outbox = StatusOutbox::new(&limits);
    let scenario = async {
        for version in 1..=1000 {
            if version <= 900 {
                outbox.record_loaded(workspace_revision(version));
            } else {
                outbox.record_failure(workspace_revision(version), &"é".repeat(2000));
            }
            sleep(Duration::from_millis(100)).await;
        }
        sleep(Duration::from_secs(60)).await;
    };
    let down_for_two_minutes = |second| {
        if second < 120 {
            Code::Unavailable
        } else {
            Code::Ok
        }
    };
    let sent = deliver_during(&outbox, down_for_two_minutes, scenario).await;

    // The delay between retries doubles up to 32 s. The ninth report gets through, and a heartbeat
    // follows 30 s later.
    let seconds: Vec<_> = sent.iter().map(|sent| sent.second).collect();
    assert_eq!(seconds, [0, 1, 3, 7, 15, 31, 63, 95, 127, 157]);

    // The outbox has kept the newest 64 outcomes, with each error cut to 1,024 bytes.
    let first_delivered = &sent[8].report;
    assert_eq!(
        outcome_versions(first_delivered),
        Vec::from_iter(937..=1000)
    );
    // Every revision after 900 failed to load, so 900 stays in force.
    assert_eq!(first_delivered.in_force, Some(workspace_revision(900)));
    assert_eq!(first_delivered.outcomes[63].error.len(), 1024);

    let heartbeat = &sent[9].report;
    assert_eq!(heartbeat.in_force, Some(workspace_revision(900)));
    assert!(heartbeat.outcomes.is_empty());

    assert_eq!(limits.reading(STATUS_OUTBOX).peak, 64);
    // Each outcome that was evicted counts as one hit of the limit.
    assert_eq!(limits.reading(STATUS_OUTBOX).hits, 1000 - 64);
}

#[tokio::test(start_paused = true)]
async fn a_rejected_report_is_dropped_and_a_revoked_token_ends_reporting() {
    let outbox = StatusOutbox::new(&Limits::default());
    outbox.record_loaded(workspace_revision(1));
    // `InvalidArgument` rejects a report for good, and `Unauthenticated` means that the token has
    // been revoked.
    let code_at = |second| {
        if second == 0 {
            Code::InvalidArgument
        } else {
            Code::Unauthenticated
        }
    };
    let sent = deliver_during(&outbox, code_at, std::future::pending::<()>()).await;

    // The heartbeat at 30 s no longer carries the rejected outcome, and nothing is sent after it.
    let seconds_and_versions: Vec<_> = sent
        .iter()
        .map(|sent| (sent.second, outcome_versions(&sent.report)))
        .collect();
    assert_eq!(seconds_and_versions, [(0, vec![1]), (30, vec![])]);
}
