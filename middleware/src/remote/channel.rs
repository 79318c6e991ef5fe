//! The one HTTP/2 connection to a service, made when it is first needed and again when it has gone.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{Builder, Connection, SendRequest};
use h2::{Ping, PingPong};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;
use tokio_rustls::TlsConnector;
use weir_l7::{Authority, Host};
use weir_limits::middleware::{
    CLOSING_STREAMS, CONNECT_TIMEOUT, PING_TIMEOUT, SEND_BUFFER_BYTES, SESSIONS, WINDOW_BYTES, WORK,
};
use weir_limits::policy::MIDDLEWARE_CONFIGS;
use weir_limits::{Deadline, Limits, http};
use weir_net::{BoxedFuture, TlsError};

use crate::error::GrpcError;
use crate::lock;
use crate::registration::Registration;

const PING_INTERVAL: Duration = Duration::from_secs(10);

/// A connection to a service, before any TLS.
pub trait ServiceStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ServiceStream for T {}

/// Where those come from. The operator names a service, so its address may be of any class.
pub trait ServiceConnector: Send + Sync {
    /// Connects. The caller supplies the deadline.
    fn connect<'a>(&'a self, to: &'a Authority) -> BoxedFuture<'a, Result<Box<dyn ServiceStream>, GrpcError>>;
}

/// TCP, to the address that the operator has pinned a name to or else to what the system resolves it to.
pub struct TcpConnector(pub HashMap<Host, IpAddr>);

pub(crate) struct Channel {
    dialer: Arc<Dialer>,
    link: Mutex<Option<Link>>,
}

struct Dialer {
    registration: Arc<Registration>,
    connect: Arc<dyn ServiceConnector>,
    limits: Limits,
}

type Opened = Arc<SetOnce<Result<SendRequest<Bytes>, GrpcError>>>;

/// A task connects, so that a call which gives up leaves the attempt to the next. It ends with its last stream.
struct Link {
    opened: Opened,
    task: AbortHandle,
}

impl ServiceConnector for TcpConnector {
    fn connect<'a>(&'a self, to: &'a Authority) -> BoxedFuture<'a, Result<Box<dyn ServiceStream>, GrpcError>> {
        Box::pin(async move {
            let addresses: Vec<SocketAddr> = match to.host.ip().or_else(|| self.0.get(&to.host).copied()) {
                Some(address) => vec![(address, to.port).into()],
                None => lookup_host((to.host.as_str(), to.port)).await.map_err(|_| GrpcError::Unresolved)?.collect(),
            };
            let stream = TcpStream::connect(&addresses[..]).await.and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp));
            Ok(Box::new(stream.map_err(|error| GrpcError::Connect(error.kind()))?) as Box<dyn ServiceStream>)
        })
    }
}

impl Channel {
    pub(crate) fn new(registration: &Arc<Registration>, connect: &Arc<dyn ServiceConnector>, limits: &Limits) -> Self {
        let (registration, connect) = (Arc::clone(registration), Arc::clone(connect));
        Self { dialer: Arc::new(Dialer { registration, connect, limits: limits.clone() }), link: Mutex::default() }
    }

    /// Waits at most `middleware.connect_timeout`.
    pub(crate) async fn sender(&self) -> Result<SendRequest<Bytes>, GrpcError> {
        let opened = {
            let mut link = lock(&self.link);
            link.take_if(|link| !link.is_usable());
            Arc::clone(&link.get_or_insert_with(|| self.dial()).opened)
        };
        opened.wait().await.clone()
    }

    fn dial(&self) -> Link {
        let opened = Opened::default();
        Link { task: tokio::spawn(Arc::clone(&self.dialer).run(Arc::clone(&opened))).abort_handle(), opened }
    }
}

impl Link {
    fn is_usable(&self) -> bool {
        let takes_streams = |sender: &SendRequest<Bytes>| {
            matches!(sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())))
        };
        !self.task.is_finished() && self.opened.get().is_none_or(|opened| opened.as_ref().is_ok_and(takes_streams))
    }
}

impl Dialer {
    async fn run(self: Arc<Self>, opened: Opened) {
        let connected = Deadline::total(&self.limits, CONNECT_TIMEOUT).run(self.open()).await;
        let (sender, connection, mut pings) = match connected.map_err(GrpcError::Limit).flatten() {
            Ok(parts) => parts,
            Err(error) => return drop(opened.set(Err(error))),
        };
        drop((opened.set(Ok(sender)), opened));
        let answers_pings = async {
            let deadline = Deadline::idle(&self.limits, PING_TIMEOUT);
            loop {
                tokio::time::sleep(PING_INTERVAL).await;
                let Ok(Ok(_)) = deadline.run(pings.ping(Ping::opaque())).await else { break };
            }
        };
        tokio::select! {
            _ = connection => {}
            () = answers_pings => {}
        }
    }

    /// Returns once the peer has answered a ping, which shows that it speaks HTTP/2.
    async fn open(&self) -> Result<(SendRequest<Bytes>, Connection<Box<dyn ServiceStream>>, PingPong), GrpcError> {
        let limits = &self.limits;
        let stream = self.secure(self.connect.connect(&self.registration.authority).await?).await?;
        let narrow = |figure: u64| u32::try_from(figure).unwrap_or(u32::MAX);
        let most = |limit: weir_limits::Limit| limit.row().ceiling;
        // The connection's window covers every stream's, so that those which nobody reads hold up no other.
        let streams = most(WORK) + most(SESSIONS) * most(MIDDLEWARE_CONFIGS) + most(CLOSING_STREAMS);
        let (sender, mut connection) = Builder::new()
            .enable_push(false)
            .initial_window_size(narrow(limits.get(WINDOW_BYTES)))
            .initial_connection_window_size(narrow(streams * limits.get(WINDOW_BYTES)))
            .max_send_buffer_size(limits.size(SEND_BUFFER_BYTES))
            .max_header_list_size(narrow(limits.get(http::REQUEST_HEAD_BYTES)))
            .handshake(stream)
            .await?;
        let mut pings = connection.ping_pong().ok_or(GrpcError::Disconnected)?;
        tokio::select! {
            biased;
            ended = &mut connection => return Err(ended.err().map_or(GrpcError::Disconnected, GrpcError::from)),
            answered = pings.ping(Ping::opaque()) => answered?,
        };
        Ok((sender, connection, pings))
    }

    async fn secure(&self, stream: Box<dyn ServiceStream>) -> Result<Box<dyn ServiceStream>, GrpcError> {
        let Some(trust) = &self.registration.trust else { return Ok(stream) };
        let host = &self.registration.authority.host;
        let name = host.ip().map(ServerName::from).or_else(|| host.as_str().to_owned().try_into().ok());
        let connector = TlsConnector::from(trust.client_config());
        let secured = connector.with_alpn(vec![b"h2".into()]).connect(name.ok_or(GrpcError::Unresolved)?, stream);
        match secured.await.map_err(TlsError::from) {
            Ok(stream) => Ok(Box::new(stream)),
            Err(TlsError::UnknownIssuer) => Err(GrpcError::UnknownIssuer),
            Err(other) => Err(GrpcError::Tls(other)),
        }
    }
}
