//! Every wait ends, and no wait ends a healthy exchange.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::rig::{PIPE, Peer, Rig, get, timed};
use crate::listen::Door;

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
const EMPTY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

async fn pause(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// Sends a byte every 20 s for as long as they are taken.
fn drip(mut peer: impl AsyncWriteExt + Send + Unpin + 'static) {
    tokio::spawn(async move {
        while peer.write_all(b"x").await.is_ok() {
            pause(20).await;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_silent_connection_is_closed() {
    let rig = Rig::new(&[]);
    assert_eq!(timed(rig.enter(Door::Proxy).rest()).await, (String::new(), 30));
    assert_eq!(timed(rig.connect("rest.test").await.rest()).await, (String::new(), 30));
    assert_eq!(timed(rig.enter(Door::Dns).rest()).await, (String::new(), 30));
    assert_eq!(rig.reading("egress.first_bytes").hits, 3);
}

#[tokio::test(start_paused = true)]
async fn a_denied_captured_connection_that_stays_silent_is_ended() {
    let rig = Rig::new(&[]);
    let mut client = rig.enter(Door::Captured("192.0.2.9:25".parse().unwrap()));
    assert_eq!(timed(client.rest()).await, (String::new(), 5));
    assert!(rig.supervisor.summary().to_string().contains("--allow 192.0.2.9:25"));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_head_is_ended() {
    let mut rig = Rig::new(&[]);
    let mut client = rig.enter(Door::Proxy);
    client.send("CONNECT rest.test:80 HT").await;
    assert_eq!(timed(client.refused_by()).await, ((408, "http.head_idle".into()), 30));

    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send("HTTP/1.1 200 OK\r\n").await;
    assert_eq!(timed(client.refused_by()).await, ((504, "http.head_idle".into()), 30));
}

#[tokio::test(start_paused = true)]
async fn a_dripping_head_is_ended() {
    let mut rig = Rig::new(&[]);
    let mut client = rig.connect("rest.test").await;
    client.send("GET / HTTP/1.1\r\nX: ").await;
    let (reader, writer) = tokio::io::split(client.0);
    drip(writer);
    let mut client = Peer(tokio::io::BufReader::new(tokio::io::join(reader, tokio::io::sink())));
    assert_eq!(timed(client.refused_by()).await, ((408, "http.head_total".into()), 60));

    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send("HTTP/1.1 200 OK\r\nX: ").await;
    drip(origin.0);
    assert_eq!(timed(client.refused_by()).await, ((504, "http.head_total".into()), 60));
}

#[tokio::test(start_paused = true)]
async fn a_chunk_line_and_trailers_are_timed_as_a_head_is() {
    for (begun, drips, limit, seconds) in [
        ("1;", true, "http.head_total", 60),
        ("1;", false, "http.head_idle", 30),
        ("0\r\nX: ", true, "http.head_total", 60),
    ] {
        let mut rig = Rig::new(&[]);
        let (mut client, mut origin) = rig.asked("rest.test").await;
        origin.send(format!("{CHUNKED}1")).await;
        pause(29).await;
        origin.send("\r\nx\r\n").await;
        client.expect(format!("{CHUNKED}1\r\nx\r\n")).await;
        pause(1000).await;
        origin.send(begun).await;
        let _silent = if drips {
            drip(origin.0);
            None
        } else {
            Some(origin)
        };
        assert_eq!(timed(client.rest()).await, (String::new(), seconds));
        assert!(rig.supervisor.summary().to_string().contains(limit), "{limit}");
    }
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send(format!("{CHUNKED}1\r\nx\r")).await;
    assert_eq!(timed(client.rest()).await.1, 30);
}

#[tokio::test(start_paused = true)]
async fn an_http2_head_is_timed_too() {
    let (headers, ping) = (&b"\0\x01\0\x01\x05\0\0\0\x01"[..], &b"\0\0\x08\x06\0\0\0\0\0"[..]);
    let idle = [headers, &headers[..5], ping].map(|begun| (begun, false, "http.head_idle", 30));
    for (begun, drips, limit, seconds) in [(headers, true, "http.head_total", 60)].into_iter().chain(idle) {
        let rig = Rig::new(&[]);
        let mut client = rig.connect("rest.test").await;
        client.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
        pause(100).await;
        client.send(begun).await;
        let (mut reader, writer) = tokio::io::split(client.0);
        let _silent = if drips {
            drip(writer);
            None
        } else {
            Some(writer)
        };
        assert_eq!(timed(tokio::io::copy(&mut reader, &mut tokio::io::sink())).await.1, seconds);
        assert!(rig.supervisor.summary().to_string().contains(limit), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_keep_alive_is_closed() {
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;
    assert_eq!(timed(client.rest()).await, (String::new(), 600));
}

#[tokio::test(start_paused = true)]
async fn an_origin_may_think_until_the_response_deadline() {
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    pause(1799).await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;

    client.send(get("rest.test")).await;
    assert_eq!(timed(client.refused_by()).await, ((504, "http.response_wait".into()), 1800));
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_response_starts_when_the_upload_ends() {
    let mut rig = Rig::new(&[]);
    let mut client = rig.connect("rest.test").await;
    client.send("PUT / HTTP/1.1\r\nHost: rest.test\r\nContent-Length: 4\r\n\r\n").await;
    let mut origin = rig.origin().await;
    for _ in 0..4 {
        pause(1700).await;
        client.send("x").await;
    }
    origin.head().await;
    origin.expect("xxxx").await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_may_be_silent_until_the_stall_deadline() {
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send(CHUNKED).await;
    client.expect(CHUNKED).await;
    for seconds in [1; 90].into_iter().chain([150]).chain([1799; 20]) {
        pause(seconds).await;
        origin.send("1\r\nx\r\n").await;
        client.expect("1\r\nx\r\n").await;
    }
    assert_eq!(timed(client.rest()).await, (String::new(), 1800), "cut, with no last chunk");
    assert_eq!(rig.reading("egress.stall").hits, 1);
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_holds_back_the_origin() {
    for framing in ["Content-Length: 999999999\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\nfffffff\r\n"] {
        let mut rig = Rig::new(&[]);
        let (_deaf, mut origin) = rig.asked("rest.test").await;
        origin.send(format!("HTTP/1.1 200 OK\r\n{framing}")).await;
        let mut taken = 0;
        let flood = async {
            while let Ok(length) = origin.0.write(&[0; 4096]).await {
                taken += length;
            }
        };
        assert_eq!(timed(flood).await.1, 1800);
        assert!(taken <= 2 * PIPE + 2 * 64 * 1024, "{taken} bytes fit between the origin and the client");
        assert_eq!(rig.reading("memory.streams").in_use, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_delimited_body_may_pause_for_five_seconds() {
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send("HTTP/1.1 200 OK\r\n\r\n").await;
    client.expect(CHUNKED).await;
    sleep(Duration::from_millis(4990)).await;
    origin.send("x").await;
    assert_eq!(timed(client.rest()).await, ("1\r\nx\r\n".into(), 5), "cut, with no last chunk");
    assert!(rig.supervisor.summary().to_string().contains("http.eof_idle"));

    for stream in ["text/event-stream", "application/x-ndjson; charset=utf-8"] {
        let (mut client, mut origin) = rig.asked("rest.test").await;
        origin.send(format!("HTTP/1.1 200 OK\r\nContent-Type: {stream}\r\n\r\n")).await;
        client.head().await;
        pause(150).await;
        origin.send("x").await;
        drop(origin);
        client.expect("1\r\nx\r\n0\r\n\r\n").await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_tunnel_is_ended() {
    let mut rig = Rig::new(&[("egress.tunnel_idle", "1h")]);
    let (mut client, mut origin) = (rig.connect("tunnel.test").await, rig.origin().await);
    for _ in 0..3 {
        pause(3599).await;
        origin.send("x").await;
        client.expect("x").await;
    }
    assert_eq!(timed(client.rest()).await, (String::new(), 3600));
}
