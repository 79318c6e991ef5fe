//! `[[middleware]]` in the operator file.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;
use weir_l7::{Authority, Url};
use weir_limits::Limits;
use weir_limits::middleware::{PAYLOAD_BYTES, STAGE_TIMEOUT};
use weir_net::TrustStore;

const NAME_BYTES: usize = 128;

/// One `[[middleware]]`, as it is written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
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

/// A service that a policy may name.
pub struct Registration {
    pub(crate) name: String,
    pub(crate) authority: Authority,
    /// Set for `https://`.
    pub(crate) trust: Option<TrustStore>,
    ca_file: Option<PathBuf>,
    /// Set if calls carry a token.
    pub(crate) audience: Option<String>,
    pub(crate) max_payload: u64,
    pub(crate) timeout: Option<Duration>,
}

/// Alike are those that are reached and bounded in the same way.
impl PartialEq for Registration {
    fn eq(&self, other: &Self) -> bool {
        (&self.authority, self.trust.is_some(), &self.ca_file, &self.audience, self.max_payload, self.timeout)
            == (
                &other.authority,
                other.trust.is_some(),
                &other.ca_file,
                &other.audience,
                other.max_payload,
                other.timeout,
            )
    }
}

/// Where in the file, and what is wrong there.
type Mistake = (Range<usize>, String);

impl RegistrationConfig {
    /// Checks it, beside the `earlier` ones. A path in it is relative to `directory`.
    pub fn register<'a>(
        &self,
        directory: &Path,
        mut earlier: impl Iterator<Item = &'a Registration>,
    ) -> Result<Registration, Mistake> {
        let name = self.name.get_ref();
        let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte);
        if !(1..=NAME_BYTES).contains(&name.len()) || !name.bytes().all(fits) {
            return Err(mistake(&self.name, format!("a name is 1 to {NAME_BYTES} letters, digits and `._-/`")));
        }
        if ["openshell/", "weir/"].iter().any(|prefix| name.starts_with(prefix)) {
            return Err(mistake(&self.name, "names that start with `openshell/` or `weir/` are for the built-ins"));
        }
        if earlier.any(|other| other.name == *name) {
            return Err(mistake(&self.name, "this name is registered twice"));
        }
        let url = self.url()?;
        let ca_file = self.tls_ca_cert_path.as_ref().map(|named| directory.join(named.get_ref()));
        let trust = match self.tls_ca_cert_path.as_ref().zip(ca_file.as_ref()) {
            Some((named, _)) if !url.tls => return Err(mistake(named, "a CA is of use only with https://")),
            Some((named, path)) => TrustStore::from_file_only(path)
                .map_err(|error| mistake(named, format!("cannot use {}: {error}", path.display())))?,
            None => TrustStore::default(),
        };
        let audience = match &self.audience {
            Some(given) if given.get_ref().trim().is_empty() => return Err(mistake(given, "`audience` is empty")),
            Some(given) => given.get_ref().clone(),
            None => format!("urn:openshell:extension:middleware:{name}"),
        };
        let max_payload = u64::try_from(*self.max_payload_bytes.get_ref()).ok().filter(|bytes| is_payload(*bytes));
        let timeout = self.timeout.as_ref().map(|text| {
            timeout(text.get_ref()).ok_or_else(|| mistake(text, "`timeout` is a whole number of ms or s, 10ms to 30s"))
        });
        Ok(Registration {
            name: name.clone(),
            authority: url.authority,
            trust: url.tls.then_some(trust),
            ca_file,
            audience: (!self.allow_insecure_transport).then_some(audience),
            max_payload: max_payload
                .ok_or_else(|| mistake(&self.max_payload_bytes, "`max_payload_bytes` is 1 to 4194304 (4 MiB)"))?,
            timeout: timeout.transpose()?,
        })
    }

    fn url(&self) -> Result<Url, Mistake> {
        let text = self.grpc_endpoint.get_ref();
        let url = Url::parse(text.as_bytes(), &Limits::default()).ok();
        let cause = match url.filter(|url| text.starts_with(['h', 'H']) && url.target.as_str() == "/") {
            Some(url) if url.tls || self.allow_insecure_transport => return Ok(url),
            Some(_) => "http:// would show the caller token; use https://, or set `allow_insecure_transport = true`",
            None => "`grpc_endpoint` is http://HOST:PORT or https://HOST:PORT, with no path",
        };
        Err(mistake(&self.grpc_endpoint, cause))
    }
}

