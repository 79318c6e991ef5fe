//! This module defines the transport under a [`BufferedStream`](crate::BufferedStream), such as a
//! TCP socket, a TLS session or a stream in memory.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::net::TcpStream;

/// A bidirectional byte stream, with optional hooks that let a buffered stream use it more
/// efficiently.
pub trait AsyncTransport: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    /// Arranges for the peer to see a failure, such as a TCP reset, when the transport is dropped.
    fn reset(&self) {}

    /// Returns `Pending` only if a read would too, which saves the reader from borrowing a buffer
    /// to find that out.
    fn poll_readable(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Returns the TCP socket, if the transport's bytes are exactly those that the socket carries.
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

/// A transport that the reader and the writer of one stream share. It is locked only for the length
/// of one poll.
pub(super) type SharedTransport = Arc<Mutex<dyn AsyncTransport>>;

impl AsyncTransport for TcpStream {
    fn reset(&self) {
        // If this fails, the connection is closed in the ordinary way.
        let _ = self.set_zero_linger();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        // An error counts as readable, so that the read which follows reports it.
        self.poll_read_ready(cx).map(|_| ())
    }

    fn tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl AsyncTransport for DuplexStream {}
