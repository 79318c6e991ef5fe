//! This module opens a TLS connection to one of a fleet's gateways. tonic's `Channel` calls it
//! whenever it needs a new connection.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::{InvalidDnsNameError, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::codegen::Service;
use weir_limits::gateway::GREETING;
use weir_limits::{Deadline, Exceeded, Limits};
use weir_net::{DestinationError, ServiceResolver};

use crate::access::GatewayAccess;
use crate::tls::{IdentityError, client_config};

/// A connector that tries each replica in the gateway file until one completes a TLS handshake.
#[derive(Clone)]
pub(super) struct GatewayConnector {
    /// The comma-separated `HOST:PORT` list from the gateway file.
    addresses: String,
    server_name: Option<String>,
    tls: TlsConnector,
    resolver: ServiceResolver,
    limits: Limits,
}

/// The error returned when no replica could be reached. It carries the failure of the last attempt.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the gateway at {addresses}: {cause}")]
pub(super) struct UnreachableError {
    addresses: String,
    #[source]
    cause: AttemptError,
}

/// The failure of one attempt to connect.
#[derive(Debug, thiserror::Error)]
enum AttemptError {
    #[error("an address must be HOST:PORT")]
    InvalidAddress,
    #[error(transparent)]
    InvalidServerName(#[from] InvalidDnsNameError),
    #[error(transparent)]
    Resolve(#[from] DestinationError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Timeout(#[from] Exceeded),
}

impl GatewayConnector {
    /// Creates a connector that trusts only the CA in `access`.
    pub(super) fn new(access: &GatewayAccess, limits: &Limits) -> Result<Self, IdentityError> {
        Ok(Self {
            addresses: access.address.clone(),
            server_name: access.server_name.clone(),
            tls: client_config(&access.ca)?.into(),
            resolver: ServiceResolver::new(limits),
            limits: limits.clone(),
        })
    }

    /// Tries the replicas in a random order, which spreads a fleet's supervisors over its gateways.
    async fn connect_to_any(&self) -> Result<TlsStream<TcpStream>, UnreachableError> {
        let mut replicas: Vec<_> = self.addresses.split(',').map(str::trim).collect();
        fastrand::shuffle(&mut replicas);

        let mut cause = AttemptError::InvalidAddress;
        for replica in replicas {
            match self.connect_to_replica(replica).await {
                Ok(stream) => return Ok(stream),
                Err(error) => cause = error,
            }
        }
        Err(UnreachableError {
            addresses: self.addresses.clone(),
            cause,
        })
    }

    /// Resolves one `HOST:PORT`, and tries its IP addresses in a random order. The lookup and each
    /// attempt have their own timeout.
    async fn connect_to_replica(
        &self,
        replica: &str,
    ) -> Result<TlsStream<TcpStream>, AttemptError> {
        let (host, port) = split_host_port(replica).ok_or(AttemptError::InvalidAddress)?;
        let server_name =
            ServerName::try_from(self.server_name.as_deref().unwrap_or(host))?.to_owned();
        let timeout = Deadline::idle(&self.limits, GREETING);
        let mut ips = timeout.run(self.resolver.resolve(host)).await??;
        fastrand::shuffle(&mut ips);

        let mut cause = AttemptError::Resolve(DestinationError::Unresolved);
        for ip in ips {
            match timeout
                .run(self.connect_tls(SocketAddr::new(ip, port), server_name.clone()))
                .await
            {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => cause = error.into(),
                Err(exceeded) => cause = exceeded.into(),
            }
        }
        Err(cause)
    }

    async fn connect_tls(
        &self,
        address: SocketAddr,
        name: ServerName<'static>,
    ) -> io::Result<TlsStream<TcpStream>> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        self.tls.connect(name, tcp).await
    }
}

impl Service<Uri> for GatewayConnector {
    type Response = TokioIo<TlsStream<TcpStream>>;
    type Error = UnreachableError;
    type Future = BoxFuture<'static, Result<Self::Response, UnreachableError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), UnreachableError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { connector.connect_to_any().await.map(TokioIo::new) })
    }
}

/// Splits `HOST:PORT`, and removes the brackets from an IPv6 address.
fn split_host_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']), port.parse().ok()?))
}
