//! This module builds a sandbox's trust stores, in each format that a client needs.
//!
//! The sandbox trusts the system's roots, the CA with which weir's proxy intercepts TLS, and any
//! extra roots that weir is configured with.

mod java;
mod nss;

use std::fs::File;
use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use weir_limits::sandbox::SYSTEM_ROOTS_BYTES;

use crate::well_known::SYSTEM_BUNDLES;

/// Returns the system's root certificates, in PEM. A sandbox needs them because a tunnel shows the
/// upstream server's own certificate.
pub fn system_roots() -> Vec<u8> {
    first_bundle(&SYSTEM_BUNDLES)
}

fn first_bundle(paths: &[&str]) -> Vec<u8> {
    paths
        .iter()
        .find_map(|path| weir_files::read(path, SYSTEM_ROOTS_BYTES.row().default).ok())
        .unwrap_or_default()
}

/// Encodes DER certificates as PEM.
pub fn certificates_pem(certificates: &[impl AsRef<[u8]>]) -> String {
    // 48 bytes fill a line of 64 characters.
    const LINE_BYTES: usize = 48;
    let mut pem = String::new();
    for der in certificates {
        pem.push_str("-----BEGIN CERTIFICATE-----\n");
        for line in der.as_ref().chunks(LINE_BYTES) {
            BASE64_STANDARD.encode_string(line, &mut pem);
            pem.push('\n');
        }
        pem.push_str("-----END CERTIFICATE-----\n");
    }
    pem
}

/// Writes the PEM bundle: the system's `roots`, and then the certificates in `ca_pem`.
pub(crate) fn write_bundle(mut bundle: &File, roots: &[u8], ca_pem: &str) -> io::Result<()> {
    bundle.write_all(roots)?;
    bundle.write_all(b"\n")?;
    bundle.write_all(ca_pem.as_bytes())
}

/// Decodes each certificate of a PEM bundle to DER.
pub fn decode_bundle(roots: &[u8]) -> Vec<Vec<u8>> {
    // The strict UTF-8 check is many times as fast as the lossy conversion.
    let text = str::from_utf8(roots).map_or_else(|_| String::from_utf8_lossy(roots), Into::into);
    certificates(&text).collect()
}

/// Builds a Java trust store from the DER certificates in `roots`, and those in `ca_pem`.
pub fn java_store(mut roots: Vec<Vec<u8>>, ca_pem: &str) -> io::Result<Vec<u8>> {
    roots.extend(certificates(ca_pem));
    java::store(&roots).ok_or_else(|| rustix::io::Errno::INVAL.into())
}

/// Builds an NSS database with only the certificates in `ca_pem`. It is for Chromium, which has its
/// own public roots.
pub fn nss_database(ca_pem: &str) -> io::Result<Vec<u8>> {
    nss::database(certificates(ca_pem)).ok_or_else(|| rustix::io::Errno::INVAL.into())
}

fn certificates(pem: &str) -> impl Iterator<Item = Vec<u8>> {
    let blocks = pem
        .split("-----BEGIN CERTIFICATE-----")
        .skip(1)
        .filter_map(|block| block.split('-').next());
    blocks.filter_map(|block| {
        BASE64_STANDARD
            .decode(block.lines().map(str::trim).collect::<String>())
            .ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversized_system_bundle_is_skipped() {
        let bundle = tempfile::NamedTempFile::new().unwrap();
        let limit = SYSTEM_ROOTS_BYTES.row().default;
        for (size, expected) in [(limit, limit), (limit + 1, 0)] {
            bundle.as_file().set_len(size).unwrap();
            // `/dev/zero` never ends, so it is skipped too.
            assert_eq!(
                first_bundle(&["/dev/zero", bundle.path().to_str().unwrap()]).len() as u64,
                expected
            );
        }
    }
}
