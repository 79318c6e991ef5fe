//! TLS on both sides: terminated towards the client, and verified towards the upstream.

mod accept;
mod certificate;
mod trust;
mod verify;

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use rustls::crypto::CryptoProvider;
use rustls::{CertificateError, ConfigBuilder, ConfigSide, WantsVerifier, WantsVersions};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;
use weir_limits::egress::{HANDSHAKE_IDLE, HANDSHAKE_TOTAL};
use weir_limits::{BufferPool, Deadline, Exceeded, Limit};

pub use self::accept::{AcceptedTls, ClientHello, accept_tls};
pub(crate) use self::trust::ConnectedTls;
pub use self::trust::{TrustError, TrustStore};
use crate::ca::CaError;
use crate::stream::{AsyncTransport, BufferedStream};

const ALPN_HTTP1: &[u8] = b"http/1.1";
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";

/// The versions of HTTP that an upstream may choose from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AlpnOffer {
    /// HTTP/1.1 alone.
    Http1,
    /// HTTP/2 too.
    Http1AndHttp2,
}

impl AlpnOffer {
    /// The offer as a list for ALPN.
    pub(crate) fn protocols(self) -> Vec<Vec<u8>> {
        match self {
            Self::Http1 => vec![ALPN_HTTP1.to_vec()],
            Self::Http1AndHttp2 => vec![ALPN_HTTP2.to_vec(), ALPN_HTTP1.to_vec()],
        }
    }
}

/// Why a handshake failed. It holds nothing from the peer's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum TlsError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error(transparent)]
    Ca(#[from] CaError),
    #[error("its certificate is not signed by a trusted root; a private one goes in `extra_ca` under [network]")]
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

impl From<io::Error> for TlsError {
    fn from(error: io::Error) -> Self {
        use rustls::AlertDescription::{
            BadCertificate, CertificateRequired, CertificateUnknown, HandshakeFailure, InsufficientSecurity,
            NoApplicationProtocol, ProtocolVersion, UnknownCA,
        };
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(cause)) => match cause {
                CertificateError::UnknownIssuer => Self::UnknownIssuer,
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => Self::WrongName,
                CertificateError::Expired | CertificateError::ExpiredContext { .. } => Self::Expired,
                CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => Self::Expired,
                _ => Self::Certificate,
            },
            Some(rustls::Error::AlertReceived(BadCertificate | CertificateUnknown | UnknownCA)) => Self::Rejected,
            Some(rustls::Error::AlertReceived(NoApplicationProtocol)) => Self::NoCommonProtocol,
            Some(rustls::Error::AlertReceived(CertificateRequired)) => Self::ClientCertificate,
            Some(rustls::Error::AlertReceived(HandshakeFailure | InsufficientSecurity | ProtocolVersion))
            | Some(rustls::Error::PeerIncompatible(_)) => Self::Incompatible,
            Some(_) => Self::Protocol,
            None => Self::Closed,
        }
    }
}

pub(crate) fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn with_default_versions<S: ConfigSide>(builder: ConfigBuilder<S, WantsVersions>) -> ConfigBuilder<S, WantsVerifier> {
    builder.with_safe_default_protocol_versions().expect("the provider has cipher suites for the default versions")
}

/// The bounds on one handshake: its idle and total deadlines, and what the peer may send while it is unfinished.
struct HandshakeLimiter {
    buffers: BufferPool,
    started: Instant,
    received: Arc<AtomicUsize>,
    size_limit: Option<Limit>,
}

impl HandshakeLimiter {
    /// Starts the clock, and gives the stream that the handshake must run over.
    fn begin(stream: BufferedStream, size_limit: Option<Limit>) -> (Self, CountingStream) {
        let received = Arc::new(AtomicUsize::new(0));
        let buffers = stream.reader.buffers().clone();
        (
            Self { buffers, started: Instant::now(), received: Arc::clone(&received), size_limit },
            CountingStream { stream, received },
        )
    }

    fn deadline(&self) -> Deadline<'_> {
        Deadline::new(self.buffers.limits(), HANDSHAKE_IDLE, HANDSHAKE_TOTAL).since(self.started)
    }

    /// Runs the handshake, or one phase of it, within the bounds.
    async fn run<T>(&self, phase: impl Future<Output = io::Result<T>>) -> Result<T, TlsError> {
        let deadline = self.deadline();
        let mut phase = pin!(phase);
        loop {
            let before = self.received.load(Relaxed);
            let step = poll_fn(|cx| match phase.as_mut().poll(cx) {
                Poll::Pending if self.received.load(Relaxed) > before => Poll::Ready(None),
                other => other.map(Some),
            });
            if let Some(outcome) = deadline.run(step).await? {
                return Ok(outcome?);
            }
            if let Some(size_limit) = self.size_limit {
                self.buffers.limits().check(size_limit, self.received.load(Relaxed))?;
            }
        }
    }
}

/// A wire that shows a handshake's progress to the deadline outside it.
struct CountingStream {
    stream: BufferedStream,
    received: Arc<AtomicUsize>,
}

impl AsyncTransport for tokio_rustls::server::TlsStream<CountingStream> {
    fn reset(&self) {
        self.get_ref().0.stream.reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (inner, session) = self.get_ref();
        if session.wants_read() { inner.stream.poll_readable(cx) } else { Poll::Ready(()) }
    }
}

impl AsyncTransport for tokio_rustls::client::TlsStream<CountingStream> {
    fn reset(&self) {
        self.get_ref().0.stream.reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (inner, session) = self.get_ref();
        if session.wants_read() { inner.stream.poll_readable(cx) } else { Poll::Ready(()) }
    }
}

impl AsyncRead for CountingStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let outcome = Pin::new(&mut self.stream).poll_read(cx, buf);
        self.received.fetch_add(buf.filled().len() - before, Relaxed);
        outcome
    }
}

impl AsyncWrite for CountingStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests;
