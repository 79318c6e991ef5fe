//! The budgets under saturation.

use std::time::Duration;

use tokio::time::sleep;
use weir_proto::middleware::{WebSocketPreflightDecision, WebSocketSessionEndReason as Reason};

use super::guard::{Act, Guard, Outcome, in_session};
use super::{Bench, CLOSED, HOST, MIB, OPEN, allow, head, replace, serve};
use crate::tests::rig::{Peer, settle, timed};
use crate::tests::websocket::{TEXT, closed, frame, open, upgrade};

const WORK: &str = "middleware.concurrent_work";

/// A client that has sent a head, and waits to be asked for its four bytes.
async fn expecting(bench: &Bench) -> Peer {
    let mut client = bench.rig.connect(HOST).await;
    client.send(head(HOST, "Expect: 100-continue\r\n", 4)).await;
    settle().await;
    client
}

#[tokio::test(start_paused = true)]
async fn old_and_new_registries_share_32_units_of_work() {
    for mode in [CLOSED, OPEN] {
        let mut bench = Bench::with(&[mode], "timeout = '30s'", &[]).await;
        let (old, new, mut clients) = (bench.guards[0].clone(), Guard::default(), Vec::new());
        let calls = || [&old, &new].map(|guard| guard.script().requests.len());
        [&old, &new].iter().for_each(|guard| guard.script().delay = Duration::from_secs(10));
        for n in 0..32 + 64 {
            if n == 20 {
                sleep(Duration::from_secs(5)).await;
                bench.guards = vec![new.clone()];
                assert_eq!(bench.register("timeout = '30s'").await, []);
            }
            clients.push(bench.start(HOST, "", "sent").await);
            settle().await;
        }
        assert_eq!((calls(), bench.in_use(WORK), bench.in_use("middleware.waiters")), ([20, 12], 32, 64));
        let (status, json) = expecting(&bench).await.refusal().await;
        assert_eq!((status, &json["error"]), (503, &"middleware_failed".into()));

        for _ in 0..20 {
            serve(bench.rig.origin().await).await;
        }
        settle().await;
        assert_eq!(calls(), [20, 32], "each place that the old work leaves goes to the new");
        for _ in 20..clients.len() {
            serve(bench.rig.origin().await).await;
        }
        for client in clients {
            assert!(client.await.unwrap().starts_with("HTTP/1.1 204"));
        }
        assert_eq!((calls(), bench.rig.reading(WORK).peak), ([20, 76], 32));
        assert!(bench.end().await.contains("middleware_failed: admission_exhausted"));
    }
}

