//! Tests of the channel, which multiplexes streams over one port: first of two state machines that
//! exchange frames directly, and then of whole channels over a socket pair.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use weir_limits::vm::{ANSWER, FRAME_BYTES, QUEUE_BYTES, STREAMS, WINDOW};
use weir_limits::{Layer, Limit, Limits, Settings};

use super::frame::{Frame, FrameKind, HEADER_BYTES};
use super::{Channel, ChannelState, CloseReason, ProtocolError, Side};
use crate::blocking::{BlockingStream, block_on};

/// The id of the first stream that a guest opens. A guest's ids are odd, and a host's are even.
const FIRST_GUEST_STREAM: u32 = 1;

/// Returns the host's end and the guest's.
fn state_pair() -> (ChannelState, ChannelState) {
    (
        ChannelState::new(Side::Host, &Limits::default()),
        ChannelState::new(Side::Guest, &Limits::default()),
    )
}

/// Delivers frames in both directions until neither end has any more to send.
fn exchange(one: &mut ChannelState, other: &mut ChannelState) {
    while one.has_output() || other.has_output() {
        other.receive(&one.transmit());
        one.receive(&other.transmit());
    }
}

fn expect_ready<T>(poll: Poll<T>) -> T {
    let Poll::Ready(value) = poll else {
        panic!("the operation is pending")
    };
    value
}

/// Opens a stream from `opener`, accepts it on `other`, and returns its id.
fn connect(opener: &mut ChannelState, other: &mut ChannelState) -> u32 {
    let id = expect_ready(opener.open(b"", Waker::noop())).unwrap();
    exchange(opener, other);
    assert_eq!(
        expect_ready(other.accept(Waker::noop())),
        Some((id, Vec::new()))
    );
    id
}

/// Delivers a frame that the peer's state machine did not produce, as a hostile peer could.
fn inject_frame(receiver: &mut ChannelState, kind: FrameKind, stream_id: u32, payload: &[u8]) {
    let mut encoded = Vec::new();
    Frame {
        kind,
        stream_id,
        payload,
    }
    .encode(&mut encoded);
    receiver.receive(&encoded);
}

/// Returns the limit whose violation closed the channel, if that is why it closed.
fn exceeded_limit(state: &ChannelState) -> Option<Limit> {
    let CloseReason::ProtocolError(ProtocolError::Limit(exceeded)) = state.close_reason()? else {
        return None;
    };
    Some(exceeded.limit())
}

fn start_channel(
    port: &UnixStream,
    side: Side,
    limits: &Limits,
) -> (Channel, thread::JoinHandle<()>) {
    Channel::start(
        side,
        port.try_clone().unwrap(),
        port.try_clone().unwrap(),
        limits,
    )
    .unwrap()
}

#[test]
fn a_stalled_stream_fills_its_window_and_blocks_no_other_stream() {
    // This does not divide the window, so the last write to the stalled stream is a partial one.
    const CHUNK_BYTES: usize = 5000;

    let (mut host, mut guest) = state_pair();
    let stalled = connect(&mut guest, &mut host);
    let flowing = connect(&mut guest, &mut host);
    let mut sent = 0;
    while let Poll::Ready(count) = guest.write(stalled, &[1; CHUNK_BYTES], Waker::noop()) {
        sent += count.unwrap();
        exchange(&mut guest, &mut host);
    }
    assert_eq!(sent, Limits::default().size(WINDOW));

    // The other stream carries several windows' worth meanwhile.
    for round in 0..200 {
        let written =
            expect_ready(guest.write(flowing, &[round; CHUNK_BYTES], Waker::noop())).unwrap();
        assert_eq!(written, CHUNK_BYTES);
        exchange(&mut guest, &mut host);
        let mut received = [0; CHUNK_BYTES];
        // A chunk that wraps around the end of the ring buffer takes two reads.
        let first = expect_ready(host.read(flowing, &mut received, Waker::noop())).unwrap();
        let _ = host.read(flowing, &mut received[first..], Waker::noop());
        assert_eq!(received, [round; CHUNK_BYTES]);
    }

    assert_eq!(host.close_reason(), None);
    // The stalled stream's window is full, so one more byte breaks the protocol.
    inject_frame(&mut host, FrameKind::Data, stalled, b"x");
    assert_eq!(exceeded_limit(&host), Some(WINDOW));
}

