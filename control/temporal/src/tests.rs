//! What needs no server. tests/clients/test_temporal.py has the rest.

use std::cell::RefCell;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::Instant;
use tonic::Status;
use weir_limits::Limits;

use crate::api::{self, Command, Event};
use crate::client::TemporalClient;
use crate::sweep::{SweepReport, SweepState, choose_hosts};
use crate::{ReaperWorker, TemporalServer};

fn server(address: &str, key: Option<&str>) -> Result<TemporalServer, &'static str> {
    TemporalServer::new(address, "default", key, || unreachable!("no test here uses TLS"))
}

fn scheduled(id: i64, activity: &str) -> Event {
    Event { id, scheduled: Some(api::Scheduled { activity_id: activity.into() }), ..Event::default() }
}

fn completed(scheduled_event: i64, removed: u64, hosts: &[&str]) -> Event {
    let result =
        SweepReport { removed, hosts: hosts.iter().map(|host| (*host).into()).collect(), ..SweepReport::default() }
            .encode();
    Event { completed: Some(api::Completed { result, scheduled_event }), ..Event::default() }
}

fn timed_out(scheduled_event: i64) -> Event {
    let failure = Some(api::Failure { message: "late".into() });
    Event { timed_out: Some(api::Unfinished { failure, scheduled_event }), ..Event::default() }
}

fn next_commands(history: &[Event]) -> Vec<Command> {
    let mut sweep = SweepState::default();
    history.iter().for_each(|event| sweep.apply_event(event.clone()));
    sweep.next_commands("q", &Limits::default())
}

fn queues(history: &[Event]) -> Vec<String> {
    next_commands(history)
        .into_iter()
        .map(|command| command.schedule_activity.unwrap().task_queue.unwrap().name)
        .collect()
}

#[test]
fn a_sweep_claims_then_visits_each_host_and_outlives_one_that_is_gone() {
    let history = [
        scheduled(5, "claim"),
        completed(5, 1, &["a", "b"]),
        scheduled(11, "a"),
        scheduled(12, "b"),
        timed_out(11),
        completed(12, 2, &[]),
    ];
    let at_each_event: Vec<_> = (0..6).map(|known| queues(&history[..known]).join(" ")).collect();
    assert_eq!(at_each_event, ["q", "", "q@a q@b", "", "", ""]);
    let report = SweepReport::decode(next_commands(&history).remove(0).complete.unwrap().result);
    assert_eq!(
        report,
        Some(SweepReport { removed: 3, unfinished: [("a".into(), "late".into())].into(), ..SweepReport::default() })
    );
}

#[test]
fn a_sweep_whose_claim_fails_ends_as_failed() {
    let failed = next_commands(&[scheduled(5, "claim"), timed_out(5)]).remove(0);
    assert_eq!((failed.kind, failed.fail.unwrap().failure.unwrap().message), (api::FAIL_WORKFLOW, "late".into()));
}

#[test]
fn hosts_with_claims_come_first_in_a_bounded_sweep() {
    let (limits, hosts) =
        (Limits::default(), |range: std::ops::Range<u32>| range.map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!(choose_hosts(hosts(0..2), [hosts(0..500), hosts(0..9)].concat(), &limits).len(), 500);
    let chosen = choose_hosts(hosts(500..501), hosts(0..500), &limits);
    assert_eq!((chosen.len(), &*chosen[0]), (500, "500"));
}

#[test]
fn an_address_is_a_bare_url_and_a_key_needs_tls() {
    assert!(server("http://127.0.0.1:7233", None).is_ok() && server("http://[::1]/", None).is_ok());
    for address in ["", "127.0.0.1:7233", "grpc://a.test:1", "http://a.test/path", "http://me:word@a.test"] {
        assert!(server(address, None).err().unwrap().contains("http://HOST:PORT"), "{address}");
    }
    assert!(server("http://a.test", Some("key")).err().unwrap().contains("https://"));
}

#[tokio::test(start_paused = true)]
async fn a_call_to_an_unresponsive_server_times_out() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", silent.local_addr().unwrap());
    let (client, started) = (TemporalClient::new(server(&address, None).unwrap(), &Limits::default()), Instant::now());
    let status = client.call::<api::Ignored>("GetSystemInfo", api::Ignored {}).await.unwrap_err();
    assert!(status.message().contains("temporal.call") && started.elapsed().as_secs() == 70, "{status}");
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_is_retried_with_exponential_backoff() {
    let worker =
        ReaperWorker::new(server("http://a.test", None).unwrap(), "d", Default::default(), &Limits::default(), |_| {});
    let attempts = RefCell::new(Vec::new());
    let attempt = async || {
        attempts.borrow_mut().push(Instant::now());
        if attempts.borrow().len() < 9 { Err(Status::unavailable("away")) } else { Ok(()) }
    };
    worker.retry("call", attempt).await;
    for (pair, max_delay) in attempts.borrow().windows(2).zip([1, 2, 4, 8, 16, 30, 30, 30].map(Duration::from_secs)) {
        assert!((max_delay / 2..=max_delay + Duration::from_millis(1)).contains(&(pair[1] - pair[0])));
    }
}
