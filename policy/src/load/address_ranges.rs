//! This module reads an endpoint's `allowed_ips`, the ranges that every address of its host must be
//! in.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::syntax::message::quote;
use crate::syntax::node::TextNode;

/// These are the loopback, link-local and unspecified addresses, which no policy can allow.
const ALWAYS_BLOCKED: [IpNet; 5] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 32),
    // This prefix covers both `::` and `::1`.
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 127),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
];
/// A range with a shorter prefix than this gets a warning.
const MIN_NARROW_PREFIX_LEN: u8 = 16;
/// An IPv4-mapped IPv6 address has this many bits before the IPv4 part.
const IPV4_MAPPED_PREFIX_LEN: u8 = 96;

/// The parsed `allowed_ips` of an endpoint.
pub(super) struct AddressRanges {
    /// Holds the ranges in sorted order, without duplicates.
    pub(super) ranges: Arc<[IpNet]>,
    /// Is set if any item is malformed or always blocked. The endpoint then fails closed.
    pub(super) has_invalid: bool,
}

/// Parses the items of `allowed_ips`, and warns about those that are invalid or very wide.
pub(super) fn read(items: &[TextNode<'_>]) -> AddressRanges {
    let mut ranges = Vec::new();
    let mut has_invalid = false;
    for item in items {
        let text = item.text.trim();
        let mut report_invalid = |problem: &str| {
            has_invalid = true;
            item.node.warn(format!(
                "{} {problem}, so every connection to this endpoint is refused",
                quote(text)
            ));
        };
        let Some(range) = parse_range(text) else {
            report_invalid("is not an IP address or a CIDR range");
            continue;
        };

        if ALWAYS_BLOCKED
            .iter()
            .any(|blocked| blocked.contains(&range) || range.contains(blocked))
        {
            report_invalid(
                "takes in loopback, link-local or unspecified addresses, \
                 which are always blocked",
            );
        } else if range.prefix_len() < MIN_NARROW_PREFIX_LEN {
            item.node.warn_with_help(
                format!("{} is a very wide range", quote(text)),
                "list only the addresses that are needed",
            );
        }
        ranges.push(range);
    }
    ranges.sort_unstable();
    ranges.dedup();
    AddressRanges {
        ranges: ranges.into(),
        has_invalid,
    }
}

/// Parses a CIDR range or a single address. An IPv4-mapped range becomes IPv4, as resolved
/// addresses do.
fn parse_range(text: &str) -> Option<IpNet> {
    let range = text
        .parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .ok()?
        .trunc();
    match (range, range.addr().to_canonical()) {
        (IpNet::V6(_), mapped @ IpAddr::V4(_)) => IpNet::new(
            mapped,
            range.prefix_len().checked_sub(IPV4_MAPPED_PREFIX_LEN)?,
        )
        .ok(),
        _ => Some(range),
    }
}
