//! This module parses and matches the entries of `upstream_no_proxy`, which lists the destinations
//! that bypass the corporate proxy.

use std::net::IpAddr;
use std::num::NonZeroU16;

use ipnet::IpNet;
use weir_l7::{Authority, Host};

/// One entry of the no-proxy list.
pub(super) struct NoProxyEntry {
    hosts: HostMatcher,
    /// The port that the entry is limited to, or `None` for every port.
    port: Option<u16>,
}

enum HostMatcher {
    Any,
    /// Matches the domain and its subdomains.
    Domain(Host),
    Range(IpNet),
}

impl NoProxyEntry {
    /// Parses `*`, or a domain, an address or a CIDR range with an optional `:PORT`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        if text == "*" {
            return Some(Self {
                hosts: HostMatcher::Any,
                port: None,
            });
        }
        // The whole text is tried first, because a bare IPv6 address also ends in a colon and a
        // number.
        if let Some(hosts) = HostMatcher::parse(text) {
            return Some(Self { hosts, port: None });
        }
        let (hosts, port) = text.rsplit_once(':')?;
        let port: NonZeroU16 = port.parse().ok()?;
        Some(Self {
            hosts: HostMatcher::parse(hosts)?,
            port: Some(port.get()),
        })
    }

    /// Returns whether the entry matches `authority`, or an `address` that its host resolved to.
    pub(super) fn matches(&self, authority: &Authority, address: Option<IpAddr>) -> bool {
        let host_matches = match &self.hosts {
            HostMatcher::Any => true,
            HostMatcher::Domain(domain) => {
                let subdomain = authority.host.as_str().strip_suffix(domain.as_str());
                subdomain.is_some_and(|labels| labels.is_empty() || labels.ends_with('.'))
            }
            HostMatcher::Range(range) => {
                address.is_some_and(|address| range.contains(&address.to_canonical()))
            }
        };
        host_matches && self.port.is_none_or(|port| port == authority.port)
    }
}

impl HostMatcher {
    fn parse(text: &str) -> Option<Self> {
        if let Ok(range) = text.parse() {
            return Some(Self::Range(range));
        }
        let name = text
            .strip_prefix("*.")
            .or(text.strip_prefix('.'))
            .unwrap_or(text);
        let host = Host::parse(name).ok()?;
        Some(match host.ip() {
            Some(address) => Self::Range(address.into()),
            None => Self::Domain(host),
        })
    }
}
