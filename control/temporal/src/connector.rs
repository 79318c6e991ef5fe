//! This module opens a TCP or TLS connection to Temporal. tonic's `Channel` calls it whenever it
//! needs a new connection.

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tower_service::Service;
use weir_limits::Limits;
use weir_limits::delegate::TEMPORAL_CALL;
use weir_net::ServiceResolver;

use crate::server::TemporalServer;

const DEFAULT_PORT: u16 = 7233;
const ALPN_HTTP2: &[u8] = b"h2";

/// A byte stream, which may or may not be encrypted.
pub(crate) trait ByteStream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> ByteStream for T {}

/// A connector that uses weir's own resolver and TLS configuration.
#[derive(Clone)]
pub(crate) struct TemporalConnector {
    tls: Option<TlsConnector>,
    resolver: ServiceResolver,
    /// The channel connects in a task of its own, which this timeout stops once the call that
    /// needed the connection has given up.
    timeout: Duration,
}

/// The error returned when no connection to Temporal could be made.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach Temporal at {origin}: {cause}")]
pub(crate) struct UnreachableError {
    origin: Uri,
    #[source]
    cause: io::Error,
}

impl TemporalConnector {
    pub(crate) fn new(server: &TemporalServer, limits: &Limits) -> Self {
        Self {
            tls: server.tls.clone().map(TlsConnector::from),
            resolver: ServiceResolver::new(limits),
            timeout: limits.time(TEMPORAL_CALL),
        }
    }

    async fn connect(&self, origin: &Uri) -> io::Result<Box<dyn ByteStream>> {
        let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = origin.port_u16().unwrap_or(DEFAULT_PORT);
        let ips = self
            .resolver
            .resolve(host)
            .await
            .map_err(io::Error::other)?;
        let addresses: Vec<_> = ips.into_iter().map(|ip| (ip, port).into()).collect();
        let tcp = TcpStream::connect(&addresses[..]).await?;
        tcp.set_nodelay(true)?;

        let Some(tls) = &self.tls else {
            return Ok(Box::new(tcp));
        };
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(
            tls.with_alpn(vec![ALPN_HTTP2.into()])
                .connect(name, tcp)
                .await?,
        ))
    }
}

impl Service<Uri> for TemporalConnector {
    type Response = TokioIo<Box<dyn ByteStream>>;
    type Error = UnreachableError;
    type Future = BoxFuture<'static, Result<Self::Response, UnreachableError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), UnreachableError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, origin: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move {
            match tokio::time::timeout(connector.timeout, connector.connect(&origin)).await {
                Ok(Ok(stream)) => Ok(TokioIo::new(stream)),
                Ok(Err(cause)) => Err(UnreachableError { origin, cause }),
                Err(elapsed) => Err(UnreachableError {
                    origin,
                    cause: elapsed.into(),
                }),
            }
        })
    }
}
