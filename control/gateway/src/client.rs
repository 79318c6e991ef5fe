//! Calls to a gateway, over one connection that is made when it is first needed and again when it has gone.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::{Code, Status};
use weir_limits::gateway::{CALL_TIMEOUT, GREETING, PING, REPLY_BYTES};
use weir_limits::{Deadline, Limits};

use crate::proto::gateway_client::GatewayClient;
use crate::{GatewayAccess, tls};

/// Makes calls as one token. Clones share the connection.
#[derive(Clone)]
pub struct Client(AuthenticatedChannel);

/// What the generated client sends through.
#[derive(Clone)]
pub struct AuthenticatedChannel(Arc<Dialer>);

struct Dialer {
    access: GatewayAccess,
    tls: TlsConnector,
    bearer: HeaderValue,
    limits: Limits,
    open: Mutex<Option<SendRequest<Body>>>,
}

/// Why a call gave no answer. It displays without control characters, except for line breaks.
#[derive(Clone, Debug)]
pub struct CallError(Status);

impl Client {
    /// Does not connect yet.
    pub fn new(access: &GatewayAccess, limits: &Limits) -> Result<Self, CallError> {
        let unusable = |cause: &dyn Display| Status::invalid_argument(format!("in the gateway file, {cause}"));
        let tls = tls::client_config(&access.ca).map_err(|error| unusable(&error))?.into();
        let bearer = HeaderValue::from_str(&format!("Bearer {}", access.token.trim()));
        let mut bearer = bearer.map_err(|_| unusable(&"the token holds control characters"))?;
        bearer.set_sensitive(true);
        let dialer = Dialer { access: access.clone(), tls, bearer, limits: limits.clone(), open: Mutex::default() };
        Ok(Self(AuthenticatedChannel(dialer.into())))
    }

    /// The contract's calls. Wait for one with [`Client::answer`].
    pub fn rpc(&self) -> GatewayClient<AuthenticatedChannel> {
        let client = GatewayClient::with_origin(self.0.clone(), Uri::from_static("https://gateway"));
        client.max_decoding_message_size(self.limits().size(REPLY_BYTES))
    }

    /// Waits for a call, for at most `gateway.call_timeout`.
    pub async fn call<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, CallError> {
        let answered = Deadline::total(self.limits(), CALL_TIMEOUT).run(call).await;
        let late = |limit| Status::deadline_exceeded(format!("the gateway did not answer: {limit}"));
        Ok(answered.map_err(late)??.into_inner())
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.0.0.limits
    }
}

impl tonic::codegen::Service<Request<Body>> for AuthenticatedChannel {
    type Response = Response<Incoming>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let dialer = Arc::clone(&self.0);
        Box::pin(async move {
            request.headers_mut().insert(AUTHORIZATION, dialer.bearer.clone());
            let sent = dialer.sender().await?.send_request(request).await;
            sent.map_err(|_| Status::unavailable("the connection to the gateway was lost"))
        })
    }
}

impl Dialer {
    async fn sender(&self) -> Result<SendRequest<Body>, Status> {
        let mut open = self.open.lock().await;
        if let Some(sender) = open.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let unreachable = |cause| format!("cannot reach the gateway at {}: {cause}", self.access.address);
        Ok(open.insert(self.dial().await.map_err(unreachable).map_err(Status::unavailable)?).clone())
    }

    /// Tries every address in a random order, which spreads a fleet over its gateways.
    async fn dial(&self) -> Result<SendRequest<Body>, String> {
        let (deadline, mut cause) = (Deadline::idle(&self.limits, GREETING), "the name has no address".to_owned());
        let mut names: Vec<_> = self.access.address.split(',').map(str::trim).collect();
        fastrand::shuffle(&mut names);
        for name in names {
            let found = deadline.run(lookup_host(name)).await.map_err(text).and_then(|found| found.map_err(text));
            let Ok(mut addresses) = found.map(Vec::from_iter).map_err(|error| cause = error) else { continue };
            fastrand::shuffle(&mut addresses);
            for address in addresses {
                match deadline.run(self.connect(name, address)).await.map_err(text).flatten() {
                    Ok(sender) => return Ok(sender),
                    Err(error) => cause = error,
                }
            }
        }
        Err(cause)
    }

    async fn connect(&self, name: &str, address: SocketAddr) -> Result<SendRequest<Body>, String> {
        let host = name.rsplit_once(':').map_or(name, |(host, _)| host).trim_matches(['[', ']']);
        let expected = ServerName::try_from(self.access.server_name.as_deref().unwrap_or(host)).map_err(text)?;
        let tcp = TcpStream::connect(address).await.and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp));
        let secured = self.tls.connect(expected.to_owned(), tcp.map_err(text)?).await.map_err(text)?;
        let mut builder = Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).initial_stream_window_size(256 << 10).initial_connection_window_size(1 << 20);
        builder.keep_alive_interval(self.limits.time(PING)).keep_alive_timeout(self.limits.time(PING));
        let (sender, connection) =
            builder.keep_alive_while_idle(true).handshake(TokioIo::new(secured)).await.map_err(text)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

fn text(error: impl Display) -> String {
    error.to_string()
}

impl CallError {
    /// What kind of failure it was.
    pub fn code(&self) -> Code {
        self.0.code()
    }

    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, Internal, ResourceExhausted, Unavailable, Unknown};
        matches!(
            self.code(),
            Aborted | Cancelled | DeadlineExceeded | Internal | ResourceExhausted | Unavailable | Unknown
        )
    }
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"))
    }
}

impl std::error::Error for CallError {}
