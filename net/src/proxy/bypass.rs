//! One entry of the no-proxy list.

use std::net::IpAddr;
use std::num::NonZeroU16;

use ipnet::IpNet;
use weir_l7::{Authority, Host};

pub(super) struct Bypass {
    place: Place,
    port: Option<u16>,
}

enum Place {
    Everywhere,
    /// With its subdomains.
    Domain(Host),
    Range(IpNet),
}

impl Bypass {
    pub(super) fn parse(text: &str) -> Option<Self> {
        // A bare IPv6 address also ends in a colon and a number.
        if let Some(place) = Place::parse(text).or((text == "*").then_some(Place::Everywhere)) {
            return Some(Self { place, port: None });
        }
        let (place, port) = text.rsplit_once(':')?;
        Some(Self { place: Place::parse(place)?, port: Some(port.parse::<NonZeroU16>().ok()?.get()) })
    }

    pub(super) fn covers(&self, to: &Authority, address: IpAddr) -> bool {
        let is_place = match &self.place {
            Place::Everywhere => true,
            Place::Domain(domain) => to
                .host
                .as_str()
                .strip_suffix(domain.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
            Place::Range(range) => range.contains(&address.to_canonical()),
        };
        is_place && self.port.is_none_or(|port| port == to.port)
    }
}

impl Place {
    fn parse(text: &str) -> Option<Self> {
        if let Ok(range) = text.parse() {
            return Some(Self::Range(range));
        }
        let host = Host::parse(text.strip_prefix("*.").or(text.strip_prefix('.')).unwrap_or(text)).ok()?;
        Some(host.ip().map_or(Self::Domain(host), |address| Self::Range(address.into())))
    }
}
