//! `openshell/regex`: each match of `sk-[A-Za-z0-9_-]{16,}` becomes `[REDACTED]`.

use memchr::memmem;
use weir_audit::{Finding, Severity};

use super::REDACTED;
use crate::error::StageError;
use crate::remote::result::Answer;

pub(super) const CAPACITY: u64 = 256 * 1024;
const PREFIX: &[u8] = b"sk-";
const SHORTEST: usize = 16;

pub(super) fn inspect(bytes: &[u8]) -> Result<Answer, StageError> {
    str::from_utf8(bytes).map_err(|_| StageError::NotUtf8)?;
    let (mut redacted, mut copied, mut count) = (Vec::new(), 0, 0);
    for start in memmem::find_iter(bytes, PREFIX) {
        if start < copied {
            continue;
        }
        let rest = bytes[start + PREFIX.len()..].iter();
        let length = rest.take_while(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')).count();
        if length >= SHORTEST {
            redacted.reserve_exact(bytes.len() - copied);
            redacted.extend_from_slice(&bytes[copied..start]);
            redacted.extend_from_slice(REDACTED);
            (copied, count) = (start + PREFIX.len() + length, count + 1);
        }
    }
    if count == 0 {
        return Ok(Answer::default());
    }
    redacted.extend_from_slice(&bytes[copied..]);
    let found = Finding {
        confidence: Some(Severity::Medium),
        detail: Some(("regex_matches_replaced", count.into())),
        ..Finding::new("regex.openai".into(), "openai regex match", count, Severity::Medium)
    };
    Ok(Answer { replacement: Some(redacted), findings: vec![found], ..Answer::default() })
}

#[cfg(test)]
mod tests {
    use regex_automata::meta::Regex;

    use super::*;

    #[test]
    fn the_scanner_agrees_with_the_regular_expression() {
        let (regex, mut random) = (Regex::new("sk-[A-Za-z0-9_-]{16,}").unwrap(), fastrand::Rng::with_seed(1));
        let pieces = ["sk-", "sk-", "s", "k", "-", "_", "Az09", "abcdefgh", "abcdefgh", " ", "é"];
        for _ in 0..2000 {
            let text: String = (0..random.usize(..24)).map(|_| random.choice(pieces).unwrap()).collect();
            let kept: Vec<_> = regex.split(&text).map(|span| &text[span.range()]).collect();
            let answer = inspect(text.as_bytes()).unwrap();
            assert_eq!(answer.replacement, (kept.len() > 1).then(|| kept.join("[REDACTED]").into_bytes()), "{text}");
            assert_eq!(answer.findings.iter().map(|found| found.count as usize).sum::<usize>(), kept.len() - 1);
        }
    }
}
