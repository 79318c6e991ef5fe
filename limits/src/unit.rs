//! The units of the limits' values, and the parsing and formatting of values such as `64KiB` and
//! `30s`.

use std::fmt;

// Sizes are counted in bytes.
pub(crate) const KIB: u64 = 1024;
pub(crate) const MIB: u64 = 1024 * KIB;
pub(crate) const GIB: u64 = 1024 * MIB;

// Times are counted in milliseconds.
pub(crate) const SECOND: u64 = 1000;
pub(crate) const MINUTE: u64 = 60 * SECOND;
pub(crate) const HOUR: u64 = 60 * MINUTE;

/// The unit in which a limit's value is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A size, written as `512`, `64KiB` or `1MiB`.
    Bytes,
    /// A number of items, written without a suffix.
    Count,
    /// A duration, written as `500ms`, `30s`, `2m` or `1h`.
    Milliseconds,
}

/// A value with its unit. It is displayed with the largest suffix that is exact, in a form that
/// [`Unit::parse`] accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantity {
    /// The value in bytes, items or milliseconds.
    pub value: u64,
    /// The unit of `value`.
    pub unit: Unit,
}

impl Unit {
    /// Returns the unit's name in the output of `weir limits --json`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Count => "count",
            Self::Milliseconds => "milliseconds",
        }
    }

    /// Parses a number with an optional suffix, or returns `None` if it is invalid or overflows.
    ///
    /// A time other than 0 needs a suffix, and `MB` is rejected, because both would be ambiguous.
    pub fn parse(self, text: &str) -> Option<u64> {
        let text = text.trim();
        let digits_end = text
            .find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len());
        let (number, suffix) = text.split_at(digits_end);
        let scale = match (self, suffix.trim_start().to_ascii_lowercase().as_str()) {
            (Self::Bytes | Self::Count, "") => 1,
            (Self::Milliseconds, "") if number == "0" => 0,
            (Self::Milliseconds, "min") => MINUTE,
            (Self::Milliseconds, "d") => 24 * HOUR,
            (_, suffix) => {
                self.scales()
                    .iter()
                    .find(|(name, _)| name.eq_ignore_ascii_case(suffix))?
                    .1
            }
        };
        number.parse::<u64>().ok()?.checked_mul(scale)
    }

    /// Describes the accepted syntax, for an error message.
    pub(crate) fn example(self) -> &'static str {
        match self {
            Self::Bytes => "a whole number of bytes, KiB, MiB or GiB, such as 64KiB",
            Self::Count => "a whole number",
            Self::Milliseconds => "a whole number of ms, s, m, h or d, such as 30s",
        }
    }

    /// Returns the suffixes that are used for display, each with its multiplier, largest first.
    fn scales(self) -> &'static [(&'static str, u64)] {
        match self {
            Self::Bytes => &[("GiB", GIB), ("MiB", MIB), ("KiB", KIB), ("B", 1)],
            Self::Count => &[],
            Self::Milliseconds => &[("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", 1)],
        }
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = self
            .unit
            .scales()
            .iter()
            .find(|(_, scale)| self.value >= *scale && self.value.is_multiple_of(*scale));
        match exact {
            Some((name, scale)) => f.pad(&format!("{}{name}", self.value / scale)),
            None => f.pad(&self.value.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_parse_as_people_write_them() {
        for (unit, text, value) in [
            (Unit::Bytes, "512", Some(512)),
            (Unit::Bytes, " 1 mib ", Some(MIB)),
            (Unit::Bytes, "1MB", None),
            (Unit::Bytes, "1.5MiB", None),
            (Unit::Bytes, "99999999999999999GiB", None),
            (Unit::Count, "256", Some(256)),
            (Unit::Count, "-1", None),
            (Unit::Count, "2s", None),
            (Unit::Milliseconds, "2min", Some(120_000)),
            (Unit::Milliseconds, "500ms", Some(500)),
            (Unit::Milliseconds, "30d", Some(720 * HOUR)),
            (Unit::Milliseconds, "0", Some(0)),
            (Unit::Milliseconds, "30", None),
        ] {
            assert_eq!(unit.parse(text), value, "{text}");
        }
    }
}
