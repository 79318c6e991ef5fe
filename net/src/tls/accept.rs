//! Terminating a client's TLS.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::server::{Acceptor, NoServerSessionStorage, ResolvesServerCertUsingSni};
use rustls::sign::SingleCertAndKey;
use tokio_rustls::LazyConfigAcceptor;
use weir_l7::Host;
use weir_limits::egress::HANDSHAKE_BYTES;

use super::{HTTP1, HTTP2, TlsError, handshake, provider, versions};
use crate::ca::Ca;
use crate::wire::Wire;

/// Everything but the certificate. No session is remembered, so there is no cache of them to bound.
static BASE: LazyLock<ServerConfig> = LazyLock::new(|| {
    let no_certificate = Arc::new(ResolvesServerCertUsingSni::new());
    let mut config = versions(ServerConfig::builder_with_provider(provider()))
        .with_no_client_auth()
        .with_cert_resolver(no_certificate);
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
});

/// A client's connection, after the handshake.
pub struct Accepted {
    /// Carries plain text.
    pub wire: Wire,
    /// The client named no server, or the expected one.
    pub name_agrees: bool,
}

/// Completes the handshake as the server that the client names, so that even a refusal can be read.
///
/// `admit_http2` is asked if the client offers HTTP/2.
pub async fn accept_tls(
    wire: Wire,
    ca: &Ca,
    expected: &Host,
    admit_http2: impl FnOnce() -> bool,
) -> Result<Accepted, TlsError> {
    let buffers = wire.reader.buffers().clone();
    handshake(wire, Some(HANDSHAKE_BYTES), async |io| {
        let start = LazyConfigAcceptor::new(Acceptor::default(), io).await?;
        let hello = start.client_hello();
        let named = hello.server_name().map(Host::parse).transpose().map_err(|_| TlsError::Protocol)?;
        let host = named.as_ref().unwrap_or(expected);

        let mut config = BASE.clone();
        config.cert_resolver = Arc::new(SingleCertAndKey::from(ca.leaf(host, SystemTime::now())?));
        let offers = |protocol| hello.alpn().is_some_and(|mut offers| offers.any(|offer| offer == protocol));
        if offers(HTTP2) && admit_http2() {
            config.alpn_protocols = vec![HTTP2.to_vec()];
        } else if offers(HTTP1) {
            config.alpn_protocols = vec![HTTP1.to_vec()];
        }
        let stream = start.into_stream(Arc::new(config)).await?;
        Ok(Accepted { wire: Wire::new(stream, &buffers), name_agrees: host == expected })
    })
    .await
}
