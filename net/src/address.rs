//! Which addresses may be dialled.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;
use weir_l7::Authority;
use weir_limits::Exceeded;

/// etcd, the Kubernetes API and the kubelet.
const CONTROL_PLANE_PORTS: [u16; 5] = [2379, 2380, 6443, 10250, 10255];

/// Whether no policy can open the port, because it belongs to a cluster's control plane.
pub fn is_blocked_port(port: u16) -> bool {
    CONTROL_PLANE_PORTS.contains(&port)
}

/// What kind of place an address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressClass {
    /// This machine.
    Loopback,
    /// Link-local (where clouds serve credentials), multicast, reserved or unspecified.
    Blocked,
    /// A private or special-purpose range.
    Internal,
    /// Anything else.
    Public,
}

/// How far the policy's endpoint reaches.
#[derive(Clone, Copy, Debug, Default)]
pub struct AddressRules<'a> {
    /// If not empty, every address must be in one of these.
    pub allowed_ips: &'a [IpNet],
    /// The endpoint names this very host, and no pattern.
    pub exact_host: bool,
    /// A person wrote the endpoint in a policy file.
    pub from_policy_file: bool,
    /// The user has opened this port of this machine's loopback.
    pub is_host_port: bool,
}

/// A name and the addresses that it had when every one of them passed the checks.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub(crate) authority: Authority,
    pub(crate) addresses: Arc<[IpAddr]>,
    pub(crate) connect_by_address: bool,
}

impl Destination {
    /// For a name that the supervisor serves itself. It has no address, so it can't be dialled.
    pub fn local(authority: Authority) -> Self {
        Self { authority, addresses: [].into(), connect_by_address: false }
    }

    /// Keeps a corporate proxy from being asked for the name in place of a checked address.
    pub fn require_connect_by_address(&mut self) {
        self.connect_by_address = true;
    }

    /// Whether any of its addresses is on the public internet.
    pub fn is_public(&self) -> bool {
        self.addresses.iter().any(|address| AddressClass::of(*address) == AddressClass::Public)
    }
}

/// Why a name that the policy allows can't be dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum DestinationError {
    #[error("the name does not resolve")]
    Unresolved,
    #[error("the name was not resolved: {0}")]
    Limit(#[from] Exceeded),
    #[error("{0} cannot be read: {1}")]
    ResolverFile(&'static str, ErrorKind),
    #[error("this is one of weir's fake addresses, and stands for no name now; look the name up again")]
    StaleFakeIp,
    #[error("the host is on this machine's loopback")]
    Loopback,
    #[error("the host has a link-local, multicast or reserved address, which is always blocked")]
    Blocked,
    #[error("the host has an internal address, and the policy matches it only by a pattern")]
    Internal,
    #[error("the host has an address outside the endpoint's allowed_ips")]
    NotInAllowedIps,
    #[error("the port belongs to a cluster's control plane, and is always blocked")]
    BlockedPort,
    #[error("the address is one of weir's own listeners")]
    OwnListener,
}

impl AddressClass {
    /// An IPv6 address that carries an IPv4 one (mapped, NAT64 or 6to4) is classed by what it carries.
    pub fn of(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(address) => Self::of_v4(address),
            IpAddr::V6(address) => Self::of_v6(address),
        }
    }

    fn of_v4(address: Ipv4Addr) -> Self {
        match address.octets() {
            [127, ..] => Self::Loopback,
            // The last is Alibaba Cloud's metadata service, which sits in the shared range.
            [0 | 224.., ..] | [169, 254, ..] | [100, 100, 100, 200] => Self::Blocked,
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [198, 18 | 19, ..] => Self::Internal,
            [192, 0, 0 | 2, _] | [198, 51, 100, _] | [203, 0, 113, _] => Self::Internal,
            _ => Self::Public,
        }
    }

    fn of_v6(address: Ipv6Addr) -> Self {
        let embedded = |high: u16, low: u16| match Self::of_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low))) {
            Self::Loopback => Self::Blocked,
            class => class,
        };
        match address.segments() {
            [0, 0, 0, 0, 0, 0, 0, 1] => Self::Loopback,
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
            // Teredo and the site's own NAT64 hide their IPv4 address; the last is EC2's metadata service.
            [0x2001, 0, ..] | [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254] => Self::Blocked,
            [0x2001, 0xdb8, ..] | [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Self::Internal,
            [0x2000..=0x3fff, ..] => Self::Public,
            _ => Self::Blocked,
        }
    }
}

