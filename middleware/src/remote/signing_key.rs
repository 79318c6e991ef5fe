//! The Ed25519 key that signs caller tokens, the JWTs with which weir authenticates itself to
//! middleware services. It is kept in the state directory, and services are given its public half.

use std::fs::DirBuilder;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use weir_limits::middleware::KEY_FILE_BYTES;

const KEY_FILE: &str = "middleware-key.json";
const FORMAT_VERSION: u64 = 1;
const SEED_BYTES: usize = 32;
/// The DER bytes that come before an Ed25519 key in a SubjectPublicKeyInfo.
const PUBLIC_KEY_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// The key that signs caller tokens. There is one for each state directory.
pub struct SigningKey(Ed25519KeyPair);

/// The reason why the signing key could not be loaded or created.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SigningKeyError {
    #[error("{KEY_FILE}: {0}")]
    Io(#[from] io::Error),
    #[error(
        "{KEY_FILE} is damaged; restore it, or delete it and give each service the new public key"
    )]
    Damaged,
    #[error("{KEY_FILE} has version {0}, and this weir reads version {FORMAT_VERSION}")]
    Version(u64),
}

impl SigningKey {
    /// Reads the key in `state_dir`, or creates it. Processes that start together get the same key.
    pub fn open(state_dir: &Path) -> Result<Self, SigningKeyError> {
        let path = state_dir.join(KEY_FILE);
        if !path.try_exists()? {
            create_key_file(state_dir, &path)?;
        }

        let text = weir_files::read(&path, KEY_FILE_BYTES.row().ceiling)?;
        let document: Value =
            serde_json::from_slice(&text).map_err(|_| SigningKeyError::Damaged)?;
        match document["version"]
            .as_u64()
            .ok_or(SigningKeyError::Damaged)?
        {
            FORMAT_VERSION => {}
            other => return Err(SigningKeyError::Version(other)),
        }
        let encoded_seed = document["ed25519_seed"]
            .as_str()
            .ok_or(SigningKeyError::Damaged)?;
        let seed = STANDARD
            .decode(encoded_seed)
            .map_err(|_| SigningKeyError::Damaged)?;
        Ed25519KeyPair::from_seed_unchecked(&seed)
            .map(Self)
            .map_err(|_| SigningKeyError::Damaged)
    }

    /// Returns the public key as PEM.
    pub fn public_pem(&self) -> String {
        let text = STANDARD.encode([PUBLIC_KEY_PREFIX, self.0.public_key().as_ref()].concat());
        format!("-----BEGIN PUBLIC KEY-----\n{text}\n-----END PUBLIC KEY-----\n")
    }

    /// Returns the public key as a JSON Web Key Set.
    pub fn public_jwks(&self) -> String {
        let key = json!({
            "kty": "OKP",
            "crv": "Ed25519",
            "alg": "EdDSA",
            "use": "sig",
            "kid": self.key_id(),
            "x": self.public_key_base64(),
        });
        format!("{:#}\n", json!({ "keys": [key] }))
    }

    fn public_key_base64(&self) -> String {
        URL_SAFE_NO_PAD.encode(self.0.public_key())
    }

    /// Returns the key's JWK thumbprint, as RFC 7638 defines it.
    fn key_id(&self) -> String {
        let members = format!(
            r#"{{"crv":"Ed25519","kty":"OKP","x":"{}"}}"#,
            self.public_key_base64()
        );
        URL_SAFE_NO_PAD.encode(digest(&SHA256, members.as_bytes()))
    }

    /// Returns a signed JWT with these claims.
    pub(super) fn sign_jwt(&self, claims: &Value) -> String {
        let header = json!({"alg": "EdDSA", "typ": "openshell-ext+jwt", "kid": self.key_id()});
        let signing_input = [&header, claims]
            .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        format!(
            "{signing_input}.{}",
            URL_SAFE_NO_PAD.encode(self.0.sign(signing_input.as_bytes()))
        )
    }
}

/// Writes a new key to `path`. If another process has created the file first, that key is kept.
fn create_key_file(state_dir: &Path, path: &Path) -> io::Result<()> {
    let mut seed = [0; SEED_BYTES];
    aws_lc_rs::rand::fill(&mut seed)
        .map_err(|_| io::Error::other("the system gave no random bytes"))?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(state_dir)?;
    let mut temporary = tempfile::NamedTempFile::new_in(state_dir)?;
    writeln!(
        temporary,
        "{}",
        json!({"version": FORMAT_VERSION, "ed25519_seed": STANDARD.encode(seed)})
    )?;
    temporary.as_file().sync_all()?;
    match temporary.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_key_is_created_once_and_kept_private() {
        let directory = tempfile::tempdir().unwrap();
        let state = directory.path().join("state");
        let file = state.join(KEY_FILE);
        let first = SigningKey::open(&state).unwrap();
        create_key_file(&state, &file).unwrap();
        assert_eq!(
            SigningKey::open(&state).unwrap().public_pem(),
            first.public_pem()
        );
        assert_eq!(
            fs::metadata(&file).unwrap().permissions().mode() & 0o777,
            0o600
        );

        for (text, cause) in [
            (r#"{"version":2}"#, "has version 2"),
            (r#"{"version":1}"#, "damaged"),
            ("", "damaged"),
        ] {
            fs::write(&file, text).unwrap();
            assert!(
                SigningKey::open(&state)
                    .err()
                    .unwrap()
                    .to_string()
                    .contains(cause)
            );
            assert_eq!(fs::read_to_string(&file).unwrap(), text);
        }
    }

    #[test]
    fn the_key_file_is_bounded() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join(KEY_FILE);
        SigningKey::open(directory.path()).unwrap();
        let text = fs::read_to_string(&file).unwrap();
        // The text is padded with spaces to the limit of 4 KiB, and then to one byte more.
        for (length, opens) in [(4096, true), (4097, false)] {
            fs::write(&file, format!("{text:length$}")).unwrap();
            assert_eq!(SigningKey::open(directory.path()).is_ok(), opens);
        }
        fs::remove_file(&file).unwrap();
        std::os::unix::fs::symlink("/dev/zero", &file).unwrap();
        assert!(matches!(
            SigningKey::open(directory.path()),
            Err(SigningKeyError::Io(_))
        ));
    }
}
