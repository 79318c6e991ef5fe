//! This module performs the client's side of a TLS handshake with an upstream.

use std::pin::pin;

use rustls::ProtocolVersion;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;
use weir_l7::Host;

use super::client_auth::detect_certificate_request;
use super::handshake::HandshakeLimiter;
use super::trust::TrustStore;
use crate::error::TlsError;
use crate::stream::BufferedStream;

/// A connection to an upstream whose certificate has been verified.
pub(crate) struct ConnectedTls {
    /// The stream, which carries plaintext.
    pub(crate) stream: BufferedStream,
    /// The protocol that the upstream selected through ALPN.
    pub(crate) alpn: Option<Vec<u8>>,
}

impl TrustStore {
    /// Starts TLS on `stream`, offers `protocols` through ALPN, and verifies that the certificate
    /// is for `host`.
    pub(crate) async fn connect(
        &self,
        stream: BufferedStream,
        host: &Host,
        protocols: Vec<Vec<u8>>,
    ) -> Result<ConnectedTls, TlsError> {
        let name =
            ServerName::try_from(host.as_str().to_owned()).map_err(|_| TlsError::WrongName)?;
        // Only what a sandbox's client sends in a handshake is limited in size.
        let size_limit = None;
        let (limiter, io) = HandshakeLimiter::begin(stream, size_limit);
        let config = limiter
            .deadline()
            .run(self.load_client_config(limiter.buffers.limits()))
            .await??;

        let connector = TlsConnector::from(config);
        // This future is large, so it is pinned here and passed by reference, which keeps it from
        // being stored twice.
        let handshake = pin!(limiter.run(connector.with_alpn(protocols).connect(name, io)));
        let (result, certificate_requested) = detect_certificate_request(handshake).await;
        let tls_stream = match result {
            Err(TlsError::Closed | TlsError::Rejected | TlsError::Incompatible)
                if certificate_requested =>
            {
                return Err(TlsError::ClientCertificate);
            }
            result => result?,
        };

        let (_, session) = tls_stream.get_ref();
        let alpn = session.alpn_protocol().map(<[u8]>::to_vec);
        // In TLS 1.3, the client's handshake ends before the server has seen that no certificate
        // came.
        let may_still_be_rejected =
            certificate_requested && session.protocol_version() == Some(ProtocolVersion::TLSv1_3);

        let mut stream = BufferedStream::new(tls_stream, &limiter.buffers);
        stream.reader.certificate_withheld = may_still_be_rejected;
        Ok(ConnectedTls { stream, alpn })
    }
}
