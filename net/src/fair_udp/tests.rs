//! These tests flood a receiver over loopback, and check that other senders are still served.

use std::time::Duration;

use weir_limits::{Layer, Settings};

use super::*;

async fn next_query(receiver: &mut FairUdpReceiver<'_>) -> Vec<u8> {
    let (query, _sender) = receiver.recv().await.unwrap();
    query
}

#[tokio::test]
async fn the_number_of_throttled_sockets_is_bounded() {
    // These are the default limits. A sender may fill a quarter of the queue.
    const MAX_THROTTLED: u16 = 250;
    const QUEUE_CAPACITY: u64 = 1024;
    const SENDER_SHARE: u64 = QUEUE_CAPACITY / 4;

    let limits = Limits::default();
    let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut receiver = FairUdpReceiver::new(&server, &limits);
    for port in 1..=MAX_THROTTLED + 1 {
        for _ in 0..SENDER_SHARE + 1 {
            receiver.push(([127, 0, 0, 1], port).into(), Vec::new(), Instant::now());
        }
        assert_eq!(
            receiver.throttled.contains_key(&port),
            port <= MAX_THROTTLED
        );
    }
    assert_eq!(limits.reading(QUERY_QUEUE).peak, QUEUE_CAPACITY);
}

#[tokio::test]
async fn a_flooding_socket_is_throttled_and_a_quiet_one_is_served() {
    let mut settings = Settings::default();
    settings
        .set(Layer::Operator, "dns.queued_queries", "64")
        .unwrap();
    settings
        .set(Layer::Operator, "dns.flood_pause", "10s")
        .unwrap();
    let limits = Limits::new(&settings);
    let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut receiver = FairUdpReceiver::new(&server, &limits);
    let flooder = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let quiet = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let send = |from: &std::net::UdpSocket, text: &str, count| {
        for _ in 0..count {
            from.send_to(text.as_bytes(), server.local_addr().unwrap())
                .unwrap();
        }
    };

    // A sender may queue a quarter of the 64 queries. The quiet sender is served second, whether or
    // not the flooder exceeds that.
    for (count, hits) in [(16, 0), (17, 1)] {
        send(&flooder, "flood", count);
        send(&quiet, "quiet", 1);
        let mut received = Vec::new();
        // Either way, 16 queries of the flooder and the quiet one are queued. A 17th is dropped,
        // which counts as a hit and throttles the flooder with a socket filter.
        for _ in 0..17 {
            received.push(next_query(&mut receiver).await);
        }
        assert_eq!(received[1], b"quiet");
        assert_eq!(limits.reading(QUERY_QUEUE).hits, hits);
    }

    // Nothing reads during this flood, which would overflow the kernel's buffer many times without
    // the filter.
    send(&flooder, "flood", 5000);
    send(&quiet, "quiet", 1);
    let quiet_query = async { while next_query(&mut receiver).await != b"quiet" {} };
    timeout(Duration::from_secs(60), quiet_query)
        .await
        .expect("the quiet query was lost");

    // The throttle is lifted once the flood has paused.
    tokio::time::pause();
    let drain = async { while receiver.recv().await.is_ok() {} };
    let _ = timeout(Duration::from_secs(25), drain).await;
    tokio::time::resume();
    assert!(receiver.throttled.is_empty());
    send(&flooder, "again", 1);
    assert_eq!(next_query(&mut receiver).await, b"again");
}
