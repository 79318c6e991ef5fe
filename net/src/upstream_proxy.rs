//! This module supports a corporate HTTP proxy: it decides which destinations go through the proxy,
//! and opens CONNECT tunnels to them.

mod no_proxy;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use weir_l7::{Authority, Host};
use weir_limits::credentials::PROXY_HEAD_BYTES;

use self::no_proxy::NoProxyEntry;
use crate::address::{AddressClass, Destination};
use crate::error::{DialError, TransportError, UpstreamProxyError};
use crate::stream::BufferedStream;

const END_OF_HEAD: &[u8] = b"\r\n\r\n";

/// The settings of an HTTP proxy through which upstream connections are tunnelled.
///
/// This type does not implement `Debug`, because it may hold a password.
pub struct UpstreamProxy {
    /// The host and port of the proxy itself.
    pub(crate) address: Authority,
    /// The value of the Proxy-Authorization header.
    authorization: Option<String>,
    no_proxy: Vec<NoProxyEntry>,
    /// CONNECT names the host, and not a checked address.
    by_name: bool,
}

/// One target to ask the proxy for.
pub(crate) struct ConnectTarget {
    /// The target of the CONNECT request.
    pub(crate) authority: Authority,
    /// The checked address that the target stands for.
    pub(crate) address: IpAddr,
}

/// The reason why a setting of the proxy is invalid. No message repeats the setting, which may hold
/// a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum UpstreamProxyConfigError {
    #[error(
        "the proxy must be `http://HOST:PORT`, with the port written out, and no \
         user, path or query"
    )]
    Url,
    #[error(
        "a no-proxy entry is `*`, a domain, an IP address or a CIDR range, each \
         but `*` perhaps with `:PORT`"
    )]
    NoProxy,
    #[error("it must hold one line, `USER:PASSWORD`")]
    Credentials,
}

