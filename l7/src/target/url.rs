//! This module parses absolute URLs, such as the target of a request to a forward proxy.

use weir_limits::Limits;

use super::error::TargetError;
use super::request_target::Target;
use crate::ascii::strip_prefix_ignore_case;
use crate::host::{Authority, HostError, default_port};

/// These are the accepted schemes, each with whether it uses TLS.
const SCHEMES: [(&str, bool); 4] = [
    ("http://", false),
    ("https://", true),
    ("ws://", false),
    ("wss://", true),
];

/// An absolute `http`, `https`, `ws` or `wss` URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    /// Whether the scheme is `https` or `wss`.
    pub tls: bool,
    /// The host and port. The port is the scheme's default unless the URL gives one.
    pub authority: Authority,
    /// The path and query. An empty path becomes `/`.
    pub target: Target,
}

/// The reason why a URL is rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    /// The scheme is missing or is not supported.
    #[error("the URL must start with http://, https://, ws:// or wss://")]
    Scheme,
    /// The host or the port is invalid.
    #[error(transparent)]
    Host(#[from] HostError),
    /// The path or the query is invalid.
    #[error(transparent)]
    Target(#[from] TargetError),
}

impl Url {
    /// Parses an absolute URL. It may have neither user information nor a fragment.
    pub fn parse(raw: &[u8], limits: &Limits) -> Result<Self, UrlError> {
        let (rest, tls) = SCHEMES
            .into_iter()
            .find_map(|(scheme, tls)| Some((strip_prefix_ignore_case(raw, scheme)?, tls)))
            .ok_or(UrlError::Scheme)?;

        let authority_len = memchr::memchr3(b'/', b'?', b'#', rest).unwrap_or(rest.len());
        let (authority, target) = rest.split_at(authority_len);
        let authority = str::from_utf8(authority).map_err(|_| HostError::Character)?;
        let authority = Authority::parse(authority, Some(default_port(tls)))?;

        let missing_slash: &[u8] = if target.starts_with(b"/") { b"" } else { b"/" };
        let target = Target::parse([missing_slash, target].concat().into(), limits)?;
        Ok(Self {
            tls,
            authority,
            target,
        })
    }
}
