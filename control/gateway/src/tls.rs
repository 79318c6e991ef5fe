//! This module builds the TLS configurations for a gateway and its clients. Both sides speak only
//! TLS 1.3 and HTTP/2.
//!
//! A gateway's certificate is either supplied by the operator, or signed at start-up by a CA that
//! the fleet keeps in its store.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use weir_store::fleet::{FleetError, FleetStore};

/// The name in every certificate that the fleet's CA signs. That CA signs only gateways, so one
/// name serves for all of them, at any address.
const SERVER_NAME: &str = "gateway.weir.internal";
const ALPN_HTTP2: &[u8] = b"h2";
/// Certificates are backdated by this much, in case a client's clock is behind.
const CLOCK_SKEW_ALLOWANCE: Duration = Duration::from_hours(24);
const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);

/// A gateway's certificate and key, together with what its clients need in order to verify it.
pub struct ServerIdentity {
    pub(crate) config: Arc<ServerConfig>,
    /// The CA that clients must trust, as PEM.
    pub(crate) ca: String,
    /// The name that clients must expect, or `None` if it is the host that they connect to.
    pub(crate) server_name: Option<String>,
}

/// An error from loading or generating certificates.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum IdentityError {
    #[error("the {0} is not valid PEM")]
    Pem(&'static str),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("a certificate could not be made: {0}")]
    Generate(#[from] rcgen::Error),
    #[error(transparent)]
    Store(#[from] FleetError),
}

impl ServerIdentity {
    /// Issues a new certificate from the CA in the store. The first gateway to start creates that
    /// CA.
    pub async fn from_fleet_authority(fleet: &FleetStore) -> Result<Self, IdentityError> {
        let mut ca_params = certificate_params("weir gateway authority", Vec::new())?;
        ca_params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca_params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];

        // The store holds the CA's certificate and key as two PEM blocks with a blank line between
        // them. Every gateway offers a new CA, and gets back the first that was offered.
        let candidate_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let candidate = format!(
            "{}\n{}",
            ca_params.self_signed(&candidate_key)?.pem(),
            candidate_key.serialize_pem()
        );
        let stored = fleet.get_or_init_authority(&candidate).await?;
        let (ca_pem, ca_key_pem) = stored
            .split_once("\n\n")
            .ok_or(IdentityError::Pem("stored authority"))?;
        let issuer = Issuer::new(ca_params, KeyPair::from_pem(ca_key_pem)?);

        let mut leaf_params = certificate_params(SERVER_NAME, vec![SERVER_NAME.into()])?;
        leaf_params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf_params.use_authority_key_identifier_extension = true;
        let leaf_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let leaf = leaf_params.signed_by(&leaf_key, &issuer)?;

        let identity = Self::from_pem(
            &leaf.pem(),
            &leaf_key.serialize_pem(),
            &format!("{ca_pem}\n"),
        )?;
        Ok(Self {
            server_name: Some(SERVER_NAME.into()),
            ..identity
        })
    }

    /// Uses the operator's own certificate chain and key. Clients will trust `ca`, and check the
    /// certificate against the host that they connect to.
    pub fn from_pem(chain: &str, key: &str, ca: &str) -> Result<Self, IdentityError> {
        let chain = parse_certificates(chain, "certificate")?;
        let key =
            PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| IdentityError::Pem("key"))?;
        // The server does not use the CA, but a bad one should fail here and not in every client.
        client_config(ca)?;

        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![ALPN_HTTP2.into()];
        config.send_tls13_tickets = 0;
        Ok(Self {
            config: config.into(),
            ca: ca.into(),
            server_name: None,
        })
    }
}

/// Returns a client configuration that trusts only the certificates in the PEM text `ca`.
pub(crate) fn client_config(ca: &str) -> Result<Arc<ClientConfig>, IdentityError> {
    let mut roots = RootCertStore::empty();
    for certificate in parse_certificates(ca, "CA")? {
        roots.add(certificate)?;
    }
    let mut config = ClientConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![ALPN_HTTP2.into()];
    Ok(config.into())
}

/// Parses one or more PEM certificates. `label` names the input in the error.
fn parse_certificates(
    pem: &str,
    label: &'static str,
) -> Result<Vec<CertificateDer<'static>>, IdentityError> {
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(IdentityError::Pem(label)),
    }
}

fn certificate_params(
    common_name: &str,
    alt_names: Vec<String>,
) -> Result<CertificateParams, rcgen::Error> {
    let now = SystemTime::now();
    let mut params = CertificateParams::new(alt_names)?;
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.not_before = (now - CLOCK_SKEW_ALLOWANCE).into();
    params.not_after = (now + CERTIFICATE_LIFETIME).into();
    Ok(params)
}
