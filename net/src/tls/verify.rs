//! This module verifies an upstream's certificate, which must either chain to a trusted root or be
//! trusted itself.

use std::collections::HashSet;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::certificate::CertificateFields;
use super::provider::crypto_provider;

/// Accepts what webpki accepts, and also a trusted certificate that a server presents as its own.
///
/// `openssl req -x509` marks a self-signed certificate as a CA. Clients that use OpenSSL let a
/// server present such a certificate once they trust it, but webpki does not.
#[derive(Debug)]
pub(super) struct UpstreamCertVerifier {
    roots: RootCertStore,
    /// The SHA-256 of each trusted certificate.
    fingerprints: HashSet<Vec<u8>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl UpstreamCertVerifier {
    /// Creates a verifier that accepts each of `trusted` both as a root and as a server's own
    /// certificate.
    pub(super) fn new(trusted: Vec<CertificateDer<'static>>) -> Self {
        let fingerprints = trusted.iter().map(fingerprint).collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        Self {
            roots,
            fingerprints,
            algorithms: crypto_provider().signature_verification_algorithms,
        }
    }
}

impl ServerCertVerifier for UpstreamCertVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(presented)?;
        if self.fingerprints.contains(&fingerprint(presented)) {
            let certificate =
                CertificateFields::parse(presented).map_err(|_| CertificateError::BadEncoding)?;
            certificate.check_dates(now)?;
            // As in OpenSSL, the common name may match. webpki, which is asked otherwise, reads
            // only alternative names.
            if !certificate.common_name_matches(&name.to_str()) {
                verify_server_name(&parsed, name)?;
            }
            return Ok(ServerCertVerified::assertion());
        }

        let chain_result = verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        );
        if let Err(error) = chain_result {
            // Whatever webpki objects to in a self-signed certificate, the fix is to trust it, so
            // the error says that.
            let is_self_signed = CertificateFields::parse(presented)
                .is_ok_and(|certificate| certificate.is_self_issued);
            return Err(if is_self_signed {
                CertificateError::UnknownIssuer.into()
            } else {
                error
            });
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn fingerprint(certificate: &CertificateDer<'_>) -> Vec<u8> {
    digest(&SHA256, certificate).as_ref().to_vec()
}
