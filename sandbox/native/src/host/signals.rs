//! This module receives any of several Unix signals as one asynchronous stream.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// A stream of signal numbers.
pub(super) struct SignalStream(Vec<(i32, Signal)>);

impl SignalStream {
    /// Starts to handle each signal in `numbers`. This must be called within a runtime.
    pub(super) fn new(numbers: &[i32]) -> io::Result<SignalStream> {
        let listen = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        numbers
            .iter()
            .copied()
            .map(listen)
            .collect::<io::Result<_>>()
            .map(SignalStream)
    }

    /// Waits for a signal, and returns its number. This is cancel-safe.
    pub(super) async fn next(&mut self) -> i32 {
        poll_fn(|context| {
            for (number, signal) in &mut self.0 {
                if signal.poll_recv(context).is_ready() {
                    return Poll::Ready(*number);
                }
            }
            Poll::Pending
        })
        .await
    }
}
