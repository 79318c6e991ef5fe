//! What needs no server. tests/clients/test_temporal.py has the rest.

use std::cell::RefCell;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::Instant;
use tonic::Status;
use weir_limits::Limits;

use crate::api::{self, Command, Event};
use crate::client::Client;
use crate::sweep::{Report, Sweep, choose};
use crate::{Server, Worker};

fn server(address: &str, key: Option<&str>) -> Result<Server, &'static str> {
    Server::new(address, "default", key, || unreachable!("no test here uses TLS"))
}

fn scheduled(id: i64, activity: &str) -> Event {
    Event { id, scheduled: Some(api::Scheduled { activity_id: activity.into() }), ..Event::default() }
}

fn completed(scheduled_event: i64, removed: u64, hosts: &[&str]) -> Event {
    let result =
        Report { removed, hosts: hosts.iter().map(|host| (*host).into()).collect(), ..Report::default() }.encode();
    Event { completed: Some(api::Completed { result, scheduled_event }), ..Event::default() }
}

fn timed_out(scheduled_event: i64) -> Event {
    let failure = Some(api::Failure { message: "late".into() });
    Event { timed_out: Some(api::Unfinished { failure, scheduled_event }), ..Event::default() }
}

fn next(history: &[Event]) -> Vec<Command> {
    let mut sweep = Sweep::default();
    history.iter().for_each(|event| sweep.read(event.clone()));
    sweep.next("q", &Limits::default())
}

fn queues(history: &[Event]) -> Vec<String> {
    next(history).into_iter().map(|command| command.schedule_activity.unwrap().task_queue.unwrap().name).collect()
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
    let report = Report::decode(next(&history).remove(0).complete.unwrap().result);
    assert_eq!(
        report,
        Some(Report { removed: 3, unfinished: [("a".into(), "late".into())].into(), ..Report::default() })
    );
}

#[test]
fn a_sweep_whose_claim_fails_ends_as_failed() {
    let failed = next(&[scheduled(5, "claim"), timed_out(5)]).remove(0);
    assert_eq!((failed.kind, failed.fail.unwrap().failure.unwrap().message), (api::FAIL_WORKFLOW, "late".into()));
}

#[test]
fn hosts_with_claims_come_first_in_a_bounded_sweep() {
    let (limits, hosts) =
        (Limits::default(), |range: std::ops::Range<u32>| range.map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!(choose(hosts(0..2), [hosts(0..500), hosts(0..9)].concat(), &limits).len(), 500);
    let chosen = choose(hosts(500..501), hosts(0..500), &limits);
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
async fn a_silent_temporal_is_given_up() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", silent.local_addr().unwrap());
    let (client, began) = (Client::new(server(&address, None).unwrap(), &Limits::default()), Instant::now());
    let status = client.call::<api::Ignored>("GetSystemInfo", api::Ignored {}).await.unwrap_err();
    assert!(status.message().contains("temporal.call") && began.elapsed().as_secs() == 70, "{status}");
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_is_tried_again_ever_more_slowly() {
    let worker =
        Worker::new(server("http://a.test", None).unwrap(), "d", Default::default(), &Limits::default(), |_| {});
    let tries = RefCell::new(Vec::new());
    let attempt = async || {
        tries.borrow_mut().push(Instant::now());
        if tries.borrow().len() < 9 { Err(Status::unavailable("away")) } else { Ok(()) }
    };
    worker.persist("call", attempt).await;
    for (pair, most) in tries.borrow().windows(2).zip([1, 2, 4, 8, 16, 30, 30, 30].map(Duration::from_secs)) {
        assert!((most / 2..=most + Duration::from_millis(1)).contains(&(pair[1] - pair[0])));
    }
}
