//! This module defines the errors of resolving, dialling, TLS and I/O.
//!
//! They are small `Copy` values that cannot hold any text from a peer, so they are safe to log and
//! to put into an error response. For the same reason, an I/O error is reduced to its
//! [`ErrorKind`].

use std::io::{self, ErrorKind};

use rustls::{AlertDescription, CertificateError};
use weir_limits::Exceeded;

/// The reason why a host that the policy allows may not be dialled, or cannot be resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum DestinationError {
    #[error("the name does not resolve")]
    Unresolved,
    #[error("the name was not resolved: {0}")]
    Limit(#[from] Exceeded),
    #[error("{0} cannot be read: {1}")]
    ResolverFile(&'static str, ErrorKind),
    #[error(
        "this is one of weir's fake addresses, and stands for no name now; look \
         the name up again"
    )]
    StaleFakeIp,
    #[error("the host is on this machine's loopback")]
    Loopback,
    #[error(
        "the host has a link-local, multicast or reserved address, which is \
         always blocked"
    )]
    Blocked,
    #[error(
        "the host has an internal address, and the policy matches it only by a \
         pattern"
    )]
    Internal,
    #[error("the host has an address outside the endpoint's allowed_ips")]
    NotInAllowedIps,
    #[error("the port belongs to a cluster's control plane, and is always blocked")]
    BlockedPort,
    #[error("the address is one of weir's own listeners")]
    OwnListener,
}

/// The reason why no upstream connection was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum DialError {
    #[error("could not connect: {0}")]
    Io(ErrorKind),
    #[error("could not connect: {0}")]
    Limit(#[from] Exceeded),
    #[error("TLS with the upstream failed: {0}")]
    Tls(#[from] TlsError),
    #[error("the corporate proxy {0}")]
    Proxy(#[from] UpstreamProxyError),
}

/// The reason why the corporate proxy opened no tunnel. Each message follows the words "the
/// corporate proxy".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum UpstreamProxyError {
    #[error("cannot be used: {0}")]
    Address(DestinationError),
    #[error("cannot be reached: {0}")]
    Io(ErrorKind),
    #[error("did not answer CONNECT in HTTP")]
    Malformed,
    #[error("wants a login that it was not given (407); see `upstream_proxy_auth_file`")]
    AuthenticationRequired,
    #[error("refused the tunnel with status {0}")]
    Rejected(u16),
}

/// The reason why a TLS handshake failed. In each message, "it" is the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum TlsError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error(transparent)]
    Ca(#[from] CaError),
    #[error(
        "its certificate is not signed by a trusted root; a private one goes in \
         `extra_ca` under [network]"
    )]
    UnknownIssuer,
    #[error("its certificate is for another name")]
    WrongName,
    #[error("its certificate has expired or is not yet valid")]
    Expired,
    #[error("its certificate is invalid")]
    Certificate,
    #[error("it does not accept the certificate that it was shown")]
    Rejected,
    #[error("it closed the connection during the handshake")]
    Closed,
    #[error("it speaks no application protocol that was offered")]
    NoCommonProtocol,
    #[error("it asked for a client certificate, and ended the connection when it got none")]
    ClientCertificate,
    #[error("it does not speak TLS 1.2 or 1.3 with a cipher in common")]
    Incompatible,
    #[error("what it sent is not valid TLS")]
    Protocol,
}

/// The certificate authority could not generate a key or sign a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a certificate could not be made")]
pub struct CaError;

/// The reason why a read or a write on an open connection failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransportError {
    /// A timeout passed, or the buffer pool was exhausted.
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// The transport failed.
    #[error("{0}")]
    Io(ErrorKind),
    /// The peer rejected the handshake after it had seemed to be complete, as TLS 1.3 allows.
    #[error(transparent)]
    Tls(TlsError),
}

/// Classifies the error of a handshake, in which tokio-rustls wraps a [`rustls::Error`] in an
/// [`io::Error`].
impl From<io::Error> for TlsError {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(cause)) => Self::from_certificate_error(cause),
            Some(rustls::Error::AlertReceived(alert)) => Self::from_alert(*alert),
            Some(rustls::Error::PeerIncompatible(_)) => Self::Incompatible,
            Some(_) => Self::Protocol,
            None => Self::Closed,
        }
    }
}

impl TlsError {
    fn from_certificate_error(error: &CertificateError) -> Self {
        use CertificateError::*;
        match error {
            UnknownIssuer => Self::UnknownIssuer,
            NotValidForName | NotValidForNameContext { .. } => Self::WrongName,
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
                Self::Expired
            }
            _ => Self::Certificate,
        }
    }

    fn from_alert(alert: AlertDescription) -> Self {
        use AlertDescription::*;
        match alert {
            BadCertificate | CertificateUnknown | UnknownCA => Self::Rejected,
            NoApplicationProtocol => Self::NoCommonProtocol,
            CertificateRequired => Self::ClientCertificate,
            HandshakeFailure | InsufficientSecurity | ProtocolVersion => Self::Incompatible,
            _ => Self::Protocol,
        }
    }
}

impl From<rcgen::Error> for CaError {
    fn from(_: rcgen::Error) -> Self {
        Self
    }
}

impl From<io::Error> for TransportError {
    fn from(error: io::Error) -> Self {
        Self::Io(error.kind())
    }
}
