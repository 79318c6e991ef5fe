//! This module parses hosts and `host:port` authorities into a normal form, so that they can be
//! compared as strings.

#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

// These are the longest name and label that DNS can carry (RFC 1035, section 2.3.4).
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A DNS name, in lower case and without a trailing dot, or an IP address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host {
    text: Arc<str>,
    ip: Option<IpAddr>,
}

/// The reason why a text is not a valid host or authority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    /// The text is empty.
    #[error("the host is empty")]
    Empty,
    /// The name or one of its labels does not fit in DNS.
    #[error("a host name has at most 253 characters, and at most 63 between two dots")]
    TooLong,
    /// The name starts with a dot, or has two dots in a row.
    #[error("the host name has an empty label")]
    EmptyLabel,
    /// The name has a character that DNS names do not allow.
    #[error(
        "a host name holds only letters, digits, `-`, `_` and `.` (an \
         international name needs its xn-- form)"
    )]
    Character,
    /// The host has a form such as `0x7f.1`, which some resolvers read as an address and others as
    /// a name.
    #[error("the host ends in a number but is not an IPv4 address of four decimal parts")]
    Numeric,
    /// An IPv6 address is malformed, or has no brackets where a port may follow.
    #[error("an IPv6 address must be well formed and in brackets")]
    Ipv6,
    /// The text has the form `user@host`.
    #[error("a user name or password may not come before the host")]
    UserInfo,
    /// The text has no port, and there is no default.
    #[error("the port is missing")]
    MissingPort,
    /// The port is empty, zero or malformed.
    #[error("the port must be a number from 1 to 65535")]
    Port,
}

impl Host {
    /// Parses a name or an address. An IPv6 address may be in brackets, and an IPv4-mapped one
    /// becomes IPv4.
    pub fn parse(text: &str) -> Result<Self, HostError> {
        if let Some(rest) = text.strip_prefix('[') {
            let inner = rest.strip_suffix(']').ok_or(HostError::Ipv6)?;
            let address: Ipv6Addr = inner.parse().map_err(|_| HostError::Ipv6)?;
            return Ok(IpAddr::V6(address).into());
        }
        if text.contains(':') {
            let address: Ipv6Addr = text.parse().map_err(|_| HostError::Character)?;
            return Ok(IpAddr::V6(address).into());
        }

        let name = text.strip_suffix('.').unwrap_or(text);
        if name.is_empty() {
            return Err(HostError::Empty);
        }
        if name.len() > MAX_NAME_BYTES {
            return Err(HostError::TooLong);
        }
        let mut last_label = name;
        for label in name.split('.') {
            validate_label(label)?;
            last_label = label;
        }

        if is_number(last_label) {
            let address: Ipv4Addr = name.parse().map_err(|_| HostError::Numeric)?;
            return Ok(IpAddr::V4(address).into());
        }
        let has_uppercase = name.bytes().any(|byte| byte.is_ascii_uppercase());
        let text = if has_uppercase {
            name.to_ascii_lowercase().into()
        } else {
            name.into()
        };
        Ok(Self { text, ip: None })
    }

    /// Returns the name, or the address without brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Returns the address, or `None` if the host is a name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }
}

fn validate_label(label: &str) -> Result<(), HostError> {
    if label.is_empty() {
        return Err(HostError::EmptyLabel);
    }
    if label.len() > MAX_LABEL_BYTES {
        return Err(HostError::TooLong);
    }
    if !label
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
    {
        return Err(HostError::Character);
    }
    Ok(())
}

/// Returns whether `inet_aton` would read this label as a number.
fn is_number(label: &str) -> bool {
    match label.as_bytes() {
        [b'0', b'x' | b'X', digits @ ..] => digits.iter().all(u8::is_ascii_hexdigit),
        digits => digits.iter().all(u8::is_ascii_digit),
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        let address = address.to_canonical();
        Self {
            text: address.to_string().into(),
            ip: Some(address),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip {
            Some(IpAddr::V6(_)) => write!(f, "[{}]", self.text),
            _ => f.write_str(&self.text),
        }
    }
}

/// Returns the port of an HTTP or WebSocket URL that does not name one.
pub fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Authority {
    /// The name or address.
    pub host: Host,
    /// The TCP port.
    pub port: u16,
}

impl Authority {
    /// Parses `host:port`, or `host` alone if there is a default port.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, HostError> {
        let (host, port) = split_host_port(text, default_port)?;
        Ok(Self {
            host: Host::parse(host)?,
            port,
        })
    }

    /// Returns whether the value of a Host header names this authority.
    pub fn matches_host_header(&self, header: &[u8], default_port: u16) -> bool {
        let Ok(text) = str::from_utf8(header) else {
            return false;
        };
        let Ok((host, port)) = split_host_port(text, Some(default_port)) else {
            return false;
        };
        if port != self.port {
            return false;
        }

        // This runs for every request, so the common case is compared without building a `Host`.
        let name = host.strip_suffix('.').unwrap_or(host);
        if name.eq_ignore_ascii_case(self.host.as_str()) {
            return true;
        }
        // An IPv6 address has brackets, and may be spelled in several ways.
        self.host.ip.is_some() && Host::parse(host).is_ok_and(|host| host == self.host)
    }
}

fn split_host_port(text: &str, default_port: Option<u16>) -> Result<(&str, u16), HostError> {
    if text.contains('@') {
        return Err(HostError::UserInfo);
    }
    let host_end = if text.starts_with('[') {
        text.find(']').ok_or(HostError::Ipv6)? + 1
    } else {
        text.find(':').unwrap_or(text.len())
    };

    let (host, rest) = text.split_at(host_end);
    let port = match rest.strip_prefix(':') {
        None if rest.is_empty() => default_port.ok_or(HostError::MissingPort)?,
        None => return Err(HostError::Ipv6),
        Some(digits) if digits.contains(':') => return Err(HostError::Ipv6),
        Some(digits) if !digits.bytes().all(|byte| byte.is_ascii_digit()) => {
            return Err(HostError::Port);
        }
        Some(digits) => digits
            .parse()
            .ok()
            .filter(|&port| port != 0)
            .ok_or(HostError::Port)?,
    };
    Ok((host, port))
}

impl fmt::Display for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
