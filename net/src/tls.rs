//! TLS on both sides: terminated towards the client, and verified towards the upstream.

mod accept;
mod trust;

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
use weir_limits::egress::{HANDSHAKE_IDLE, HANDSHAKE_TOTAL};
use weir_limits::{Deadline, Exceeded, Limit, Limits};

pub use self::accept::{Accepted, accept_tls};
pub use self::trust::{Trust, TrustError};
use crate::ca::CaError;
use crate::wire::{Io, Wire};

const HTTP1: &[u8] = b"http/1.1";
const HTTP2: &[u8] = b"h2";

/// The versions of HTTP that an upstream may choose from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    /// HTTP/1.1 alone.
    Http1,
    /// HTTP/2 too.
    Both,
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
    #[error("it speaks no version of HTTP that was offered")]
    NoCommonProtocol,
    #[error("it does not speak TLS 1.2 or 1.3 with a cipher in common")]
    Protocol,
}

impl From<io::Error> for TlsError {
    fn from(error: io::Error) -> Self {
        use rustls::AlertDescription::{BadCertificate, CertificateUnknown, NoApplicationProtocol, UnknownCA};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(fault)) => match fault {
                CertificateError::UnknownIssuer => Self::UnknownIssuer,
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => Self::WrongName,
                CertificateError::Expired | CertificateError::ExpiredContext { .. } => Self::Expired,
                CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => Self::Expired,
                _ => Self::Certificate,
            },
            Some(rustls::Error::AlertReceived(BadCertificate | CertificateUnknown | UnknownCA)) => Self::Rejected,
            Some(rustls::Error::AlertReceived(NoApplicationProtocol)) => Self::NoCommonProtocol,
            Some(_) => Self::Protocol,
            None => Self::Closed,
        }
    }
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn versions<S: ConfigSide>(builder: ConfigBuilder<S, WantsVersions>) -> ConfigBuilder<S, WantsVerifier> {
    builder.with_safe_default_protocol_versions().expect("the provider has cipher suites for the default versions")
}

/// Runs a handshake over `wire` under the idle and total deadlines, and under `size` while it is unfinished.
async fn handshake<T, F>(wire: Wire, size: Option<Limit>, start: impl FnOnce(Counted) -> F) -> Result<T, TlsError>
where
    F: Future<Output = Result<T, TlsError>>,
{
    let limits: Limits = wire.reader.limits().clone();
    let deadline = Deadline::new(&limits, HANDSHAKE_IDLE, HANDSHAKE_TOTAL);
    let received = Arc::new(AtomicUsize::new(0));
    let mut handshake = pin!(start(Counted { wire, received: Arc::clone(&received) }));
    loop {
        let before = received.load(Relaxed);
        let step = poll_fn(|cx| match handshake.as_mut().poll(cx) {
            Poll::Pending if received.load(Relaxed) > before => Poll::Ready(None),
            other => other.map(Some),
        });
        if let Some(outcome) = deadline.run(step).await? {
            return outcome;
        }
        size.map(|size| limits.check(size, received.load(Relaxed))).transpose()?;
    }
}

/// A wire that shows a handshake's progress to the deadline outside it.
struct Counted {
    wire: Wire,
    received: Arc<AtomicUsize>,
}

impl Io for tokio_rustls::server::TlsStream<Counted> {
    fn reset(&self) {
        self.get_ref().0.wire.reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (under, session) = self.get_ref();
        if session.wants_read() { under.wire.poll_readable(cx) } else { Poll::Ready(()) }
    }
}

impl Io for tokio_rustls::client::TlsStream<Counted> {
    fn reset(&self) {
        self.get_ref().0.wire.reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (under, session) = self.get_ref();
        if session.wants_read() { under.wire.poll_readable(cx) } else { Poll::Ready(()) }
    }
}

impl AsyncRead for Counted {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let outcome = Pin::new(&mut self.wire).poll_read(cx, buf);
        self.received.fetch_add(buf.filled().len() - before, Relaxed);
        outcome
    }
}

impl AsyncWrite for Counted {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.wire).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.wire).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests;