impl UpstreamProxy {
    /// Parses a URL of the form `http://HOST:PORT`.
    pub fn new(url: &str) -> Result<Self, UpstreamProxyConfigError> {
        let (scheme, rest) = url
            .trim()
            .split_once("://")
            .ok_or(UpstreamProxyConfigError::Url)?;
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(UpstreamProxyConfigError::Url);
        }
        let authority = rest.strip_suffix('/').unwrap_or(rest);
        let address =
            Authority::parse(authority, None).map_err(|_| UpstreamProxyConfigError::Url)?;
        Ok(Self {
            address,
            authorization: None,
            no_proxy: Vec::new(),
            by_name: false,
        })
    }

    /// Adds a comma-separated list of destinations that bypass the proxy. The list must not be
    /// empty.
    pub fn add_no_proxy(&mut self, list: &str) -> Result<(), UpstreamProxyConfigError> {
        let mut entries = Vec::new();
        for text in list
            .split(',')
            .map(str::trim)
            .filter(|text| !text.is_empty())
        {
            entries.push(NoProxyEntry::parse(text).ok_or(UpstreamProxyConfigError::NoProxy)?);
        }
        if entries.is_empty() {
            return Err(UpstreamProxyConfigError::NoProxy);
        }
        self.no_proxy.extend(entries);
        Ok(())
    }

    /// Sets the `USER:PASSWORD` that is sent to the proxy with Basic authentication.
    pub fn set_basic_auth(&mut self, login: &str) -> Result<(), UpstreamProxyConfigError> {
        let login = login.trim();
        let has_user = login
            .split_once(':')
            .is_some_and(|(user, _password)| !user.is_empty());
        if !has_user || login.contains(char::is_control) {
            return Err(UpstreamProxyConfigError::Credentials);
        }
        self.authorization = Some(format!("Basic {}", STANDARD.encode(login)));
        Ok(())
    }

    /// Makes CONNECT name the host instead of a checked address, for a proxy whose own rules go by
    /// name.
    pub fn connect_by_name(&mut self) {
        self.by_name = true;
    }

    /// Returns the proxy's URL, `http://HOST:PORT`, for an HTTP client that makes its own
    /// connections.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Returns the value of the Proxy-Authorization header, if a login is configured.
    pub fn authorization(&self) -> Option<&str> {
        self.authorization.as_deref()
    }

    /// Returns whether a service is reached directly, because it is on loopback or a no-proxy entry
    /// matches it.
    ///
    /// `addresses` are those that `host` resolved to. If there are none, only `*` and domains can
    /// match.
    pub fn is_exempt(&self, host: &str, port: u16, addresses: &[IpAddr]) -> bool {
        let Ok(host) = Host::parse(host) else {
            return false;
        };
        let authority = Authority { host, port };
        self.no_proxy
            .iter()
            .any(|entry| entry.matches(&authority, None))
            || addresses
                .iter()
                .any(|address| self.is_direct(&authority, *address))
    }

    /// Returns whether `address` bypasses the proxy. Loopback always does, since the proxy would
    /// reach its own loopback.
    fn is_direct(&self, authority: &Authority, address: IpAddr) -> bool {
        AddressClass::of(address) == AddressClass::Loopback
            || self
                .no_proxy
                .iter()
                .any(|entry| entry.matches(authority, Some(address)))
    }

    /// Returns the destination with only the addresses that bypass the proxy, or `None` if there
    /// are none.
    pub(crate) fn direct_destination(&self, destination: &Destination) -> Option<Destination> {
        let is_direct = |address: &IpAddr| self.is_direct(&destination.authority, *address);
        let addresses: Vec<_> = destination
            .addresses
            .iter()
            .copied()
            .filter(is_direct)
            .collect();
        if addresses.is_empty() {
            return None;
        }
        Some(Destination {
            addresses: addresses.into(),
            ..destination.clone()
        })
    }

    /// Returns the targets to ask the proxy for, in turn: the name alone, or else each checked
    /// address.
    pub(crate) fn connect_targets(&self, destination: &Destination) -> Vec<ConnectTarget> {
        let addresses = destination.addresses.iter().copied();
        if self.by_name && !destination.connect_by_address {
            let by_name = |address| ConnectTarget {
                authority: destination.authority.clone(),
                address,
            };
            return addresses.take(1).map(by_name).collect();
        }
        let port = destination.authority.port;
        let by_address = |address| ConnectTarget {
            authority: Authority {
                host: Host::from(address),
                port,
            },
            address,
        };
        addresses.map(by_address).collect()
    }

    /// Turns a connection to the proxy into a tunnel to `target`. The caller enforces the timeout.
    pub(crate) async fn open_tunnel(
        &self,
        mut stream: BufferedStream,
        target: &Authority,
    ) -> Result<BufferedStream, DialError> {
        let authorization = match self.authorization() {
            Some(value) => format!("Proxy-Authorization: {value}\r\n"),
            None => String::new(),
        };
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n");
        stream.writer.staged().extend_from_slice(request.as_bytes());
        stream.writer.flush().await.map_err(to_dial_error)?;

        let head_len = read_response_head(&mut stream).await?;
        match parse_status(stream.reader.bytes()).ok_or(UpstreamProxyError::Malformed)? {
            200 => {
                // Any bytes after the head already belong to the tunnel.
                stream.reader.consume(head_len);
                Ok(stream)
            }
            407 => Err(UpstreamProxyError::AuthenticationRequired.into()),
            other => Err(UpstreamProxyError::Rejected(other).into()),
        }
    }
}

/// Reads until the stream's buffer holds a whole response head, and returns the length of that
/// head.
async fn read_response_head(stream: &mut BufferedStream) -> Result<usize, DialError> {
    loop {
        let bytes = stream.reader.bytes();
        let limits = stream.reader.limits();
        if let Some(offset) = bytes
            .windows(END_OF_HEAD.len())
            .position(|window| window == END_OF_HEAD)
        {
            let head_len = offset + END_OF_HEAD.len();
            limits.check(PROXY_HEAD_BYTES, head_len)?;
            return Ok(head_len);
        }

        // An incomplete head has at least one more byte to come.
        limits.check(PROXY_HEAD_BYTES, bytes.len() + 1)?;
        if !stream.reader.fill().await.map_err(to_dial_error)? {
            return Err(UpstreamProxyError::Malformed.into());
        }
    }
}

/// Parses the status code of `HTTP/1.x NNN`. The proxy's header fields are of no interest.
fn parse_status(head: &[u8]) -> Option<u16> {
    let [b'0' | b'1', b' ', hundreds, tens, ones, b' ' | b'\r', ..] =
        *head.strip_prefix(b"HTTP/1.")?
    else {
        return None;
    };
    str::from_utf8(&[hundreds, tens, ones]).ok()?.parse().ok()
}

fn to_dial_error(error: TransportError) -> DialError {
    match error {
        TransportError::Limit(exceeded) => exceeded.into(),
        TransportError::Io(kind) => UpstreamProxyError::Io(kind).into(),
        TransportError::Tls(error) => error.into(),
    }
}
