//! The upstream connections that a route keeps between requests.

use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use tokio::task::AbortHandle;
use weir_limits::egress::HANDSHAKE_IDLE;
use weir_limits::http::RESPONSE_HEAD_BYTES;
use weir_limits::http2::{CONNECTION_STREAMS, RESETS, SEND_BUFFER, UPSTREAM_WINDOW};
use weir_limits::{Deadline, Exceeded, Limits, Permit};
use weir_net::{ConnectionLease, Upstream};

use crate::framing::figure;
use crate::framing::paced::Paced;
use crate::lock;
use crate::refusal::StreamError;

/// The upstream connections that belong to one client's route.
#[derive(Default)]
pub(crate) struct Links {
    /// Dialled before the client spoke, or authenticated as it.
    own: Mutex<Option<Upstream>>,
    speaks: Mutex<Speaks>,
    /// Held while HTTP/2 is being offered, so that a burst of streams makes one connection.
    pub(crate) negotiating: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
pub(crate) enum Speaks {
    #[default]
    Unknown,
    Http1Only,
    Http2(Arc<Multiplexed>),
}

impl Links {
    pub(crate) fn put_own(&self, upstream: Upstream) {
        *lock(&self.own) = Some(upstream);
    }

    /// Its own connection, if that has TLS exactly when `tls` asks for it.
    pub(crate) fn take_own(&self, tls: bool) -> Option<Upstream> {
        lock(&self.own).take_if(|own| own.is_tls() == tls)
    }

    /// Its own connection, if that passes `test` and may take a request.
    pub(crate) fn take_quiet(&self, test: impl FnOnce(&mut Upstream) -> bool) -> Option<Upstream> {
        let mut own = lock(&self.own).take_if(test)?;
        own.is_ready().then_some(own)
    }

    pub(crate) fn set_speaks(&self, speaks: Speaks) {
        *lock(&self.speaks) = speaks;
    }

    pub(crate) fn speaks(&self) -> Speaks {
        let mut speaks = lock(&self.speaks);
        if matches!(&*speaks, Speaks::Http2(shared) if !shared.is_open()) {
            *speaks = Speaks::Unknown;
        }
        speaks.clone()
    }
}

/// A connection that the streams of one client share. It closes when the last of them lets go.
pub(crate) struct Multiplexed {
    sender: SendRequest<Bytes>,
    driver: AbortHandle,
    late: Arc<OnceLock<Exceeded>>,
    lease: ConnectionLease,
    limits: Limits,
}

impl Multiplexed {
    /// Returns once the peer has answered a ping, which shows that it speaks HTTP/2.
    pub(crate) async fn start(upstream: Upstream, permit: Permit, limits: &Limits) -> Result<Self, StreamError> {
        let (streams, window) = (figure(limits, CONNECTION_STREAMS), figure(limits, UPSTREAM_WINDOW));
        let lease = upstream.lease();
        let paced = Paced::from_server(upstream.stream);
        let late = paced.late();
        let handshake = Builder::new()
            .enable_push(false)
            .initial_window_size(window)
            .initial_connection_window_size(streams * window)
            .max_send_buffer_size(limits.size(SEND_BUFFER))
            .max_header_list_size(figure(limits, RESPONSE_HEAD_BYTES))
            .max_concurrent_reset_streams(limits.size(RESETS))
            .max_local_error_reset_streams(Some(limits.size(RESETS)))
            .handshake(paced);
        let deadline = Deadline::idle(limits, HANDSHAKE_IDLE);
        let (sender, mut connection) = deadline.run(handshake).await??;
        let mut pings = connection.ping_pong().ok_or(StreamError::Http2)?;
        let driver = tokio::spawn(async move { drop((connection.await, permit)) }).abort_handle();
        let started = Self { sender, driver, late, lease, limits: limits.clone() };
        deadline.run(pings.ping(h2::Ping::opaque())).await??;
        Ok(started)
    }

    /// The deadline that ended the connection, if one did.
    pub(crate) fn late(&self) -> Option<Exceeded> {
        self.late.get().copied()
    }

    pub(crate) fn sender(&self) -> SendRequest<Bytes> {
        self.sender.clone()
    }

    /// Whether it can take another stream: its lease is valid, and it has not failed, closed or been told to go away.
    fn is_open(&self) -> bool {
        let ready = self.sender().poll_ready(&mut Context::from_waker(Waker::noop()));
        self.lease.is_valid(&self.limits) && !self.driver.is_finished() && matches!(ready, Poll::Ready(Ok(())))
    }
}

impl Drop for Multiplexed {
    fn drop(&mut self) {
        self.driver.abort();
    }
}