impl Registration {
    /// What a policy calls it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file of its private roots.
    pub fn ca_file(&self) -> Option<&Path> {
        self.ca_file.as_deref()
    }

    /// Whether calls to it carry a signed token.
    pub fn is_authenticated(&self) -> bool {
        self.audience.is_some()
    }

    pub(crate) fn endpoint(&self) -> String {
        format!("{}://{}", if self.trust.is_some() { "https" } else { "http" }, self.authority)
    }
}

fn mistake<T>(place: &Spanned<T>, cause: impl Into<String>) -> Mistake {
    (place.span(), cause.into())
}

pub(crate) fn is_payload(bytes: u64) -> bool {
    (1..=PAYLOAD_BYTES.row().ceiling).contains(&bytes)
}

/// Reads a time as registrations and manifests write it.
pub(crate) fn timeout(text: &str) -> Option<Duration> {
    let (digits, scale) =
        text.strip_suffix("ms").map(|ms| (ms, 1)).or_else(|| Some((text.strip_suffix('s')?, 1000)))?;
    let number: u64 = digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    let (millis, row) = (number.checked_mul(scale)?, STAGE_TIMEOUT.row());
    (row.floor..=row.ceiling).contains(&millis).then(|| Duration::from_millis(millis))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: [(&str, &str); 3] =
        [("name", "'acme/guard'"), ("grpc_endpoint", "'https://guard.test'"), ("max_payload_bytes", "4194304")];

    /// The registration with `key` set to `value`, or the text that is pointed at and the cause.
    fn register(key: &str, value: &str) -> Result<Registration, (String, String)> {
        let lines = GOOD.into_iter().filter(|(other, _)| *other != key).chain([(key, value)]);
        let text: String = lines.map(|(key, value)| format!("{key} = {value}\n")).collect();
        let registered =
            toml::from_str::<RegistrationConfig>(&text).unwrap().register(Path::new("/nowhere"), [].into_iter());
        registered.map_err(|(span, cause)| (text[span].to_owned(), cause))
    }

    #[test]
    fn an_invalid_value_is_reported_with_its_span() {
        for (key, value, cause) in [
            ("name", "''", "1 to 128"),
            ("name", &format!("'{}'", "n".repeat(129)), "1 to 128"),
            ("name", "'a b'", "1 to 128"),
            ("name", "'openshell/mine'", "built-ins"),
            ("grpc_endpoint", "'guard.test:443'", "https://HOST:PORT"),
            ("grpc_endpoint", "'wss://guard.test'", "https://HOST:PORT"),
            ("grpc_endpoint", "'https://guard.test/v1'", "no path"),
            ("grpc_endpoint", "'http://guard.test'", "allow_insecure_transport"),
            ("tls_ca_cert_path", "'ca.pem'", "cannot use /nowhere/ca.pem"),
            ("audience", "' '", "empty"),
            ("max_payload_bytes", "0", "1 to 4194304"),
            ("max_payload_bytes", "-1", "1 to 4194304"),
            ("max_payload_bytes", "4194305", "1 to 4194304"),
            ("timeout", "'9ms'", "10ms to 30s"),
            ("timeout", "'30001ms'", "10ms to 30s"),
            ("timeout", "'+1s'", "10ms to 30s"),
            ("timeout", "'500'", "10ms to 30s"),
        ] {
            let (place, said) = register(key, value).err().unwrap();
            assert!(place == value && said.contains(cause), "{key} = {value}: {place}: {said}");
        }
    }

    #[test]
    fn only_a_secure_service_gets_a_token() {
        let secure = register("timeout", "'30s'").unwrap();
        assert_eq!(secure.audience.as_deref(), Some("urn:openshell:extension:middleware:acme/guard"));
        assert_eq!((secure.endpoint(), secure.timeout), ("https://guard.test:443".into(), timeout("30000ms")));
        assert!(!register("allow_insecure_transport", "true").unwrap().is_authenticated());
    }
}
