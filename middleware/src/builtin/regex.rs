//! The built-in `openshell/regex`, which replaces each match of `sk-[A-Za-z0-9_-]{16,}` with
//! `[REDACTED]`.
//!
//! The pattern is fixed and simple, so it is matched by hand. A test compares the result with a
//! regex engine's.

use memchr::memmem;
use weir_audit::{Finding, Severity};

use super::mask::REDACTED;
use crate::error::StageError;
use crate::verdict::StageResult;

/// The size of the largest payload that this built-in accepts.
pub(super) const MAX_PAYLOAD_BYTES: u64 = 256 * 1024;

const KEY_PREFIX: &[u8] = b"sk-";
/// The fewest bytes that follow the prefix in a key.
const MIN_KEY_BYTES: usize = 16;

/// Redacts the keys in `payload`, which must be UTF-8.
pub(super) fn inspect(payload: &[u8]) -> Result<StageResult, StageError> {
    if str::from_utf8(payload).is_err() {
        return Err(StageError::NotUtf8);
    }

    let mut redacted = Vec::new();
    let mut copied = 0;
    let mut count = 0;
    for start in memmem::find_iter(payload, KEY_PREFIX) {
        // This prefix is inside the key that was just replaced.
        if start < copied {
            continue;
        }
        let key_start = start + KEY_PREFIX.len();
        let key_length = payload[key_start..]
            .iter()
            .take_while(|byte| is_key_byte(**byte))
            .count();
        if key_length >= MIN_KEY_BYTES {
            // The replacement is shorter than any key, so only the first of these calls allocates.
            redacted.reserve_exact(payload.len() - copied);
            redacted.extend_from_slice(&payload[copied..start]);
            redacted.extend_from_slice(REDACTED);
            copied = key_start + key_length;
            count += 1;
        }
    }
    if count == 0 {
        return Ok(StageResult::default());
    }
    redacted.extend_from_slice(&payload[copied..]);

    let finding = Finding {
        confidence: Some(Severity::Medium),
        detail: Some(("regex_matches_replaced", count.into())),
        ..Finding::new(
            "regex.openai".into(),
            "openai regex match",
            count,
            Severity::Medium,
        )
    };
    Ok(StageResult {
        replacement: Some(redacted),
        findings: vec![finding],
        ..StageResult::default()
    })
}

fn is_key_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

#[cfg(test)]
mod tests {
    use regex_automata::meta::Regex;

    use super::*;

    #[test]
    fn the_scanner_agrees_with_the_regular_expression() {
        let regex = Regex::new("sk-[A-Za-z0-9_-]{16,}").unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = [
            "sk-", "sk-", "s", "k", "-", "_", "Az09", "abcdefgh", "abcdefgh", " ", "é",
        ];
        for _ in 0..2000 {
            let text: String = (0..random.usize(..24))
                .map(|_| random.choice(pieces).unwrap())
                .collect();
            let kept: Vec<_> = regex.split(&text).map(|span| &text[span.range()]).collect();
            let match_count = kept.len() - 1;
            let expected = if match_count == 0 {
                None
            } else {
                Some(kept.join("[REDACTED]").into_bytes())
            };

            let result = inspect(text.as_bytes()).unwrap();
            assert_eq!(result.replacement, expected, "{text}");
            assert_eq!(
                result
                    .findings
                    .iter()
                    .map(|finding| finding.count as usize)
                    .sum::<usize>(),
                match_count
            );
        }
    }
}
