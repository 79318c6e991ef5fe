//! This module loads the root certificates that upstreams are verified against.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use weir_limits::egress::ROOTS_BYTES;
use weir_limits::{Exceeded, Limits};

use super::client_auth::NoClientCertificate;
use super::provider::{crypto_provider, with_default_versions};
use super::verify::UpstreamCertVerifier;

/// Linux distributions keep their roots in one of these files. The first that exists is used.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The trusted certificates: the system's roots, those in `SSL_CERT_FILE`, and any that are added.
///
/// The first two are not read until the first handshake, which a short run may never make.
#[derive(Clone, Default)]
pub struct TrustStore {
    added: Vec<CertificateDer<'static>>,
    /// The system's roots and `SSL_CERT_FILE` are ignored.
    only_added: bool,
    /// The configuration, which is built on first use and shared between clones.
    config: Arc<OnceLock<Arc<ClientConfig>>>,
}

/// The reason why a file of certificates cannot be used. The messages are written to follow the
/// name of the file.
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

impl TrustStore {
    /// Creates a store that trusts the certificates in a PEM file, and no others.
    pub fn from_file_only(path: &Path) -> Result<Self, TrustError> {
        let mut trust = Self {
            only_added: true,
            ..Self::default()
        };
        trust.add_file(path)?;
        Ok(trust)
    }

    /// Adds the certificates in a PEM file. Each may be a root, or a server's own certificate.
    pub fn add_file(&mut self, path: &Path) -> Result<(), TrustError> {
        let pem =
            weir_files::read(path, ROOTS_BYTES.row().default).map_err(TrustError::Unreadable)?;
        let roots: Result<_, _> = CertificateDer::pem_slice_iter(without_bom(&pem)).collect();
        self.add(roots.map_err(|_| TrustError::Malformed)?)
    }

    /// Adds `roots`, which must all be valid, and of which there must be at least one.
    pub(super) fn add(&mut self, roots: Vec<CertificateDer<'static>>) -> Result<(), TrustError> {
        let (valid, invalid) =
            RootCertStore::empty().add_parsable_certificates(roots.iter().cloned());
        if invalid > 0 {
            return Err(TrustError::Malformed);
        }
        if valid == 0 {
            return Err(TrustError::Empty);
        }
        self.added.extend(roots);
        self.config = Arc::default();
        Ok(())
    }

    /// Returns the certificates that are trusted beyond the system's: the added ones, and those in
    /// `SSL_CERT_FILE`.
    pub fn extra_roots(&self) -> Vec<CertificateDer<'static>> {
        let mut roots = self.added.clone();
        if !self.only_added
            && let Some(path) = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from)
            && system_bundle() != Some(&path)
        {
            roots.extend(read_bundle(&path));
        }
        roots
    }

    /// Returns the rustls configuration, for a client that makes its own connections.
    ///
    /// The first call blocks while it reads the system's roots.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        Arc::clone(self.config.get_or_init(|| self.build_config()))
    }

    /// Returns the rustls configuration, and builds it on a file worker if this is its first use.
    pub(super) async fn load_client_config(
        &self,
        limits: &Limits,
    ) -> Result<Arc<ClientConfig>, Exceeded> {
        if let Some(config) = self.config.get() {
            return Ok(Arc::clone(config));
        }
        let trust = self.clone();
        limits
            .file_workers()
            .run("trusted roots", move || trust.client_config())
            .await
    }

    fn build_config(&self) -> Arc<ClientConfig> {
        let mut certificates = self.extra_roots();
        if !self.only_added
            && let Some(path) = system_bundle()
        {
            certificates.extend(read_bundle(path));
        }
        let config = with_default_versions(ClientConfig::builder_with_provider(crypto_provider()))
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(UpstreamCertVerifier::new(certificates)))
            .with_client_cert_resolver(Arc::new(NoClientCertificate));
        Arc::new(config)
    }
}

fn system_bundle() -> Option<&'static Path> {
    SYSTEM_BUNDLES
        .into_iter()
        .map(Path::new)
        .find(|path| path.exists())
}

/// Reads a bundle that the operator file does not name. As in OpenSSL, one that cannot be read adds
/// no roots.
fn read_bundle(path: &Path) -> Vec<CertificateDer<'static>> {
    match weir_files::read(path, ROOTS_BYTES.row().default) {
        Ok(pem) => CertificateDer::pem_slice_iter(without_bom(&pem))
            .map_while(Result::ok)
            .collect(),
        Err(error) => {
            tracing::debug!(path = %path.display(), %error, "cannot read a bundle of roots");
            Vec::new()
        }
    }
}

/// Removes the byte-order mark that Windows editors add, which would hide the first `BEGIN` line.
fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}
