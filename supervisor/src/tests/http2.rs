//! These tests cover HTTP/2 between the client and the supervisor, and between the supervisor and
//! the upstream.

use std::future::poll_fn;

use h2::Reason;
use http::{HeaderMap, Response};

use super::harness::{TestHarness, run_until_idle, seconds_taken};
use super::http2_peers::{Http2Client, accept_http2_upstream};

#[tokio::test(start_paused = true)]
async fn streams_are_bidirectional_with_trailers_and_evaluated_separately() {
    let mut harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let grpc = [("content-type", "application/grpc"), ("te", "trailers")];
    let (response, mut upload) = client.open("POST", &grpc);
    let (request, mut respond) = accept_http2_upstream(&mut harness)
        .await
        .recv()
        .await
        .unwrap();
    assert_eq!(
        (request.uri().to_string(), &request.headers()["te"]),
        ("http://rest.test/".into(), &"trailers".parse().unwrap())
    );
    let mut download = respond.send_response(Response::new(()), false).unwrap();
    let mut received = request.into_body();
    let mut answer = response.await.unwrap().into_body();

    // rest.test is `read-write`, which excludes DELETE. A gRPC client gets its denial as a gRPC
    // status, and any other client gets 403.
    let denied = client.request("DELETE", &grpc).await.unwrap();
    // gRPC status 7 is PERMISSION_DENIED.
    assert_eq!(
        (
            denied.status().as_u16(),
            denied.headers()["grpc-status"].as_bytes()
        ),
        (200, &b"7"[..])
    );
    assert!(denied.body().is_end_stream());
    assert_eq!(client.request("DELETE", &[]).await.unwrap().status(), 403);
    // The policy allows other.test, but neither `host` nor `:authority` may name it on a connection
    // that was opened to rest.test.
    assert_eq!(
        client
            .request("GET", &[("host", "other.test")])
            .await
            .unwrap()
            .status(),
        403
    );
    assert_eq!(
        Http2Client {
            host: "other.test",
            sender: client.sender.clone()
        }
        .get()
        .await
        .unwrap()
        .status(),
        403
    );

    // The request stays silent for longer than `egress.stall`, which is allowed while the response
    // moves.
    for _ in 0..3 {
        tokio::time::sleep(std::time::Duration::from_secs(1700)).await;
        download.send_data("pong".into(), false).unwrap();
        assert_eq!(answer.data().await.unwrap().unwrap(), "pong");
    }
    upload.send_data("ping".into(), true).unwrap();
    assert_eq!(received.data().await.unwrap().unwrap(), "ping");
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    download.send_trailers(trailers.clone()).unwrap();
    assert!(answer.data().await.is_none());
    assert_eq!(answer.trailers().await.unwrap(), Some(trailers));
    run_until_idle().await;
    assert_eq!(harness.meter("http2.streams").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_http1_only_upstream_is_sent_http1() {
    let mut harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let (response, mut upload) = client.open("POST", &[("cookie", "a=1"), ("cookie", "b=2")]);
    upload.send_data("hi".into(), true).unwrap();
    // The supervisor tries HTTP/2 first. This answer to its preface makes it dial again for HTTP/1,
    // which has only one Cookie header.
    harness
        .accept_upstream()
        .await
        .send("HTTP/1.1 400 Bad Request\r\n\r\n")
        .await;
    let mut upstream = harness.accept_upstream().await;
    upstream
        .expect(
            "POST / HTTP/1.1\r\ncookie: a=1; b=2\r\nHost: rest.test\r\n\
         Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
        )
        .await;
    upstream
        .send(
            "HTTP/1.1 200 OK\r\nKeep-Alive: 5\r\n\
         Transfer-Encoding: chunked\r\n\r\n2\r\nho\r\n",
        )
        .await;
    let (head, mut body) = response.await.unwrap().into_parts();
    // Both of the upstream's headers are hop-by-hop, so neither is passed on.
    assert!(head.headers.is_empty());
    assert_eq!(body.data().await.unwrap().unwrap(), "ho");
    drop(upstream);
    assert_eq!(
        body.data().await.unwrap().unwrap_err().reason(),
        Some(Reason::INTERNAL_ERROR),
        "a cut is not an end"
    );
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_stream_is_cancelled_upstream_and_an_idle_connection_ends() {
    let mut harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let response = client.get();
    let (_, mut respond) = accept_http2_upstream(&mut harness)
        .await
        .recv()
        .await
        .unwrap();
    drop(response);
    assert_eq!(seconds_taken(poll_fn(|cx| respond.poll_reset(cx))).await, 0);
    // The connections to the client and to the upstream both close after 600 idle seconds.
    for (seconds, open) in [(599, 2), (2, 0)] {
        tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
        assert_eq!(
            (
                harness.meter("http2.streams").in_use,
                harness.meter("http2.connections").in_use
            ),
            (0, open)
        );
    }
}
