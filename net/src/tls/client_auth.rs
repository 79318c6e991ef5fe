//! This module detects that an upstream has asked for a client certificate.
//!
//! weir never presents one. Knowing that it was asked lets weir explain the failure that follows,
//! which would otherwise look like any closed connection.

use std::cell::Cell;
use std::sync::Arc;

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;

tokio::task_local! {
    /// Whether the server of the current handshake has asked for a client certificate.
    ///
    /// This is a task-local, and not a field of a new resolver for each connection, because rustls
    /// resumes a session only under the resolver that began it.
    static CERTIFICATE_REQUESTED: Cell<bool>;
}

/// A certificate resolver that presents no certificate, and records that one was requested.
#[derive(Debug)]
pub(super) struct NoClientCertificate;

impl ResolvesClientCert for NoClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        // This fails outside `detect_certificate_request`, as for an HTTP library that was only
        // given the configuration.
        let _ = CERTIFICATE_REQUESTED.try_with(|requested| requested.set(true));
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

/// Runs `handshake`, and returns its output together with whether the server asked for a client
/// certificate.
pub(super) async fn detect_certificate_request<T>(handshake: impl Future<Output = T>) -> (T, bool) {
    let watched = async {
        let output = handshake.await;
        (output, CERTIFICATE_REQUESTED.with(Cell::get))
    };
    CERTIFICATE_REQUESTED.scope(Cell::new(false), watched).await
}
