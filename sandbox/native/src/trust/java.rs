//! This module writes a trust store in JKS, Java's own format, which every version of Java reads.

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// Every JDK's own store has this password, so tools assume it. It only keys a checksum.
const PASSWORD: &str = "changeit";
/// The format hashes this fixed text after the password.
const SALT: &[u8] = b"Mighty Aphrodite";

/// Encodes a store that trusts the given DER certificates. Returns `None` if a length does not fit
/// its field.
pub(super) fn store(certificates: &[Vec<u8>]) -> Option<Vec<u8>> {
    let mut out = [MAGIC, VERSION, certificates.len().try_into().ok()?]
        .map(u32::to_be_bytes)
        .concat();
    for (number, der) in certificates.iter().enumerate() {
        out.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        write_string(&mut out, &format!("weir-{number}"))?;
        // This is the time at which the certificate was added.
        out.extend(0u64.to_be_bytes());
        write_string(&mut out, "X.509")?;
        out.extend(u32::try_from(der.len()).ok()?.to_be_bytes());
        out.extend(der);
    }

    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for part in [&password, SALT, &out] {
        checksum.update(part);
    }
    out.extend(checksum.finish().as_ref());
    Some(out)
}

fn write_string(out: &mut Vec<u8>, ascii: &str) -> Option<()> {
    out.extend(u16::try_from(ascii.len()).ok()?.to_be_bytes());
    out.extend(ascii.as_bytes());
    Some(())
}
