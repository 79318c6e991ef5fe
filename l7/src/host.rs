//! Host names and authorities in one spelling, so that comparing two of them is comparing two strings.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

/// The longest name and label that DNS can carry (RFC 1035, section 2.3.4).
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A DNS name in lower case without its trailing dot, or an IP address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host {
    text: Arc<str>,
    ip: Option<IpAddr>,
}

/// Why some text names no host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    /// There is no text.
    #[error("the host is empty")]
    Empty,
    /// The name or one of its labels does not fit in DNS.
    #[error("a host name has at most 253 characters, and at most 63 between two dots")]
    TooLong,
    /// A leading dot, or two in a row.
    #[error("the host name has an empty label")]
    EmptyLabel,
    /// A character that no DNS name has.
    #[error("a host name holds only letters, digits, `-`, `_` and `.` (an international name needs its xn-- form)")]
    Character,
    /// A form such as `0x7f.1`, which some resolvers read as an address and others as a name.
    #[error("the host ends in a number but is not an IPv4 address of four decimal parts")]
    Numeric,
    /// A malformed IPv6 address, or one without brackets where a port may follow.
    #[error("an IPv6 address must be well formed and in brackets")]
    Ipv6,
    /// `user@host`.
    #[error("a user name or password may not come before the host")]
    UserInfo,
    /// No port, where there is no default.
    #[error("the port is missing")]
    MissingPort,
    /// An empty, zero or malformed port.
    #[error("the port must be a number from 1 to 65535")]
    Port,
}

impl Host {
    /// Reads a name or an address. An IPv6 address may be in brackets, and an IPv4-mapped one becomes IPv4.
    pub fn parse(text: &str) -> Result<Self, HostError> {
        if let Some(rest) = text.strip_prefix('[') {
            let address = rest.strip_suffix(']').and_then(|inner| inner.parse::<Ipv6Addr>().ok());
            return address.map(|address| IpAddr::V6(address).into()).ok_or(HostError::Ipv6);
        }
        if text.contains(':') {
            return text.parse().map(|address| IpAddr::V6(address).into()).map_err(|_| HostError::Character);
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
            if label.is_empty() {
                return Err(HostError::EmptyLabel);
            }
            if label.len() > MAX_LABEL_BYTES {
                return Err(HostError::TooLong);
            }
            if !label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_') {
                return Err(HostError::Character);
            }
            last_label = label;
        }
        if is_number(last_label) {
            return name.parse::<Ipv4Addr>().map(|address| IpAddr::V4(address).into()).map_err(|_| HostError::Numeric);
        }
        let text = match name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            true => name.to_ascii_lowercase().into(),
            false => name.into(),
        };
        Ok(Self { text, ip: None })
    }

    /// The name, or the address without brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The address, if the host is one.
    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }
}

/// Would `inet_aton` read this label as a number?
fn is_number(label: &str) -> bool {
    match label.as_bytes() {
        [b'0', b'x' | b'X', digits @ ..] => digits.iter().all(u8::is_ascii_hexdigit),
        digits => digits.iter().all(u8::is_ascii_digit),
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        let address = address.to_canonical();
        Self { text: address.to_string().into(), ip: Some(address) }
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

/// The port of a URL that names none.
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
    /// Reads `host:port`, or `host` alone where there is a default port.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, HostError> {
        let (host, port) = split_host_port(text, default_port)?;
        Ok(Self { host: Host::parse(host)?, port })
    }

    /// Does the value of a Host header name this authority?
    pub fn matches_host_header(&self, text: &[u8], default_port: u16) -> bool {
        let Ok(text) = str::from_utf8(text) else { return false };
        let Ok((host, port)) = split_host_port(text, Some(default_port)) else { return false };
        let name = host.strip_suffix('.').unwrap_or(host);
        port == self.port
            && (name.eq_ignore_ascii_case(self.host.as_str())
                || (self.host.ip.is_some() && Host::parse(host).is_ok_and(|host| host == self.host)))
    }
}

