//! This module writes `cert9.db`, the certificate database of Mozilla's NSS library. It is the only
//! place where every build of Chromium looks for a local root.
//!
//! The database is an SQLite file with two rows for each certificate: one for the certificate, and
//! one for the trust in it. Each column is a PKCS #11 attribute, named by its number.
//!
//! The pages are written directly, so that starting a sandbox does not have to start a database
//! engine. They are the schema, the root of the only table, and then one leaf for each certificate.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

const PAGE_BYTES: u16 = 8192;
/// The table's root page has space for this many leaves, at eight bytes each.
const MAX_CERTIFICATES: usize = 1000;
const LEAF_PAGE: u8 = 0x0d;
const INTERIOR_PAGE: u8 = 0x05;
const TABLE: &str = "nssPublic";
/// The number of the table's root page. Page 1 has the schema, and the leaves follow the root.
const ROOT_PAGE: u16 = 2;
/// These bytes of the file's header are the write and read versions, the reserved bytes in each
/// page, and three payload fractions that SQLite fixes.
const FORMAT_FIELDS: [u8; 6] = [1, 1, 0, 64, 32, 32];

// These are PKCS #11 values: two object classes, and two levels of trust.
const CERTIFICATE: &[u8] = &[0, 0, 0, 1];
const TRUST: &[u8] = &[0xce, 0x53, 0x43, 0x53];
const TRUSTED_DELEGATOR: &[u8] = &[0xce, 0x53, 0x43, 0x52];
const MUST_VERIFY: &[u8] = &[0xce, 0x53, 0x43, 0x53];

/// One column's value in an SQLite record.
#[derive(Clone, Copy)]
enum Value<'a> {
    Null,
    Integer(u16),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// Encodes a database that trusts the given DER certificates for servers.
///
/// It leaves out a certificate that is malformed or too large for a page, and returns `None` if no
/// certificate remains.
pub(super) fn database(certificates: impl Iterator<Item = Vec<u8>>) -> Option<Vec<u8>> {
    use Value::{Integer, Text};
    let mut leaves = Vec::new();
    let mut schema = None;
    for der in certificates.take(MAX_CERTIFICATES) {
        let first_row = u16::try_from(2 * leaves.len() + 1).ok()?;
        let Some(rows) = rows(&der, first_row) else {
            continue;
        };
        leaves.extend(leaf_page(Vec::new(), first_row, &rows.records));
        schema = Some(rows.schema);
    }

    let listing = record(&[
        Text("table"),
        Text(TABLE),
        Text(TABLE),
        Integer(ROOT_PAGE),
        Text(&schema?),
    ])?;
    let count = u32::try_from(leaves.len()).ok()?;
    // If the table has only one leaf, that leaf is its root.
    let root = if count == 1 {
        Vec::new()
    } else {
        interior_page(count)?
    };
    let pages = 1 + u32::from(!root.is_empty()) + count;

    let mut header = [
        &b"SQLite format 3\0"[..],
        &PAGE_BYTES.to_be_bytes(),
        &FORMAT_FIELDS,
    ]
    .concat();
    // The remaining fields are the change counter, the page count, an empty free list, the schema's
    // version, schema format 4, UTF-8 encoding, and the change counter again.
    header.extend(
        [1, pages, 0, 0, 1, 4, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]
            .map(u32::to_be_bytes)
            .concat(),
    );
    Some([leaf_page(header, 1, &[listing])?, root, leaves.concat()].concat())
}

/// The two rows of one certificate, and the statement that creates a table for them.
struct Rows {
    records: [Vec<u8>; 2],
    schema: String,
}

fn rows(der: &[u8], first_row: u16) -> Option<Rows> {
    use Value::{Blob, Integer, Null};
    let CertificateNames {
        serial,
        issuer,
        subject,
    } = CertificateNames::parse(der)?;
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, der);
    let both = |bytes| [Blob(bytes); 2];
    let columns = [
        ("id", [Integer(first_row), Integer(first_row + 1)]),
        ("a0", [Blob(CERTIFICATE), Blob(TRUST)]), // class
        ("a1", both(&[1])),                       // token
        ("a2", both(&[0])),                       // private
        ("a3", both(b"weir")),                    // label
        ("a11", [Blob(der), Null]),               // value
        ("a80", [Blob(&[0; 4]), Null]),           // X.509
        ("a81", both(issuer)),                    // issuer
        ("a82", both(serial)),                    // serial number
        ("a101", [Blob(subject), Null]),          // subject
        ("a102", [Null; 2]),                      // key id
        ("a170", [Null; 2]),                      // modifiable
        ("ace536358", [Null, Blob(TRUSTED_DELEGATOR)]), // for servers
        ("ace536359", [Null, Blob(MUST_VERIFY)]), // for clients
        ("ace53635a", [Null, Blob(MUST_VERIFY)]), // for code
        ("ace53635b", [Null, Blob(MUST_VERIFY)]), // for mail
        ("ace536360", [Null, Blob(&[0])]),        // step-up
        ("ace5363b4", [Null, Blob(hash.as_ref())]), // the certificate's SHA-1
        ("ace5363b5", [Null; 2]),                 // its MD5
    ];
    let schema = format!(
        "CREATE TABLE {TABLE} ({})",
        columns.map(|(name, _)| name).join(", ")
    );
    let records = [
        record(&columns.map(|(_, values)| values[0]))?,
        record(&columns.map(|(_, values)| values[1]))?,
    ];
    Some(Rows { records, schema })
}

