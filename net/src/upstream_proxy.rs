//! The corporate proxy: which destinations go through it, and opening a tunnel there.

mod no_proxy;
#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use weir_l7::{Authority, Host};
use weir_limits::credentials::PROXY_HEAD_BYTES;

use self::no_proxy::NoProxyEntry;
use crate::address::{AddressClass, Destination, DestinationError};
use crate::dial::DialError;
use crate::stream::{BufferedStream, TransportError};

/// An HTTP proxy that upstream connections are tunnelled through. It has no `Debug`, since it may hold a password.
pub struct UpstreamProxy {
    pub(crate) address: Authority,
    authorization: Option<String>,
    no_proxy: Vec<NoProxyEntry>,
    by_name: bool,
}

/// Why a setting of the proxy is refused. None repeats the setting, which may hold a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum UpstreamProxyConfigError {
    #[error("the proxy must be `http://HOST:PORT`, with the port written out, and no user, path or query")]
    Url,
    #[error("a no-proxy entry is `*`, a domain, an IP address or a CIDR range, each but `*` perhaps with `:PORT`")]
    NoProxy,
    #[error("it must hold one line, `USER:PASSWORD`")]
    Credentials,
}

/// Why the proxy gave no tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum UpstreamProxyError {
    #[error("cannot be used: {0}")]
    Address(DestinationError),
    #[error("cannot be reached: {0}")]
    Io(ErrorKind),
    #[error("did not answer CONNECT in HTTP")]
    Malformed,
    #[error("wants a login that it was not given (407); see `upstream_proxy_auth_file`")]
    AuthenticationRequired,
    #[error("refused the tunnel with status {0}")]
    Rejected(u16),
}

impl UpstreamProxy {
    /// Reads `http://host:port`.
    pub fn new(url: &str) -> Result<Self, UpstreamProxyConfigError> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(UpstreamProxyConfigError::Url)?;
        let address = Authority::parse(rest.strip_suffix('/').unwrap_or(rest), None).ok();
        let address = address.filter(|_| scheme.eq_ignore_ascii_case("http")).ok_or(UpstreamProxyConfigError::Url)?;
        Ok(Self { address, authorization: None, no_proxy: Vec::new(), by_name: false })
    }

    /// Adds a comma-separated list of destinations that are dialled directly.
    pub fn add_no_proxy(&mut self, list: &str) -> Result<(), UpstreamProxyConfigError> {
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let entries: Option<Vec<_>> = entries.map(NoProxyEntry::parse).collect();
        self.no_proxy.extend(entries.filter(|entries| !entries.is_empty()).ok_or(UpstreamProxyConfigError::NoProxy)?);
        Ok(())
    }

    /// Sends `user:password` as Basic authentication.
    pub fn set_basic_auth(&mut self, login: &str) -> Result<(), UpstreamProxyConfigError> {
        let login = login.trim();
        if login.find(':').is_none_or(|colon| colon == 0) || login.contains(char::is_control) {
            return Err(UpstreamProxyConfigError::Credentials);
        }
        self.authorization = Some(format!("Basic {}", STANDARD.encode(login)));
        Ok(())
    }

    /// Asks for the name, and not the address that was checked, for a proxy whose own rules are by name.
    pub fn connect_by_name(&mut self) {
        self.by_name = true;
    }

    /// Returns the proxy's URL, `http://HOST:PORT`, for an HTTP client that makes its own connections.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Returns the value of the Proxy-Authorization header, if a login is configured.
    pub fn authorization(&self) -> Option<&str> {
        self.authorization.as_deref()
    }

    /// Returns whether a service is reached directly, because it is on loopback or a no-proxy entry matches it.
    ///
    /// `addresses` are those that `host` resolved to. If there are none, only `*` and domains can match.
    pub fn is_exempt(&self, host: &str, port: u16, addresses: &[IpAddr]) -> bool {
        let Ok(host) = Host::parse(host) else { return false };
        let authority = Authority { host, port };
        self.no_proxy.iter().any(|entry| entry.matches(&authority, None))
            || addresses.iter().any(|address| self.is_direct(&authority, *address))
    }

    fn is_direct(&self, authority: &Authority, address: IpAddr) -> bool {
        AddressClass::of(address) == AddressClass::Loopback
            || self.no_proxy.iter().any(|entry| entry.matches(authority, Some(address)))
    }

    /// The destination with only those of its addresses that are dialled directly, if there are any.
    pub(crate) fn direct_destination(&self, destination: &Destination) -> Option<Destination> {
        let is_direct = |address: &IpAddr| self.is_direct(&destination.authority, *address);
        let addresses: Vec<_> = destination.addresses.iter().copied().filter(is_direct).collect();
        (!addresses.is_empty()).then(|| Destination { addresses: addresses.into(), ..destination.clone() })
    }

    /// What to ask for, in turn, each with the checked address that it stands for.
    pub(crate) fn connect_targets(&self, destination: &Destination) -> Vec<(Authority, IpAddr)> {
        let by_name = self.by_name && !destination.connect_by_address;
        let host = |address: IpAddr| if by_name { destination.authority.host.clone() } else { Host::from(address) };
        let addresses = destination.addresses.iter().take(if by_name { 1 } else { usize::MAX });
        addresses
            .map(|&address| (Authority { host: host(address), port: destination.authority.port }, address))
            .collect()
    }

    /// Turns a connection to the proxy into one to `target`. The caller supplies the deadline.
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
        let length = loop {
            let bytes = stream.reader.bytes();
            let length = head_length(bytes);
            stream.reader.limits().check(PROXY_HEAD_BYTES, length.unwrap_or(bytes.len() + 1))?;
            match length {
                Some(length) => break length,
                None if stream.reader.fill().await.map_err(to_dial_error)? => {}
                None => return Err(UpstreamProxyError::Malformed.into()),
            }
        };
        match parse_status(stream.reader.bytes()).ok_or(UpstreamProxyError::Malformed)? {
            200 => stream.reader.consume(length),
            407 => return Err(UpstreamProxyError::AuthenticationRequired.into()),
            other => return Err(UpstreamProxyError::Rejected(other).into()),
        }
        Ok(stream)
    }
}

fn head_length(bytes: &[u8]) -> Option<usize> {
    bytes.windows(4).position(|window| window == b"\r\n\r\n").map(|at| at + 4)
}

fn parse_status(head: &[u8]) -> Option<u16> {
    let [b'0' | b'1', b' ', a, b, c, b' ' | b'\r', ..] = *head.strip_prefix(b"HTTP/1.")? else { return None };
    str::from_utf8(&[a, b, c]).ok()?.parse().ok()
}

fn to_dial_error(error: TransportError) -> DialError {
    match error {
        TransportError::Limit(exceeded) => exceeded.into(),
        TransportError::AsyncTransport(kind) => UpstreamProxyError::Io(kind).into(),
        TransportError::Tls(error) => error.into(),
    }
}
