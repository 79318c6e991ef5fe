//! These tests saturate the budgets of the inspected WebSocket relay, and run out its timeouts.
//!
//! The relay buffers each of a client's text messages in order to evaluate it. Buffering one
//! message is an assembly, and takes a permit.

use std::time::Duration;

use tokio::time::sleep;

use super::harness::{PIPE_BYTES, run_until_idle, seconds_taken, timed};
use super::websocket_harness::{assert_no_permits_in_use, new_harness, open_and_send};
use super::websocket_peers::{
    BINARY, CLOSE, CONTINUATION, FINAL_CONTINUATION, PING, PROTOCOL_ERROR, RawWebSocket, TEXT,
    TEXT_START, TRY_AGAIN_LATER, frame, frame_header, read_all, server_frame,
};

#[tokio::test(start_paused = true)]
async fn assemblies_admit_32_queue_64_and_shed_the_next() {
    let mut harness = new_harness(&[]);
    let mut sessions = Vec::new();
    // Each header declares four bytes that do not follow yet. An admitted message reserves them.
    for _ in 0..32 + 64 {
        sessions.push(open_and_send(&mut harness, frame_header(TEXT, 4)).await);
    }
    let assemblies = harness.meter("websocket.assemblies");
    assert_eq!(
        (
            assemblies.in_use,
            assemblies.waiting,
            harness.meter("memory.bodies").in_use
        ),
        (32, 64, 32 * 4)
    );
    open_and_send(&mut harness, frame_header(TEXT, 4))
        .await
        .assert_closed_with(TRY_AGAIN_LATER)
        .await;
    assert!(
        harness.summary().contains("websocket.assemblies"),
        "{}",
        harness.summary()
    );
    open_and_send(&mut harness, frame(BINARY, "needs none"))
        .await
        .upstream
        .expect(frame(BINARY, "needs none"))
        .await;

    for RawWebSocket { client, upstream } in &mut sessions[32..] {
        client.send("text").await;
        assert!(upstream.is_silent().await);
    }
    // When one client disconnects, its permit serves every waiter in turn.
    sessions.remove(0);
    for RawWebSocket { upstream, .. } in &mut sessions[31..] {
        upstream.expect(frame(TEXT, "text")).await;
    }
    sessions.clear();
    run_until_idle().await;
    assert_no_permits_in_use(&harness);
    assert_eq!(harness.meter("websocket.assemblies").peak, 32);
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_an_assembly_times_out() {
    let mut harness = new_harness(&[("websocket.assemblies", "1")]);
    let mut holder = open_and_send(&mut harness, frame_header(TEXT, 2 * PIPE_BYTES)).await;
    let mut first = open_and_send(&mut harness, frame(TEXT, "a")).await;
    sleep(Duration::from_secs(10)).await;
    // The holder's upstream is not reading yet, so the holder keeps the permit until the first
    // waiter has timed out.
    holder.client.send(vec![b't'; 2 * PIPE_BYTES]).await;
    let mut second = open_and_send(&mut harness, frame(TEXT_START, "b")).await;
    // The wait is 120 seconds, of which just over 10 have passed.
    assert_eq!(
        seconds_taken(first.assert_closed_with(TRY_AGAIN_LATER)).await,
        109
    );

    sleep(Duration::from_secs(9)).await;
    holder
        .upstream
        .expect(frame(TEXT, vec![b't'; 2 * PIPE_BYTES]))
        .await;
    // The time in the wait queue did not count against the message's own timeouts.
    sleep(Duration::from_secs(29)).await;
    second.client.send(frame(FINAL_CONTINUATION, "")).await;
    second.upstream.expect(frame(TEXT, "b")).await;
}

#[tokio::test(start_paused = true)]
async fn a_message_waits_for_memory_and_for_an_inflater() {
    let mut harness = new_harness(&[
        ("memory.websocket_text", "4MiB"),
        ("memory.scratch", "4MiB"),
    ]);
    // A fragmented message reserves the most that a message may have, which is all 4 MiB.
    let mut holder = open_and_send(&mut harness, frame(TEXT_START, "of unknown length")).await;
    let mut shed = open_and_send(&mut harness, frame(TEXT, "a")).await;
    sleep(Duration::from_secs(20)).await;
    // This fragment keeps the holder from reaching its idle timeout of 30 seconds.
    holder.client.send(frame(CONTINUATION, "")).await;
    let mut waiter = open_and_send(&mut harness, frame(TEXT, "b")).await;
    // The wait for memory is 30 seconds, of which just over 20 have passed.
    assert_eq!(
        seconds_taken(shed.assert_closed_with(TRY_AGAIN_LATER)).await,
        9
    );
    drop(holder);
    waiter.upstream.expect(frame(TEXT, "b")).await;

    // This is "Hello", compressed, in a frame that has RSV1 set (RFC 7692, section 7.2.3.1).
    let hello = frame(TEXT | 0x40, b"\xf2\x48\xcd\xc9\xc9\x07\x00");
    // An inflater takes scratch memory, and this leaves none.
    let scratch = harness.resources().pools.scratch(4 << 20).await.unwrap();
    open_and_send(&mut harness, hello.clone())
        .await
        .assert_closed_with(TRY_AGAIN_LATER)
        .await;
    let mut waiter = open_and_send(&mut harness, hello).await;
    drop(scratch);
    waiter.upstream.expect(frame(TEXT, "Hello")).await;
    assert_no_permits_in_use(&harness);
}

#[tokio::test(start_paused = true)]
async fn the_idle_timeout_applies_within_a_message_and_not_between_messages() {
    let mut harness = new_harness(&[]);
    // A message stalls before its payload, between two fragments, or within a frame's header.
    for stalled in [
        frame_header(TEXT, 1),
        frame(TEXT_START, "a"),
        [frame(TEXT_START, "a"), vec![FINAL_CONTINUATION]].concat(),
    ] {
        let mut session = open_and_send(&mut harness, frame(TEXT_START, "in ")).await;
        sleep(Duration::from_millis(29_990)).await;
        session.client.send(frame(FINAL_CONTINUATION, "time")).await;
        session.upstream.expect(frame(TEXT, "in time")).await;
        sleep(Duration::from_secs(600)).await;
        session.client.send(stalled).await;
        assert_eq!(
            seconds_taken(session.assert_closed_with(PROTOCOL_ERROR)).await,
            30
        );
        assert_no_permits_in_use(&harness);
    }
    assert_eq!(harness.meter("websocket.assembly_idle").hits, 3);
}

#[tokio::test(start_paused = true)]
async fn neither_fragments_nor_pings_extend_the_total_timeout() {
    let mut harness = new_harness(&[]);
    for (progress, in_time) in [
        (CONTINUATION, true),
        (CONTINUATION, false),
        (PING, true),
        (PING, false),
    ] {
        let mut session = open_and_send(&mut harness, frame(TEXT_START, "slow")).await;
        // Seven pauses of 17 seconds end one second short of the total timeout.
        for _ in 0..7 {
            sleep(Duration::from_secs(17)).await;
            session.client.send(frame(progress, "")).await;
            if progress == PING {
                session.upstream.expect(frame(PING, "")).await;
            }
        }
        if in_time {
            session.client.send(frame(FINAL_CONTINUATION, "")).await;
            session.upstream.expect(frame(TEXT, "slow")).await;
        } else {
            assert_eq!(
                seconds_taken(session.assert_closed_with(PROTOCOL_ERROR)).await,
                0
            );
        }
        assert_no_permits_in_use(&harness);
    }
    let total = harness.meter("websocket.assembly_total");
    assert_eq!((total.hits, total.peak), (2, 120_000));
}

#[tokio::test(start_paused = true)]
async fn pings_that_the_upstream_does_not_read_cannot_keep_an_assembly_permit() {
    let mut harness = new_harness(&[]);
    let RawWebSocket {
        mut client,
        mut upstream,
    } = open_and_send(&mut harness, frame(TEXT_START, "a")).await;
    // These pings overfill the pipe to the upstream, so the relay blocks in the middle of the text
    // message. The message's idle timeout of 30 seconds still applies.
    let pings = frame(PING, [b'p'; 125]).repeat(PIPE_BYTES / 100);
    client.send(&pings).await;
    assert_eq!(
        timed(read_all(&mut client)).await,
        (server_frame(CLOSE, PROTOCOL_ERROR.to_be_bytes()), 30)
    );
    assert!(read_all(&mut upstream).await == pings[..PIPE_BYTES]);
    assert_no_permits_in_use(&harness);
}

#[tokio::test(start_paused = true)]
async fn forwarding_a_message_to_a_non_reading_upstream_times_out() {
    let mut harness = new_harness(&[]);
    let large = frame(TEXT, vec![b't'; 4 * PIPE_BYTES]);
    let RawWebSocket {
        mut client,
        mut upstream,
    } = open_and_send(&mut harness, large.clone()).await;
    // Forwarding a message may take 120 seconds (`websocket.forward`). After that, both connections
    // are aborted without a close frame.
    sleep(Duration::from_secs(119)).await;
    assert_eq!(
        (
            harness.meter("websocket.assemblies").in_use,
            harness.meter("memory.bodies").in_use
        ),
        (1, 4 * PIPE_BYTES as u64)
    );
    upstream.expect(&large).await;

    // Reading a little does not buy more time.
    client.send(&large).await;
    sleep(Duration::from_secs(100)).await;
    upstream.expect(&large[..PIPE_BYTES]).await;
    assert_eq!(timed(read_all(&mut client)).await, (vec![], 20));
    assert!(
        read_all(&mut upstream).await == large[PIPE_BYTES..2 * PIPE_BYTES],
        "something follows the part of the frame"
    );
    assert_no_permits_in_use(&harness);

    // The deadline and the permit also cover the flush of a message that is small enough to stay in
    // the write buffer. With its 8-byte header, the binary frame fills the pipe exactly.
    let RawWebSocket {
        mut client,
        upstream: _non_reading_upstream,
    } = open_and_send(&mut harness, frame(BINARY, vec![0; PIPE_BYTES - 8])).await;
    client.send(frame(TEXT, "")).await;
    assert_eq!(timed(read_all(&mut client)).await, (vec![], 120));
    assert_eq!(harness.meter("websocket.forward").hits, 2);
    assert_no_permits_in_use(&harness);
}
