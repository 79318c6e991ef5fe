//! The key that signs caller tokens, and the token that each call carries.

use std::fs::DirBuilder;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use http::HeaderValue;
use serde_json::{Value, json};
use weir_limits::middleware::KEY_FILE_BYTES;

use crate::{lock, random_uuid};

const KEY_FILE: &str = "middleware-key.json";
const VERSION: u64 = 1;
const ISSUER: &str = "openshell-gateway:weir";
const LIFETIME_SECONDS: u64 = 900;
/// A token is replaced long before it expires, so that a service's clock may be some minutes ahead.
const REUSE_SECONDS: u64 = 600;
/// What comes before an Ed25519 key in a SubjectPublicKeyInfo.
const PUBLIC_KEY_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// The Ed25519 key of one state directory.
pub struct SigningKey(Ed25519KeyPair);

/// Why there is no key.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SigningKeyError {
    #[error("{KEY_FILE}: {0}")]
    Io(#[from] io::Error),
    #[error("{KEY_FILE} is damaged; restore it, or delete it and give each service the new public key")]
    Damaged,
    #[error("{KEY_FILE} has version {0}, and this weir reads version {VERSION}")]
    Version(u64),
}

/// The tokens for one service.
pub(crate) struct Tokens {
    key: Arc<SigningKey>,
    audience: String,
    sandbox: String,
    /// The latest, and when it was made.
    current: Mutex<Option<(HeaderValue, u64)>>,
}

impl SigningKey {
    /// Reads the key in `state_dir`, or makes it. Processes that start together get the same one.
    pub fn open(state_dir: &Path) -> Result<Self, SigningKeyError> {
        let path = state_dir.join(KEY_FILE);
        if !path.try_exists()? {
            create(state_dir, &path)?;
        }
        let text = weir_files::read(&path, KEY_FILE_BYTES.row().ceiling)?;
        let document: Value = serde_json::from_slice(&text).map_err(|_| SigningKeyError::Damaged)?;
        match document["version"].as_u64().ok_or(SigningKeyError::Damaged)? {
            VERSION => {}
            other => return Err(SigningKeyError::Version(other)),
        }
        let seed = document["ed25519_seed"].as_str().and_then(|text| STANDARD.decode(text).ok());
        seed.and_then(|seed| Ed25519KeyPair::from_seed_unchecked(&seed).ok()).map(Self).ok_or(SigningKeyError::Damaged)
    }

    /// The public key as PEM.
    pub fn public_pem(&self) -> String {
        let text = STANDARD.encode([PUBLIC_KEY_PREFIX, self.0.public_key().as_ref()].concat());
        format!("-----BEGIN PUBLIC KEY-----\n{text}\n-----END PUBLIC KEY-----\n")
    }

    /// The public key as a JSON Web Key Set.
    pub fn public_jwks(&self) -> String {
        let key =
            json!({"kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "use": "sig", "kid": self.id(), "x": self.x()});
        format!("{:#}\n", json!({ "keys": [key] }))
    }

    fn x(&self) -> String {
        URL_SAFE_NO_PAD.encode(self.0.public_key())
    }

    /// The thumbprint of RFC 7638.
    fn id(&self) -> String {
        let members = format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{}"}}"#, self.x());
        URL_SAFE_NO_PAD.encode(digest(&SHA256, members.as_bytes()))
    }

    fn sign(&self, claims: &Value) -> String {
        let header = json!({"alg": "EdDSA", "typ": "openshell-ext+jwt", "kid": self.id()});
        let signed = [&header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(self.0.sign(signed.as_bytes())))
    }
}

fn create(state_dir: &Path, path: &Path) -> io::Result<()> {
    let mut seed = [0; 32];
    aws_lc_rs::rand::fill(&mut seed).map_err(|_| io::Error::other("the system gave no random bytes"))?;
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
    let mut draft = tempfile::NamedTempFile::new_in(state_dir)?;
    writeln!(draft, "{}", json!({"version": VERSION, "ed25519_seed": STANDARD.encode(seed)}))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}

impl Tokens {
    pub(crate) fn new(key: &Arc<SigningKey>, audience: &str, sandbox: &str) -> Self {
        Self { key: Arc::clone(key), audience: audience.into(), sandbox: sandbox.into(), current: Mutex::default() }
    }

    /// The value of `authorization`.
    pub(crate) fn bearer(&self) -> HeaderValue {
        self.bearer_at(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
    }

    fn bearer_at(&self, now: u64) -> HeaderValue {
        let mut current = lock(&self.current);
        current.take_if(|(_, made)| !(*made..*made + REUSE_SECONDS).contains(&now));
        current.get_or_insert_with(|| (self.mint(now), now)).0.clone()
    }

    fn mint(&self, now: u64) -> HeaderValue {
        let token = self.key.sign(&json!({
            "iss": ISSUER,
            "aud": self.audience,
            "sub": format!("spiffe://openshell/sandbox/{}", self.sandbox),
            "caller_kind": "supervisor",
            "sandbox_id": self.sandbox,
            "iat": now,
            "exp": now + LIFETIME_SECONDS,
            "jti": random_uuid(),
        }));
        let mut value = HeaderValue::try_from(format!("Bearer {token}")).expect("base64 is fit for a header");
        value.set_sensitive(true);
        value
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_key_is_created_once_and_kept_private() {
        let scratch = tempfile::tempdir().unwrap();
        let (state, file) = (scratch.path().join("state"), scratch.path().join("state").join(KEY_FILE));
        let first = SigningKey::open(&state).unwrap();
        create(&state, &file).unwrap();
        assert_eq!(SigningKey::open(&state).unwrap().public_pem(), first.public_pem());
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

        for (text, cause) in [(r#"{"version":2}"#, "has version 2"), (r#"{"version":1}"#, "damaged"), ("", "damaged")] {
            fs::write(&file, text).unwrap();
            assert!(SigningKey::open(&state).err().unwrap().to_string().contains(cause));
            assert_eq!(fs::read_to_string(&file).unwrap(), text);
        }
    }

    #[test]
    fn the_key_file_is_bounded() {
        let scratch = tempfile::tempdir().unwrap();
        let file = scratch.path().join(KEY_FILE);
        SigningKey::open(scratch.path()).unwrap();
        let text = fs::read_to_string(&file).unwrap();
        for (length, opens) in [(4096, true), (4097, false)] {
            fs::write(&file, format!("{text:length$}")).unwrap();
            assert_eq!(SigningKey::open(scratch.path()).is_ok(), opens);
        }
        fs::remove_file(&file).unwrap();
        std::os::unix::fs::symlink("/dev/zero", &file).unwrap();
        assert!(matches!(SigningKey::open(scratch.path()), Err(SigningKeyError::Io(_))));
    }

    #[test]
    fn a_token_is_reused_until_it_is_old_or_the_clock_goes_back() {
        let scratch = tempfile::tempdir().unwrap();
        let tokens = Tokens::new(&Arc::new(SigningKey::open(scratch.path()).unwrap()), "audience", "box");
        let [first, same, second, third] = [1000, 1599, 1600, 1599].map(|now| tokens.bearer_at(now));
        assert!(first == same && first != second && second != third);
    }
}
