//! The registration of a middleware service: a `[[middleware]]` table of the operator file, and its
//! validation.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;
use weir_l7::{Authority, Url};
use weir_limits::Limits;
use weir_limits::middleware::{PAYLOAD_BYTES, STAGE_TIMEOUT};
use weir_net::{TrustError, TrustStore};

const MAX_NAME_BYTES: usize = 128;

/// One `[[middleware]]`, as it is written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Section")]
pub struct RegistrationConfig {
    #[schemars(with = "String")]
    name: Spanned<String>,
    #[schemars(with = "String")]
    grpc_endpoint: Spanned<String>,
    #[schemars(with = "Option<PathBuf>")]
    tls_ca_cert_path: Option<Spanned<PathBuf>>,
    #[schemars(with = "Option<String>")]
    audience: Option<Spanned<String>>,
    #[serde(default)]
    allow_insecure_transport: bool,
    #[schemars(with = "i64")]
    max_payload_bytes: Spanned<i64>,
    #[schemars(with = "Option<String>")]
    timeout: Option<Spanned<String>>,
}

/// A validated registration of a service that a policy may name.
pub struct Registration {
    pub(crate) name: String,
    pub(crate) authority: Authority,
    /// The roots that verify the service's certificate, or `None` for an `http://` endpoint.
    pub(crate) trust: Option<TrustStore>,
    ca_file: Option<PathBuf>,
    /// The audience of the caller token (the JWT with which weir authenticates itself), or `None`
    /// if calls carry no token.
    pub(crate) audience: Option<String>,
    pub(crate) max_payload_bytes: u64,
    pub(crate) timeout: Option<Duration>,
}

/// An invalid value in a `[[middleware]]` table.
#[derive(Debug, thiserror::Error)]
#[error("{kind}")]
pub struct RegistrationError {
    /// The position of the value in the operator file, in bytes.
    pub span: Range<usize>,
    /// What is wrong with the value.
    pub kind: RegistrationErrorKind,
}

/// The reason why a value in a `[[middleware]]` table is invalid.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum RegistrationErrorKind {
    #[error("a name is 1 to {MAX_NAME_BYTES} letters, digits and `._-/`")]
    InvalidName,
    #[error("names that start with `openshell/` or `weir/` are for the built-ins")]
    ReservedName,
    #[error("this name is registered twice")]
    DuplicateName,
    #[error("`grpc_endpoint` is http://HOST:PORT or https://HOST:PORT, with no path")]
    InvalidEndpoint,
    #[error(
        "http:// would show the caller token; use https://, \
         or set `allow_insecure_transport = true`"
    )]
    InsecureEndpoint,
    #[error("a CA is of use only with https://")]
    CaWithoutTls,
    #[error("cannot use {}: {source}", path.display())]
    UnusableCa { path: PathBuf, source: TrustError },
    #[error("`audience` is empty")]
    EmptyAudience,
    #[error("`max_payload_bytes` is 1 to 4194304 (4 MiB)")]
    InvalidPayloadLimit,
    #[error("`timeout` is a whole number of ms or s, 10ms to 30s")]
    InvalidTimeout,
}

impl RegistrationErrorKind {
    fn at<T>(self, value: &Spanned<T>) -> RegistrationError {
        RegistrationError {
            span: value.span(),
            kind: self,
        }
    }
}

