//! These tests check that the gateway enforces each of its limits. An override gives a timeout in
//! milliseconds.
//!
//! They use short real timeouts and not a paused clock, which would run ahead of SQLite's own
//! threads.

use bytes::Bytes;
use h2::client::{Connection, SendRequest};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use weir_limits::gateway::*;

use super::*;

async fn connect_tls(gateway: &TestGateway) -> TlsStream<TcpStream> {
    let connector = TlsConnector::from(crate::tls::client_config(&gateway.access.ca).unwrap());
    let name = gateway
        .access
        .server_name
        .clone()
        .unwrap()
        .try_into()
        .unwrap();
    connector
        .connect(name, TcpStream::connect(gateway.address).await.unwrap())
        .await
        .unwrap()
}

async fn connect_http2(
    gateway: &TestGateway,
) -> (SendRequest<Bytes>, Connection<TlsStream<TcpStream>>) {
    h2::client::handshake(connect_tls(gateway).await)
        .await
        .unwrap()
}

/// Starts a raw `WhoAmI` request.
fn request_head(token: &str) -> http::request::Builder {
    http::Request::post("https://gateway/weir.gateway.v1.Gateway/WhoAmI")
        .header("content-type", "application/grpc")
        .header("authorization", format!("Bearer {token}"))
}

#[tokio::test]
async fn a_connection_past_the_budget_is_closed() {
    let (_directory, gateway) = start(&[(CONNECTIONS, 1)]).await;
    call!(gateway.admin, who_am_i, Empty {}).unwrap();
    let second = gateway.client(&gateway.access.token);
    assert_fails(
        call!(second, who_am_i, Empty {}),
        Code::Unavailable,
        "cannot reach",
    );
    assert_eq!(gateway.limits.reading(CONNECTIONS).hits, 1);
    drop(gateway.admin);
    eventually(async || call!(second, who_am_i, Empty {}).is_ok()).await;
}

#[tokio::test]
async fn an_unauthenticated_connection_is_closed_at_the_deadline() {
    let (_directory, gateway) = start(&[]).await;
    call!(gateway.admin, who_am_i, Empty {}).unwrap();
    let unauthenticated = gateway.client("weir_unknown");
    // `GREETING` is the time that a connection has to make its first call with a valid token.
    gateway.limits.apply(&settings(&[(GREETING, 100)]));

    // One connection never starts TLS, and another has only a bad token. Both are closed, and the
    // admin's stays open. A read of zero bytes means that the gateway has closed the connection.
    assert_eq!(
        TcpStream::connect(gateway.address)
            .await
            .unwrap()
            .read(&mut [0])
            .await
            .unwrap(),
        0
    );
    assert!(call!(unauthenticated, who_am_i, Empty {}).is_err());
    eventually(async || gateway.limits.reading(GREETING).hits == 2).await;
    eventually(async || gateway.limits.reading(CONNECTIONS).in_use == 1).await;
}

#[tokio::test]
async fn a_peer_that_answers_no_ping_is_closed() {
    let (_directory, gateway) = start(&[(PING, 100), (GREETING, 60_000)]).await;
    // An HTTP/2 connection answers pings only while it is polled. The long `GREETING` timeout
    // leaves the ping as the only reason to close it.
    let _never_polled = connect_http2(&gateway).await;
    eventually(async || gateway.limits.reading(CONNECTIONS).in_use == 0).await;
    assert_eq!(gateway.limits.reading(CONNECTIONS).peak, 1);
    assert_eq!(gateway.limits.reading(GREETING).hits, 0);
}

#[tokio::test]
async fn streams_and_heads_are_bounded() {
    let (_directory, gateway) = start(&[]).await;
    let (mut sender, connection) = connect_http2(&gateway).await;
    tokio::spawn(connection);
    // A head may have 8 KiB, beyond which the status is 431 (Request Header Fields Too Large).
    // Within the limit the status is 200 despite the empty token, because gRPC reports its errors
    // in `grpc-status`.
    let end_of_stream = true;
    for (padding, status) in [(7000, 200), (8192, 431)] {
        let request = request_head("")
            .header("padding", "x".repeat(padding))
            .body(())
            .unwrap();
        let (response, _body) = sender.send_request(request, end_of_stream).unwrap();
        assert_eq!(response.await.unwrap().status(), status);
    }
    assert_eq!(
        sender.current_max_send_streams(),
        gateway.limits.size(STREAMS)
    );
}

