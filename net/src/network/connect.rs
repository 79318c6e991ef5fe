//! This module opens a connection to a checked [`Destination`], directly or through the corporate
//! proxy, and starts TLS on it.

use weir_limits::Deadline;
use weir_limits::credentials::PROXY_HANDSHAKE;

use super::Network;
use crate::address::Destination;
use crate::dial::{self, DialledStream};
use crate::error::{DialError, UpstreamProxyError};
use crate::tls::{AlpnOffer, ConnectedTls};
use crate::upstream::Upstream;
use crate::upstream_proxy::UpstreamProxy;

impl Network {
    /// Opens a new TCP connection, through the corporate proxy if there is one and the destination
    /// is not exempt.
    pub async fn dial(&self, destination: &Destination) -> Result<Upstream, DialError> {
        let lease = self.lease();
        let config = self.config();
        let Some(proxy) = &config.proxy else {
            return self.dial_direct(destination).await;
        };
        if let Some(direct) = proxy.direct_destination(destination) {
            return self.dial_direct(&direct).await;
        }
        // Boxing this future keeps it from enlarging that of every direct connection.
        let dialled = Box::pin(self.dial_through_proxy(proxy, destination)).await?;
        Ok(Upstream::new(destination, dialled, lease))
    }

    /// Opens a new TCP connection that never goes through the corporate proxy.
    pub async fn dial_direct(&self, destination: &Destination) -> Result<Upstream, DialError> {
        let lease = self.lease();
        let dialled = dial::connect(&*self.dialer, destination, &self.buffers).await?;
        Ok(Upstream::new(destination, dialled, lease))
    }

    async fn dial_through_proxy(
        &self,
        proxy: &UpstreamProxy,
        destination: &Destination,
    ) -> Result<DialledStream, DialError> {
        let deadline = Deadline::total(self.buffers.limits(), PROXY_HANDSHAKE);
        let checked = deadline.run(self.check_service(&proxy.address)).await?;
        let proxy_destination = &checked.map_err(UpstreamProxyError::Address)?;

        let attempts = proxy
            .connect_targets(destination)
            .into_iter()
            .map(|target| async move {
                let to_proxy =
                    match dial::connect(&*self.dialer, proxy_destination, &self.buffers).await {
                        Ok(dialled) => dialled.stream,
                        Err(DialError::Io(kind)) => return Err(UpstreamProxyError::Io(kind).into()),
                        Err(other) => return Err(other),
                    };
                let stream = proxy.open_tunnel(to_proxy, &target.authority).await?;
                Ok(DialledStream {
                    stream,
                    address: target.address,
                })
            });
        dial::first_success(deadline, attempts.collect()).await
    }

    /// Starts TLS on a new connection, and verifies that the certificate is for the destination's
    /// host.
    pub async fn start_tls(
        &self,
        upstream: Upstream,
        offer: AlpnOffer,
    ) -> Result<Upstream, DialError> {
        self.start_tls_with_alpn(upstream, offer.protocols()).await
    }

    /// Starts TLS like [`Network::start_tls`], but offers any list of `protocols`. An empty list
    /// leaves ALPN out.
    ///
    /// The stream of the result carries plaintext. It is pooled only if the caller passes it to
    /// [`Network::release`].
    pub async fn start_tls_with_alpn(
        &self,
        upstream: Upstream,
        protocols: Vec<Vec<u8>>,
    ) -> Result<Upstream, DialError> {
        let config = self.config();
        let ConnectedTls { stream, alpn } = config
            .trust
            .connect(upstream.stream, &upstream.authority.host, protocols)
            .await?;
        Ok(Upstream {
            stream,
            tls: true,
            alpn,
            ..upstream
        })
    }
}
