//! This module parses `fake_ip_range`, the range of addresses that the sandbox's name server hands
//! out.
//!
//! A fake IP means nothing outside the sandbox. The supervisor maps it back to a name when a client
//! connects to it.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::Ipv4Net;

/// A range must be at least a /16, and at most a /8.
const PREFIX_LENGTHS: RangeInclusive<u8> = 8..=16;

/// Connections to these ranges never reach the supervisor, or cannot be made. 192.0.0.8 is the
/// sandbox's own address.
const UNUSABLE: [Ipv4Net; 5] = [
    Ipv4Net::new_assert(Ipv4Addr::new(0, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 0, 0), 24),
    Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 3),
];

/// An IPv4 range, from /8 to /16, whose lower half is for allowed names and whose upper half is for
/// denied ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FakeIpRange(Ipv4Net);

/// The reason why a text is not a valid `fake_ip_range`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum FakeIpRangeError {
    #[error("`fake_ip_range` is an IPv4 range from /8 to /16, such as \"198.18.0.0/15\"")]
    Invalid,
    #[error("`fake_ip_range` may not overlap {0}")]
    Overlap(Ipv4Net),
}

impl FakeIpRange {
    /// Returns the addresses for allowed names, as integers.
    pub fn lower_half(self) -> RangeInclusive<u32> {
        let first = self.0.network().to_bits() + 1;
        first..=self.middle() - 1
    }

    /// Returns the addresses for denied names, as integers.
    pub fn upper_half(self) -> RangeInclusive<u32> {
        let last = self.0.broadcast().to_bits() - 1;
        self.middle() + 1..=last
    }

    /// Returns whether `address` is in the range.
    pub fn contains(self, address: Ipv4Addr) -> bool {
        self.0.contains(&address)
    }

    /// Returns the first address of the upper half. Like the range's first and last addresses, it
    /// is never handed out.
    fn middle(self) -> u32 {
        self.0.network().to_bits() + self.0.hostmask().to_bits() / 2 + 1
    }
}

/// The default is 28.0.0.0/8. It has no public services, yet clients that reject private and
/// reserved addresses accept it as public.
impl Default for FakeIpRange {
    fn default() -> Self {
        Self(Ipv4Net::new_assert(Ipv4Addr::new(28, 0, 0, 0), 8))
    }
}

impl FromStr for FakeIpRange {
    type Err = FakeIpRangeError;

    fn from_str(text: &str) -> Result<Self, FakeIpRangeError> {
        let range: Ipv4Net = text.trim().parse().map_err(|_| FakeIpRangeError::Invalid)?;
        let has_host_bits = range != range.trunc();
        if !PREFIX_LENGTHS.contains(&range.prefix_len()) || has_host_bits {
            return Err(FakeIpRangeError::Invalid);
        }
        match UNUSABLE
            .into_iter()
            .find(|other| other.contains(&range) || range.contains(other))
        {
            Some(other) => Err(FakeIpRangeError::Overlap(other)),
            None => Ok(Self(range)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_must_be_large_and_must_reach_the_supervisor() {
        let range: FakeIpRange = "198.18.0.0/15".parse().unwrap();
        let bounds = [range.lower_half(), range.upper_half()].map(RangeInclusive::into_inner);
        let bounds = bounds
            .map(|(first, last)| format!("{} {}", Ipv4Addr::from(first), Ipv4Addr::from(last)));
        assert_eq!(
            bounds,
            ["198.18.0.1 198.18.255.255", "198.19.0.1 198.19.255.254"]
        );

        for text in [
            "10.0.0.0/17",
            "10.0.0.0/7",
            "10.0.0.1/8",
            "fd00::/16",
            "10.0.0.0",
        ] {
            assert_eq!(
                text.parse::<FakeIpRange>(),
                Err(FakeIpRangeError::Invalid),
                "{text}"
            );
        }
        for text in [
            "127.5.0.0/16",
            "169.0.0.0/8",
            "192.0.0.0/16",
            "240.0.0.0/8",
            "0.0.0.0/8",
        ] {
            assert!(
                matches!(
                    text.parse::<FakeIpRange>(),
                    Err(FakeIpRangeError::Overlap(_))
                ),
                "{text}"
            );
        }
    }
}
