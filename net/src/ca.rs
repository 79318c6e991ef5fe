//! This module is the certificate authority (CA) with which the supervisor terminates a sandbox's
//! TLS connections.
//!
//! Each sandbox has its own CA. The key exists only in the supervisor's memory, in the snapshot of
//! a suspended VM, and in the state directory of a sidecar, which is a supervisor that runs in a
//! container beside the one whose traffic it captures.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, SanType, SerialNumber,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SigningKey};
use weir_l7::Host;
use weir_limits::egress::CERTIFICATE_CACHE;
use weir_limits::{Limits, lock};

use crate::error::CaError;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A leaf is valid from this long before it is issued, for the sake of a client whose clock is
/// behind.
const BACKDATE: Duration = DAY;
/// The CA is valid from 2020 to 2100. Clients read it only once, so dates from a wrong clock could
/// not be corrected.
const CA_VALIDITY: Range<Duration> =
    Duration::from_secs(1_577_836_800)..Duration::from_secs(4_102_444_800);
const LEAF_LIFETIME: Duration = DAY.saturating_mul(30);
/// A leaf is renewed well before it expires, for the sake of a client whose clock is ahead.
const LEAF_RENEWAL_AGE: Duration = DAY.saturating_mul(15);
/// This is the longest common name that X.509 allows.
const MAX_COMMON_NAME_BYTES: usize = 64;
const SERIAL_BYTES: usize = 16;

/// Issues and caches a leaf certificate for each host that a client connects to.
pub struct CertificateAuthority {
    limits: Limits,
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The key that all leaves share. It is generated when the first leaf is needed.
    leaf_key: OnceLock<Result<LeafKey, CaError>>,
    leaves: Mutex<HashMap<Host, CachedLeaf>>,
}

/// One key, in the form that rcgen certifies and in the form that rustls signs with.
struct LeafKey {
    key_pair: KeyPair,
    signer: Arc<dyn SigningKey>,
}

struct CachedLeaf {
    key: Arc<CertifiedKey>,
    issued_at: SystemTime,
}

impl CertificateAuthority {
    /// Creates a CA with a new key, and with the name of the `sandbox` in its subject.
    pub fn new(sandbox: &str, limits: &Limits) -> Result<Self, CaError> {
        Self::with_key(
            sandbox,
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
            limits,
        )
    }

    /// Recreates a CA from its name and its [key](Self::key_pem). Clients that trusted the original
    /// trust it too.
    pub fn restore(sandbox: &str, key_pem: &str, limits: &Limits) -> Result<Self, CaError> {
        Self::with_key(sandbox, KeyPair::from_pem(key_pem)?, limits)
    }

    /// Returns the private key, in PEM.
    pub fn key_pem(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    fn with_key(sandbox: &str, key: KeyPair, limits: &Limits) -> Result<Self, CaError> {
        let validity = UNIX_EPOCH + CA_VALIDITY.start..UNIX_EPOCH + CA_VALIDITY.end;
        let mut params = certificate_params(&format!("weir sandbox {sandbox}"), validity)?;
        // The path length of zero means that this CA can sign leaves, but no other CA.
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, key)?;
        Ok(Self {
            limits: limits.clone(),
            issuer,
            leaf_key: OnceLock::new(),
            leaves: Mutex::default(),
        })
    }

    /// Returns the CA certificate that clients must trust, in PEM.
    pub fn certificate_pem(&self) -> String {
        self.issuer.pem()
    }

    /// Returns a certificate for `host` that is valid at `now`, together with its key.
    pub fn leaf(&self, host: &Host, now: SystemTime) -> Result<Arc<CertifiedKey>, CaError> {
        let mut leaves = lock(&self.leaves);
        let is_fresh = |leaf: &&CachedLeaf| {
            now.duration_since(leaf.issued_at)
                .is_ok_and(|age| age < LEAF_RENEWAL_AGE)
        };
        if let Some(leaf) = leaves.get(host).filter(is_fresh) {
            return Ok(Arc::clone(&leaf.key));
        }

        let key = Arc::new(self.sign(host, now)?);
        leaves.remove(host);
        if self
            .limits
            .check(CERTIFICATE_CACHE, leaves.len() + 1)
            .is_err()
        {
            leaves.clear();
        }
        leaves.insert(
            host.clone(),
            CachedLeaf {
                key: Arc::clone(&key),
                issued_at: now,
            },
        );
        self.limits.level(CERTIFICATE_CACHE, leaves.len());
        Ok(key)
    }

