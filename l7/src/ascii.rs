//! This module matches prefixes without regard to ASCII case, as methods, schemes and media types
//! require.

/// Returns the rest of `text` after `prefix`, or `None` if `text` does not start with it in any
/// letter case.
pub(crate) fn strip_prefix_ignore_case<'a>(text: &'a [u8], prefix: &str) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start
        .eq_ignore_ascii_case(prefix.as_bytes())
        .then_some(rest)
}

/// Returns whether `text` starts with `prefix` in any letter case.
pub(crate) fn starts_with_ignore_case(text: &[u8], prefix: &str) -> bool {
    strip_prefix_ignore_case(text, prefix).is_some()
}
