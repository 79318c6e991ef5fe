//! These tests saturate the connection budget and the buffer pool, and cover fairness and shutdown.

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::harness::{Peer, TestHarness, get_request, run_until_idle, seconds_taken, timed};
use crate::{GuestConnection, ListenerKind, ReportedCaller};

const EMPTY_RESPONSE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

/// Returns a client that has had one response and keeps its connection open.
async fn idle_client(harness: &mut TestHarness, host: &str) -> Peer {
    let (mut client, mut upstream) = harness.start_get(host).await;
    upstream
        .send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        .await;
    client.expect(EMPTY_RESPONSE).await;
    run_until_idle().await;
    client
}

#[tokio::test(start_paused = true)]
async fn connections_are_capped_and_the_longest_idle_is_evicted() {
    let mut harness = TestHarness::new(&[
        ("egress.connections", "3"),
        // By default, one host may use only half of the connections.
        ("egress.destination_percent", "100"),
    ]);
    let (mut busy, _busy_upstream) = harness.start_get("rest.test").await;
    let mut older = idle_client(&mut harness, "rest.test").await;
    let mut newer = idle_client(&mut harness, "other.test").await;
    assert!(older.is_silent().await);

    let _fourth = harness.connect("other.test").await;
    assert_eq!(older.read_to_end().await, "");
    assert!(newer.is_silent().await && busy.is_silent().await);
    assert_eq!(
        (
            harness.meter("egress.connections").peak,
            harness.meter("egress.connections").hits
        ),
        (3, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn connections_past_the_cap_wait_and_then_are_shed() {
    let mut harness = TestHarness::new(&[
        ("egress.connections", "2"),
        ("egress.connection_waiters", "1"),
    ]);
    let first = harness.start_get("rest.test").await;
    let _second = harness.start_get("other.test").await;
    assert!(
        !harness
            .supervisor
            .components
            .acceptor
            .admission
            .has_capacity()
    );
    // The first fills the queue, and waits for the one second of `egress.admission_wait`. The
    // second finds the queue full.
    let mut waiter = harness.open_connection(ListenerKind::Proxy);
    let mut shed = harness.open_connection(ListenerKind::Proxy);
    assert_eq!(
        seconds_taken(shed.expect_limit_error(503, "egress.connections")).await,
        0
    );
    assert_eq!(
        seconds_taken(waiter.expect_limit_error(503, "egress.connections")).await,
        1
    );

    // A waiter is admitted if a connection closes in time, which `connect` asserts.
    let waiting = harness.connect("rest.test");
    let release_permit = async {
        run_until_idle().await;
        drop(first);
    };
    tokio::join!(waiting, release_permit);
}

#[tokio::test(start_paused = true)]
async fn a_captured_connection_over_the_limit_gets_an_error_or_a_reset() {
    let mut harness = TestHarness::new(&[
        ("egress.connections", "2"),
        ("egress.connection_waiters", "0"),
    ]);
    let _open = (
        harness.start_get("rest.test").await,
        harness.start_get("other.test").await,
    );
    // A captured connection is one that was intercepted, and not made to the proxy's own port.
    let listener = ListenerKind::Captured("192.0.2.7:80".parse().unwrap());
    // Four connections over the limit may stay open to read their error. The fifth is reset at
    // once.
    let [mut first, _second, _third, _fourth, mut fifth] =
        [listener; 5].map(|listener| harness.open_connection(listener));
    assert_eq!(seconds_taken(fifth.expect_end()).await, 0);
    first.send(get_request("192.0.2.7")).await;
    let (status, error) = first.read_error().await;
    assert_eq!(
        (status, &error["limit"], &error["host"]),
        (503, &"egress.connections".into(), &"192.0.2.7".into())
    );
    assert!(harness.summary().contains("denied 192.0.2.7:80 (5 times)"));
}

#[tokio::test(start_paused = true)]
async fn one_destination_may_use_half_of_the_connections() {
    let mut harness = TestHarness::new(&[("egress.connections", "6")]);
    let mut idle = idle_client(&mut harness, "rest.test").await;
    let mut stalled = Vec::new();
    for _ in 0..3 {
        stalled.push(harness.start_get("rest.test").await);
    }
    assert_eq!(
        idle.read_to_end().await,
        "",
        "the destination's own idle connection was evicted"
    );

    let (mut rejected, head) = harness.try_connect("rest.test").await;
    assert!(
        head.starts_with("HTTP/1.1 503")
            && rejected
                .read_to_end()
                .await
                .contains("egress.destination_percent")
    );
    idle_client(&mut harness, "other.test").await;
}

#[tokio::test(start_paused = true)]
async fn a_second_port_gives_a_host_no_second_share() {
    let harness = TestHarness::with_endpoints(
        "[{ host: a.test, ports: [80, 81], tls: skip }]",
        &[("egress.connections", "4")],
    );
    let _open = (
        harness.connect("a.test").await,
        harness.connect("a.test").await,
    );
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client.send("CONNECT a.test:81 HTTP/1.1\r\n\r\n").await;
    client
        .expect_limit_error(503, "egress.destination_percent")
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_half_close_is_relayed_and_the_permit_is_released() {
    for host in ["tunnel.test", "plain.test:25"] {
        let mut harness = TestHarness::new(&[("egress.connections", "4")]);
        // Eight connections fit under a limit of four only if each releases its permit.
        for _ in 0..8 {
            let mut client = harness.connect(host).await;
            let mut upstream = harness.accept_upstream().await;
            client.send("question").await;
            client.half_close().await;
            assert_eq!(upstream.read_to_end().await, "question");
            upstream.send("answer").await;
            upstream.half_close().await;
            assert_eq!(client.read_to_end().await, "answer");
        }
        run_until_idle().await;
        assert_eq!(
            (
                harness.meter("egress.connections").in_use,
                harness.meter("egress.connections").hits
            ),
            (0, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_disconnect_releases_the_permit_and_closes_the_upstream() {
    let mut harness = TestHarness::new(&[]);
    let (client, mut upstream) = harness.start_get("rest.test").await;
    drop(client);
    assert_eq!(seconds_taken(upstream.expect_end()).await, 0);
    run_until_idle().await;
    assert_eq!(harness.meter("egress.connections").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_empty_pool_slows_a_stream_and_sheds_a_large_head() {
    let mut harness = TestHarness::new(&[("memory.streams", "1MiB")]);
    // With the pool used up, a connection has only its own 4 KiB buffer. A body of any size can
    // pass through that, but a head has to fit in it.
    let _all = harness.resources().buffers.reserve(1 << 20).unwrap();
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    let response = format!(
        "HTTP/1.1 200 OK\r\nContent-Length: 200000\r\n\r\n{}",
        "x".repeat(200_000)
    );
    tokio::join!(upstream.send(&response), client.expect(&response));

    client
        .send(format!(
            "GET / HTTP/1.1\r\nHost: rest.test\r\nX: {}\r\n\r\n",
            "x".repeat(5000)
        ))
        .await;
    client.expect_limit_error(503, "memory.streams").await;
}

#[tokio::test(start_paused = true)]
async fn the_exit_waits_briefly_for_open_connections() {
    let harness = TestHarness::new(&[("audit.settle", "3s")]);
    let mut client = harness.open_connection(ListenerKind::Proxy);
    // `settle` waits until open connections have been allowed or denied, so that the summary
    // includes them. This client is silent at first, so the wait runs out.
    assert_eq!(seconds_taken(harness.supervisor.settle()).await, 3);
    client
        .send("CONNECT unlisted.test:443 HTTP/1.1\r\n\r\n")
        .await;
    drop(client);
    assert_eq!(seconds_taken(harness.supervisor.settle()).await, 0);
    assert!(
        harness
            .summary()
            .contains("to allow it: --allow unlisted.test\n")
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_closes_idle_connections_and_waits_for_busy_ones() {
    let reply = "HTTP/1.1 204 No Content\r\n\r\n";
    let mut harness = TestHarness::new(&[]);
    let (mut busy, mut busy_upstream) = harness.start_get("other.test").await;
    let (mut idle, mut idle_upstream) = harness.start_get("rest.test").await;
    idle_upstream.send(reply).await;
    idle.read_head().await;
    // The busy request ends just within the 8 seconds of `egress.drain`.
    let finish_busy_request = async {
        assert_eq!(seconds_taken(idle.expect_end()).await, 0);
        tokio::time::sleep(std::time::Duration::from_millis(7900)).await;
        busy_upstream.send(reply).await;
        assert!(busy.read_to_end().await.starts_with("HTTP/1.1 204"));
    };
    let ((drained, seconds), ()) =
        tokio::join!(timed(harness.supervisor.drain()), finish_busy_request);
    assert_eq!((drained, seconds), (Ok(()), 7));

    let mut harness = TestHarness::new(&[]);
    let _unanswered = harness.start_get("rest.test").await;
    let (drained, seconds) = timed(harness.supervisor.drain()).await;
    assert_eq!(
        (drained.unwrap_err().limit().id(), seconds),
        ("egress.drain", 8)
    );
}

#[tokio::test(flavor = "local")]
async fn admin_connections_are_bounded_in_number_and_time() {
    let harness = TestHarness::new(&[("admin.connections", "2"), ("admin.exchange", "20s")]);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let supervisor = harness.supervisor.clone();
    tokio::task::spawn_local(async move { supervisor.serve_admin(listener).await });
    let connect = async || Peer::new(TcpStream::connect(address).await.unwrap());
    let mut served = connect().await;
    let mut silent = connect().await;
    let mut third = connect().await;
    assert_eq!(third.read_to_end().await, "");
    served
        .send(get_request("admin").replace("GET /", "GET /readyz"))
        .await;
    assert!(served.read_to_end().await.ends_with("\r\n\r\nready\n"));

    // Pausing the clock skips the 20 seconds after which the silent connection is closed.
    tokio::time::pause();
    assert_eq!(silent.read_to_end().await, "");
    assert_eq!(harness.meter("admin.connections").hits, 1);
    assert!(harness.meter("admin.exchange").hits >= 1);
}

#[tokio::test(start_paused = true)]
async fn the_exit_waits_for_connections_that_are_still_in_a_backlog() {
    let harness = TestHarness::new(&[]);
    let (backlog, mut incoming) = tokio::sync::mpsc::channel(2);
    let accept = async || {
        let stream = incoming.recv().await.unwrap();
        let caller = ReportedCaller {
            programs: Vec::new(),
            changed: false,
        };
        (
            stream,
            GuestConnection {
                listener: ListenerKind::Proxy,
                client: "127.0.0.1:1".parse().unwrap(),
                caller,
            },
        )
    };
    let mut listener = std::pin::pin!(harness.supervisor.serve_guest(accept));
    tokio::select! {
        never = &mut listener => never,
        () = run_until_idle() => {}
    }

    for host in ["first.test", "second.test"] {
        let (mut client, stream) = tokio::io::duplex(1024);
        client
            .write_all(format!("CONNECT {host}:443 HTTP/1.1\r\n\r\n").as_bytes())
            .await
            .unwrap();
        backlog.try_send(stream).unwrap();
    }
    // `settle` is polled first, at a moment when no connection has been accepted.
    let started = tokio::time::Instant::now();
    tokio::select! {
        biased;
        () = harness.supervisor.settle() => {}
        never = &mut listener => never,
    }
    assert!(started.elapsed().is_zero());
    let summary = harness.summary();
    assert!(
        summary.contains("first.test") && summary.contains("second.test"),
        "{summary}"
    );
}