/// Encodes a leaf page with these records. `prefix` is the file's header for the first page, and is
/// otherwise empty.
fn leaf_page(prefix: Vec<u8>, first_row: u16, records: &[Vec<u8>]) -> Option<Vec<u8>> {
    let cell = |(row, record): (u16, &Vec<u8>)| {
        Some([varint(record.len())?, varint(row.into())?, record.clone()].concat())
    };
    let cells: Option<Vec<_>> = (first_row..).zip(records).map(cell).collect();
    page(prefix, LEAF_PAGE, &[], &cells?)
}

/// Encodes the root page above `leaves` leaf pages of two rows each, which follow it from page 3
/// on.
fn interior_page(leaves: u32) -> Option<Vec<u8>> {
    if leaves == 0 {
        return None;
    }
    // Leaves count from 1. A cell has a leaf's page number and its last row, and the last leaf
    // needs no cell.
    let page_number = |leaf: u32| (u32::from(ROOT_PAGE) + leaf).to_be_bytes();
    let cell = |leaf: u32| Some([&page_number(leaf)[..], &varint(2 * leaf as usize)?].concat());
    let cells: Option<Vec<_>> = (1..leaves).map(cell).collect();
    page(Vec::new(), INTERIOR_PAGE, &page_number(leaves), &cells?)
}

/// Encodes a table page, whose cells fill it from the end. `last_child` is empty for a leaf.
/// Returns `None` if the cells do not fit.
fn page(mut page: Vec<u8>, kind: u8, last_child: &[u8], cells: &[Vec<u8>]) -> Option<Vec<u8>> {
    let mut offsets = Vec::new();
    let mut start = PAGE_BYTES;
    for cell in cells {
        start = start.checked_sub(cell.len().try_into().ok()?)?;
        offsets.extend(start.to_be_bytes());
    }

    let count = u16::try_from(cells.len()).ok()?;
    // The zeros in the page's header say that it has no free blocks and no fragments.
    page.extend(
        [
            &[kind, 0, 0][..],
            &count.to_be_bytes(),
            &start.to_be_bytes(),
            &[0],
            last_child,
            &offsets,
        ]
        .concat(),
    );
    if page.len() > usize::from(start) {
        return None;
    }
    page.resize(usize::from(start), 0);
    page.extend(cells.iter().rev().flatten());
    Some(page)
}

/// Encodes one row: a header with each value's serial type, and then the values.
fn record(values: &[Value<'_>]) -> Option<Vec<u8>> {
    let mut types = Vec::new();
    let mut body = Vec::new();
    for value in values {
        // In SQLite's format, type 2 is a 16-bit integer, and the types from 12 on encode a blob's
        // or a text's length.
        let (code, bytes) = match value {
            Value::Null => (0, &[][..]),
            Value::Integer(number) => (2, &number.to_be_bytes()[..]),
            Value::Blob(bytes) => (12 + 2 * bytes.len(), *bytes),
            Value::Text(text) => (13 + 2 * text.len(), text.as_bytes()),
        };
        types.extend(varint(code)?);
        body.extend(bytes);
    }
    // The header's length includes the one byte that states it.
    Some([varint(types.len() + 1)?, types, body].concat())
}

/// Encodes an SQLite varint of at most two bytes, which is all that anything on a page needs.
fn varint(number: usize) -> Option<Vec<u8>> {
    let high = i8::try_from(number >> 7).ok()?.cast_unsigned();
    let low = u8::try_from(number & 0x7f).ok()?;
    Some(if high == 0 {
        vec![low]
    } else {
        vec![0x80 | high, low]
    })
}

/// The fields that identify a certificate, each with its tag and length.
struct CertificateNames<'a> {
    serial: &'a [u8],
    issuer: &'a [u8],
    subject: &'a [u8],
}

impl<'a> CertificateNames<'a> {
    fn parse(der: &'a [u8]) -> Option<Self> {
        const VERSION_TAG: u8 = 0xa0;
        let (_, certificate) = der_element(der)?;
        let (_, mut rest) = der_element(certificate)?;
        let mut next = || {
            let (whole, _) = der_element(rest)?;
            rest = &rest[whole.len()..];
            Some(whole)
        };

        let mut serial = next()?;
        // A version 1 certificate has no version field.
        if serial.starts_with(&[VERSION_TAG]) {
            serial = next()?;
        }
        let _algorithm = next()?;
        let issuer = next()?;
        let _validity = next()?;
        let subject = next()?;
        Some(CertificateNames {
            serial,
            issuer,
            subject,
        })
    }
}

/// Returns the first DER element in `der`, both whole and as its content alone.
fn der_element(der: &[u8]) -> Option<(&[u8], &[u8])> {
    // After the tag comes a length below 128, or else 0x80 plus the number of bytes that hold the
    // length.
    let (header, length) = match *der {
        [_, 0x82, high, low, ..] => (4, u16::from_be_bytes([high, low])),
        [_, 0x81, length, ..] => (3, length.into()),
        [_, length @ ..=0x7f, ..] => (2, length.into()),
        _ => return None,
    };
    let whole = der.get(..header + usize::from(length))?;
    Some((whole, &whole[header..]))
}
