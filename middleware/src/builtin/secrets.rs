//! The built-in `weir/secrets`. It finds keys and tokens, even in a compressed body, and redacts
//! them or denies the traffic.

use std::ops::Range;

use serde_json::{Map, Value};
use weir_audit::{Finding, Severity};
use weir_limits::middleware::{
    DECODED_BYTES, PAYLOAD_BYTES, SECRET_PATTERN_BYTES, SECRET_PATTERNS,
};
use weir_limits::{Limits, Settings};

use super::coding::ContentCoding;
use super::config_error::BuiltinConfigError;
use super::mask::{REDACTED, SecretMask};
use super::patterns::{PatternError, SecretPattern, known_patterns_for};
use crate::error::{PayloadKind, StageError};
use crate::payload::PayloadOrigin;
use crate::verdict::{StageResult, StageVerdict};

/// The assumed cost of searching for one custom pattern, as a multiple of the cost of all the known
/// formats.
const CUSTOM_PATTERN_COST: usize = 8;
/// The most continuation bytes that a UTF-8 character has.
const MAX_CONTINUATION_BYTES: usize = 3;
/// The mask has one bit for each byte of the payload.
const PAYLOAD_BYTES_PER_MASK_BYTE: usize = 8;

/// The `weir/secrets` stage, with one policy entry's config.
pub(crate) struct SecretScanner {
    /// Whether a secret denies the traffic, instead of being redacted.
    denies: bool,
    custom_patterns: Vec<SecretPattern>,
}

/// The way in which one payload is to be scanned, and the resources that this takes.
#[derive(Clone, Copy)]
pub(super) struct ScanPlan {
    coding: Option<ContentCoding>,
    /// The name for the redacted payload, in case it is too large.
    replacement_kind: PayloadKind,
    /// An estimate of the work, in bytes to search. It decides whether the scan needs a worker
    /// thread.
    pub(super) work_bytes: usize,
    /// The most memory that the scan allocates.
    pub(super) scratch_bytes: usize,
}

impl SecretScanner {
    /// Validates an entry's `config`, and compiles its `patterns`.
    pub(super) fn new(
        config: &Map<String, Value>,
        settings: &Settings,
    ) -> Result<Self, BuiltinConfigError> {
        let mut scanner = Self {
            denies: false,
            custom_patterns: Vec::new(),
        };
        for (key, value) in config {
            match (key.as_str(), value) {
                ("mode", Value::String(mode)) if mode == "redact" || mode == "deny" => {
                    scanner.denies = mode == "deny"
                }
                ("mode", _) => return Err(BuiltinConfigError::InvalidMode),
                ("patterns", Value::Array(patterns)) => {
                    scanner.custom_patterns = compile_patterns(patterns, settings)?
                }
                ("patterns", _) => return Err(BuiltinConfigError::PatternsNotAList),
                _ => return Err(BuiltinConfigError::UnknownKey(key.clone())),
            }
        }
        Ok(scanner)
    }

    /// Plans the scan of a payload of `length` bytes.
    pub(super) fn plan(
        &self,
        origin: PayloadOrigin<'_>,
        length: usize,
        limits: &Limits,
    ) -> Result<ScanPlan, StageError> {
        let (coding, replacement_kind) = match origin {
            PayloadOrigin::RequestBody(fields) => {
                (ContentCoding::from_headers(fields)?, PayloadKind::NewBody)
            }
            PayloadOrigin::WebSocketMessage => (None, PayloadKind::NewMessage),
        };
        let work_bytes = match coding {
            // The length of a compressed body says nothing about the work.
            Some(_) => usize::MAX,
            None => length * (1 + CUSTOM_PATTERN_COST * self.custom_patterns.len()),
        };
        Ok(ScanPlan {
            coding,
            replacement_kind,
            work_bytes,
            scratch_bytes: scratch_bytes(coding, length, limits),
        })
    }

    /// Scans `payload` as planned. This may take long, so it may be called on a worker thread.
    pub(super) fn inspect(
        &self,
        plan: ScanPlan,
        payload: &[u8],
        limits: &Limits,
    ) -> Result<StageResult, StageError> {
        let content = match plan.coding {
            Some(coding) => &coding.decode(payload, limits)?,
            None => payload,
        };

        let (mask, findings) = self.search(content);
        if findings.is_empty() {
            return Ok(StageResult::default());
        }
        if self.denies {
            let verdict = StageVerdict::Deny {
                reason_code: Some("secret_found".into()),
            };
            return Ok(StageResult {
                verdict,
                findings,
                ..StageResult::default()
            });
        }
        let replacement = redact(content, &mask, plan, limits)?;
        Ok(StageResult {
            replacement: Some(replacement),
            findings,
            ..StageResult::default()
        })
    }

