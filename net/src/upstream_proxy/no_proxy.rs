//! One entry of the no-proxy list.

use std::net::IpAddr;
use std::num::NonZeroU16;

use ipnet::IpNet;
use weir_l7::{Authority, Host};

pub(super) struct NoProxyEntry {
    host_matcher: HostMatcher,
    port: Option<u16>,
}

enum HostMatcher {
    Any,
    /// With its subdomains.
    Domain(Host),
    Range(IpNet),
}

impl NoProxyEntry {
    pub(super) fn parse(text: &str) -> Option<Self> {
        // A bare IPv6 address also ends in a colon and a number.
        if let Some(host_matcher) = HostMatcher::parse(text).or((text == "*").then_some(HostMatcher::Any)) {
            return Some(Self { host_matcher, port: None });
        }
        let (host_matcher, port) = text.rsplit_once(':')?;
        Some(Self {
            host_matcher: HostMatcher::parse(host_matcher)?,
            port: Some(port.parse::<NonZeroU16>().ok()?.get()),
        })
    }

    pub(super) fn matches(&self, to: &Authority, address: IpAddr) -> bool {
        let host_matches = match &self.host_matcher {
            HostMatcher::Any => true,
            HostMatcher::Domain(domain) => to
                .host
                .as_str()
                .strip_suffix(domain.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
            HostMatcher::Range(range) => range.contains(&address.to_canonical()),
        };
        host_matches && self.port.is_none_or(|port| port == to.port)
    }
}

impl HostMatcher {
    fn parse(text: &str) -> Option<Self> {
        if let Ok(range) = text.parse() {
            return Some(Self::Range(range));
        }
        let host = Host::parse(text.strip_prefix("*.").or(text.strip_prefix('.')).unwrap_or(text)).ok()?;
        Some(host.ip().map_or(Self::Domain(host), |address| Self::Range(address.into())))
    }
}
