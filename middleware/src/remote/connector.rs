//! Opens the transport to a middleware service. Tests substitute a connector that stays in memory.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use weir_l7::{Authority, Host};
use weir_limits::Limits;
use weir_net::{BoxedFuture, ServiceResolver};

use crate::error::GrpcError;

/// A byte stream to a service.
pub trait ServiceStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ServiceStream for T {}

/// Opens streams to services. The operator chose each service, so its address may be private or
/// loopback.
pub trait ServiceConnector: Send + Sync {
    /// Connects to `service`, without TLS. The caller applies the deadline.
    fn connect<'a>(
        &'a self,
        service: &'a Authority,
    ) -> BoxedFuture<'a, Result<Box<dyn ServiceStream>, GrpcError>>;
}

/// Connects over TCP. A name that the operator has mapped to a fixed address (pinned) is not looked
/// up in DNS.
pub struct TcpConnector {
    pins: HashMap<Host, IpAddr>,
    resolver: ServiceResolver,
}

impl TcpConnector {
    /// Creates a connector with the pins of the operator file's `[network.hosts]`.
    pub fn new(pins: HashMap<Host, IpAddr>, limits: &Limits) -> Self {
        Self {
            pins,
            resolver: ServiceResolver::new(limits),
        }
    }

    async fn resolve(&self, service: &Authority) -> Result<Vec<SocketAddr>, GrpcError> {
        let addresses = match service
            .host
            .ip()
            .or_else(|| self.pins.get(&service.host).copied())
        {
            Some(address) => vec![address],
            None => self
                .resolver
                .resolve(service.host.as_str())
                .await
                .map_err(|_| GrpcError::Unresolved)?,
        };
        Ok(addresses
            .into_iter()
            .map(|address| SocketAddr::new(address, service.port))
            .collect())
    }
}

impl ServiceConnector for TcpConnector {
    fn connect<'a>(
        &'a self,
        service: &'a Authority,
    ) -> BoxedFuture<'a, Result<Box<dyn ServiceStream>, GrpcError>> {
        Box::pin(async move {
            let connect_error = |error: std::io::Error| GrpcError::Connect(error.kind());
            let addresses = self.resolve(service).await?;
            let stream = TcpStream::connect(&addresses[..])
                .await
                .map_err(connect_error)?;
            stream.set_nodelay(true).map_err(connect_error)?;
            Ok(Box::new(stream) as Box<dyn ServiceStream>)
        })
    }
}
