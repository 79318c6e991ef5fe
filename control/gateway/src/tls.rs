//! How a gateway proves itself, and how a client checks that.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use weir_store::fleet::{FleetError, FleetStore};

/// The fleet's own authority signs only gateways, so one name serves for all of them, at whatever address.
const SERVER_NAME: &str = "gateway.weir.internal";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const CERTIFICATE_LIFETIME: Duration = DAY.saturating_mul(3650);

/// A gateway's certificate and key, and what its clients must trust.
pub struct ServerIdentity {
    pub(crate) config: Arc<ServerConfig>,
    pub(crate) ca: String,
    pub(crate) server_name: Option<String>,
}

/// Why there is no identity.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum IdentityError {
    #[error("the {0} is not valid PEM")]
    Pem(&'static str),
    #[error("{0}")]
    Tls(#[from] rustls::Error),
    #[error("a certificate could not be made: {0}")]
    Generate(#[from] rcgen::Error),
    #[error(transparent)]
    Store(#[from] FleetError),
}

impl ServerIdentity {
    /// A new certificate from the authority in the store, which the first gateway to start makes.
    pub async fn from_fleet_authority(fleet: &FleetStore) -> Result<Self, IdentityError> {
        let mut authority = certificate_params("weir gateway authority", Vec::new())?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let kept = fleet
            .get_or_init_authority(&format!("{}\n{}", authority.self_signed(&key)?.pem(), key.serialize_pem()))
            .await?;
        let (ca, key) = kept.split_once("\n\n").ok_or(IdentityError::Pem("stored authority"))?;

        let mut leaf = certificate_params(SERVER_NAME, vec![SERVER_NAME.into()])?;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let own = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let leaf = leaf.signed_by(&own, &Issuer::new(authority, KeyPair::from_pem(key)?))?;
        let identity = Self::from_pem(&leaf.pem(), &own.serialize_pem(), &format!("{ca}\n"))?;
        Ok(Self { server_name: Some(SERVER_NAME.into()), ..identity })
    }

    /// The operator's own chain and key. Clients will trust `ca`, and check the host in their address.
    pub fn from_pem(chain: &str, key: &str, ca: &str) -> Result<Self, IdentityError> {
        let chain = parse_certificates(chain).ok_or(IdentityError::Pem("certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| IdentityError::Pem("key"))?;
        client_config(ca)?;
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_protocol_versions(&[&TLS13])?;
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key)?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![b"h2".into()], 0);
        Ok(Self { config: config.into(), ca: ca.into(), server_name: None })
    }
}

pub(crate) fn client_config(ca: &str) -> Result<Arc<ClientConfig>, IdentityError> {
    let mut roots = RootCertStore::empty();
    parse_certificates(ca).ok_or(IdentityError::Pem("CA"))?.into_iter().try_for_each(|root| roots.add(root))?;
    let builder = ClientConfig::builder_with_provider(default_provider().into()).with_protocol_versions(&[&TLS13])?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    Ok(config.into())
}

fn parse_certificates(pem: &str) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok().filter(|all| !all.is_empty())
}

fn certificate_params(subject: &str, names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let (mut params, now) = (CertificateParams::new(names)?, SystemTime::now());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, subject);
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + CERTIFICATE_LIFETIME).into());
    Ok(params)
}
