//! These tests saturate the middleware budgets.

use std::time::Duration;

use tokio::time::sleep;
use weir_proto::middleware::{
    WebSocketPreflightAction, WebSocketPreflightDecision, WebSocketSessionEndReason as Reason,
};

use super::harness::{
    FAIL_CLOSED, FAIL_OPEN, HOST, MIB, MiddlewareHarness, post_head, serve_one_request,
};
use super::mock_service::{Behavior, MockService, Outcome, session_result};
use super::results::{allow, replace};
use crate::tests::harness::{Peer, run_until_idle, seconds_taken, timed};
use crate::tests::websocket_peers::{
    POLICY_VIOLATION, TRY_AGAIN_LATER, WebSocketPair, upgrade_request,
};

const WORK: &str = "middleware.concurrent_work";
/// The default of `middleware.concurrent_work`.
const MAX_WORK: usize = 32;
/// The default of `middleware.waiters`.
const MAX_WAITERS: usize = 64;

/// Returns a client that has sent a head, and waits for `100 Continue` before it sends its four
/// bytes.
async fn send_expect_continue(harness: &MiddlewareHarness) -> Peer {
    let mut client = harness.proxy.connect(HOST).await;
    client
        .send(post_head(HOST, "Expect: 100-continue\r\n", 4))
        .await;
    run_until_idle().await;
    client
}

