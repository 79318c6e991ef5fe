//! This module opens an HTTP/2 connection to an upstream, and drives it in a background task.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::task::AbortHandle;
use weir_limits::egress::HANDSHAKE_IDLE;
use weir_limits::{Deadline, Exceeded, Limits, Permit};
use weir_net::{ConnectionLease, Upstream};

use crate::codec::http2::paced::PacedStream;
use crate::codec::http2::settings::client_settings;
use crate::error::StreamError;

/// An HTTP/2 connection that the requests of one client share. It closes when it is dropped.
pub(super) struct MultiplexedConnection {
    sender: SendRequest<Bytes>,
    driver: AbortHandle,
    expired_timeout: Arc<OnceLock<Exceeded>>,
    /// The lease says for how long the connection may go on taking new requests.
    lease: ConnectionLease,
    limits: Limits,
}

impl MultiplexedConnection {
    /// Starts HTTP/2 on `upstream`, and returns once the peer has answered a ping, which proves
    /// that it speaks HTTP/2.
    ///
    /// `permit` counts the connection against `http2.connections` until it closes.
    pub(super) async fn handshake(
        upstream: Upstream,
        permit: Permit,
        limits: &Limits,
    ) -> Result<Self, StreamError> {
        let lease = upstream.lease();
        let stream = PacedStream::from_server(upstream.stream);
        let expired_timeout = stream.expired_timeout();
        let deadline = Deadline::idle(limits, HANDSHAKE_IDLE);

        let handshake = client_settings(limits).handshake(stream);
        let (sender, mut connection) = deadline.run(handshake).await??;
        let mut pings = connection.ping_pong().ok_or(StreamError::Http2)?;
        let driver = tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(error = %StreamError::from(error), "upstream HTTP/2 connection failed");
            }
            drop(permit);
        });

        // From here on, an early return drops `this`, which stops the driver.
        let this = Self {
            sender,
            driver: driver.abort_handle(),
            expired_timeout,
            lease,
            limits: limits.clone(),
        };
        deadline.run(pings.ping(h2::Ping::opaque())).await??;
        Ok(this)
    }

    /// Returns the timeout that ended the connection, if one did.
    pub(super) fn expired_timeout(&self) -> Option<Exceeded> {
        self.expired_timeout.get().copied()
    }

    /// Returns a handle for opening a stream.
    pub(super) fn sender(&self) -> SendRequest<Bytes> {
        self.sender.clone()
    }

    /// Returns whether another stream can be opened: the lease is valid, and there was no error,
    /// close or GOAWAY.
    pub(super) fn is_open(&self) -> bool {
        let ready = self
            .sender()
            .poll_ready(&mut Context::from_waker(Waker::noop()));
        self.lease.is_valid(&self.limits)
            && !self.driver.is_finished()
            && matches!(ready, Poll::Ready(Ok(())))
    }
}

impl Drop for MultiplexedConnection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}
