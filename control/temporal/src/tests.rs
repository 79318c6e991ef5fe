//! These tests cover the workflow's logic, the settings and the client's failure handling.
//! `tests/clients/test_temporal.py` runs the worker against a real Temporal server.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::Instant;
use tonic::{Code, Status};
use weir_delegate::ReaperConfig;
use weir_limits::Limits;
use weir_limits::delegate::TEMPORAL_CALL;

use crate::api::{self, Command, HistoryEvent, Ignored};
use crate::client::TemporalClient;
use crate::sweep::{SweepReport, SweepState, choose_hosts};
use crate::{ReaperWorker, ServerConfigError, TemporalServer};

fn server(address: &str, api_key: Option<&str>) -> Result<TemporalServer, ServerConfigError> {
    TemporalServer::new(address, "default", api_key, || {
        unreachable!("no test here uses TLS")
    })
}

fn client_of(listener: &TcpListener, limits: &Limits) -> TemporalClient {
    let address = format!("http://{}", listener.local_addr().unwrap());
    TemporalClient::new(server(&address, None).unwrap(), limits)
}

fn scheduled(event_id: i64, activity_id: &str) -> HistoryEvent {
    let activity_scheduled = Some(api::ActivityScheduled {
        activity_id: activity_id.into(),
    });
    HistoryEvent {
        event_id,
        activity_scheduled,
        ..HistoryEvent::default()
    }
}

fn completed(scheduled_event_id: i64, removed: u64, hosts: &[&str]) -> HistoryEvent {
    let hosts = hosts.iter().map(|&host| host.into()).collect();
    let result = SweepReport {
        removed,
        hosts,
        ..SweepReport::default()
    }
    .encode();
    HistoryEvent {
        activity_completed: Some(api::ActivityCompleted {
            result,
            scheduled_event_id,
        }),
        ..Default::default()
    }
}

fn timed_out(scheduled_event_id: i64) -> HistoryEvent {
    let failure = Some(api::Failure {
        message: "late".into(),
        ..Default::default()
    });
    HistoryEvent {
        activity_timed_out: Some(api::ActivityFailed {
            failure,
            scheduled_event_id,
        }),
        ..Default::default()
    }
}

/// Replays `history` for a sweep whose shared task queue is `q`.
fn next_commands(history: &[HistoryEvent]) -> Vec<Command> {
    let mut sweep = SweepState::default();
    for event in history {
        sweep.apply_event(event.clone());
    }
    sweep.next_commands("q", &Limits::default())
}

/// Returns the task queues on which the sweep schedules activities after `history`.
fn next_queues(history: &[HistoryEvent]) -> Vec<String> {
    let activities = next_commands(history)
        .into_iter()
        .map(|command| command.schedule_activity.unwrap());
    activities
        .map(|activity| activity.task_queue.unwrap().name)
        .collect()
}

#[test]
fn a_sweep_claims_then_visits_each_host_and_outlives_one_that_is_gone() {
    // The numbers 5, 11 and 12 are event ids. The claim removes one conversation, and host `b`
    // removes two.
    let history = [
        scheduled(5, "claim"),
        completed(5, 1, &["a", "b"]),
        scheduled(11, "a"),
        scheduled(12, "b"),
        timed_out(11),
        completed(12, 2, &[]),
    ];
    let queues_before_each_event: Vec<_> = (0..6)
        .map(|length| next_queues(&history[..length]).join(" "))
        .collect();
    // A sweep first schedules the claim on the shared queue. The claim returns the hosts to visit,
    // each of which has a queue `q@HOST`. Nothing is scheduled while an activity is running.
    assert_eq!(queues_before_each_event, ["q", "", "q@a q@b", "", "", ""]);

    let completion = next_commands(&history).remove(0).complete_workflow.unwrap();
    let expected = SweepReport {
        removed: 3,
        unfinished: [("a".into(), "late".into())].into(),
        ..Default::default()
    };
    assert_eq!(SweepReport::decode(completion.result), Some(expected));
}

