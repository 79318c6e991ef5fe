//! Parses CPU and memory quantities in the syntax that Kubernetes uses.

const MILLICORES_PER_CPU: u64 = 1000;

/// Parses a CPU quantity such as `2` or `2000m`. Returns `None` unless it is a whole number of
/// processors.
pub(super) fn parse_whole_cpus(text: &str) -> Option<u64> {
    let millicores = match text.strip_suffix('m') {
        Some(number) => parse_scaled(number, 1)?,
        None => parse_scaled(text, MILLICORES_PER_CPU)?,
    };
    millicores
        .is_multiple_of(MILLICORES_PER_CPU)
        .then_some(millicores / MILLICORES_PER_CPU)
}

/// Parses a memory quantity such as `512Mi`, `2G` or `1GiB` into bytes.
pub(super) fn parse_bytes(text: &str) -> Option<u64> {
    let unit_start = text
        .find(|character: char| character.is_ascii_alphabetic())
        .unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let unit = unit.strip_suffix('B').unwrap_or(unit);
    let (prefix, base) = match unit.strip_suffix('i') {
        Some(prefix) => (prefix, 1024_u64),
        None => (unit, 1000),
    };
    let power = match prefix {
        "" => 0,
        "k" | "K" => 1,
        "M" => 2,
        "G" => 3,
        "T" => 4,
        _ => return None,
    };
    parse_scaled(number, base.pow(power))
}

/// Parses a decimal number and multiplies it by `scale`, rounding up.
fn parse_scaled(number: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u64.checked_pow(fraction.len().try_into().ok()?)?;
    Some(digits.checked_mul(scale)?.div_ceil(divisor))
}
