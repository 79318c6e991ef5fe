//! The fields of an X.509 certificate (RFC 5280, section 4.1) that webpki does not show.

use rustls::CertificateError;
use rustls::pki_types::UnixTime;
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
const SUBJECT_ALT_NAME: [u64; 4] = [2, 5, 29, 17];

pub(super) struct CertificateFields {
    /// The period of validity, in seconds since the epoch.
    not_before: i64,
    not_after: i64,
    common_names: Vec<Vec<u8>>,
    has_alt_names: bool,
    pub(super) is_self_issued: bool,
}

impl CertificateFields {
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

    fn read_fields(fields: &mut BERReaderSeq<'_, '_>) -> ASN1Result<Self> {
        let _version = fields.next().read_der()?;
        let _serial = fields.next().read_der()?;
        let _algorithm = fields.next().read_der()?;
        let issuer = fields.next().read_der()?;
        let (not_before, not_after) =
            fields.next().read_sequence(|period| Ok((read_time(period.next())?, read_time(period.next())?)))?;
        let subject = fields.next().read_der()?;
        let _public_key = fields.next().read_der()?;
        let extensions = fields.read_optional(|reader| reader.read_tagged(Tag::context(3), read_has_alt_names))?;
        Ok(Self {
            not_before,
            not_after,
            common_names: yasna::parse_der(&subject, read_common_names)?,
            has_alt_names: extensions == Some(true),
            is_self_issued: issuer == subject,
        })
    }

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

    /// Whether the subject's common name covers `host`, which counts only if there are no alternative names.
    pub(super) fn common_name_matches(&self, host: &str) -> bool {
        let wildcard = host.split_once('.').map(|(_, parent)| format!("*.{parent}"));
        let covers = |name: &Vec<u8>| {
            name.eq_ignore_ascii_case(host.as_bytes())
                || wildcard.as_ref().is_some_and(|wildcard| name.eq_ignore_ascii_case(wildcard.as_bytes()))
        };
        !self.has_alt_names && self.common_names.iter().any(covers)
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
                let kind = pair.next().read_oid()?;
                let value = pair.next().read_tagged_der()?;
                if kind.components()[..] == COMMON_NAME {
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
            found |= fields.next().read_oid()?.components()[..] == SUBJECT_ALT_NAME;
            let _critical = fields.read_optional(|reader| reader.read_bool())?;
            let _value = fields.next().read_der()?;
            Ok(())
        })
    })?;
    Ok(found)
}
