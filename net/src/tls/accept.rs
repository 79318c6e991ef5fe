//! This module terminates a client's TLS, so that the supervisor can read its requests.
//!
//! The handshake has two steps, because the answer to the client's ALPN offer may depend on what
//! the upstream selects.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::server::{Acceptor, NoServerSessionStorage, ResolvesServerCertUsingSni};
use rustls::sign::SingleCertAndKey;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};
use weir_l7::Host;
use weir_limits::egress::HANDSHAKE_BYTES;

use super::alpn::{ALPN_HTTP1, ALPN_HTTP2};
use super::handshake::{CountingStream, HandshakeLimiter};
use super::provider::{crypto_provider, with_default_versions};
use crate::ca::CertificateAuthority;
use crate::error::TlsError;
use crate::stream::BufferedStream;

/// This configuration has everything but the certificate. It resumes no sessions, so there is no
/// cache to bound.
static BASE_CONFIG: LazyLock<ServerConfig> = LazyLock::new(|| {
    let no_certificate = Arc::new(ResolvesServerCertUsingSni::new());
    let mut config = with_default_versions(ServerConfig::builder_with_provider(crypto_provider()))
        .with_no_client_auth()
        .with_cert_resolver(no_certificate);
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
});

/// A client's connection after the TLS handshake.
pub struct AcceptedTls {
    /// The stream, which carries plaintext.
    pub stream: BufferedStream,
    /// The client sent no server name (SNI), or sent the expected one.
    pub server_name_matches: bool,
    /// The server name that the client sent, or else the expected one.
    pub server_name: Host,
}

/// A handshake whose ClientHello has been read, but not yet answered.
pub struct ClientHello {
    limiter: HandshakeLimiter,
    start: StartHandshake<CountingStream>,
}

impl ClientHello {
    /// Reads the ClientHello. The handshake's total timeout runs from now until
    /// [`ClientHello::accept`] returns.
    pub async fn read(stream: BufferedStream) -> Result<Self, TlsError> {
        let (limiter, io) = HandshakeLimiter::begin(stream, Some(HANDSHAKE_BYTES));
        let start = limiter
            .run(LazyConfigAcceptor::new(Acceptor::default(), io))
            .await?;
        Ok(Self { limiter, start })
    }

    /// Returns the application protocols that the client offers through ALPN, in its order.
    pub fn alpn(&self) -> Vec<Vec<u8>> {
        self.start
            .client_hello()
            .alpn()
            .into_iter()
            .flatten()
            .map(<[u8]>::to_vec)
            .collect()
    }

    /// Selects a version of HTTP from the client's offer. HTTP/2 is preferred, provided that
    /// `admit_http2` agrees.
    pub fn choose_http(&self, admit_http2: impl FnOnce() -> bool) -> Option<&'static [u8]> {
        let hello = self.start.client_hello();
        let offers = |protocol| {
            hello
                .alpn()
                .into_iter()
                .flatten()
                .any(|offer| offer == protocol)
        };
        if offers(ALPN_HTTP2) && admit_http2() {
            Some(ALPN_HTTP2)
        } else if offers(ALPN_HTTP1) {
            Some(ALPN_HTTP1)
        } else {
            None
        }
    }

    /// Completes the handshake with a certificate for the name that the client sent.
    ///
    /// That happens even if the name is not `expected`, so that the client can read the error
    /// response. `protocol` is the ALPN selection, and must be one that the client offered.
    pub async fn accept(
        self,
        ca: &CertificateAuthority,
        expected: &Host,
        protocol: Option<&[u8]>,
    ) -> Result<AcceptedTls, TlsError> {
        let Self { limiter, start } = self;
        let server_name = match start.client_hello().server_name() {
            Some(name) => Host::parse(name).map_err(|_| TlsError::Protocol)?,
            None => expected.clone(),
        };

        let leaf = ca.leaf(&server_name, SystemTime::now())?;
        let mut config = BASE_CONFIG.clone();
        config.cert_resolver = Arc::new(SingleCertAndKey::from(leaf));
        config.alpn_protocols.extend(protocol.map(<[u8]>::to_vec));

        let tls_stream = limiter.run(start.into_stream(Arc::new(config))).await?;
        Ok(AcceptedTls {
            stream: BufferedStream::new(tls_stream, &limiter.buffers),
            server_name_matches: server_name == *expected,
            server_name,
        })
    }
}

/// Performs a whole server handshake, for a connection that is expected to carry HTTP.
///
/// `admit_http2` is called if the client offers HTTP/2, and says whether it may be used.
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
