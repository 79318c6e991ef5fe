//! Terminating a client's TLS.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::server::{Acceptor, NoServerSessionStorage, ResolvesServerCertUsingSni};
use rustls::sign::SingleCertAndKey;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};
use weir_l7::Host;
use weir_limits::egress::HANDSHAKE_BYTES;

use super::{
    ALPN_HTTP1, ALPN_HTTP2, CountingStream, HandshakeLimiter, TlsError, crypto_provider, with_default_versions,
};
use crate::ca::CertificateAuthority;
use crate::stream::BufferedStream;

/// Everything but the certificate. No session is remembered, so there is no cache of them to bound.
static BASE_CONFIG: LazyLock<ServerConfig> = LazyLock::new(|| {
    let no_certificate = Arc::new(ResolvesServerCertUsingSni::new());
    let mut config = with_default_versions(ServerConfig::builder_with_provider(crypto_provider()))
        .with_no_client_auth()
        .with_cert_resolver(no_certificate);
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
});

/// A client's connection, after the handshake.
pub struct AcceptedTls {
    /// Carries plain text.
    pub stream: BufferedStream,
    /// The client named no server, or the expected one.
    pub server_name_matches: bool,
    /// The server that the client named, or else the expected one.
    pub server_name: Host,
}

/// A handshake whose first message has been read and not yet answered.
pub struct ClientHello {
    limiter: HandshakeLimiter,
    start: StartHandshake<CountingStream>,
}

impl ClientHello {
    /// Reads the first message. The handshake's total deadline runs from now until [`ClientHello::accept`] ends.
    pub async fn read(stream: BufferedStream) -> Result<Self, TlsError> {
        let (limiter, io) = HandshakeLimiter::begin(stream, Some(HANDSHAKE_BYTES));
        let start = limiter.run(LazyConfigAcceptor::new(Acceptor::default(), io)).await?;
        Ok(Self { limiter, start })
    }

    /// The application protocols that the client offers through ALPN, in its order.
    pub fn alpn(&self) -> Vec<Vec<u8>> {
        self.start.client_hello().alpn().into_iter().flatten().map(<[u8]>::to_vec).collect()
    }

    /// Chooses a version of HTTP from the client's offer. `admit_http2` is asked if that includes HTTP/2.
    pub fn choose_http(&self, admit_http2: impl FnOnce() -> bool) -> Option<&'static [u8]> {
        let hello = self.start.client_hello();
        let offers = |protocol| hello.alpn().into_iter().flatten().any(|offer| offer == protocol);
        if offers(ALPN_HTTP2) && admit_http2() { Some(ALPN_HTTP2) } else { offers(ALPN_HTTP1).then_some(ALPN_HTTP1) }
    }

    /// Completes the handshake as the server that the client names, so that even a refusal can be read.
    ///
    /// `protocol` is the answer to the client's ALPN, and must be one that it offered.
    pub async fn accept(
        self,
        ca: &CertificateAuthority,
        expected: &Host,
        protocol: Option<&[u8]>,
    ) -> Result<AcceptedTls, TlsError> {
        let Self { limiter, start } = self;
        let named = start.client_hello().server_name().map(Host::parse).transpose().map_err(|_| TlsError::Protocol)?;
        let server_name = named.unwrap_or_else(|| expected.clone());

        let mut config = BASE_CONFIG.clone();
        config.cert_resolver = Arc::new(SingleCertAndKey::from(ca.leaf(&server_name, SystemTime::now())?));
        config.alpn_protocols.extend(protocol.map(<[u8]>::to_vec));
        let tls_stream = limiter.run(start.into_stream(Arc::new(config))).await?;
        Ok(AcceptedTls {
            stream: BufferedStream::new(tls_stream, &limiter.buffers),
            server_name_matches: server_name == *expected,
            server_name,
        })
    }
}

/// Reads a client's hello and accepts it, for a connection that is expected to carry HTTP.
///
/// `admit_http2` is asked if the client offers HTTP/2.
pub async fn accept_tls(
    stream: BufferedStream,
    ca: &CertificateAuthority,
    expected: &Host,
    admit_http2: impl FnOnce() -> bool,
) -> Result<AcceptedTls, TlsError> {
    let hello = ClientHello::read(stream).await?;
    let protocol = hello.choose_http(admit_http2);
    hello.accept(ca, expected, protocol).await
}
