//! This module defines the text form of the table of fake IPs, which a sidecar's journal and a VM's
//! snapshot store.
//!
//! Version 2 has a header, and then lines of the forms `used FIRST LAST`,
//! `name ADDRESS NAME [PATTERN]` and `free ADDRESS`. Version 1 is only read. It is a list of names
//! whose addresses count up from 198.18.0.1, and in a VM's snapshot it has no header.

use std::fmt;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use weir_l7::Host;

use super::types::WildcardPattern;

// "Stand-in" is an older name for a fake IP, which the stored format keeps.
const HEADER: &str = "weir stand-ins 2";
const V1_HEADER: &str = "weir stand-ins 1";
const V1_FIRST_ALLOWED: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const V1_DENIED_RANGE: RangeInclusive<u32> =
    Ipv4Addr::new(198, 19, 0, 1).to_bits()..=Ipv4Addr::new(198, 19, 255, 254).to_bits();
/// The header is line 1, so the entries start at this line.
const FIRST_ENTRY_LINE: u32 = 2;

/// One fact about the table, or one change to it.
pub(super) enum JournalLine {
    /// These addresses may have been handed out.
    Used(RangeInclusive<u32>),
    /// The address is assigned to an allowed name.
    Name {
        address: Ipv4Addr,
        name: Host,
        pattern: WildcardPattern,
    },
    /// The name that had this address was evicted.
    Free(Ipv4Addr),
}

/// The reason why a saved table cannot be loaded. The messages are written to follow the name of
/// the file.
#[derive(Debug, thiserror::Error)]
pub(super) enum FormatError {
    #[error("its format is unknown")]
    UnknownVersion,
    #[error("line {0} is damaged")]
    DamagedLine(u32),
}

impl fmt::Display for JournalLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Used(range) => write!(
                f,
                "used {} {}",
                Ipv4Addr::from(*range.start()),
                Ipv4Addr::from(*range.end())
            ),
            Self::Name {
                address,
                name,
                pattern: None,
            } => write!(f, "name {address} {name}"),
            Self::Name {
                address,
                name,
                pattern: Some(pattern),
            } => write!(f, "name {address} {name} {pattern}"),
            Self::Free(address) => write!(f, "free {address}"),
        }
    }
}

impl JournalLine {
    fn parse(text: &str) -> Option<Self> {
        let words: Vec<_> = text.split(' ').collect();
        // In every form, the second word is an address.
        let address: Ipv4Addr = words.get(1)?.parse().ok()?;
        match words[..] {
            ["used", _, last] => {
                let last: Ipv4Addr = last.parse().ok()?;
                if last < address {
                    return None;
                }
                Some(Self::Used(address.to_bits()..=last.to_bits()))
            }
            ["name", _, name] => Self::parse_name(address, name, None),
            ["name", _, name, pattern] => Self::parse_name(address, name, Some(pattern.into())),
            ["free", _] => Some(Self::Free(address)),
            _ => None,
        }
    }

    fn parse_name(address: Ipv4Addr, name: &str, pattern: WildcardPattern) -> Option<Self> {
        Some(Self::Name {
            address,
            name: Host::parse(name).ok()?,
            pattern,
        })
    }
}

/// Returns the header, and then the text of each of `lines`, without line breaks.
pub(super) fn encode(lines: &[JournalLine]) -> impl Iterator<Item = String> {
    std::iter::once(HEADER.to_owned()).chain(lines.iter().map(JournalLine::to_string))
}

/// Parses either version, and passes each line to `apply`, which returns whether the line is
/// consistent.
pub(super) fn parse<'a>(
    lines: impl Iterator<Item = &'a str>,
    mut apply: impl FnMut(JournalLine) -> bool,
) -> Result<(), FormatError> {
    let mut lines = lines.peekable();
    if lines.peek().is_none() {
        return Ok(());
    }

    // A name has no space in it, so a first line that has one is a header.
    let is_version_1 = match lines.next_if(|first| first.contains(' ')) {
        Some(HEADER) => false,
        Some(V1_HEADER) | None => true,
        Some(_) => return Err(FormatError::UnknownVersion),
    };
    if is_version_1 {
        apply(JournalLine::Used(V1_DENIED_RANGE));
    }

    for (index, text) in (0..).zip(lines) {
        let line = if is_version_1 {
            JournalLine::parse_name(Ipv4Addr::from_bits(V1_FIRST_ALLOWED + index), text, None)
        } else {
            JournalLine::parse(text)
        };
        if !line.is_some_and(&mut apply) {
            return Err(FormatError::DamagedLine(FIRST_ENTRY_LINE + index));
        }
    }
    Ok(())
}
