//! Terminating a client's TLS.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::server::{Acceptor, NoServerSessionStorage, ResolvesServerCertUsingSni};
use rustls::sign::SingleCertAndKey;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};
use weir_l7::Host;
use weir_limits::egress::HANDSHAKE_BYTES;

use super::{Counted, HTTP1, HTTP2, Handshake, TlsError, provider, versions};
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
    /// The server that the client named, or else the expected one.
    pub server_name: Host,
}

/// A handshake whose first message has been read and not yet answered.
pub struct ClientHello {
    handshake: Handshake,
    start: StartHandshake<Counted>,
}

impl ClientHello {
    /// Reads the first message. The handshake's total deadline runs from now until [`ClientHello::accept`] ends.
    pub async fn read(wire: Wire) -> Result<Self, TlsError> {
        let (handshake, io) = Handshake::begin(wire, Some(HANDSHAKE_BYTES));
        let start = handshake.run(LazyConfigAcceptor::new(Acceptor::default(), io)).await?;
        Ok(Self { handshake, start })
    }

    /// The application protocols that the client offers through ALPN, in its order.
    pub fn alpn(&self) -> Vec<Vec<u8>> {
        self.start.client_hello().alpn().into_iter().flatten().map(<[u8]>::to_vec).collect()
    }

    /// Chooses a version of HTTP from the client's offer. `admit_http2` is asked if that includes HTTP/2.
    pub fn choose_http(&self, admit_http2: impl FnOnce() -> bool) -> Option<&'static [u8]> {
        let hello = self.start.client_hello();
        let offers = |protocol| hello.alpn().into_iter().flatten().any(|offer| offer == protocol);
        if offers(HTTP2) && admit_http2() { Some(HTTP2) } else { offers(HTTP1).then_some(HTTP1) }
    }

    /// Completes the handshake as the server that the client names, so that even a refusal can be read.
    ///
    /// `protocol` is the answer to the client's ALPN, and must be one that it offered.
    pub async fn accept(self, ca: &Ca, expected: &Host, protocol: Option<&[u8]>) -> Result<Accepted, TlsError> {
        let Self { handshake, start } = self;
        let named = start.client_hello().server_name().map(Host::parse).transpose().map_err(|_| TlsError::Protocol)?;
        let server_name = named.unwrap_or_else(|| expected.clone());

        let mut config = BASE.clone();
        config.cert_resolver = Arc::new(SingleCertAndKey::from(ca.leaf(&server_name, SystemTime::now())?));
        config.alpn_protocols.extend(protocol.map(<[u8]>::to_vec));
        let stream = handshake.run(start.into_stream(Arc::new(config))).await?;
        Ok(Accepted { wire: Wire::new(stream, &handshake.buffers), name_agrees: server_name == *expected, server_name })
    }
}

/// Reads a client's hello and accepts it, for a connection that is expected to carry HTTP.
///
/// `admit_http2` is asked if the client offers HTTP/2.
pub async fn accept_tls(
    wire: Wire,
    ca: &Ca,
    expected: &Host,
    admit_http2: impl FnOnce() -> bool,
) -> Result<Accepted, TlsError> {
    let hello = ClientHello::read(wire).await?;
    let protocol = hello.choose_http(admit_http2);
    hello.accept(ca, expected, protocol).await
}
