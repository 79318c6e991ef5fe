//! The trust bundle: the system's roots, and the CA of this sandbox's supervisor.

use std::fs::{self, File};
use std::io::{self, Write};

/// Where distributions keep their roots.
pub(crate) const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Public roots stay, since a tunnel shows the origin's own certificate.
pub(crate) fn system_roots() -> Vec<u8> {
    SYSTEM_BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default()
}

pub(super) fn write_bundle(mut bundle: &File, roots: Vec<u8>, ca_pem: &str) -> io::Result<()> {
    bundle.write_all(&roots)?;
    bundle.write_all(b"\n")?;
    bundle.write_all(ca_pem.as_bytes())
}
