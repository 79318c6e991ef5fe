//! These tests splice between real TCP connections on loopback: from a sender, through `source` and
//! `sink`, to a receiver.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net;

use weir_limits::Limits;
use weir_limits::egress::PIPES;

use super::*;
use crate::BufferedStream;

/// Returns the two ends of a TCP connection. The second one is blocking.
fn connection(buffers: &BufferPool) -> (BufferedStream, net::TcpStream) {
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (local, _) = listener.accept().unwrap();
    local.set_nonblocking(true).unwrap();
    (
        BufferedStream::new(TcpStream::from_std(local).unwrap(), buffers),
        peer,
    )
}

#[tokio::test]
async fn a_transfer_larger_than_its_pipe_arrives_whole() {
    let buffers = BufferPool::new(&Limits::default());
    let (mut source, mut sender) = connection(&buffers);
    let (mut sink, mut receiver) = connection(&buffers);
    let sent: Vec<u8> = (0..1_000_000u32).flat_map(u32::to_le_bytes).collect();
    let to_send = sent.clone();
    std::thread::spawn(move || sender.write_all(&to_send).unwrap());
    let receiving = std::thread::spawn(move || {
        let mut received = Vec::new();
        receiver.read_to_end(&mut received).unwrap();
        received
    });

    let splices = Cell::new(0);
    // `splice` returns when the source goes idle, and does nothing while either side has buffered
    // bytes. This loop therefore copies whatever an ordinary read returns, and splices again.
    while source.reader.fill().await.unwrap() {
        sink.writer.write(source.reader.bytes(), &[]).await.unwrap();
        sink.writer.flush().await.unwrap();
        source.reader.consume(source.reader.bytes().len());
        sink.writer
            .splice(&mut source.reader, || splices.set(splices.get() + 1))
            .await
            .unwrap();
    }
    drop(sink);

    assert!(receiving.join().unwrap() == sent);
    assert!(splices.get() > 0);
}

#[tokio::test]
async fn what_follows_a_bulk_transfer_is_not_kept_waiting_for_more() {
    let limits = Limits::default();
    let buffers = BufferPool::new(&limits);
    let (mut source, mut sender) = connection(&buffers);
    let (mut sink, mut receiver) = connection(&buffers);

    // The sender stays open, and sends more only once everything that it has sent has arrived.
    let peers = std::thread::spawn(move || {
        for length in [4 * BULK_THRESHOLD_BYTES + 1, 1, 1] {
            std::thread::scope(|scope| {
                scope.spawn(|| sender.write_all(&vec![7; length]).unwrap());
                receiver.read_exact(&mut vec![0; length]).unwrap();
            });
        }
    });
    while !peers.is_finished() {
        sink.writer.splice(&mut source.reader, || ()).await.unwrap();
    }
    peers.join().unwrap();
    // Past the threshold, a splice waits for large reads. A hit shows that such a wait timed out,
    // which is what lets the last bytes through.
    assert!(limits.reading(PIPE_GATHER).hits > 0);
}

#[tokio::test(start_paused = true)]
async fn an_idle_splice_releases_its_pipe_and_nothing_is_spliced_without_one() {
    let limits = Limits::default();
    let buffers = BufferPool::new(&limits);
    let (mut source, _sender) = connection(&buffers);
    let (mut sink, _receiver) = connection(&buffers);
    let mut permits: Vec<_> = std::iter::from_fn(|| buffers.pipe()).collect();
    assert_eq!(permits.len(), 8, "the default limit on pipes");

    // The first splice gets no pipe, and returns at once. The second gets one, and waits for the
    // idle timeout of 250 ms.
    for milliseconds in [0, 250] {
        let started = tokio::time::Instant::now();
        sink.writer
            .splice(&mut source.reader, || panic!("nothing was sent"))
            .await
            .unwrap();
        assert_eq!(started.elapsed().as_millis(), milliseconds);
        assert_eq!(limits.reading(PIPES).in_use, permits.len() as u64);
        permits.pop();
    }
}

#[tokio::test]
async fn a_reset_of_the_source_is_left_for_its_reader() {
    let buffers = BufferPool::new(&Limits::default());
    let (mut source, sender) = connection(&buffers);
    let (mut sink, _receiver) = connection(&buffers);
    // With a linger time of zero, closing the socket sends a reset.
    rustix::net::sockopt::set_socket_linger(&sender, Some(std::time::Duration::ZERO)).unwrap();
    drop(sender);

    // An error from `splice` concerns only the sink.
    assert_eq!(sink.writer.splice(&mut source.reader, || ()).await, Ok(()));
    assert_eq!(
        source.reader.fill().await,
        Err(TransportError::Io(ErrorKind::ConnectionReset))
    );
}