impl RegistrationConfig {
    /// Validates the table and reads its CA file, whose path is relative to `directory`. The name
    /// must differ from those of the `earlier` registrations.
    pub fn register<'a>(
        &self,
        directory: &Path,
        mut earlier: impl Iterator<Item = &'a Registration>,
    ) -> Result<Registration, RegistrationError> {
        let name = self.validate_name()?;
        if earlier.any(|other| other.name == name) {
            return Err(RegistrationErrorKind::DuplicateName.at(&self.name));
        }
        let url = self.parse_endpoint()?;
        let trust = self.load_trust(directory, url.tls)?;
        let audience = self.token_audience()?;

        let max_payload_bytes = match u64::try_from(*self.max_payload_bytes.get_ref()) {
            Ok(bytes) if is_valid_payload_limit(bytes) => bytes,
            _ => return Err(RegistrationErrorKind::InvalidPayloadLimit.at(&self.max_payload_bytes)),
        };
        let timeout = match &self.timeout {
            Some(text) => Some(
                parse_timeout(text.get_ref())
                    .ok_or_else(|| RegistrationErrorKind::InvalidTimeout.at(text))?,
            ),
            None => None,
        };
        Ok(Registration {
            name: name.into(),
            authority: url.authority,
            trust,
            ca_file: self
                .tls_ca_cert_path
                .as_ref()
                .map(|path| directory.join(path.get_ref())),
            audience,
            max_payload_bytes,
            timeout,
        })
    }

    fn validate_name(&self) -> Result<&str, RegistrationError> {
        let name = self.name.get_ref();
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_name_byte) {
            return Err(RegistrationErrorKind::InvalidName.at(&self.name));
        }
        if is_reserved_name(name) {
            return Err(RegistrationErrorKind::ReservedName.at(&self.name));
        }
        Ok(name)
    }

    fn parse_endpoint(&self) -> Result<Url, RegistrationError> {
        let text = self.grpc_endpoint.get_ref();
        // The URL parser also accepts ws:// and wss://, which the first letter rules out.
        let url = match Url::parse(text.as_bytes(), &Limits::default()) {
            Ok(url) if text.starts_with(['h', 'H']) && url.target.as_str() == "/" => url,
            _ => return Err(RegistrationErrorKind::InvalidEndpoint.at(&self.grpc_endpoint)),
        };
        if !url.tls && !self.allow_insecure_transport {
            return Err(RegistrationErrorKind::InsecureEndpoint.at(&self.grpc_endpoint));
        }
        Ok(url)
    }

    /// Returns the roots for an endpoint with TLS: those in `tls_ca_cert_path`, or else the
    /// system's.
    fn load_trust(
        &self,
        directory: &Path,
        tls: bool,
    ) -> Result<Option<TrustStore>, RegistrationError> {
        match (&self.tls_ca_cert_path, tls) {
            (None, false) => Ok(None),
            (None, true) => Ok(Some(TrustStore::default())),
            (Some(written), false) => Err(RegistrationErrorKind::CaWithoutTls.at(written)),
            (Some(written), true) => {
                let path = directory.join(written.get_ref());
                match TrustStore::from_file_only(&path) {
                    Ok(trust) => Ok(Some(trust)),
                    Err(source) => {
                        Err(RegistrationErrorKind::UnusableCa { path, source }.at(written))
                    }
                }
            }
        }
    }

    /// Returns the audience of the caller token, or `None` if no token is to be sent.
    fn token_audience(&self) -> Result<Option<String>, RegistrationError> {
        let audience = match &self.audience {
            Some(written) if written.get_ref().trim().is_empty() => {
                return Err(RegistrationErrorKind::EmptyAudience.at(written));
            }
            Some(written) => written.get_ref().clone(),
            None => format!("urn:openshell:extension:middleware:{}", self.name.get_ref()),
        };
        Ok(if self.allow_insecure_transport {
            None
        } else {
            Some(audience)
        })
    }
}

impl Registration {
    /// Returns the name by which a policy refers to the service.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the file of the service's private roots, if it has one.
    pub fn ca_file(&self) -> Option<&Path> {
        self.ca_file.as_deref()
    }

    /// Returns whether calls to the service carry a signed caller token.
    pub fn is_authenticated(&self) -> bool {
        self.audience.is_some()
    }

    /// Returns the service's URL, without a trailing slash.
    pub(crate) fn endpoint(&self) -> String {
        format!(
            "{}://{}",
            if self.trust.is_some() {
                "https"
            } else {
                "http"
            },
            self.authority
        )
    }
}

/// Two registrations are equal if their services are reached in the same way and have the same
/// limits.
impl PartialEq for Registration {
    fn eq(&self, other: &Self) -> bool {
        self.authority == other.authority
            && self.trust.is_some() == other.trust.is_some()
            && self.ca_file == other.ca_file
            && self.audience == other.audience
            && self.max_payload_bytes == other.max_payload_bytes
            && self.timeout == other.timeout
    }
}

/// Returns whether `name` has a prefix that only built-ins may use.
pub(crate) fn is_reserved_name(name: &str) -> bool {
    name.starts_with("openshell/") || name.starts_with("weir/")
}

/// Returns whether a registration or a manifest may have this `max_payload_bytes`.
pub(crate) fn is_valid_payload_limit(bytes: u64) -> bool {
    (1..=PAYLOAD_BYTES.row().ceiling).contains(&bytes)
}

/// Parses the `timeout` of a registration or a manifest, such as `500ms` or `2s`. Returns `None` if
/// it is malformed or outside the range of `middleware.stage_timeout`.
pub(crate) fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, millis_per_unit) = match text.strip_suffix("ms") {
        Some(digits) => (digits, 1),
        None => (text.strip_suffix('s')?, 1000),
    };
    // `parse` alone would accept a plus sign.
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let millis = digits.parse::<u64>().ok()?.checked_mul(millis_per_unit)?;
    let range = STAGE_TIMEOUT.row();
    if (range.floor..=range.ceiling).contains(&millis) {
        Some(Duration::from_millis(millis))
    } else {
        None
    }
}

#[cfg(test)]
mod tests;