    /// Marks every secret in `content`, and returns a finding for each pattern that marked
    /// something new.
    ///
    /// Each pattern is searched for separately, so that a match of one cannot hide a longer match
    /// of another.
    fn search(&self, content: &[u8]) -> (SecretMask, Vec<Finding>) {
        let mut mask = SecretMask::default();
        let mut findings = Vec::new();
        for pattern in known_patterns_for(content)
            .iter()
            .chain(&self.custom_patterns)
        {
            let mut from = 0;
            let mut count = 0;
            while let Some(found) = pattern.find(content, from) {
                from = found.end;
                if mask.mark(widen_to_char_boundaries(content, found)) {
                    count += 1;
                }
            }
            if count > 0 {
                let kind = format!("secrets.{}", pattern.name);
                findings.push(Finding::new(
                    kind,
                    "A secret was found",
                    count,
                    Severity::High,
                ));
            }
        }
        (mask, findings)
    }
}

/// Builds the payload to forward: `content` without its secrets, compressed again if it was
/// compressed before.
fn redact(
    content: &[u8],
    mask: &SecretMask,
    plan: ScanPlan,
    limits: &Limits,
) -> Result<Vec<u8>, StageError> {
    // A binary format such as gRPC or tar has lengths inside it, so its own length must not change.
    let is_text = !content.contains(&0) && str::from_utf8(content).is_ok();
    let length = if is_text {
        mask.redacted_length(content.len())
    } else {
        content.len()
    };
    match plan.coding {
        Some(_) => limits.check(DECODED_BYTES, length)?,
        None => limits
            .check(PAYLOAD_BYTES, length)
            .map_err(|exceeded| StageError::TooLarge(plan.replacement_kind, exceeded))?,
    }

    let redacted = if is_text {
        mask.redact(content, length)
    } else {
        mask.overwrite(content)
    };
    match plan.coding {
        Some(coding) => coding.encode(&redacted),
        None => Ok(redacted),
    }
}

fn compile_patterns(
    patterns: &[Value],
    settings: &Settings,
) -> Result<Vec<SecretPattern>, BuiltinConfigError> {
    let max_patterns = settings.get(SECRET_PATTERNS);
    if patterns.len() as u64 > max_patterns {
        return Err(BuiltinConfigError::TooManyPatterns {
            limit: SECRET_PATTERNS.quantity(max_patterns),
        });
    }

    let max_bytes = settings.get(SECRET_PATTERN_BYTES);
    let mut compiled = Vec::new();
    for (number, pattern) in (1..).zip(patterns) {
        let text = pattern
            .as_str()
            .ok_or(BuiltinConfigError::PatternNotAString { number })?;
        let name = format!("pattern_{number}");
        let pattern =
            SecretPattern::custom(name, text, usize::try_from(max_bytes).unwrap_or(usize::MAX));
        compiled.push(pattern.map_err(|error| match error {
            PatternError::Syntax(cause) => BuiltinConfigError::PatternSyntax { number, cause },
            PatternError::MatchesEmpty => BuiltinConfigError::PatternMatchesEmpty { number },
            PatternError::TooLarge => BuiltinConfigError::PatternTooLarge {
                number,
                limit: SECRET_PATTERN_BYTES.quantity(max_bytes),
            },
        })?);
    }
    Ok(compiled)
}

/// Returns an upper bound on the memory that a scan allocates: the mask, and the copies of the
/// payload.
fn scratch_bytes(coding: Option<ContentCoding>, length: usize, limits: &Limits) -> usize {
    match coding {
        // There are three copies: decoded, redacted, and encoded again.
        Some(coding) => {
            let max_decoded = limits.size(DECODED_BYTES);
            max_decoded / PAYLOAD_BYTES_PER_MASK_BYTE + 3 * max_decoded + coding.codec_bytes(limits)
        }
        // There is one copy, in which each byte might become `[REDACTED]`.
        None => {
            length / PAYLOAD_BYTES_PER_MASK_BYTE
                + (length * REDACTED.len()).min(limits.size(PAYLOAD_BYTES))
        }
    }
}

/// Widens a match to whole characters. Patterns match bytes, and text must still be UTF-8 after
/// redaction.
fn widen_to_char_boundaries(text: &[u8], found: Range<usize>) -> Range<usize> {
    // A continuation byte of UTF-8 starts with the bits 10.
    let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
    let before = text[..=found.start]
        .iter()
        .rev()
        .take(MAX_CONTINUATION_BYTES)
        .take_while(is_continuation)
        .count();
    let after = text[found.end..]
        .iter()
        .take(MAX_CONTINUATION_BYTES)
        .take_while(is_continuation)
        .count();
    found.start.saturating_sub(before)..found.end + after
}

#[cfg(test)]
mod tests;
