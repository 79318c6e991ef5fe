//! Verifying upstreams.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;
use weir_l7::Host;

use super::{HTTP1, HTTP2, Offer, TlsError, handshake, provider, versions};
use crate::wire::Wire;

/// Where distributions keep their roots. The first that exists is used.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The system's roots, those in `SSL_CERT_FILE`, and any that are added.
///
/// The first two are read at the first handshake, which a short run may never make.
#[derive(Default)]
pub struct Trust {
    added: Vec<CertificateDer<'static>>,
    only_added: bool,
    config: OnceLock<Arc<ClientConfig>>,
}

/// Why a file of roots can't be used.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum TrustError {
    #[error("{0}")]
    Unreadable(std::io::Error),
    #[error("it holds no PEM certificate")]
    Empty,
    #[error("it holds a malformed certificate")]
    Malformed,
}

impl Trust {
    /// The roots in a PEM file, and no others.
    pub fn only(path: &Path) -> Result<Self, TrustError> {
        let mut trust = Self { only_added: true, ..Self::default() };
        trust.add_file(path).map(|()| trust)
    }

    /// Also trusts the roots in a PEM file.
    pub fn add_file(&mut self, path: &Path) -> Result<(), TrustError> {
        let roots = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
        self.add(roots.map_err(|error| match error {
            pem::Error::Io(error) => TrustError::Unreadable(error),
            _ => TrustError::Malformed,
        })?)
    }

    pub(super) fn add(&mut self, roots: Vec<CertificateDer<'static>>) -> Result<(), TrustError> {
        match RootCertStore::empty().add_parsable_certificates(roots.iter().cloned()) {
            (0, 0) => return Err(TrustError::Empty),
            (_, 0) => self.added.extend(roots),
            _ => return Err(TrustError::Malformed),
        }
        Ok(())
    }

    /// For a client that makes its own connections.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        Arc::clone(self.config.get_or_init(|| self.load()))
    }

    /// Gives the verified connection, and whether the upstream chose HTTP/2.
    pub(crate) async fn connect(&self, wire: Wire, host: &Host, offer: Offer) -> Result<(Wire, bool), TlsError> {
        let name = ServerName::try_from(host.as_str().to_owned()).map_err(|_| TlsError::WrongName)?;
        let connector = TlsConnector::from(self.client_config());
        let buffers = wire.reader.buffers().clone();
        let protocols = if offer == Offer::Both { vec![HTTP2.to_vec(), HTTP1.to_vec()] } else { vec![HTTP1.to_vec()] };
        handshake(wire, None, async |io| {
            let stream = connector.with_alpn(protocols).connect(name, io).await?;
            let http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
            Ok((Wire::new(stream, &buffers), http2))
        })
        .await
    }

    fn load(&self) -> Arc<ClientConfig> {
        let system = SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|path| path.exists());
        let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from).filter(|path| Some(path) != system.as_ref());
        let mut roots = RootCertStore::empty();
        for certificates in
            system.iter().chain(&named).filter(|_| !self.only_added).flat_map(CertificateDer::pem_file_iter)
        {
            roots.add_parsable_certificates(certificates.map_while(Result::ok));
        }
        roots.add_parsable_certificates(self.added.iter().cloned());
        let config = versions(ClientConfig::builder_with_provider(provider()))
            .with_root_certificates(roots)
            .with_no_client_auth();
        Arc::new(config)
    }
}