#[test]
fn a_sweep_whose_claim_fails_ends_as_failed() {
    let command = next_commands(&[scheduled(5, "claim"), timed_out(5)]).remove(0);
    assert_eq!(
        command.command_type,
        api::COMMAND_TYPE_FAIL_WORKFLOW_EXECUTION
    );
    assert_eq!(
        command.fail_workflow.unwrap().failure.unwrap().message,
        "late"
    );
}

#[test]
fn hosts_with_claims_come_first_in_a_bounded_sweep() {
    let limits = Limits::default();
    // A sweep visits at most 500 hosts by default.
    let hosts = |ids: Range<u32>| ids.map(|id| id.to_string()).collect::<Vec<_>>();
    // The arguments are the hosts with claims and the hosts that are polling. A host that appears
    // more than once is chosen only once.
    let polling_with_duplicates = [hosts(0..500), hosts(0..9)].concat();
    assert_eq!(
        choose_hosts(hosts(0..2), polling_with_duplicates, &limits).len(),
        500
    );

    let chosen = choose_hosts(hosts(500..501), hosts(0..500), &limits);
    assert_eq!(chosen.len(), 500);
    assert_eq!(chosen[0], "500");
}

#[test]
fn an_address_is_a_bare_url_and_a_key_needs_tls() {
    assert!(server("http://127.0.0.1:7233", None).is_ok());
    assert!(server("http://[::1]/", None).is_ok());
    for address in [
        "",
        "127.0.0.1:7233",
        "grpc://a.test:1",
        "http://a.test/path",
        "http://me:word@a.test",
    ] {
        assert_eq!(
            server(address, None).err(),
            Some(ServerConfigError::Address),
            "{address}"
        );
    }
    assert_eq!(
        server("http://a.test", Some("key")).err(),
        Some(ServerConfigError::ApiKeyWithoutTls)
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_to_an_unresponsive_server_times_out() {
    let never_accepts = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let limits = Limits::default();
    let client = client_of(&never_accepts, &limits);

    let started = Instant::now();
    let status = client
        .call::<Ignored>("GetSystemInfo", Ignored {})
        .await
        .unwrap_err();
    assert!(status.message().contains("temporal.call"), "{status}");
    assert_eq!(
        started.elapsed().as_secs(),
        limits.time(TEMPORAL_CALL).as_secs()
    );
    assert_eq!(limits.reading(TEMPORAL_CALL).hits, 1);
}

#[tokio::test]
async fn a_refused_connection_is_reported_as_unavailable() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = client_of(&listener, &Limits::default());
    drop(listener);

    let status = client
        .call::<Ignored>("GetSystemInfo", Ignored {})
        .await
        .unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert!(
        status
            .message()
            .starts_with("cannot reach Temporal at http://127.0.0.1:"),
        "{status}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_is_retried_with_exponential_backoff() {
    let server = server("http://a.test", None).unwrap();
    let worker = ReaperWorker::new(
        server,
        "d",
        ReaperConfig::default(),
        &Limits::default(),
        |_| {},
    );
    let attempts = RefCell::new(Vec::new());
    let fail_eight_times = async || {
        attempts.borrow_mut().push(Instant::now());
        if attempts.borrow().len() <= 8 {
            Err(Status::unavailable("away"))
        } else {
            Ok(())
        }
    };
    worker.retry("call", fail_eight_times).await;
    assert_eq!(attempts.borrow().len(), 9);

    // The delay doubles up to 30 s, and jitter shortens each by up to half. The timer may round up
    // by a millisecond.
    let max_delays = [1, 2, 4, 8, 16, 30, 30, 30].map(Duration::from_secs);
    for (pair, max_delay) in attempts.borrow().windows(2).zip(max_delays) {
        let delay = pair[1] - pair[0];
        assert!((max_delay / 2..=max_delay + Duration::from_millis(1)).contains(&delay));
    }
}
