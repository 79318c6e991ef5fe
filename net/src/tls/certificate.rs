//! This module parses the fields of an X.509 certificate (RFC 5280, section 4.1) that webpki does
//! not expose.
//!
//! The verifier needs them in order to check a self-signed certificate that the operator trusts
//! directly.

use rustls::CertificateError;
use rustls::pki_types::UnixTime;
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

const COMMON_NAME_OID: [u64; 4] = [2, 5, 4, 3];
const SUBJECT_ALT_NAME_OID: [u64; 4] = [2, 5, 29, 17];
/// A certificate's extensions have this context-specific tag.
const EXTENSIONS_TAG: u64 = 3;

/// The validity period and the names of a certificate.
pub(super) struct CertificateFields {
    /// The start of the validity period, in seconds since the Unix epoch.
    not_before: i64,
    /// The end of the validity period, in seconds since the Unix epoch.
    not_after: i64,
    common_names: Vec<Vec<u8>>,
    has_alt_names: bool,
    /// The issuer is the same as the subject.
    pub(super) is_self_issued: bool,
}

impl CertificateFields {
    /// Parses a certificate in DER. This does not check its signature.
    pub(super) fn parse(der: &[u8]) -> ASN1Result<Self> {
        yasna::parse_der(der, |reader| {
            reader.read_sequence(|signed| {
                let certificate = signed.next().read_sequence(Self::read_fields)?;
                let _algorithm = signed.next().read_der()?;
                let _signature = signed.next().read_der()?;
                Ok(certificate)
            })
        })
    }

    /// Reads the `TBSCertificate` sequence, which is the signed part of a certificate.
    fn read_fields(fields: &mut BERReaderSeq<'_, '_>) -> ASN1Result<Self> {
        let _version = fields.next().read_der()?;
        let _serial = fields.next().read_der()?;
        let _algorithm = fields.next().read_der()?;
        let issuer = fields.next().read_der()?;
        let (not_before, not_after) = fields
            .next()
            .read_sequence(|period| Ok((read_time(period.next())?, read_time(period.next())?)))?;
        let subject = fields.next().read_der()?;
        let _public_key = fields.next().read_der()?;
        let has_alt_names = fields.read_optional(|reader| {
            reader.read_tagged(Tag::context(EXTENSIONS_TAG), read_has_alt_names)
        })?;
        Ok(Self {
            not_before,
            not_after,
            common_names: yasna::parse_der(&subject, read_common_names)?,
            has_alt_names: has_alt_names.unwrap_or(false),
            is_self_issued: issuer == subject,
        })
    }

    /// Checks that the certificate is valid at `now`.
    pub(super) fn check_dates(&self, now: UnixTime) -> Result<(), CertificateError> {
        let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
        if now < self.not_before {
            return Err(CertificateError::NotValidYet);
        }
        if now > self.not_after {
            return Err(CertificateError::Expired);
        }
        Ok(())
    }

    /// Returns whether the subject's common name matches `host`. It counts only if there are no
    /// alternative names.
    pub(super) fn common_name_matches(&self, host: &str) -> bool {
        let wildcard = host
            .split_once('.')
            .map(|(_, parent)| format!("*.{parent}"));
        let matches_host = |name: &Vec<u8>| {
            name.eq_ignore_ascii_case(host.as_bytes())
                || wildcard
                    .as_ref()
                    .is_some_and(|wildcard| name.eq_ignore_ascii_case(wildcard.as_bytes()))
        };
        !self.has_alt_names && self.common_names.iter().any(matches_host)
    }
}

fn read_time(reader: BERReader<'_, '_>) -> ASN1Result<i64> {
    if reader.lookahead_tag()? == TAG_UTCTIME {
        Ok(reader.read_utctime()?.datetime().unix_timestamp())
    } else {
        Ok(reader.read_generalized_time()?.datetime().unix_timestamp())
    }
}

fn read_common_names(subject: BERReader<'_, '_>) -> ASN1Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    subject.read_sequence_of(|attributes| {
        attributes.read_set_of(|attribute| {
            attribute.read_sequence(|pair| {
                let oid = pair.next().read_oid()?;
                let value = pair.next().read_tagged_der()?;
                if oid.components()[..] == COMMON_NAME_OID {
                    names.push(value.value().to_vec());
                }
                Ok(())
            })
        })
    })?;
    Ok(names)
}

fn read_has_alt_names(extensions: BERReader<'_, '_>) -> ASN1Result<bool> {
    let mut found = false;
    extensions.read_sequence_of(|extension| {
        extension.read_sequence(|fields| {
            found |= fields.next().read_oid()?.components()[..] == SUBJECT_ALT_NAME_OID;
            let _critical = fields.read_optional(|reader| reader.read_bool())?;
            let _value = fields.next().read_der()?;
            Ok(())
        })
    })?;
    Ok(found)
}