#[test]
fn a_stream_over_the_limit_waits_and_a_forced_one_is_rejected() {
    let (mut host, mut guest) = state_pair();
    let ids: Vec<_> = (0..Limits::default().get(STREAMS))
        .map(|_| connect(&mut guest, &mut host))
        .collect();
    assert!(guest.open(b"", Waker::noop()).is_pending());
    // Each side has its own allowance of streams.
    connect(&mut host, &mut guest);

    guest.close(ids[0]);
    exchange(&mut guest, &mut host);
    assert!(
        guest.open(b"", Waker::noop()).is_pending(),
        "the host still holds its end"
    );
    host.close(ids[0]);
    exchange(&mut guest, &mut host);
    connect(&mut guest, &mut host);

    let unused_guest_id = 99_999;
    inject_frame(&mut host, FrameKind::Open, unused_guest_id, b"");
    assert_eq!(exceeded_limit(&host), Some(STREAMS));
}

#[test]
fn a_frame_over_the_limit_is_rejected_by_its_header() {
    let (mut host, _) = state_pair();
    let max_bytes = Limits::default().size(FRAME_BYTES);
    inject_frame(
        &mut host,
        FrameKind::Open,
        FIRST_GUEST_STREAM,
        &vec![0; max_bytes],
    );
    assert_eq!(host.close_reason(), None);

    let mut oversized = Vec::new();
    let payload = &vec![0; max_bytes + 1];
    Frame {
        kind: FrameKind::Data,
        stream_id: FIRST_GUEST_STREAM,
        payload,
    }
    .encode(&mut oversized);
    host.receive(&oversized[..HEADER_BYTES]);
    assert_eq!(exceeded_limit(&host), Some(FRAME_BYTES));
}

#[test]
fn a_peer_that_never_reads_cannot_grow_the_queue() {
    const CHUNK_BYTES: usize = 4096;

    let (mut host, mut guest) = state_pair();
    let ids = [(); 4].map(|()| connect(&mut host, &mut guest));
    for id in ids {
        while host.write(id, &[0; CHUNK_BYTES], Waker::noop()).is_ready() {}
    }
    // Data may fill only a quarter of the queue. Sizes are compared in whole chunks, to ignore the
    // frames' headers.
    let data_share = Limits::default().size(QUEUE_BYTES) / 4;
    assert_eq!(
        host.transmit().len() / CHUNK_BYTES,
        data_share / CHUNK_BYTES,
        "writers wait"
    );

    // Each stream that the peer opens makes the host queue a `Finish` and a `Close`, which the peer
    // never reads.
    for _ in 0..100_000 {
        inject_frame(&mut host, FrameKind::Open, FIRST_GUEST_STREAM, b"");
        let Some((id, _)) = expect_ready(host.accept(Waker::noop())) else {
            break;
        };
        host.close(id);
        inject_frame(&mut host, FrameKind::Close, FIRST_GUEST_STREAM, b"");
    }
    assert_eq!(exceeded_limit(&host), Some(QUEUE_BYTES));
}

#[test]
fn unexpected_frames_close_the_channel() {
    // Each case lists frames as a kind, a stream id and a payload. The guest has already opened
    // stream 1.
    let cases: [&[(FrameKind, u32, &[u8])]; 7] = [
        // Even ids are the host's.
        &[(FrameKind::Open, 2, b"")],
        // The stream is already open.
        &[(FrameKind::Open, 1, b"")],
        // The stream was never opened.
        &[(FrameKind::Data, 3, b"x")],
        // This credits a byte that was never sent.
        &[(FrameKind::Credit, 1, &1_u32.to_le_bytes())],
        &[(FrameKind::Finish, 1, b""), (FrameKind::Data, 1, b"x")],
        &[(FrameKind::Close, 1, b""), (FrameKind::Close, 1, b"")],
        // Only the host may begin a shutdown.
        &[(FrameKind::Goodbye, 0, b"")],
    ];
    for frames in cases {
        let (mut host, mut guest) = state_pair();
        connect(&mut guest, &mut host);
        for &(kind, stream_id, payload) in frames {
            inject_frame(&mut host, kind, stream_id, payload);
        }
        assert_eq!(
            host.close_reason(),
            Some(CloseReason::ProtocolError(ProtocolError::UnexpectedFrame)),
            "{frames:?}"
        );
    }
}