#[tokio::test(start_paused = true)]
async fn requests_messages_and_preflights_wait_in_one_line() {
    let figures = [(WORK, "1"), ("middleware.waiters", "3"), ("middleware.admission_wait", "20s")];
    let mut bench = Bench::with(&[OPEN], "", &figures).await;
    let (mut waiting, mut shed) = (bench.socket().await, bench.socket().await);
    let mut holder = expecting(&bench).await;
    assert!(holder.head().await.starts_with("HTTP/1.1 100 "));

    let (mut request, mut preflight) = (expecting(&bench).await, bench.rig.connect(HOST).await);
    preflight.send(upgrade(HOST, "")).await;
    waiting.0.send(frame(TEXT, "sent")).await;
    sleep(Duration::from_millis(1)).await;
    assert_eq!(bench.in_use("middleware.waiters"), 3);
    shed.0.send(frame(TEXT, "sent")).await;
    assert_eq!(timed(closed(&mut shed, 1013)).await.1, 0);
    assert_eq!(bench.no_socket("").await.0, 503);

    let late = (503, WORK.to_owned());
    assert_eq!(timed(request.refused_by()).await, (late.clone(), 19));
    assert_eq!(preflight.refused_by().await, late);
    closed(&mut waiting, 1013).await;
    drop(holder);
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn a_chain_has_30_seconds_from_its_admission() {
    let mut bench = Bench::with(&[OPEN, OPEN, CLOSED], "timeout = '30s'", &[(WORK, "1")]).await;
    bench.guards.iter().for_each(|guard| guard.script().delay = Duration::from_millis(9999));
    for client in [bench.start(HOST, "", "sent").await, bench.start(HOST, "", "sent").await] {
        assert!(matches!(timed(bench.finish(client)).await, (Ok(_), 29)));
    }
    bench.guards[1].script().act = Act::Silence;
    let (fate, seconds) = timed(bench.post("sent")).await;
    let json = fate.unwrap_err().1;
    assert_eq!((seconds, &json["middleware"], &json["limit"]), (30, &"s2".into(), &"middleware.chain_timeout".into()));
    assert_eq!(bench.guards[2].script().requests.len(), 2, "a stage is not called once the time is spent");

    bench.guards.iter().for_each(|guard| guard.script().delay = Duration::ZERO);
    let mut socket = bench.socket().await;
    socket.0.send(frame(TEXT, "sent")).await;
    assert_eq!(timed(closed(&mut socket, 1008)).await.1, 30);
    assert!(bench.end().await.contains("middleware_chain_timeout"));
}

#[tokio::test(start_paused = true)]
async fn sessions_are_admitted_without_waiting() {
    let skip = Act::Send(vec![Outcome::PreflightDecision(WebSocketPreflightDecision { action: 2, ..<_>::default() })]);
    for mode in [CLOSED, OPEN] {
        let (mut bench, mut sockets) = (Bench::new(&[OPEN, mode]).await, Vec::new());
        bench.guards.iter().for_each(|guard| guard.script().preflight = skip.clone());
        sockets.push(bench.socket().await);
        settle().await;
        assert_eq!((bench.in_use("middleware.sessions"), bench.guards[0].endings()), (0, vec![Reason::StageSkipped]));

        bench.guards.iter().for_each(|guard| guard.script().preflight = Act::Answer(allow()));
        for _ in 0..32 {
            sockets.push(bench.socket().await);
        }
        assert_eq!(bench.register("").await, []);
        settle().await;
        let events = bench.guards[0].script().events.len();
        match mode {
            OPEN => assert_eq!(timed(bench.socket()).await.1, 0),
            _ => assert!(
                matches!(timed(bench.no_socket("")).await, ((403, json), 0) if json["limit"] == "middleware.sessions")
            ),
        }
        assert_eq!((bench.in_use("middleware.sessions"), bench.guards[0].script().events.len()), (32, events));

        let (client, origin) = &mut sockets[32];
        bench.guards[0].script().act = Act::Error;
        bench.guards[1].answers(replace("new"));
        client.send(frame(TEXT, "sent")).await;
        origin.expect(frame(TEXT, "new")).await;
        assert_eq!(bench.in_use("middleware.sessions"), 32, "one of its stages is left");
        sockets.pop();
        settle().await;
        assert_eq!(bench.in_use("middleware.sessions"), 31);
        drop(sockets);
        assert!(bench.end().await.contains("session_capacity_exhausted"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lack_of_memory_is_not_a_stage_failure() {
    let figures = [("memory.middleware_bodies", "4MiB"), ("memory.scratch", "4MiB"), ("memory.body_wait", "5s")];
    let mut bench = Bench::with(&[OPEN], "", &figures).await;
    let holder = expecting(&bench).await;
    assert_eq!(timed(bench.arrives("sent")).await, (Err(503), 5));
    drop(holder);

    let scratch = bench.rig.supervisor.0.pools.scratch(4 * MIB).await.unwrap();
    assert_eq!(timed(bench.arrives("sent")).await, (Err(503), 5));
    bench.guards[0].answers(replace("new"));
    let client = bench.start(HOST, "", "sent").await;
    sleep(Duration::from_secs(4)).await;
    drop(scratch);
    assert_eq!(bench.finish(client).await.unwrap().1, "new");
    assert!(!bench.end().await.contains("Detection Finding"));

    // Nor is it one when the chain's time runs out first.
    let mut bench = Bench::with(&[OPEN], "", &[("middleware.chain_timeout", "3s")]).await;
    let mut socket = bench.socket().await;
    let _scratch = bench.rig.supervisor.0.pools.scratch(32 * MIB).await.unwrap();
    assert_eq!(timed(bench.arrives("sent")).await, (Err(503), 3));
    socket.0.send(frame(TEXT, "sent")).await;
    closed(&mut socket, 1013).await;
    assert_eq!(bench.no_socket("").await.0, 503);
}

#[tokio::test(start_paused = true)]
async fn a_service_cannot_keep_ended_streams() {
    let (mut bench, mut sockets) = (Bench::new(&[CLOSED; 5]).await, Vec::new());
    bench.guards.iter().for_each(|guard| guard.script().lingers = true);
    for _ in 0..13 {
        sockets.push(bench.socket().await);
    }
    drop(sockets);
    sleep(Duration::from_millis(999)).await;
    let closing = bench.rig.reading("middleware.closing_streams");
    assert_eq!((closing.in_use, closing.hits, bench.in_use("middleware.sessions")), (64, 1, 0));
    sleep(Duration::from_millis(2)).await;
    assert_eq!(bench.in_use("middleware.closing_streams"), 0);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_nobody_reads_holds_up_no_other() {
    let (mut bench, mut sockets) = (Bench::new(&[CLOSED]).await, Vec::new());
    let unasked = in_session(replace(&"x".repeat(100_000)), Some(7));
    bench.guards[0].script().preflight = Act::Send(vec![in_session(allow(), None), unasked.clone(), unasked]);
    for _ in 0..32 {
        sockets.push(bench.socket().await);
    }
    bench.guards[0].answers(replace(&"y".repeat(MIB)));
    assert_eq!(bench.arrives("sent").await.map(|body| body.len()), Ok(MIB));
    assert_eq!(bench.in_use("memory.scratch"), 0);
}

#[tokio::test(start_paused = true)]
async fn a_freed_place_goes_to_another_destination_in_its_turn() {
    let (bench, mut busy) = (Bench::new(&[CLOSED]).await, Vec::new());
    for _ in 0..32 + 60 {
        busy.push(expecting(&bench).await);
    }
    let mut other = bench.rig.connect("plain.test").await;
    other.send(head("plain.test", "Expect: 100-continue\r\n", 4)).await;
    settle().await;
    busy.drain(..2);
    assert_eq!(timed(other.head()).await, ("HTTP/1.1 100 Continue\r\n\r\n".into(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_request_without_a_body_takes_no_place_for_a_built_in() {
    let mut bench = Bench::new(&[CLOSED]).await;
    bench.policy = bench.policy.replace("middleware: g0", "middleware: weir/secrets").replace("level: 2", "");
    assert_eq!(bench.register("").await, []);
    let mut uploads = Vec::new();
    for _ in 0..32 + 64 {
        uploads.push(expecting(&bench).await);
    }
    assert_eq!((bench.in_use(WORK), bench.in_use("middleware.waiters")), (32, 64));
    assert_eq!(timed(bench.rig.asked(HOST)).await.1, 0);
    assert_eq!(timed(open(&mut bench.rig, HOST)).await.1, 0);
}
