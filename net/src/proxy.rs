//! The corporate proxy: which destinations go through it, and opening a tunnel there.

mod bypass;
#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use weir_l7::{Authority, Host};
use weir_limits::credentials::PROXY_HEAD_BYTES;

use self::bypass::Bypass;
use crate::address::{Class, Destination, Unreachable};
use crate::dial::DialError;
use crate::wire::{Wire, WireError};

/// An HTTP proxy that upstream connections are tunnelled through. It has no `Debug`, since it may hold a password.
pub struct UpstreamProxy {
    pub(crate) address: Authority,
    authorization: Option<String>,
    bypass: Vec<Bypass>,
    by_name: bool,
}

/// Why a setting of the proxy is refused. None repeats the setting, which may hold a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ProxySettingError {
    #[error("the proxy must be `http://HOST:PORT`, with the port written out, and no user, path or query")]
    Url,
    #[error("a no-proxy entry is `*`, a domain, an IP address or a CIDR range, each but `*` perhaps with `:PORT`")]
    Bypass,
    #[error("it must hold one line, `USER:PASSWORD`")]
    Login,
}

/// Why the proxy gave no tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ProxyError {
    #[error("cannot be used: {0}")]
    Address(Unreachable),
    #[error("cannot be reached: {0}")]
    Io(ErrorKind),
    #[error("did not answer CONNECT in HTTP")]
    Malformed,
    #[error("wants a login that it was not given (407); see `upstream_proxy_auth_file`")]
    Login,
    #[error("refused the tunnel with status {0}")]
    Refused(u16),
}

impl UpstreamProxy {
    /// Reads `http://host:port`.
    pub fn new(url: &str) -> Result<Self, ProxySettingError> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(ProxySettingError::Url)?;
        let address = Authority::parse(rest.strip_suffix('/').unwrap_or(rest), None).ok();
        let address = address.filter(|_| scheme.eq_ignore_ascii_case("http")).ok_or(ProxySettingError::Url)?;
        Ok(Self { address, authorization: None, bypass: Vec::new(), by_name: false })
    }

    /// Adds a comma-separated list of destinations that are dialled directly.
    pub fn bypass(&mut self, list: &str) -> Result<(), ProxySettingError> {
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let entries: Option<Vec<_>> = entries.map(Bypass::parse).collect();
        self.bypass.extend(entries.filter(|entries| !entries.is_empty()).ok_or(ProxySettingError::Bypass)?);
        Ok(())
    }

    /// Sends `user:password` as Basic authentication.
    pub fn log_in(&mut self, login: &str) -> Result<(), ProxySettingError> {
        let login = login.trim();
        if login.find(':').is_none_or(|colon| colon == 0) || login.contains(char::is_control) {
            return Err(ProxySettingError::Login);
        }
        self.authorization = Some(format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(login)));
        Ok(())
    }

    /// Asks for the name, and not the address that was checked, for a proxy whose own rules are by name.
    pub fn connect_by_name(&mut self) {
        self.by_name = true;
    }

    /// The destination with only those of its addresses that are dialled directly, if there are any.
    pub(crate) fn direct(&self, to: &Destination) -> Option<Destination> {
        let is_direct = |address: &IpAddr| {
            Class::of(*address) == Class::Loopback
                || self.bypass.iter().any(|entry| entry.covers(&to.authority, *address))
        };
        let addresses: Vec<_> = to.addresses.iter().copied().filter(is_direct).collect();
        (!addresses.is_empty()).then(|| Destination { addresses: addresses.into(), ..to.clone() })
    }

    /// What to ask for, in turn, each with the checked address that it stands for.
    pub(crate) fn targets(&self, to: &Destination) -> Vec<(Authority, IpAddr)> {
        let by_name = self.by_name && !to.by_address;
        let host = |address: IpAddr| if by_name { to.authority.host.clone() } else { Host::from(address) };
        let addresses = to.addresses.iter().take(if by_name { 1 } else { usize::MAX });
        addresses.map(|&address| (Authority { host: host(address), port: to.authority.port }, address)).collect()
    }

    /// Turns a connection to the proxy into one to `target`. The caller supplies the deadline.
    pub(crate) async fn tunnel(&self, mut wire: Wire, target: &Authority) -> Result<Wire, DialError> {
        let authorization = self.authorization.as_deref().unwrap_or_default();
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n");
        wire.writer.staged().extend_from_slice(request.as_bytes());
        wire.writer.flush().await.map_err(broken)?;
        let length = loop {
            let bytes = wire.reader.bytes();
            let length = head_length(bytes);
            wire.reader.limits().check(PROXY_HEAD_BYTES, length.unwrap_or(bytes.len() + 1))?;
            match length {
                Some(length) => break length,
                None if wire.reader.fill().await.map_err(broken)? => {}
                None => return Err(ProxyError::Malformed.into()),
            }
        };
        match status(wire.reader.bytes()).ok_or(ProxyError::Malformed)? {
            200 => wire.reader.consume(length),
            407 => return Err(ProxyError::Login.into()),
            other => return Err(ProxyError::Refused(other).into()),
        }
        Ok(wire)
    }
}

fn head_length(bytes: &[u8]) -> Option<usize> {
    bytes.windows(4).position(|window| window == b"\r\n\r\n").map(|at| at + 4)
}

fn status(head: &[u8]) -> Option<u16> {
    let [b'0' | b'1', b' ', a, b, c, b' ' | b'\r', ..] = *head.strip_prefix(b"HTTP/1.")? else { return None };
    str::from_utf8(&[a, b, c]).ok()?.parse().ok()
}

fn broken(error: WireError) -> DialError {
    match error {
        WireError::Limit(exceeded) => exceeded.into(),
        WireError::Io(kind) => ProxyError::Io(kind).into(),
        WireError::Tls(error) => error.into(),
    }
}
