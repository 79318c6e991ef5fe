//! These tests check how much memory a buffered stream holds, the order of its writes, and how it
//! closes.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, timeout};
use weir_limits::process::STREAMS;
use weir_limits::{BufferPool, Limits, egress};

use super::*;
use crate::error::TransportError;

/// This is the default size of the buffer pool.
const POOL_BYTES: usize = 40 << 20;

/// Returns a stream, its peer and its limits. The peer accepts `capacity` bytes before a write has
/// to wait.
fn pair(capacity: usize) -> (BufferedStream, DuplexStream, Limits) {
    let limits = Limits::default();
    let (local, peer) = duplex(capacity);
    (
        BufferedStream::new(local, &BufferPool::new(&limits)),
        peer,
        limits,
    )
}

#[tokio::test(start_paused = true)]
async fn an_idle_reader_keeps_only_unread_bytes() {
    let (mut stream, mut peer, limits) = pair(1 << 20);
    // A small remainder is not charged to the pool at all.
    for (unread, charged) in [(100, 0), (9000, 9000)] {
        peer.write_all(&vec![7; unread - stream.reader.bytes().len()])
            .await
            .unwrap();
        assert_eq!(stream.reader.fill().await, Ok(true));
        // A read that has to wait gives the large buffer back, and keeps a copy of the unread
        // bytes.
        assert!(
            timeout(Duration::from_secs(1), stream.reader.fill())
                .await
                .is_err()
        );
        assert_eq!(stream.reader.bytes(), vec![7; unread]);
        assert_eq!(limits.reading(STREAMS).in_use, charged);
    }
    stream.reader.consume(9000);
    assert_eq!(limits.reading(STREAMS).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn small_and_large_writes_arrive_in_order() {
    let (mut stream, mut peer, _) = pair(1000);
    // Small writes are staged and sent together, while a large one is sent at once.
    let writes = [vec![1; 10], vec![2; 50_000], vec![3; 4000], vec![4; 4000]];
    let send = async {
        for data in &writes {
            stream.writer.write(data, b"|").await.unwrap();
        }
        let linger = false;
        stream.close(linger).await;
    };
    let mut received = Vec::new();
    let ((), read) = tokio::join!(send, peer.read_to_end(&mut received));
    read.unwrap();
    assert_eq!(received, [writes.join(&b'|'), b"|".to_vec()].concat());
}

#[tokio::test(start_paused = true)]
async fn a_large_head_is_charged_only_while_it_waits() {
    // A head that the peer accepts at once needs nothing from the pool. One that waits is charged
    // twice its size.
    for (capacity, reserved, charged, is_sent) in
        [(10_000, POOL_BYTES, 0, true), (8, 0, 18_000, false)]
    {
        let (mut stream, _idle_peer, limits) = pair(capacity);
        let _reservation = stream.reader.buffers().reserve(reserved).unwrap();
        stream.writer.staged().extend_from_slice(&[0; 9000]);
        let flushed = timeout(Duration::from_secs(1), stream.writer.flush()).await;
        assert_eq!(flushed == Ok(Ok(())), is_sent);
        assert_eq!(limits.reading(STREAMS).peak, reserved as u64 + charged);
    }

    // A head that has to wait while the pool is exhausted fails.
    let (mut stream, _idle_peer, _) = pair(8);
    let _whole_pool = stream.reader.buffers().reserve(POOL_BYTES).unwrap();
    stream.writer.staged().extend_from_slice(&[0; 9000]);
    let flushed = stream.writer.flush().await;
    assert!(matches!(flushed, Err(TransportError::Limit(exceeded)) if exceeded.limit() == STREAMS));
}

#[tokio::test(start_paused = true)]
async fn closing_times_out_if_the_peer_does_not_respond() {
    // The close waits either for the peer to close its side, or for it to accept the unsent bytes.
    for unsent in [&b""[..], b"more than the peer will take"] {
        let (mut stream, _idle_peer, limits) = pair(8);
        stream.writer.staged().extend_from_slice(unsent);
        let started = Instant::now();
        let linger = true;
        stream.close(linger).await;
        assert_eq!(
            started.elapsed(),
            Duration::from_secs(2),
            "the default of `egress.close`"
        );
        assert_eq!(limits.reading(egress::CLOSE).hits, 1);
    }
}