#[test]
fn a_reset_stream_is_distinguished_from_a_finished_one() {
    let (mut host, mut guest) = state_pair();
    let finished = connect(&mut guest, &mut host);
    let reset = connect(&mut guest, &mut host);
    for id in [finished, reset] {
        expect_ready(host.write(id, b"last", Waker::noop())).unwrap();
    }
    host.reset(reset);
    host.close(finished);
    host.close(reset);
    exchange(&mut host, &mut guest);

    let mut read =
        |id| expect_ready(guest.read(id, &mut [0; 9], Waker::noop())).map_err(|error| error.kind());
    let data_length = b"last".len();
    assert_eq!([read(finished), read(finished)], [Ok(data_length), Ok(0)]);
    assert_eq!(
        [read(reset), read(reset)],
        [Ok(data_length), Err(io::ErrorKind::ConnectionReset)]
    );
}

#[tokio::test]
async fn many_streams_cross_a_port_and_a_goodbye_leaves_it_clean() {
    let limits = Limits::default();
    let (host_port, guest_port) = UnixStream::pair().unwrap();
    // The second round reuses the port, as a guest does after a suspension.
    for _ in 0..2 {
        let (host, _) = start_channel(&host_port, Side::Host, &limits);
        let (guest, guest_writer) = start_channel(&guest_port, Side::Guest, &limits);
        let mut clients = tokio::task::JoinSet::new();
        for number in 0..20u8 {
            let mut stream = host.open(&[number]).await.unwrap();
            let (mut echo, header) = guest.accept().await.unwrap();
            assert_eq!(header, [number]);
            tokio::spawn(async move { tokio::io::copy(&mut echo.clone(), &mut echo).await });
            clients.spawn(async move {
                let sent: Vec<u8> = (0..=number).cycle().take(300_000).collect();
                let mut received = Vec::new();
                let mut reader = stream.clone();
                let write = async { stream.write_all(&sent).await.and(stream.shutdown().await) };
                tokio::try_join!(write, reader.read_to_end(&mut received)).unwrap();
                assert!(received == sent);
            });
        }
        clients.join_all().await;

        let mut open_stream = host.open(b"").await.unwrap();
        host.send_goodbye();
        assert_eq!(
            (host.closed().await, guest.closed().await),
            (CloseReason::Goodbye, CloseReason::Goodbye)
        );
        assert!(open_stream.read_u8().await.is_err());
        guest_writer.join().unwrap();
    }
}

#[test]
fn a_silent_or_trickling_peer_times_out() {
    let mut settings = Settings::default();
    let timeout_ms = 30;
    settings
        .set_value(Layer::Operator, ANSWER, timeout_ms)
        .unwrap();
    let short_timeout = Limits::new(&settings);
    let limits = Limits::default();
    let (host_port, guest_port) = UnixStream::pair().unwrap();
    let (host, _) = start_channel(&host_port, Side::Host, &limits);
    let (guest, _) = start_channel(&guest_port, Side::Guest, &limits);

    for trickles in [false, true] {
        let host_stream = block_on(&limits, host.open(b"")).unwrap().unwrap();
        let (guest_stream, _) = block_on(&limits, guest.accept()).unwrap().unwrap();
        let mut reader = BlockingStream::new(host_stream, &short_timeout);
        let mut writer = BlockingStream::new(guest_stream, &limits);
        let peer = thread::spawn(move || {
            while trickles && writer.write_all(b".").is_ok() {
                thread::sleep(Duration::from_millis(2));
            }
            // Returning the stream keeps it open until the thread is joined.
            writer
        });

        let error = reader.read_to_end(&mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("vm.answer_timeout"), "{error}");
        drop(reader);
        peer.join().unwrap();
    }
}