    fn sign(&self, host: &Host, now: SystemTime) -> Result<CertifiedKey, CaError> {
        let key = self
            .leaf_key
            .get_or_init(LeafKey::generate)
            .as_ref()
            .map_err(|error| *error)?;
        // Modern clients ignore the common name, so a long host can be cut short there.
        let common_name = host
            .as_str()
            .get(..MAX_COMMON_NAME_BYTES)
            .unwrap_or(host.as_str());
        let mut params = certificate_params(common_name, now - BACKDATE..now + LEAF_LIFETIME)?;
        params.subject_alt_names = vec![match host.ip() {
            Some(address) => SanType::IpAddress(address),
            None => SanType::DnsName(host.as_str().try_into()?),
        }];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;

        let certificate = params.signed_by(&key.key_pair, &self.issuer)?;
        Ok(CertifiedKey::new(
            vec![certificate.into()],
            Arc::clone(&key.signer),
        ))
    }
}

impl LeafKey {
    fn generate() -> Result<Self, CaError> {
        // This key signs every handshake, and rcgen's default curve, P-384, is several times
        // slower.
        let key_pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let private = PrivateKeyDer::Pkcs8(key_pair.serialize_der().into());
        let signer =
            rustls::crypto::aws_lc_rs::sign::any_ecdsa_type(&private).map_err(|_| CaError)?;
        Ok(Self { key_pair, signer })
    }
}

fn certificate_params(
    name: &str,
    validity: Range<SystemTime>,
) -> Result<CertificateParams, CaError> {
    // By default rcgen derives the serial from the key, so leaves that share a key would share
    // their serial too.
    let mut serial = [0; SERIAL_BYTES];
    aws_lc_rs::rand::fill(&mut serial).map_err(|_| CaError)?;
    // Setting the top two bits to 01 makes the number positive, and gives it a fixed length.
    serial[0] = serial[0] & 0x3f | 0x40;

    let mut params = CertificateParams::default();
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = validity.start.into();
    params.not_after = validity.end.into();
    Ok(params)
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    /// Returns whether a client that trusts `ca` accepts `leaf` for `a.test` at the time `at`.
    fn verifies(ca: &CertificateAuthority, leaf: &CertifiedKey, at: SystemTime) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add(ca.issuer.der().clone()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            crate::tls::crypto_provider(),
        )
        .build()
        .unwrap();
        let at = UnixTime::since_unix_epoch(at.duration_since(SystemTime::UNIX_EPOCH).unwrap());
        verifier
            .verify_server_cert(&leaf.cert[0], &[], &"a.test".try_into().unwrap(), &[], at)
            .is_ok()
    }

    #[test]
    fn leaves_are_backdated_and_renewed_before_they_expire() {
        let ca = CertificateAuthority::new("box", &Limits::default()).unwrap();
        let host = Host::parse("a.test").unwrap();
        let now = SystemTime::now();
        let first = ca.leaf(&host, now).unwrap();
        assert!(
            verifies(&ca, &first, now - DAY / 2),
            "the client's clock is behind"
        );
        assert!(Arc::ptr_eq(&first, &ca.leaf(&host, now + DAY).unwrap()));
        assert!(!verifies(&ca, &first, now + DAY * 31));

        // The last of these sets the clock back.
        for later in [now + DAY * 29, now + DAY * 31, now + DAY * 3000, now] {
            assert!(verifies(&ca, &ca.leaf(&host, later).unwrap(), later + DAY));
        }
    }

    #[test]
    fn the_certificate_cache_is_cleared_when_full() {
        let limits = Limits::default();
        let ca = CertificateAuthority::new("box", &limits).unwrap();
        // This requests a leaf for the nth host. It returns the size of the cache, and how often it
        // has overflowed.
        let add = |n: u32| {
            ca.leaf(
                &Host::parse(&format!("h{n}.test")).unwrap(),
                SystemTime::now(),
            )
            .unwrap();
            (
                limits.reading(CERTIFICATE_CACHE).in_use,
                limits.reading(CERTIFICATE_CACHE).hits,
            )
        };
        assert_eq!(
            (0..256).map(add).last(),
            Some((256, 0)),
            "the cache has 256 entries by default"
        );
        assert_eq!(add(0), (256, 0), "a cached host adds nothing");
        assert_eq!(add(256), (1, 1), "one more host clears the cache");
    }
}
