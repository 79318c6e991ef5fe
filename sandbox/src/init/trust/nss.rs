//! NSS's `cert9.db`, the only place where every build of Chromium looks for a local root.
//!
//! It is an SQLite file with a row for the certificate and a row for the trust in it. Each column is a PKCS #11
//! attribute, named by its number. Two fixed pages are written here, which spares every start a database engine.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

const PAGE: u16 = 4096;
const TABLE: &str = "nssPublic";
const CERTIFICATE: &[u8] = &[0, 0, 0, 1];
const TRUST: &[u8] = &[0xce, 0x53, 0x43, 0x53];
const TRUSTED_DELEGATOR: &[u8] = &[0xce, 0x53, 0x43, 0x52];
const MUST_VERIFY: &[u8] = &[0xce, 0x53, 0x43, 0x53];

#[derive(Clone, Copy)]
enum Value<'a> {
    Null,
    Small(u8),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// For a self-signed certificate.
pub(super) fn database(der: &[u8]) -> Option<Vec<u8>> {
    use Value::{Blob, Null, Small, Text};
    let (serial, issuer) = serial_and_issuer(der)?;
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, der);
    let both = |bytes| [Blob(bytes); 2];
    let columns = [
        ("id", [Small(1), Small(2)]),
        ("a0", [Blob(CERTIFICATE), Blob(TRUST)]),       // class
        ("a1", both(&[1])),                             // token
        ("a2", both(&[0])),                             // private
        ("a3", both(b"weir")),                          // label
        ("a11", [Blob(der), Null]),                     // value
        ("a80", [Blob(&[0; 4]), Null]),                 // X.509
        ("a81", both(issuer)),                          // issuer
        ("a82", both(serial)),                          // serial number
        ("a101", [Blob(issuer), Null]),                 // subject
        ("a102", [Null; 2]),                            // key id
        ("a170", [Null; 2]),                            // modifiable
        ("ace536358", [Null, Blob(TRUSTED_DELEGATOR)]), // for servers
        ("ace536359", [Null, Blob(MUST_VERIFY)]),       // for clients
        ("ace53635a", [Null, Blob(MUST_VERIFY)]),       // for code
        ("ace53635b", [Null, Blob(MUST_VERIFY)]),       // for mail
        ("ace536360", [Null, Blob(&[0])]),              // step-up
        ("ace5363b4", [Null, Blob(hash.as_ref())]),     // the certificate's SHA-1
        ("ace5363b5", [Null; 2]),                       // its MD5
    ];
    let schema = format!("CREATE TABLE {TABLE} ({})", columns.map(|(name, _)| name).join(", "));
    let listing = record(&[Text("table"), Text(TABLE), Text(TABLE), Small(2), Text(&schema)])?;
    let rows = [record(&columns.map(|(_, values)| values[0]))?, record(&columns.map(|(_, values)| values[1]))?];

    let mut header = [&b"SQLite format 3\0"[..], &PAGE.to_be_bytes(), &[1, 1, 0, 64, 32, 32]].concat();
    // One change so far, two pages, none free, the first schema, in format 4, UTF-8, and that first change again.
    header.extend([1, 2, 0, 0, 1, 4, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0].map(u32::to_be_bytes).concat());
    Some([leaf(header, &[listing])?, leaf(Vec::new(), &rows)?].concat())
}

/// A page of a table, after `page`. Its cells fill it from the end.
fn leaf(mut page: Vec<u8>, records: &[Vec<u8>]) -> Option<Vec<u8>> {
    let (mut cells, mut offsets, mut start) = (Vec::new(), Vec::new(), PAGE);
    for (row, record) in (1..).zip(records) {
        let cell = [&varint(record.len())?, &[row][..], record].concat();
        start = start.checked_sub(cell.len().try_into().ok()?)?;
        offsets.extend(start.to_be_bytes());
        cells = [cell, cells].concat();
    }
    page.extend([&[0x0d, 0, 0, 0, records.len().try_into().ok()?], &start.to_be_bytes()[..], &[0], &offsets].concat());
    page.resize(Some(usize::from(start)).filter(|start| *start >= page.len())?, 0);
    Some([page, cells].concat())
}

fn record(values: &[Value<'_>]) -> Option<Vec<u8>> {
    let (mut types, mut body) = (Vec::new(), Vec::new());
    for value in values {
        let (code, bytes) = match value {
            Value::Null => (0, &[][..]),
            Value::Small(number) => (1, std::slice::from_ref(number)),
            Value::Blob(bytes) => (12 + 2 * bytes.len(), *bytes),
            Value::Text(text) => (13 + 2 * text.len(), text.as_bytes()),
        };
        types.extend(varint(code)?);
        body.extend(bytes);
    }
    Some([varint(types.len() + 1)?, types, body].concat())
}

/// Nothing on a page needs more than two bytes.
fn varint(number: usize) -> Option<Vec<u8>> {
    let (high, low) = (i8::try_from(number >> 7).ok()?.cast_unsigned(), u8::try_from(number & 0x7f).ok()?);
    Some(if high == 0 { vec![low] } else { vec![0x80 | high, low] })
}

/// Each with its tag and length, from a version 3 certificate.
fn serial_and_issuer(der: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut rest = element(element(der)?.1)?.1;
    let mut next = || {
        let (whole, _) = element(rest)?;
        rest = &rest[whole.len()..];
        Some(whole)
    };
    let (_version, serial, _algorithm, issuer) = (next()?, next()?, next()?, next()?);
    Some((serial, issuer))
}

/// The first DER element, and its content.
fn element(der: &[u8]) -> Option<(&[u8], &[u8])> {
    let (header, length) = match *der {
        [_, 0x82, high, low, ..] => (4, u16::from_be_bytes([high, low])),
        [_, 0x81, length, ..] => (3, length.into()),
        [_, length @ ..=0x7f, ..] => (2, length.into()),
        _ => return None,
    };
    let whole = der.get(..header + usize::from(length))?;
    Some((whole, &whole[header..]))
}
