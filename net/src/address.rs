//! This module decides which IP addresses and ports may be dialled. It is weir's defence against
//! server-side request forgery (SSRF), in which an allowed name resolves to an internal service.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;
use weir_l7::Authority;

use crate::error::DestinationError;

/// These are the ports of etcd, the Kubernetes API server and the kubelet.
const CONTROL_PLANE_PORTS: [u16; 5] = [2379, 2380, 6443, 10250, 10255];

/// Returns whether `port` belongs to a cluster's control plane, which no policy can allow.
pub fn is_blocked_port(port: u16) -> bool {
    CONTROL_PLANE_PORTS.contains(&port)
}

/// The class of an IP address, which decides what it takes for the address to be allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressClass {
    /// The address is on the loopback of weir's host.
    Loopback,
    /// The address is link-local (where clouds serve credentials), multicast, reserved or
    /// unspecified.
    Blocked,
    /// The address is in a private or special-purpose range.
    Internal,
    /// The address is on the public internet.
    Public,
}

/// The facts about a policy's endpoint that decide which addresses it may reach.
///
/// The first two fields decide whether an address is accepted. The last two are read earlier, by
/// [`Network::check_destination`](crate::Network::check_destination), to decide whether the
/// endpoint stands for the loopback of weir's host.
#[derive(Clone, Copy, Debug, Default)]
pub struct AddressRules<'a> {
    /// The endpoint's `allowed_ips`. Unless the list is empty, every address must be in one of
    /// these ranges.
    pub allowed_ips: &'a [IpNet],
    /// The endpoint names the host exactly, and not by a pattern.
    pub exact_host: bool,
    /// The endpoint comes from a policy file, which
    /// [`HOST_LOOPBACK_NAME`](crate::HOST_LOOPBACK_NAME) requires.
    pub from_policy_file: bool,
    /// The user has opened this port of the host's loopback with `--allow-host-port`.
    pub is_host_port: bool,
}

/// The way in which an address was chosen, which decides whether it may be internal or loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AddressTrust {
    /// The operator or the user chose the address, for example by mapping a name to it under
    /// `[network.hosts]`.
    Trusted,
    /// The address came from DNS or from the sandbox.
    Untrusted,
}

/// A host and port, with the addresses that the host resolved to, all of which have passed the
/// checks.
///
/// Dialling uses only these addresses, so a second DNS answer (DNS rebinding) cannot redirect the
/// connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    /// The host and port that were asked for.
    pub(crate) authority: Authority,
    /// The checked addresses, in the order to try them.
    pub(crate) addresses: Arc<[IpAddr]>,
    /// A corporate proxy must be asked for an address, even if it is configured to connect by name.
    pub(crate) connect_by_address: bool,
}

impl Destination {
    /// Creates a destination for a name that the supervisor serves itself. It has no address, so it
    /// cannot be dialled.
    pub fn local(authority: Authority) -> Self {
        Self {
            authority,
            addresses: [].into(),
            connect_by_address: false,
        }
    }

    /// Ensures that a corporate proxy is asked for a checked address, and never for the name.
    pub fn require_connect_by_address(&mut self) {
        self.connect_by_address = true;
    }

    /// Returns whether any of the addresses is on the public internet.
    pub fn is_public(&self) -> bool {
        self.addresses
            .iter()
            .any(|address| AddressClass::of(*address) == AddressClass::Public)
    }
}

impl AddressClass {
    /// Classifies `address`. An IPv6 address that embeds an IPv4 one (mapped, NAT64 or 6to4) gets
    /// that one's class.
    pub fn of(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(address) => Self::of_v4(address),
            IpAddr::V6(address) => Self::of_v6(address),
        }
    }

    fn of_v4(address: Ipv4Addr) -> Self {
        match address.octets() {
            [127, ..] => Self::Loopback,
            // These are "this network", multicast and reserved addresses, and link-local ones.
            [0 | 224.., ..] | [169, 254, ..] => Self::Blocked,
            // This is Alibaba Cloud's metadata service, which lies in the carrier-grade NAT range.
            [100, 100, 100, 200] => Self::Blocked,
            // These are the private ranges of RFC 1918.
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => Self::Internal,
            // These are for carrier-grade NAT, benchmarks and IETF protocols.
            [100, 64..=127, ..] | [198, 18 | 19, ..] | [192, 0, 0, _] => Self::Internal,
            // These are for documentation.
            [192, 0, 2, _] | [198, 51, 100, _] | [203, 0, 113, _] => Self::Internal,
            _ => Self::Public,
        }
    }

    fn of_v6(address: Ipv6Addr) -> Self {
        match address.segments() {
            [0, 0, 0, 0, 0, 0, 0, 1] => Self::Loopback,
            // These are NAT64 and 6to4, which carry an IPv4 address in two segments.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                Self::of_embedded_v4(high, low)
            }
            // This is Teredo, which hides its IPv4 address.
            [0x2001, 0, ..] => Self::Blocked,
            // This is EC2's metadata service.
            [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254] => Self::Blocked,
            // These are documentation, unique local and site-local addresses.
            [0x2001, 0xdb8, ..] | [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Self::Internal,
            [0x2000..=0x3fff, ..] => Self::Public,
            // The rest includes a site's own NAT64 prefix, which also hides its IPv4 address.
            _ => Self::Blocked,
        }
    }

    fn of_embedded_v4(high: u16, low: u16) -> Self {
        match Self::of_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low))) {
            // A loopback address here would reach the NAT64 translator or the 6to4 relay itself,
            // and not weir's host.
            Self::Loopback => Self::Blocked,
            class => class,
        }
    }
}