fn split_host_port(text: &str, default_port: Option<u16>) -> Result<(&str, u16), HostError> {
    if text.contains('@') {
        return Err(HostError::UserInfo);
    }
    let end = match text.starts_with('[') {
        true => text.find(']').ok_or(HostError::Ipv6)? + 1,
        false => text.find(':').unwrap_or(text.len()),
    };
    let (host, rest) = text.split_at(end);
    let port = match rest.strip_prefix(':') {
        None if rest.is_empty() => default_port.ok_or(HostError::MissingPort)?,
        None => return Err(HostError::Ipv6),
        Some(digits) if digits.contains(':') => return Err(HostError::Ipv6),
        Some(digits) if !digits.bytes().all(|byte| byte.is_ascii_digit()) => return Err(HostError::Port),
        Some(digits) => digits.parse().ok().filter(|&port| port != 0).ok_or(HostError::Port)?,
    };
    Ok((host, port))
}

impl fmt::Display for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_normalized() {
        for (text, normalized) in [
            ("API.Example.com.", "api.example.com"),
            ("_dmarc.a-b.test", "_dmarc.a-b.test"),
            ("1e100.net", "1e100.net"),
            ("192.0.2.1.", "192.0.2.1"),
            ("[2001:DB8:0::1]", "[2001:db8::1]"),
            ("::1", "[::1]"),
            ("[::ffff:192.0.2.1]", "192.0.2.1"),
        ] {
            assert_eq!(Host::parse(text).unwrap().to_string(), normalized);
        }
    }

    #[test]
    fn hosts_that_resolvers_parse_differently_are_rejected() {
        for (text, error) in [
            ("", HostError::Empty),
            (".", HostError::Empty),
            ("a.test..", HostError::EmptyLabel),
            ("a..test", HostError::EmptyLabel),
            ("a b.test", HostError::Character),
            ("a\0.test", HostError::Character),
            ("bücher.test", HostError::Character),
            ("0x7f.1", HostError::Numeric),
            ("2130706433", HostError::Numeric),
            ("0177.0.0.1", HostError::Numeric),
            ("1.2.3.0x4", HostError::Numeric),
            ("[fe80::1%eth0]", HostError::Ipv6),
            ("[192.0.2.1]", HostError::Ipv6),
        ] {
            assert_eq!(Host::parse(text), Err(error), "{text}");
        }
    }

    #[test]
    fn names_are_bounded_as_in_dns() {
        let label = "a".repeat(63);
        let name = format!("{label}.{label}.{label}.{}", "a".repeat(61));
        assert!(Host::parse(&name).is_ok());
        assert_eq!(Host::parse(&format!("{name}a")), Err(HostError::TooLong));
        assert_eq!(Host::parse(&format!("{label}a.test")), Err(HostError::TooLong));
    }

    #[test]
    fn authorities_need_a_valid_port() {
        assert_eq!(Authority::parse("[::1]:8080", None).unwrap().to_string(), "[::1]:8080");
        assert_eq!(Authority::parse("a.test", Some(443)).unwrap().port, 443);
        for (text, error) in [
            ("a.test", HostError::MissingPort),
            ("a.test:", HostError::Port),
            ("a.test:0", HostError::Port),
            ("a.test:+80", HostError::Port),
            ("a.test:65536", HostError::Port),
            ("me@a.test:80", HostError::UserInfo),
            ("2001:db8::1", HostError::Ipv6),
            ("[::1]80", HostError::Ipv6),
        ] {
            assert_eq!(Authority::parse(text, None), Err(error), "{text}");
        }
    }

    #[test]
    fn a_host_header_must_name_host_and_port() {
        let authority = Authority::parse("a.test:443", None).unwrap();
        assert!(authority.matches_host_header(b"a.test", 443) && authority.matches_host_header(b"A.Test.:443", 80));
        assert!(
            !authority.matches_host_header(b"a.test", 80)
                && !authority.matches_host_header(b"b.test", 443)
                && !authority.matches_host_header(b"x@a.test", 443)
                && !authority.matches_host_header(b"", 443)
        );
        assert!(Authority::parse("[::1]:80", None).unwrap().matches_host_header(b"[0:0::1]", 80));
    }
}
