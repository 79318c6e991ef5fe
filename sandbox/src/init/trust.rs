//! What the sandbox trusts: the system's roots and the CA of its supervisor, in each form that a client needs.

mod java;
mod nss;

use std::fs::{self, File};
use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::inside::SYSTEM_BUNDLES;

/// Public roots stay, since a tunnel shows the origin's own certificate.
pub fn system_roots() -> Vec<u8> {
    SYSTEM_BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default()
}

pub(super) fn write_bundle(mut bundle: &File, roots: Vec<u8>, ca_pem: &str) -> io::Result<()> {
    bundle.write_all(&roots)?;
    bundle.write_all(b"\n")?;
    bundle.write_all(ca_pem.as_bytes())
}

/// Each certificate of a bundle, in DER.
pub(crate) fn decoded(roots: &[u8]) -> Vec<Vec<u8>> {
    // The strict check is many times as fast.
    let text = str::from_utf8(roots).map_or_else(|_| String::from_utf8_lossy(roots), Into::into);
    certificates(&text).collect()
}

/// The [`decoded`] roots and the CA, for Java.
pub(crate) fn java_store(mut roots: Vec<Vec<u8>>, ca_pem: &str) -> io::Result<Vec<u8>> {
    roots.extend(certificates(ca_pem));
    java::store(&roots).ok_or_else(|| rustix::io::Errno::INVAL.into())
}

/// The CA alone for Chromium, which brings the public roots itself.
pub(crate) fn nss_database(ca_pem: &str) -> io::Result<Vec<u8>> {
    certificates(ca_pem).next().and_then(|ca| nss::database(&ca)).ok_or_else(|| rustix::io::Errno::INVAL.into())
}

fn certificates(pem: &str) -> impl Iterator<Item = Vec<u8>> {
    let blocks = pem.split("-----BEGIN CERTIFICATE-----").skip(1).filter_map(|block| block.split('-').next());
    blocks.filter_map(|block| BASE64_STANDARD.decode(block.lines().map(str::trim).collect::<String>()).ok())
}