impl AddressRules<'_> {
    /// Checks one address. An operator's pin vouches for it, loopback included, but `allowed_ips` still narrows.
    pub(crate) fn check(&self, address: IpAddr, pinned: bool) -> Result<(), DestinationError> {
        let listed = self.allowed_ips.iter().any(|range| range.contains(&address.to_canonical()));
        match AddressClass::of(address) {
            AddressClass::Blocked => Err(DestinationError::Blocked),
            AddressClass::Loopback if !pinned => Err(DestinationError::Loopback),
            _ if !self.allowed_ips.is_empty() && !listed => Err(DestinationError::NotInAllowedIps),
            AddressClass::Internal if !(listed || pinned || self.exact_host) => Err(DestinationError::Internal),
            _ => Ok(()),
        }
    }
}

pub(crate) fn check_port(port: u16) -> Result<(), DestinationError> {
    if CONTROL_PLANE_PORTS.contains(&port) { Err(DestinationError::BlockedPort) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_classified() {
        for (class, addresses) in [
            (AddressClass::Loopback, "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1"),
            (
                AddressClass::Blocked,
                "0.0.0.0 0.1.2.3 169.254.169.254 224.0.0.1 240.0.0.1 255.255.255.255 100.100.100.200",
            ),
            (
                AddressClass::Blocked,
                ":: fe80::1 ff02::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 2002:7f00:1:: ::7f00:1",
            ),
            (AddressClass::Blocked, "64:ff9b:1::1 2001::1 fd00:ec2::254"),
            (AddressClass::Internal, "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 192.0.0.1 192.0.2.1"),
            (AddressClass::Internal, "198.18.0.1 198.19.255.255 198.51.100.1 203.0.113.1 fc00::1 fd12::1"),
            (AddressClass::Internal, "::ffff:10.0.0.1 64:ff9b::a00:1 2002:c0a8:101::"),
            (
                AddressClass::Public,
                "1.1.1.1 172.32.0.1 100.128.0.1 198.20.0.1 223.255.255.255 2606:4700::1 64:ff9b::101:101",
            ),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(AddressClass::of(address.parse().unwrap()), class, "{address}");
            }
        }
    }

    #[test]
    fn allowed_addresses_depend_on_how_the_endpoint_names_the_host() {
        let ranges = ["10.1.0.0/16".parse().unwrap(), "169.254.0.0/16".parse().unwrap()];
        let pattern = AddressRules::default();
        let (exact, listed) =
            (AddressRules { exact_host: true, ..pattern }, AddressRules { allowed_ips: &ranges, ..pattern });
        for (rules, address, pinned, expected) in [
            (pattern, "1.1.1.1", false, Ok(())),
            (pattern, "10.1.0.1", false, Err(DestinationError::Internal)),
            (pattern, "127.0.0.1", true, Ok(())),
            (exact, "10.1.0.1", false, Ok(())),
            (exact, "127.0.0.1", false, Err(DestinationError::Loopback)),
            (exact, "169.254.169.254", true, Err(DestinationError::Blocked)),
            (listed, "::ffff:10.1.0.1", false, Ok(())),
            (listed, "1.1.1.1", false, Err(DestinationError::NotInAllowedIps)),
            (listed, "169.254.169.254", false, Err(DestinationError::Blocked)),
        ] {
            assert_eq!(rules.check(address.parse().unwrap(), pinned), expected, "{address} under {rules:?}");
        }
    }
}