#[tokio::test]
async fn calls_wait_in_a_bounded_queue_for_a_bounded_time() {
    let (_directory, gateway) =
        start(&[(CALLS, 1), (CALL_WAITERS, 1), (CALL_TIMEOUT, 600_000)]).await;
    let (mut sender, connection) = connect_http2(&gateway).await;
    tokio::spawn(connection);

    // A call whose body never comes holds its permit. The second such call fills the wait queue.
    let end_of_stream = false;
    let mut stall = || {
        sender
            .send_request(
                request_head(&gateway.access.token).body(()).unwrap(),
                end_of_stream,
            )
            .unwrap()
    };
    let stalled = [stall(), stall()];
    eventually(async || gateway.limits.reading(CALLS).waiting == 1).await;
    assert_fails(
        call!(gateway.admin, who_am_i, Empty {}),
        Code::ResourceExhausted,
        "gateway.calls",
    );
    drop(stalled);
    eventually(async || call!(gateway.admin, who_am_i, Empty {}).is_ok()).await;

    gateway.limits.apply(&settings(&[(CALL_TIMEOUT, 100)]));
    let (response, _body) = stall();
    assert_eq!(
        response.await.unwrap().headers()["grpc-status"],
        (Code::DeadlineExceeded as i32).to_string()
    );
}

#[tokio::test]
async fn watches_per_sandbox_are_bounded() {
    let (_directory, gateway) = start(&[(WATCHES, 1)]).await;
    let supervisor = gateway.client(&gateway.enroll(IMPLIED_WORKSPACE, "box").await.secret);
    let first = call!(supervisor, watch, Watching::default()).unwrap();
    assert_fails(
        call!(supervisor, watch, Watching::default()),
        Code::ResourceExhausted,
        "gateway.watches",
    );
    drop(first);
    eventually(async || call!(supervisor, watch, Watching::default()).is_ok()).await;
}

#[tokio::test]
async fn requests_and_replies_are_bounded() {
    let (_directory, gateway) = start(&[]).await;
    // A request of the largest size is decoded, and fails only for its name. The field's tag and
    // length take four bytes.
    let max_bytes = gateway.limits.size(MESSAGE_BYTES);
    let of_size = |bytes: usize| by_name(&"x".repeat(bytes - 4));
    assert_fails(
        call!(gateway.admin, get_template, of_size(max_bytes)),
        Code::InvalidArgument,
        "gateway.name_bytes",
    );
    assert_fails(
        call!(gateway.admin, get_template, of_size(max_bytes + 1)),
        Code::OutOfRange,
        "1048576",
    );

    // The largest page of logs is one batch that is just under the page's size limit, followed by a
    // full batch.
    let supervisor = gateway.client(&gateway.enroll(IMPLIED_WORKSPACE, "box").await.secret);
    // Sixteen of these lines, with their framing, come to just under 1 MiB.
    for _ in 0..3 {
        call!(
            supervisor,
            push_logs,
            LogBatch {
                lines: vec![vec![b'x'; 65_531].into(); 16],
                dropped: 0
            }
        )
        .unwrap();
    }
    let page = call!(gateway.admin, read_logs, LogQuery::default()).unwrap();
    assert!(page.more);
    assert!(
        (2_000_000..gateway.limits.size(REPLY_BYTES)).contains(&prost::Message::encoded_len(&page))
    );
}

#[tokio::test]
async fn lists_are_paginated() {
    let (_directory, gateway) = start(&[]).await;
    for number in 0..1000 {
        call!(
            gateway.admin,
            create_workspace,
            by_name(&format!("w{number:03}"))
        )
        .unwrap();
    }
    // This returns a page's length and cursor. `default` sorts first, and a size of 0 asks for the
    // default of 100.
    let page = async |after: &str, size| {
        let page = call!(
            gateway.admin,
            list_workspaces,
            Listing {
                after: after.into(),
                size,
                ..Listing::default()
            }
        );
        page.map(|page| (page.names.len(), page.next)).unwrap()
    };
    // The cursor is the last name of a full page, and is empty after the end. A page has at most
    // 1,000 names.
    assert_eq!(page("", 0).await, (100, "w098".into()));
    assert_eq!(page("", 1001).await, (1000, "w998".into()));
    assert_eq!(page("w998", 1000).await, (1, String::new()));
}

