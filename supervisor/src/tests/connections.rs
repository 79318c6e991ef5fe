//! The connection budget, fairness and the stream pool, under saturation.

use tokio::net::{TcpListener, TcpStream};

use super::rig::{Peer, Rig, get, settle, timed};
use crate::listen::Door;

const EMPTY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

/// A client that has had one answer, and keeps its connection.
async fn idle_client(rig: &mut Rig, host: &str) -> Peer {
    let (mut client, mut origin) = rig.asked(host).await;
    origin.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").await;
    client.expect(EMPTY).await;
    settle().await;
    client
}

#[tokio::test(start_paused = true)]
async fn connections_are_capped_and_the_longest_idle_makes_room() {
    let mut rig = Rig::new(&[("egress.connections", "3"), ("egress.destination_percent", "100")]);
    let mut busy = rig.asked("rest.test").await;
    let (mut older, mut newer) = (idle_client(&mut rig, "rest.test").await, idle_client(&mut rig, "other.test").await);
    assert!(older.is_quiet().await);

    let _fourth = rig.connect("other.test").await;
    assert_eq!(older.rest().await, "");
    assert!(newer.is_quiet().await && busy.0.is_quiet().await);
    assert_eq!((rig.reading("egress.connections").peak, rig.reading("egress.connections").hits), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn connections_past_the_cap_wait_and_then_are_shed() {
    let mut rig = Rig::new(&[("egress.connections", "2"), ("egress.connection_waiters", "1")]);
    let (first, _second) = (rig.asked("rest.test").await, rig.asked("other.test").await);
    assert!(!rig.supervisor.0.seats.has_room());
    let (mut waiter, mut shed) = (rig.enter(Door::Proxy), rig.enter(Door::Proxy));
    assert_eq!(timed(shed.refused_by()).await, ((503, "egress.connections".into()), 0));
    assert_eq!(timed(waiter.refused_by()).await, ((503, "egress.connections".into()), 1));

    let patient = rig.connect("rest.test");
    tokio::join!(patient, async { drop((settle().await, first)) });
}

#[tokio::test(start_paused = true)]
async fn a_captured_connection_past_the_budget_gets_a_refusal_or_a_reset() {
    let mut rig = Rig::new(&[("egress.connections", "2"), ("egress.connection_waiters", "0")]);
    let _held = (rig.asked("rest.test").await, rig.asked("other.test").await);
    let door = Door::Captured("192.0.2.7:80".parse().unwrap());
    let [mut first, _second, _third, _fourth, mut fifth] = [door; 5].map(|door| rig.enter(door));
    assert_eq!(timed(fifth.rest()).await, (String::new(), 0));
    first.send(get("192.0.2.7")).await;
    let (status, refusal) = first.refusal().await;
    assert_eq!((status, &refusal["limit"], &refusal["host"]), (503, &"egress.connections".into(), &"192.0.2.7".into()));
    assert!(rig.supervisor.summary().to_string().contains("denied 192.0.2.7:80 (5 times)"));
}

#[tokio::test(start_paused = true)]
async fn one_destination_holds_half_of_the_connections() {
    let mut rig = Rig::new(&[("egress.connections", "6")]);
    let mut idle = idle_client(&mut rig, "rest.test").await;
    let mut stalled = Vec::new();
    for _ in 0..3 {
        stalled.push(rig.asked("rest.test").await);
    }
    assert_eq!(idle.rest().await, "", "the destination's own idle connection made room");

    let (mut refused, head) = rig.try_connect("rest.test").await;
    assert!(head.starts_with("HTTP/1.1 503") && refused.rest().await.contains("egress.destination_percent"));
    idle_client(&mut rig, "other.test").await;
}

#[tokio::test(start_paused = true)]
async fn a_second_port_gives_a_host_no_second_share() {
    let rig = Rig::with_endpoints("[{ host: a.test, ports: [80, 81], tls: skip }]", &[("egress.connections", "4")]);
    let _held = (rig.connect("a.test").await, rig.connect("a.test").await);
    let mut client = rig.enter(Door::Proxy);
    client.send("CONNECT a.test:81 HTTP/1.1\r\n\r\n").await;
    assert_eq!(client.refused_by().await, (503, "egress.destination_percent".into()));
}

#[tokio::test(start_paused = true)]
async fn a_half_close_is_passed_on_and_frees_the_place() {
    for host in ["tunnel.test", "plain.test:25"] {
        let mut rig = Rig::new(&[("egress.connections", "4")]);
        for _ in 0..8 {
            let (mut client, mut origin) = (rig.connect(host).await, rig.origin().await);
            client.send("question").await;
            client.half_close().await;
            assert_eq!(origin.rest().await, "question");
            origin.send("answer").await;
            origin.half_close().await;
            assert_eq!(client.rest().await, "answer");
        }
        settle().await;
        assert_eq!((rig.reading("egress.connections").in_use, rig.reading("egress.connections").hits), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_frees_its_place_and_its_upstream() {
    let mut rig = Rig::new(&[]);
    let (client, mut origin) = rig.asked("rest.test").await;
    drop(client);
    assert_eq!(timed(origin.rest()).await, (String::new(), 0));
    settle().await;
    assert_eq!(rig.reading("egress.connections").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_empty_pool_slows_a_stream_and_sheds_a_large_head() {
    let mut rig = Rig::new(&[("memory.streams", "1MiB")]);
    let _all = rig.supervisor.0.buffers.reserve(1 << 20).unwrap();
    let (mut client, mut origin) = rig.asked("rest.test").await;
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: 200000\r\n\r\n{}", "x".repeat(200_000));
    tokio::join!(origin.send(&response), client.expect(&response));

    client.send(format!("GET / HTTP/1.1\r\nHost: rest.test\r\nX: {}\r\n\r\n", "x".repeat(5000))).await;
    assert_eq!(client.refused_by().await, (503, "memory.streams".into()));
}

#[tokio::test(start_paused = true)]
async fn the_exit_waits_briefly_for_open_connections() {
    let rig = Rig::new(&[("audit.settle", "3s")]);
    let mut client = rig.enter(Door::Proxy);
    assert_eq!(timed(rig.supervisor.settle()).await.1, 3);
    client.send("CONNECT unlisted.test:443 HTTP/1.1\r\n\r\n").await;
    drop(client);
    assert_eq!(timed(rig.supervisor.settle()).await.1, 0);
    assert!(rig.supervisor.summary().to_string().contains("to allow it: --allow unlisted.test\n"));
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_idle_connections_and_waits_a_while_for_busy_ones() {
    let reply = "HTTP/1.1 204 No Content\r\n\r\n";
    let mut rig = Rig::new(&[]);
    let (mut busy, mut slow) = rig.asked("other.test").await;
    let (mut idle, mut prompt) = rig.asked("rest.test").await;
    prompt.send(reply).await;
    idle.head().await;
    let late = async {
        assert_eq!(timed(idle.rest()).await, (String::new(), 0));
        tokio::time::sleep(std::time::Duration::from_millis(7900)).await;
        slow.send(reply).await;
        assert!(busy.rest().await.starts_with("HTTP/1.1 204"));
    };
    assert_eq!(tokio::join!(timed(rig.supervisor.drain()), late).0, (Ok(()), 7));

    let mut rig = Rig::new(&[]);
    let _unanswered = rig.asked("rest.test").await;
    let (drained, seconds) = timed(rig.supervisor.drain()).await;
    assert_eq!((drained.unwrap_err().limit().id(), seconds), ("egress.drain", 8));
}

#[tokio::test(flavor = "local")]
async fn admin_connections_are_few_and_short() {
    let rig = Rig::new(&[("admin.connections", "2"), ("admin.exchange", "20s")]);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, supervisor) = (listener.local_addr().unwrap(), rig.supervisor.clone());
    tokio::task::spawn_local(async move { supervisor.serve_admin(listener).await });
    let connect = async || Peer(tokio::io::BufReader::new(TcpStream::connect(address).await.unwrap()));
    let (mut served, mut silent, mut third) = (connect().await, connect().await, connect().await);
    assert_eq!(third.rest().await, "");
    served.send(get("admin").replace("GET /", "GET /readyz")).await;
    assert!(served.rest().await.ends_with("\r\n\r\nready\n"));

    tokio::time::pause();
    assert_eq!(silent.rest().await, "");
    assert_eq!(rig.reading("admin.connections").hits, 1);
    assert!(rig.reading("admin.exchange").hits >= 1);
}
