//! The single HTTP/2 connection to a service. It is opened on first use, and opened again after it
//! has been lost.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{Builder, Connection, SendRequest};
use h2::{Ping, PingPong};
use rustls::pki_types::ServerName;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;
use tokio_rustls::TlsConnector;
use weir_limits::http::REQUEST_HEAD_BYTES;
use weir_limits::middleware::{
    CLOSING_STREAMS, CONNECT_TIMEOUT, PING_TIMEOUT, SEND_BUFFER_BYTES, SESSIONS, WINDOW_BYTES, WORK,
};
use weir_limits::policy::MIDDLEWARE_CONFIGS;
use weir_limits::{Deadline, Limits, lock};
use weir_net::TlsError;

use super::connector::{ServiceConnector, ServiceStream};
use crate::error::GrpcError;
use crate::registration::Registration;

const PING_INTERVAL: Duration = Duration::from_secs(10);

/// A reconnecting HTTP/2 channel to one service.
pub(super) struct ServiceChannel {
    dialer: Arc<ChannelDialer>,
    connection: Mutex<Option<ConnectionTask>>,
}

/// Everything that is needed to open a connection.
struct ChannelDialer {
    registration: Arc<Registration>,
    connector: Arc<dyn ServiceConnector>,
    limits: Limits,
}

/// The outcome of an attempt to connect, which is unset while the attempt is in progress.
type ConnectOutcome = Arc<SetOnce<Result<SendRequest<Bytes>, GrpcError>>>;

/// The task that opens one connection and then drives it.
///
/// Because a task connects, a call that times out leaves the attempt running for the next call.
/// Once the channel has dropped this handle, the connection closes with its last stream.
struct ConnectionTask {
    outcome: ConnectOutcome,
    handle: AbortHandle,
}

/// The parts of a connection whose handshake is complete.
struct OpenConnection {
    sender: SendRequest<Bytes>,
    connection: Connection<Box<dyn ServiceStream>>,
    pings: PingPong,
}

impl ServiceChannel {
    /// Creates a channel that has not connected yet.
    pub(super) fn new(
        registration: &Arc<Registration>,
        connector: &Arc<dyn ServiceConnector>,
        limits: &Limits,
    ) -> Self {
        let dialer = ChannelDialer {
            registration: Arc::clone(registration),
            connector: Arc::clone(connector),
            limits: limits.clone(),
        };
        Self {
            dialer: Arc::new(dialer),
            connection: Mutex::default(),
        }
    }

    /// Returns a handle for opening streams. If it has to connect, it waits for at most
    /// `middleware.connect_timeout`.
    pub(super) async fn sender(&self) -> Result<SendRequest<Bytes>, GrpcError> {
        let outcome = {
            let mut connection = lock(&self.connection);
            connection.take_if(|task| !task.is_usable());
            Arc::clone(
                &connection
                    .get_or_insert_with(|| self.spawn_connection())
                    .outcome,
            )
        };
        outcome.wait().await.clone()
    }

    fn spawn_connection(&self) -> ConnectionTask {
        let outcome = ConnectOutcome::default();
        let task = tokio::spawn(Arc::clone(&self.dialer).run_connection(Arc::clone(&outcome)));
        ConnectionTask {
            outcome,
            handle: task.abort_handle(),
        }
    }
}

impl ConnectionTask {
    /// Returns whether the connection is still being opened, or is open and accepts new streams.
    fn is_usable(&self) -> bool {
        if self.handle.is_finished() {
            return false;
        }
        match self.outcome.get() {
            None => true,
            Some(Err(_)) => false,
            Some(Ok(sender)) => {
                let readiness = sender
                    .clone()
                    .poll_ready(&mut Context::from_waker(Waker::noop()));
                matches!(readiness, Poll::Ready(Ok(())))
            }
        }
    }
}

