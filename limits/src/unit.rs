//! Figures as people write and read them.

use std::fmt;

use crate::table::{HOUR, KIB, MIB, MINUTE, SECOND};

/// What a figure is measured in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Written `512`, `64KiB` or `1MiB`.
    Bytes,
    /// A plain number.
    Count,
    /// Written `500ms`, `30s`, `2m` or `1h`.
    Milliseconds,
}

/// A value with its unit. It is shown in the largest unit that is exact, in a form that reads back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantity {
    /// In bytes, items or milliseconds.
    pub value: u64,
    /// Which of those.
    pub unit: Unit,
}

impl Unit {
    /// The word for it in `weir limits --json`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Count => "count",
            Self::Milliseconds => "milliseconds",
        }
    }

    /// Reads a figure. A time needs its unit, and `MB` is refused: both could mean two things.
    pub fn parse(self, text: &str) -> Option<u64> {
        let text = text.trim();
        let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let scale = match (self, suffix.trim_start().to_ascii_lowercase().as_str()) {
            (Self::Bytes | Self::Count, "") => 1,
            (Self::Milliseconds, "") if number == "0" => 0,
            (Self::Milliseconds, "min") => MINUTE,
            (Self::Milliseconds, "d") => 24 * HOUR,
            (_, suffix) => self.scales().iter().find(|(name, _)| name.eq_ignore_ascii_case(suffix))?.1,
        };
        number.parse::<u64>().ok()?.checked_mul(scale)
    }

    pub(crate) fn example(self) -> &'static str {
        match self {
            Self::Bytes => "a whole number of bytes, KiB, MiB or GiB, such as 64KiB",
            Self::Count => "a whole number",
            Self::Milliseconds => "a whole number of ms, s, m, h or d, such as 30s",
        }
    }

    fn scales(self) -> &'static [(&'static str, u64)] {
        match self {
            Self::Bytes => &[("GiB", 1024 * MIB), ("MiB", MIB), ("KiB", KIB), ("B", 1)],
            Self::Count => &[],
            Self::Milliseconds => &[("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", 1)],
        }
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact =
            self.unit.scales().iter().find(|(_, scale)| self.value >= *scale && self.value.is_multiple_of(*scale));
        match exact {
            Some((name, scale)) => f.pad(&format!("{}{name}", self.value / scale)),
            None => f.pad(&self.value.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Limit;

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

    #[test]
    fn every_value_in_the_table_round_trips() {
        for limit in Limit::all() {
            let row = limit.row();
            for value in [row.floor, row.default, row.ceiling] {
                assert_eq!(row.kind.unit().parse(&limit.quantity(value).to_string()), Some(value), "{limit:?}");
            }
        }
    }
}
