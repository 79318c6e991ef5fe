//! The certificates that upstreams are verified against, and the client's side of a handshake.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustls::client::ResolvesClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ProtocolVersion, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;
use weir_l7::Host;
use weir_limits::Limits;
use weir_limits::egress::ROOTS_BYTES;

use super::verify::UpstreamCertVerifier;
use super::{HandshakeLimiter, TlsError, crypto_provider, with_default_versions};
use crate::stream::BufferedStream;

/// Where distributions keep their roots. The first that exists is used.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

tokio::task_local! {
    /// Whether the server of the handshake under way has asked for a client certificate.
    static CERTIFICATE_REQUESTED: Cell<bool>;
}

/// The system's roots, those in `SSL_CERT_FILE`, and any that are added.
///
/// The first two are read at the first handshake, which a short run may never make.
#[derive(Clone, Default)]
pub struct TrustStore {
    added: Vec<CertificateDer<'static>>,
    only_added: bool,
    config: Arc<OnceLock<Arc<ClientConfig>>>,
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

/// A verified connection to an upstream.
pub(crate) struct ConnectedTls {
    pub(crate) wire: BufferedStream,
    /// The protocol that the upstream chose through ALPN.
    pub(crate) alpn: Option<Vec<u8>>,
}

impl TrustStore {
    /// The roots in a PEM file, and no others.
    pub fn from_file_only(path: &Path) -> Result<Self, TrustError> {
        let mut trust = Self { only_added: true, ..Self::default() };
        trust.add_file(path).map(|()| trust)
    }

    /// Also trusts the certificates in a PEM file. Each may be a root, or a server's own certificate.
    pub fn add_file(&mut self, path: &Path) -> Result<(), TrustError> {
        let pem = weir_files::read(path, ROOTS_BYTES.row().default).map_err(TrustError::Unreadable)?;
        let roots: Result<_, _> = CertificateDer::pem_slice_iter(without_bom(&pem)).collect();
        self.add(roots.map_err(|_| TrustError::Malformed)?)
    }

    pub(super) fn add(&mut self, roots: Vec<CertificateDer<'static>>) -> Result<(), TrustError> {
        match RootCertStore::empty().add_parsable_certificates(roots.iter().cloned()) {
            (0, 0) => return Err(TrustError::Empty),
            (_, 0) => self.added.extend(roots),
            _ => return Err(TrustError::Malformed),
        }
        self.config = Arc::default();
        Ok(())
    }

    /// The certificates that are trusted beyond the system's: the added ones, and those in `SSL_CERT_FILE`.
    pub fn extra_roots(&self) -> Vec<CertificateDer<'static>> {
        let mut roots = self.added.clone();
        let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
        if let Some(path) = named.filter(|path| !self.only_added && system_bundle() != Some(path)) {
            roots.extend(read_bundle(&path));
        }
        roots
    }

    /// The settings for a client that makes its own connections. The first call reads the system's roots.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        Arc::clone(self.config.get_or_init(|| self.load()))
    }

    /// Starts TLS on `wire`, offering `protocols` through ALPN, and verifies that the peer is `host`.
    pub(crate) async fn connect(
        &self,
        wire: BufferedStream,
        host: &Host,
        protocols: Vec<Vec<u8>>,
    ) -> Result<ConnectedTls, TlsError> {
        let name = ServerName::try_from(host.as_str().to_owned()).map_err(|_| TlsError::WrongName)?;
        let (limiter, io) = HandshakeLimiter::begin(wire, None);
        let config = limiter.deadline().run(self.config_off_reactor(limiter.buffers.limits())).await??;
        let connector = TlsConnector::from(config);
        let connecting = async {
            let outcome = limiter.run(connector.with_alpn(protocols).connect(name, io)).await;
            (outcome, CERTIFICATE_REQUESTED.with(Cell::get))
        };
        let (outcome, certificate_requested) = CERTIFICATE_REQUESTED.scope(Cell::new(false), connecting).await;
        let stream = match outcome {
            Err(TlsError::Closed | TlsError::Rejected | TlsError::Incompatible) if certificate_requested => {
                return Err(TlsError::ClientCertificate);
            }
            outcome => outcome?,
        };

        let session = stream.get_ref().1;
        let alpn = session.alpn_protocol().map(<[u8]>::to_vec);
        // In TLS 1.3 the client's handshake is over before the server has seen that no certificate came.
        let undecided = certificate_requested && session.protocol_version() == Some(ProtocolVersion::TLSv1_3);
        let mut wire = BufferedStream::new(stream, &limiter.buffers);
        wire.reader.certificate_withheld = undecided;
        Ok(ConnectedTls { wire, alpn })
    }

    async fn config_off_reactor(&self, limits: &Limits) -> Result<Arc<ClientConfig>, TlsError> {
        if let Some(config) = self.config.get() {
            return Ok(Arc::clone(config));
        }
        let trust = self.clone();
        Ok(limits.file_workers().run("trusted roots", move || trust.client_config()).await?)
    }

    fn load(&self) -> Arc<ClientConfig> {
        let mut certificates = self.extra_roots();
        if let Some(path) = system_bundle().filter(|_| !self.only_added) {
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
    SYSTEM_BUNDLES.into_iter().map(Path::new).find(|path| path.exists())
}

/// Reads a bundle that the operator file does not name. As in OpenSSL, one that can't be read adds no roots.
fn read_bundle(path: &Path) -> Vec<CertificateDer<'static>> {
    let pem = weir_files::read(path, ROOTS_BYTES.row().default).unwrap_or_default();
    CertificateDer::pem_slice_iter(without_bom(&pem)).map_while(Result::ok).collect()
}

/// Presents no certificate, and notes that one was asked for.
///
/// The note goes to a task-local because rustls resumes a session only under the resolver that began it.
#[derive(Debug)]
struct NoClientCertificate;

impl ResolvesClientCert for NoClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        // A client that makes its own connections has no such note.
        let _ = CERTIFICATE_REQUESTED.try_with(|requested| requested.set(true));
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

/// Windows editors save text with a byte-order mark, which would hide the first `BEGIN` line.
fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}