impl ChannelDialer {
    /// Connects, publishes the outcome, and drives the connection until it closes or stops
    /// answering pings.
    async fn run_connection(self: Arc<Self>, outcome: ConnectOutcome) {
        let opened = Deadline::total(&self.limits, CONNECT_TIMEOUT)
            .run(self.open())
            .await;
        // Setting the outcome cannot fail, since only this task sets it.
        let OpenConnection {
            sender,
            connection,
            pings,
        } = match opened.map_err(GrpcError::Limit).flatten() {
            Ok(opened) => opened,
            Err(error) => {
                let _ = outcome.set(Err(error));
                return;
            }
        };
        let _ = outcome.set(Ok(sender));
        // h2 keeps the connection open for as long as any sender exists, so this task must not keep
        // one alive.
        drop(outcome);

        tokio::select! {
            _ = connection => {}
            () = self.ping_until_unresponsive(pings) => {}
        }
    }

    async fn ping_until_unresponsive(&self, mut pings: PingPong) {
        let deadline = Deadline::idle(&self.limits, PING_TIMEOUT);
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            let has_answered = deadline
                .run(pings.ping(Ping::opaque()))
                .await
                .is_ok_and(|pong| pong.is_ok());
            if !has_answered {
                return;
            }
        }
    }

    /// Opens a connection. It returns only once the peer has answered a ping, which shows that it
    /// speaks HTTP/2.
    async fn open(&self) -> Result<OpenConnection, GrpcError> {
        let stream = self.connector.connect(&self.registration.authority).await?;
        let stream = self.start_tls(stream).await?;
        let (sender, mut connection) = http2_builder(&self.limits).handshake(stream).await?;

        let mut pings = connection.ping_pong().ok_or(GrpcError::Disconnected)?;
        tokio::select! {
            biased;
            closed = &mut connection => return Err(closed.err().map_or(GrpcError::Disconnected, GrpcError::from)),
            pong = pings.ping(Ping::opaque()) => pong?,
        };
        Ok(OpenConnection {
            sender,
            connection,
            pings,
        })
    }

    /// Wraps `stream` in TLS, unless the service's endpoint is `http://`.
    async fn start_tls(
        &self,
        stream: Box<dyn ServiceStream>,
    ) -> Result<Box<dyn ServiceStream>, GrpcError> {
        let Some(trust) = &self.registration.trust else {
            return Ok(stream);
        };
        let host = &self.registration.authority.host;
        let server_name = match host.ip() {
            Some(address) => ServerName::from(address),
            None => {
                ServerName::try_from(host.as_str().to_owned()).map_err(|_| GrpcError::Unresolved)?
            }
        };
        let connector = TlsConnector::from(trust.client_config());
        let handshake = connector
            .with_alpn(vec![b"h2".into()])
            .connect(server_name, stream);
        match handshake.await.map_err(TlsError::from) {
            Ok(stream) => Ok(Box::new(stream)),
            Err(TlsError::UnknownIssuer) => Err(GrpcError::UnknownIssuer),
            Err(other) => Err(GrpcError::Tls(other)),
        }
    }
}

fn http2_builder(limits: &Limits) -> Builder {
    let clamp = |value: u64| u32::try_from(value).unwrap_or(u32::MAX);
    let ceiling = |limit: weir_limits::Limit| limit.row().ceiling;
    // The connection's window covers every stream's, so that a stream which nobody reads cannot
    // block the others.
    let max_streams =
        ceiling(WORK) + ceiling(SESSIONS) * ceiling(MIDDLEWARE_CONFIGS) + ceiling(CLOSING_STREAMS);
    let stream_window = limits.get(WINDOW_BYTES);

    let mut builder = Builder::new();
    builder
        .enable_push(false)
        .initial_window_size(clamp(stream_window))
        .initial_connection_window_size(clamp(max_streams * stream_window))
        .max_send_buffer_size(limits.size(SEND_BUFFER_BYTES))
        .max_header_list_size(clamp(limits.get(REQUEST_HEAD_BYTES)));
    builder
}
