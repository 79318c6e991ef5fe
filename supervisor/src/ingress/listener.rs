//! This module runs the accept loops. Each connection gets its own task, which first acquires a
//! connection permit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::sync::watch;
use weir_limits::Exceeded;
use weir_net::{BufferedStream, limit_socket_buffers};

use super::client::{ClientConnection, HttpServices};
use super::connection::ConnectionHandler;
use super::http1;
use crate::admission::connections::{AdmissionTicket, ConnectionAdmission, ConnectionPermit};
use crate::admission::listener_health::ListenerHealth;
use crate::caller::{CallerIdentity, SocketAddrs};
use crate::dns::NameServer;
use crate::error::ErrorKind;
use crate::report::context::AuditContext;
use crate::routing::session::{ClientSession, SessionServices};

/// Says which listener a connection arrived on, and so what its client expects.
#[derive(Clone, Copy, Debug)]
pub enum ListenerKind {
    /// The client connected to the explicit HTTP proxy.
    Proxy,
    /// The connection was intercepted on its way to this address.
    Captured(SocketAddr),
    /// The client connected to the name server over TCP.
    Dns,
}

/// A connection that has just been accepted.
pub(crate) struct AcceptedConnection {
    pub(crate) stream: BufferedStream,
    pub(crate) listener: ListenerKind,
    pub(crate) addrs: SocketAddrs,
    /// The caller, if it is already known. Otherwise it is identified when the policy first needs
    /// it.
    pub(crate) identity: Option<CallerIdentity>,
}

/// Admits accepted connections, and passes each to the handler for its listener.
pub(crate) struct Acceptor {
    pub(crate) admission: Arc<ConnectionAdmission>,
    pub(crate) health: Arc<ListenerHealth>,
    /// While this is true, every connection is closed, including each new one.
    pub(crate) suspended: watch::Sender<bool>,
    pub(crate) sessions: Arc<SessionServices>,
    pub(crate) name_server: NameServer,
    pub(crate) handler: ConnectionHandler,
    pub(crate) http: Arc<HttpServices>,
}

impl Acceptor {
    /// Serves the TCP connections that `accept` returns.
    pub(crate) async fn serve_tcp(
        self: &Arc<Self>,
        mut accept: impl AsyncFnMut() -> io::Result<(TcpStream, ListenerKind)>,
    ) -> ! {
        let mut backlog = self.admission.tracker.watch_backlog();
        loop {
            let (stream, listener) = backlog
                .accept(self.health.accept_with_retry(&mut accept))
                .await;
            match self.prepare_socket(stream, listener) {
                Ok(connection) => self.spawn(connection).await,
                Err(error) => tracing::debug!(%error, "connection closed as it was accepted"),
            }
        }
    }

    fn prepare_socket(
        &self,
        stream: TcpStream,
        listener: ListenerKind,
    ) -> io::Result<AcceptedConnection> {
        let resources = &self.sessions.resources;
        let addrs = SocketAddrs {
            client: stream.peer_addr()?,
            server: stream.local_addr()?,
        };
        // The connection works without these options, so a failure to set them does not end it.
        if let Err(error) = stream.set_nodelay(true) {
            tracing::debug!(%error, "could not set TCP_NODELAY");
        }
        if let Err(error) = limit_socket_buffers(&stream, &resources.limits) {
            tracing::debug!(%error, "could not limit the socket's buffers");
        }
        Ok(AcceptedConnection {
            stream: BufferedStream::new(stream, &resources.buffers),
            listener,
            addrs,
            identity: None,
        })
    }

    /// Starts a task that serves `connection`.
    ///
    /// The returned future completes when the listener may accept again. See [`AdmissionTicket`].
    // This is never inlined, so that the whole pipeline is compiled in this crate, which is
    // optimized for speed.
    #[inline(never)]
    pub(crate) fn spawn(
        self: &Arc<Self>,
        connection: AcceptedConnection,
    ) -> impl Future<Output = ()> + use<> {
        let (ticket, may_accept_again) = self.admission.issue_ticket();
        let acceptor = Arc::clone(self);
        let mut suspended = self.suspended.subscribe();
        tokio::spawn(async move {
            let client = connection.addrs.client;
            tracing::debug!(%client, listener = ?connection.listener, "connection accepted");
            tokio::select! {
                biased;
                _ = suspended.wait_for(|suspended| *suspended) => {}
                () = acceptor.serve(connection, ticket) => {}
            }
            tracing::debug!(%client, "connection closed");
        });
        may_accept_again
    }

    async fn serve(&self, connection: AcceptedConnection, mut ticket: AdmissionTicket) {
        let permit = match self.admission.admit(&mut ticket).await {
            Ok(permit) => permit,
            Err(exceeded) => return Box::pin(self.shed(connection, ticket, exceeded)).await,
        };
        drop(ticket);

        let AcceptedConnection {
            stream,
            listener,
            addrs,
            identity,
        } = connection;
        let client = self.new_client(addrs, identity, permit);
        match listener {
            ListenerKind::Proxy => self.handler.serve_proxy(&client, stream).await,
            ListenerKind::Captured(original_dst) => {
                let destination = self.name_server.captured_destination(original_dst);
                self.handler
                    .serve_captured(&client, stream, destination)
                    .await;
            }
            ListenerKind::Dns => {
                Box::pin(self.name_server.serve_stream(stream, addrs.client)).await;
            }
        }
    }

    /// Rejects a connection that got no permit, with an error that its client can read if possible,
    /// or else a reset.
    async fn shed(
        &self,
        connection: AcceptedConnection,
        ticket: AdmissionTicket,
        exceeded: Exceeded,
    ) {
        let AcceptedConnection {
            stream,
            listener,
            addrs,
            identity,
        } = connection;
        let error = ErrorKind::Overloaded(exceeded).into();
        let authority = match listener {
            ListenerKind::Captured(original_dst) => Some(
                self.name_server
                    .captured_destination(original_dst)
                    .authority,
            ),
            ListenerKind::Proxy | ListenerKind::Dns => None,
        };
        let context = AuditContext {
            authority: authority.as_ref(),
            ..AuditContext::new(addrs.client)
        };
        self.sessions.reporter.record_error(&context, &error);

        if let ListenerKind::Proxy = listener {
            return http1::send_error_without_lingering(stream, &context, &error).await;
        }
        // A captured client may be starting TLS, so it can read an error only after a handshake,
        // which takes a permit.
        if let Some(authority) = authority
            && let Ok(permit) = self.admission.admit_overflow()
        {
            drop(ticket);
            let client = self.new_client(addrs, identity, permit);
            return self
                .handler
                .serve_rejected(&client, stream, authority, error)
                .await;
        }
        stream.abort();
    }

    fn new_client(
        &self,
        addrs: SocketAddrs,
        identity: Option<CallerIdentity>,
        permit: ConnectionPermit,
    ) -> Arc<ClientConnection> {
        let session = ClientSession::new(&self.sessions, addrs, identity);
        Arc::new(ClientConnection {
            session,
            permit,
            http: Arc::clone(&self.http),
        })
    }
}