#[tokio::test(start_paused = true)]
async fn old_and_new_registries_share_32_units_of_work() {
    for mode in [FAIL_CLOSED, FAIL_OPEN] {
        let mut harness = MiddlewareHarness::with_config(&[mode], "timeout = '30s'", &[]).await;
        let old = harness.services[0].clone();
        let new = MockService::default();
        let mut clients = Vec::new();
        let calls = || [&old, &new].map(|service| service.script().requests.len());
        for service in [&old, &new] {
            service.script().delay = Duration::from_secs(10);
        }
        // A reload replaces the service after 20 requests, which leaves 12 permits for the new one.
        for n in 0..MAX_WORK + MAX_WAITERS {
            if n == 20 {
                sleep(Duration::from_secs(5)).await;
                harness.services = vec![new.clone()];
                assert_eq!(harness.register("timeout = '30s'").await, []);
            }
            clients.push(harness.start_post(HOST, "", "sent").await);
            run_until_idle().await;
        }
        assert_eq!(
            (
                calls(),
                harness.in_use(WORK),
                harness.in_use("middleware.waiters")
            ),
            ([20, 12], 32, 64)
        );
        // The queue is full, so the next request is shed, even under `fail_open`.
        let (status, json) = send_expect_continue(&harness).await.read_error().await;
        assert_eq!((status, &json["error"]), (503, &"middleware_failed".into()));

        // The old service answers first, because its calls began five seconds earlier.
        for _ in 0..20 {
            serve_one_request(harness.proxy.accept_upstream().await).await;
        }
        run_until_idle().await;
        assert_eq!(
            calls(),
            [20, 32],
            "permits of the old registry go to the new one"
        );
        for _ in 20..clients.len() {
            serve_one_request(harness.proxy.accept_upstream().await).await;
        }
        for client in clients {
            assert!(client.await.unwrap().starts_with("HTTP/1.1 204"));
        }
        assert_eq!((calls(), harness.proxy.meter(WORK).peak), ([20, 76], 32));
        assert!(
            harness
                .finish_and_read_log()
                .await
                .contains("middleware_failed: admission_exhausted")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn requests_messages_and_preflights_share_one_wait_queue() {
    let limits = [
        (WORK, "1"),
        ("middleware.waiters", "3"),
        ("middleware.admission_wait", "20s"),
    ];
    let mut harness = MiddlewareHarness::with_config(&[FAIL_OPEN], "", &limits).await;
    let mut waiting = harness.open_websocket().await;
    let mut shed = harness.open_websocket().await;
    // A request takes its permit before its body is read, so this one keeps the only permit.
    let mut holder = send_expect_continue(&harness).await;
    assert!(holder.read_head().await.starts_with("HTTP/1.1 100 "));

    let mut request = send_expect_continue(&harness).await;
    let mut preflight = harness.proxy.connect(HOST).await;
    preflight.send(upgrade_request(HOST, "")).await;
    waiting.send_from_client("sent").await;
    sleep(Duration::from_millis(1)).await;
    assert_eq!(harness.in_use("middleware.waiters"), 3);
    shed.send_from_client("sent").await;
    assert_eq!(
        seconds_taken(shed.assert_closed_with(TRY_AGAIN_LATER)).await,
        0
    );
    assert_eq!(harness.rejected_upgrade_status().await, 503);

    // The wait is 20 seconds, of which a few milliseconds have passed.
    assert_eq!(
        seconds_taken(request.expect_limit_error(503, WORK)).await,
        19
    );
    preflight.expect_limit_error(503, WORK).await;
    waiting.assert_closed_with(TRY_AGAIN_LATER).await;
    drop(holder);
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn a_chain_has_30_seconds_from_its_admission() {
    let mut harness = MiddlewareHarness::with_config(
        &[FAIL_OPEN, FAIL_OPEN, FAIL_CLOSED],
        "timeout = '30s'",
        &[(WORK, "1")],
    )
    .await;
    // The three stages together take just under 30 seconds.
    for service in &harness.services {
        service.script().delay = Duration::from_millis(9999);
    }
    // The second request waits for the only permit, and that wait is not part of its 30 seconds.
    for client in [
        harness.start_post(HOST, "", "sent").await,
        harness.start_post(HOST, "", "sent").await,
    ] {
        assert!(matches!(timed(harness.outcome(client)).await, (Ok(_), 29)));
    }
    // `s1` hangs until the chain's time is spent, and fails open. `s2` then fails closed.
    harness.services[1].script().behavior = Behavior::Hang;
    let (outcome, seconds) = timed(harness.post("sent")).await;
    let json = outcome.unwrap_err().1;
    assert_eq!(
        (seconds, &json["middleware"], &json["limit"]),
        (30, &"s2".into(), &"middleware.chain_timeout".into())
    );
    assert_eq!(
        harness.services[2].script().requests.len(),
        2,
        "a stage is not called once the time is spent"
    );

    for service in &harness.services {
        service.script().delay = Duration::ZERO;
    }
    let mut socket = harness.open_websocket().await;
    // `s1` still hangs, so a message meets the same timeout.
    socket.send_from_client("sent").await;
    assert_eq!(
        seconds_taken(socket.assert_closed_with(POLICY_VIOLATION)).await,
        30
    );
    assert!(
        harness
            .finish_and_read_log()
            .await
            .contains("middleware_chain_timeout")
    );
}

#[tokio::test(start_paused = true)]
async fn sessions_are_admitted_without_waiting() {
    let action = WebSocketPreflightAction::Skip.into();
    let skip = Behavior::Send(vec![Outcome::PreflightDecision(
        WebSocketPreflightDecision {
            action,
            ..<_>::default()
        },
    )]);
    for mode in [FAIL_CLOSED, FAIL_OPEN] {
        let mut harness = MiddlewareHarness::new(&[FAIL_OPEN, mode]).await;
        let mut sockets = Vec::new();
        for service in &harness.services {
            service.script().preflight = skip.clone();
        }
        // A session that every stage skips takes no permit.
        sockets.push(harness.open_websocket().await);
        run_until_idle().await;
        assert_eq!(
            (
                harness.in_use("middleware.sessions"),
                harness.services[0].end_reasons()
            ),
            (0, vec![Reason::StageSkipped])
        );

        for service in &harness.services {
            service.script().preflight = Behavior::Respond(allow());
        }
        // These use up `middleware.sessions`, which is 32 by default.
        for _ in 0..32 {
            sockets.push(harness.open_websocket().await);
        }
        // The count carries over to a new registry. One more session gets no stream to a service:
        // it goes on uninspected under `fail_open`, and is rejected under `fail_closed`.
        harness.reload().await;
        run_until_idle().await;
        let events = harness.services[0].script().events.len();
        match mode {
            FAIL_OPEN => assert_eq!(seconds_taken(harness.open_websocket()).await, 0),
            _ => {
                let ((status, json), seconds) = timed(harness.rejected_upgrade("")).await;
                assert_eq!((status, seconds), (403, 0));
                assert_eq!(json["limit"], "middleware.sessions");
            }
        }
        assert_eq!(
            (
                harness.in_use("middleware.sessions"),
                harness.services[0].script().events.len()
            ),
            (32, events)
        );

        let socket = &mut sockets[32];
        // The first stage fails open and leaves the session, but the second still needs the permit.
        harness.services[0].script().behavior = Behavior::Error;
        harness.services[1].respond_with(replace("new"));
        socket.send_from_client("sent").await;
        socket.expect_at_server("new").await;
        assert_eq!(
            harness.in_use("middleware.sessions"),
            32,
            "one of its stages is left"
        );
        sockets.pop();
        run_until_idle().await;
        assert_eq!(harness.in_use("middleware.sessions"), 31);
        drop(sockets);
        assert!(
            harness
                .finish_and_read_log()
                .await
                .contains("session_capacity_exhausted")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_lack_of_memory_is_not_a_stage_failure() {
    let limits = [
        ("memory.middleware_bodies", "4MiB"),
        ("memory.scratch", "4MiB"),
        ("memory.body_wait", "5s"),
    ];
    let mut harness = MiddlewareHarness::with_config(&[FAIL_OPEN], "", &limits).await;
    // A request reserves its stage's payload limit of 4 MiB, however small its body is. The next
    // one gets 503, although a failure of the stage would have let it pass.
    let holder = send_expect_continue(&harness).await;
    assert_eq!(timed(harness.forwarded_body("sent")).await, (Err(503), 5));
    drop(holder);

    // A service's result is buffered in scratch memory.
    let scratch = harness
        .proxy
        .resources()
        .pools
        .scratch(4 * MIB)
        .await
        .unwrap();
    assert_eq!(timed(harness.forwarded_body("sent")).await, (Err(503), 5));
    harness.services[0].respond_with(replace("new"));
    let client = harness.start_post(HOST, "", "sent").await;
    sleep(Duration::from_secs(4)).await;
    drop(scratch);
    assert_eq!(harness.outcome(client).await.unwrap().1, "new");
    // A stage that had failed open would have left a Detection Finding in the log.
    assert!(
        !harness
            .finish_and_read_log()
            .await
            .contains("Detection Finding")
    );

    // A lack of memory is not a stage failure either when the chain's timeout expires first.
    let mut harness =
        MiddlewareHarness::with_config(&[FAIL_OPEN], "", &[("middleware.chain_timeout", "3s")])
            .await;
    let mut socket = harness.open_websocket().await;
    let _scratch = harness
        .proxy
        .resources()
        .pools
        .scratch(32 * MIB)
        .await
        .unwrap();
    assert_eq!(timed(harness.forwarded_body("sent")).await, (Err(503), 3));
    socket.send_from_client("sent").await;
    socket.assert_closed_with(TRY_AGAIN_LATER).await;
    assert_eq!(harness.rejected_upgrade_status().await, 503);
}

#[tokio::test(start_paused = true)]
async fn a_service_cannot_keep_ended_streams() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED; 5]).await;
    let mut sockets = Vec::new();
    for service in &harness.services {
        service.script().lingers = true;
    }
    // Thirteen sessions of five stages end 65 streams. Only 64 may wait to be closed, and only for
    // a second.
    for _ in 0..13 {
        sockets.push(harness.open_websocket().await);
    }
    drop(sockets);
    sleep(Duration::from_millis(999)).await;
    let closing = harness.proxy.meter("middleware.closing_streams");
    assert_eq!(
        (
            closing.in_use,
            closing.hits,
            harness.in_use("middleware.sessions")
        ),
        (64, 1, 0)
    );
    sleep(Duration::from_millis(2)).await;
    assert_eq!(harness.in_use("middleware.closing_streams"), 0);
}

#[tokio::test(start_paused = true)]
async fn an_unread_stream_blocks_no_other() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    let mut sockets = Vec::new();
    // Each session is sent results that nobody reads, and that overfill its stream's 64 KiB window.
    // The request below shares its connection to the service with all of them.
    let unsolicited = session_result(replace(&"x".repeat(100_000)), Some(7));
    harness.services[0].script().preflight = Behavior::Send(vec![
        session_result(allow(), None),
        unsolicited.clone(),
        unsolicited,
    ]);
    for _ in 0..32 {
        sockets.push(harness.open_websocket().await);
    }
    harness.services[0].respond_with(replace(&"y".repeat(MIB)));
    assert_eq!(
        harness.forwarded_body("sent").await.map(|body| body.len()),
        Ok(MIB)
    );
    assert_eq!(harness.in_use("memory.scratch"), 0);
}

#[tokio::test(start_paused = true)]
async fn released_permits_go_to_each_destination_in_turn() {
    let harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    let mut busy = Vec::new();
    for _ in 0..MAX_WORK + 60 {
        busy.push(send_expect_continue(&harness).await);
    }
    let mut other = harness.proxy.connect("plain.test").await;
    other
        .send(post_head("plain.test", "Expect: 100-continue\r\n", 4))
        .await;
    run_until_idle().await;
    // Of the two permits that this releases, one goes to the busy host and the other to the latest
    // waiter's host.
    busy.drain(..2);
    assert_eq!(
        timed(other.read_head()).await,
        ("HTTP/1.1 100 Continue\r\n\r\n".into(), 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_bodiless_request_takes_no_permit_for_a_built_in() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    harness.policy = harness
        .policy
        .replace("middleware: g0", "middleware: weir/secrets")
        .replace("level: 2", "");
    harness.reload().await;
    // A built-in reads only bodies, so a GET and an upgrade pass while the uploads fill the queue.
    let mut uploads = Vec::new();
    for _ in 0..MAX_WORK + MAX_WAITERS {
        uploads.push(send_expect_continue(&harness).await);
    }
    assert_eq!(
        (harness.in_use(WORK), harness.in_use("middleware.waiters")),
        (32, 64)
    );
    assert_eq!(seconds_taken(harness.proxy.start_get(HOST)).await, 0);
    assert_eq!(
        seconds_taken(WebSocketPair::open(&mut harness.proxy, HOST)).await,
        0
    );
}
