//! Unary calls to Temporal, over one connection that is made when it is needed and dropped when it falls silent.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::uri::{PathAndQuery, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;
use tonic::Status;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic_prost::ProstCodec;
use weir_limits::delegate::{TEMPORAL_CALL, TEMPORAL_REPLY_BYTES};
use weir_limits::{Deadline, Limits};

const SERVICE: &str = "/temporal.api.workflowservice.v1.WorkflowService";
const DEFAULT_PORT: u16 = 7233;

type BoxError = Box<dyn Error + Send + Sync>;

/// Where Temporal is, and how to prove who is calling.
pub struct TemporalServer {
    origin: Uri,
    pub(crate) namespace: String,
    tls: Option<TlsConnector>,
    metadata: Vec<(&'static str, AsciiMetadataValue)>,
}

impl TemporalServer {
    /// `address` is `http://HOST:PORT` or `https://HOST:PORT`, and `roots` is called only for the second.
    pub fn new(
        address: &str,
        namespace: &str,
        api_key: Option<&str>,
        roots: impl FnOnce() -> Arc<ClientConfig>,
    ) -> Result<Self, &'static str> {
        const FORM: &str = "`address` is http://HOST:PORT or https://HOST:PORT";
        let origin: Uri = address.parse().map_err(|_| FORM)?;
        let is_bare = origin.path() == "/" && origin.query().is_none() && !address.contains('@');
        let tls = match origin.scheme_str().filter(|_| is_bare) {
            Some("https") => Some(roots().into()),
            Some("http") if api_key.is_some() => return Err("an API key needs an https:// address"),
            Some("http") => None,
            _ => return Err(FORM),
        };
        let mut metadata = vec![("temporal-namespace", namespace.parse().map_err(|_| "`namespace` is not a name")?)];
        if let Some(key) = api_key {
            let mut bearer: AsciiMetadataValue =
                format!("Bearer {key}").parse().map_err(|_| "the API key holds control characters")?;
            bearer.set_sensitive(true);
            metadata.push(("authorization", bearer));
        }
        Ok(Self { origin, namespace: namespace.into(), tls, metadata })
    }

    async fn dial(&self) -> Result<SendRequest<Body>, BoxError> {
        let host = self.origin.host().unwrap_or_default().trim_matches(['[', ']']);
        let tcp = TcpStream::connect((host, self.origin.port_u16().unwrap_or(DEFAULT_PORT))).await?;
        tcp.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return start(tcp).await };
        let name = ServerName::try_from(host.to_owned())?;
        start(tls.with_alpn(vec![b"h2".into()]).connect(name, tcp).await?).await
    }
}

async fn start(io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<SendRequest<Body>, BoxError> {
    let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(io)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

pub(crate) struct TemporalClient {
    pub(crate) server: TemporalServer,
    limits: Limits,
    open: Mutex<Option<SendRequest<Body>>>,
}

impl TemporalClient {
    pub(crate) fn new(server: TemporalServer, limits: &Limits) -> Self {
        Self { server, limits: limits.clone(), open: Mutex::default() }
    }

    pub(crate) async fn call<A>(&self, method: &str, message: impl Message + 'static) -> Result<A, Status>
    where
        A: Message + Default + 'static,
    {
        let mut request = tonic::Request::new(message);
        // Temporal refuses a poll without one, and answers an empty queue's poll just before it.
        request.set_timeout(self.limits.time(TEMPORAL_CALL));
        for (name, value) in &self.server.metadata {
            request.metadata_mut().insert(*name, value.clone());
        }
        let path = PathAndQuery::try_from(format!("{SERVICE}/{method}")).map_err(|_| Status::internal(method))?;
        let calling = async {
            let grpc = Grpc::with_origin(Connection(self.sender().await?), self.server.origin.clone());
            let mut grpc = grpc.max_decoding_message_size(self.limits.size(TEMPORAL_REPLY_BYTES));
            grpc.unary(request, path, ProstCodec::default()).await
        };
        match Deadline::total(&self.limits, TEMPORAL_CALL).run(calling).await {
            Ok(answer) => answer.map(tonic::Response::into_inner),
            Err(limit) => {
                // Whoever holds the lock is dialling anew already.
                let _ = self.open.try_lock().map(|mut open| open.take());
                Err(Status::deadline_exceeded(format!("Temporal did not answer: {limit}")))
            }
        }
    }

    async fn sender(&self) -> Result<SendRequest<Body>, Status> {
        let mut open = self.open.lock().await;
        if let Some(sender) = open.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let failed = |cause| Status::unavailable(format!("cannot reach Temporal at {}: {cause}", self.server.origin));
        Ok(open.insert(self.server.dial().await.map_err(failed)?).clone())
    }
}

struct Connection(SendRequest<Body>);

impl tower_service::Service<http::Request<Body>> for Connection {
    type Response = http::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}