impl AddressRules<'_> {
    /// Checks one address. A trusted address may be internal or loopback, but it must still be
    /// within `allowed_ips`.
    pub(crate) fn check(
        &self,
        address: IpAddr,
        trust: AddressTrust,
    ) -> Result<(), DestinationError> {
        let trusted = trust == AddressTrust::Trusted;
        let listed = self
            .allowed_ips
            .iter()
            .any(|range| range.contains(&address.to_canonical()));
        match AddressClass::of(address) {
            AddressClass::Blocked => Err(DestinationError::Blocked),
            AddressClass::Loopback if !trusted => Err(DestinationError::Loopback),
            _ if !self.allowed_ips.is_empty() && !listed => Err(DestinationError::NotInAllowedIps),
            AddressClass::Internal if !(listed || trusted || self.exact_host) => {
                Err(DestinationError::Internal)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_classified() {
        use AddressClass::*;
        for (class, addresses) in [
            (Loopback, "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1"),
            (
                Blocked,
                "0.0.0.0 0.1.2.3 169.254.169.254 224.0.0.1 240.0.0.1",
            ),
            (Blocked, "255.255.255.255 100.100.100.200"),
            (
                Blocked,
                ":: fe80::1 ff02::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe",
            ),
            (
                Blocked,
                "2002:7f00:1:: ::7f00:1 64:ff9b:1::1 2001::1 fd00:ec2::254",
            ),
            (
                Internal,
                "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1",
            ),
            (Internal, "192.0.0.1 192.0.2.1 198.18.0.1 198.19.255.255"),
            (Internal, "198.51.100.1 203.0.113.1 fc00::1 fd12::1"),
            (Internal, "::ffff:10.0.0.1 64:ff9b::a00:1 2002:c0a8:101::"),
            (
                Public,
                "1.1.1.1 172.32.0.1 100.128.0.1 198.20.0.1 223.255.255.255",
            ),
            (Public, "2606:4700::1 64:ff9b::101:101"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(
                    AddressClass::of(address.parse().unwrap()),
                    class,
                    "{address}"
                );
            }
        }
    }

    #[test]
    fn allowed_addresses_depend_on_how_the_endpoint_names_the_host() {
        use AddressTrust::{Trusted, Untrusted};
        let ranges = [
            "10.1.0.0/16".parse().unwrap(),
            "169.254.0.0/16".parse().unwrap(),
        ];
        let pattern = AddressRules::default();
        let exact = AddressRules {
            exact_host: true,
            ..pattern
        };
        let listed = AddressRules {
            allowed_ips: &ranges,
            ..pattern
        };
        for (rules, address, trust, expected) in [
            (pattern, "1.1.1.1", Untrusted, Ok(())),
            (
                pattern,
                "10.1.0.1",
                Untrusted,
                Err(DestinationError::Internal),
            ),
            (pattern, "127.0.0.1", Trusted, Ok(())),
            (exact, "10.1.0.1", Untrusted, Ok(())),
            (
                exact,
                "127.0.0.1",
                Untrusted,
                Err(DestinationError::Loopback),
            ),
            (
                exact,
                "169.254.169.254",
                Trusted,
                Err(DestinationError::Blocked),
            ),
            (listed, "::ffff:10.1.0.1", Untrusted, Ok(())),
            (
                listed,
                "1.1.1.1",
                Untrusted,
                Err(DestinationError::NotInAllowedIps),
            ),
            (
                listed,
                "169.254.169.254",
                Untrusted,
                Err(DestinationError::Blocked),
            ),
        ] {
            assert_eq!(
                rules.check(address.parse().unwrap(), trust),
                expected,
                "{address} under {rules:?}"
            );
        }
    }
}