#[tokio::test]
async fn names_are_short_and_dns_style() {
    let (_directory, gateway) = start(&[]).await;
    // A name has up to 19 bytes of lower-case letters and digits, with single hyphens between them.
    for name in ["a", "0-a-b", &"x".repeat(19)] {
        call!(
            gateway.admin,
            create_template,
            template(IMPLIED_WORKSPACE, name)
        )
        .unwrap();
    }
    for name in [
        "",
        "*",
        "A",
        "-a",
        "a-",
        "a--b",
        "a.b",
        "a_b",
        "a\0",
        "é",
        &"x".repeat(20),
    ] {
        assert_fails(
            call!(
                gateway.admin,
                create_template,
                template(IMPLIED_WORKSPACE, name)
            ),
            Code::InvalidArgument,
            "template",
        );
        assert_fails(
            call!(gateway.admin, create_workspace, by_name(name)),
            Code::InvalidArgument,
            "workspace",
        );
        assert_fails(
            call!(gateway.admin, enroll, enrollment(IMPLIED_WORKSPACE, name)),
            Code::InvalidArgument,
            "sandbox",
        );
    }
    // A workload that asks for GPUs must ask for at least one.
    let no_gpus = NewTemplate {
        workload: Some(Workload {
            gpus: Some(0),
            ..Workload::default()
        }),
        ..template(IMPLIED_WORKSPACE, "b")
    };
    assert_fails(
        call!(gateway.admin, create_template, no_gpus),
        Code::InvalidArgument,
        "GPU",
    );
}

#[tokio::test]
async fn a_bad_policy_or_note_is_not_stored() {
    let (_directory, gateway) = start(&[]).await;
    let max_bytes = gateway.limits.size(POLICY_BYTES);
    let start_of_comment = "version: 1\n#";
    let padded = |bytes: usize| {
        format!(
            "{start_of_comment}{}",
            "x".repeat(bytes - start_of_comment.len())
        )
    };
    assert_fails(
        gateway.push(WHOLE_WORKSPACE, &padded(max_bytes + 1)).await,
        Code::InvalidArgument,
        "gateway.policy_bytes",
    );
    // The key is misspelt. An error gives its place as the file's name, which defaults to `policy`,
    // and the line.
    assert_fails(
        gateway
            .push(WHOLE_WORKSPACE, "version: 1\nnetwork_polices: {}")
            .await,
        Code::InvalidArgument,
        "policy:2",
    );

    // Many long errors must still fit in the header that carries the status message.
    let long_unknown_keys: String = (0..50)
        .map(|number| format!("{}{number}: 1\n", "é".repeat(400)))
        .collect();
    let many_errors = format!("version: 1\n{long_unknown_keys}");
    assert_fails(
        gateway.push(WHOLE_WORKSPACE, &many_errors).await,
        Code::InvalidArgument,
        "policy:2",
    );

    let push_with_note = async |note: String| {
        call!(
            gateway.admin,
            push_policy,
            Push {
                text: "version: 1".into(),
                note,
                ..Push::default()
            }
        )
    };
    assert_fails(
        push_with_note("x".repeat(1025)).await,
        Code::InvalidArgument,
        "gateway.text_bytes",
    );
    assert_fails(
        push_with_note("\x1b[2J".into()).await,
        Code::InvalidArgument,
        "control",
    );

    // The first accepted push is version 1, so none of the rejected ones was stored.
    assert_eq!(
        gateway
            .push(WHOLE_WORKSPACE, &padded(max_bytes))
            .await
            .unwrap()
            .version,
        1
    );
    assert_eq!(push_with_note("x".repeat(1024)).await.unwrap().version, 2);
}

#[tokio::test]
async fn a_log_batch_is_bounded_and_filed_under_its_token() {
    let (_directory, gateway) = start(&[]).await;
    let supervisor = gateway.client(&gateway.enroll(IMPLIED_WORKSPACE, "box").await.secret);
    let batch = |line: &[u8], count| LogBatch {
        lines: vec![Bytes::copy_from_slice(line); count],
        dropped: 0,
    };
    // A batch may have 100 lines, each of up to 64 KiB.
    assert_fails(
        call!(supervisor, push_logs, batch(b"x", 101)),
        Code::InvalidArgument,
        "gateway.log_batch",
    );
    assert_fails(
        call!(supervisor, push_logs, batch(&[0; 65_537], 1)),
        Code::InvalidArgument,
        "gateway.log_line_bytes",
    );
    assert_fails(
        call!(supervisor, push_logs, batch(b"a\nb", 1)),
        Code::InvalidArgument,
        "line break",
    );

    // A line may claim to be from another sandbox, but the token decides where it is filed.
    let kept = [
        batch(br#"{"sandbox":"other"}"#, 100),
        batch(&[0; 65_536], 1),
    ];
    for batch in &kept {
        call!(supervisor, push_logs, batch.clone()).unwrap();
    }
    let page = call!(gateway.admin, read_logs, LogQuery::default()).unwrap();
    assert!(
        page.batches
            == kept.map(|batch| StoredLogs {
                sandbox: "box".into(),
                batch: Some(batch)
            })
    );
}

#[tokio::test]
async fn a_proposal_is_bounded_and_its_own_review_is_not_trusted() {
    let (_directory, gateway) = start(&[]).await;
    let supervisor = gateway.client(&gateway.enroll(IMPLIED_WORKSPACE, "box").await.secret);
    // This offers a proposal to reach `host`, padded to `bytes`, with a review that understates it.
    let offer = async |host: &str, bytes: usize| {
        let endpoint = serde_json::json!({ "host": host, "ports": [443], "proposed": true });
        let proposal = serde_json::json!({
            "id": "mine",
            "status": "pending",
            "intent": "",
            "rejection_reason": "",
            "hashes": ["", ""],
            "entry": { "name": "more", "binaries": ["/**"], "endpoints": [endpoint] },
            "review": { "changes": ["nothing at all"], "flags": [], "added": "", "problem": null },
        });
        call!(
            supervisor,
            offer_proposals,
            Offer {
                proposals: vec![format!("{:bytes$}", proposal.to_string()).into()]
            }
        )
    };
    let pending_id = async || {
        call!(gateway.admin, list_proposals, Listing::default())
            .unwrap()
            .proposals
            .remove(0)
            .id
    };
    let approve = async |id| {
        call!(
            gateway.admin,
            decide_proposal,
            Decision {
                id,
                approve: true,
                ..Decision::default()
            }
        )
    };

    let max_bytes = gateway.limits.size(PROPOSAL_BYTES);
    assert_fails(
        offer("a.test", max_bytes + 1).await,
        Code::InvalidArgument,
        "gateway.proposal_bytes",
    );
    offer("a.test", max_bytes).await.unwrap();
    let first_id = pending_id().await;
    // No policy has been pushed yet, so the gateway has none to add the entry to.
    assert_fails(
        approve(first_id.clone()).await,
        Code::FailedPrecondition,
        "not the gateway's",
    );

    // Changing the proposed entry changes the id, so the old id approves nothing.
    gateway.push(WHOLE_WORKSPACE, "version: 1").await.unwrap();
    offer("b.test", 0).await.unwrap();
    assert_fails(approve(first_id).await, Code::NotFound, "proposal");

    // Approval succeeds only after the reviewer has been shown the gateway's own review.
    assert_fails(
        approve(pending_id().await).await,
        Code::FailedPrecondition,
        "weir proposals show",
    );
    let shown = call!(gateway.admin, get_proposal, by_name(&pending_id().await)).unwrap();
    assert!(String::from_utf8_lossy(&shown.json).contains("any program may reach b.test"));
    // The approval creates the first revision of the sandbox's own policy.
    assert_eq!(approve(shown.id).await.unwrap().version, 1);
    // A supervisor learns the verdict by offering the proposal again.
    assert!(offer("b.test", 0).await.unwrap().verdicts[0].approved);
}
