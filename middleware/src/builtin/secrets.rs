//! `weir/secrets`: finds keys and tokens, in compressed bodies too, and redacts them or denies.

use std::ops::Range;

use serde_json::{Map, Value};
use weir_audit::{Finding, Severity};
use weir_l7::http::Fields;
use weir_limits::middleware::{DECODED_BYTES, PAYLOAD_BYTES, SECRET_PATTERN_BYTES, SECRET_PATTERNS};
use weir_limits::{Limit, Limits, Settings};

use super::REDACTED;
use super::coding::Coding;
use super::patterns::{Pattern, formats_in};
use crate::error::{PayloadKind, StageError};
use crate::remote::result::{Answer, Ruling};

/// How many times slower than the known formats a policy's own pattern is taken to be.
const OWN_PATTERN_COST: usize = 8;

pub(crate) struct Secrets {
    denies: bool,
    own: Vec<Pattern>,
}

/// How one payload is to be read, and what that takes.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    coding: Option<Coding>,
    /// What its replacement would be.
    replacement: PayloadKind,
    pub(super) work_bytes: usize,
    pub(super) scratch_bytes: usize,
}

/// Which bytes are secret, a bit for each, however many matches there are.
struct Marks(Vec<u64>);

impl Secrets {
    pub(super) fn new(config: &Map<String, Value>, settings: &Settings) -> Result<Self, String> {
        let mut secrets = Self { denies: false, own: Vec::new() };
        for (key, value) in config {
            match (key.as_str(), value) {
                ("mode", Value::String(mode)) if mode == "redact" || mode == "deny" => secrets.denies = mode == "deny",
                ("mode", _) => return Err("the `mode` of `weir/secrets` is `redact` or `deny`".into()),
                ("patterns", Value::Array(patterns)) => secrets.own = own_patterns(patterns, settings)?,
                ("patterns", _) => return Err("`patterns` is a list of regular expressions".into()),
                _ => return Err(format!("the config of `weir/secrets` has `mode` and `patterns`, and no {key:?}")),
            }
        }
        Ok(secrets)
    }

    /// For a body under its request's `fields`, or a text message.
    pub(super) fn plan(&self, fields: Option<&Fields>, length: usize, limits: &Limits) -> Result<Plan, StageError> {
        let coding = fields.map(Coding::of).transpose()?.flatten();
        Ok(Plan {
            coding,
            replacement: if fields.is_some() { PayloadKind::NewBody } else { PayloadKind::NewMessage },
            // The length of a compressed body says nothing of the work.
            work_bytes: if coding.is_some() { usize::MAX } else { length * (1 + OWN_PATTERN_COST * self.own.len()) },
            scratch_bytes: scratch(coding, length, limits),
        })
    }

    pub(super) fn inspect(&self, plan: Plan, bytes: &[u8], limits: &Limits) -> Result<Answer, StageError> {
        let coding = plan.coding;
        let decoded = coding.map(|coding| coding.decode(bytes, limits)).transpose()?;
        let text = decoded.as_deref().unwrap_or(bytes);

        let (marks, findings) = self.search(text);
        if findings.is_empty() {
            return Ok(Answer::default());
        }
        if self.denies {
            return Ok(Answer { ruling: Ruling::Deny(Some("secret_found".into())), findings, ..Answer::default() });
        }
        // A format that is not text, such as gRPC or tar, has lengths of its own inside.
        let is_text = !text.contains(&0) && str::from_utf8(text).is_ok();
        let length =
            marks.runs().filter(|_| is_text).fold(text.len(), |length, run| length + REDACTED.len() - run.len());
        let redacted = || if is_text { marks.redact(text, length) } else { marks.overwrite(text) };
        let replacement = match coding {
            Some(coding) => {
                limits.check(DECODED_BYTES, length).map_err(StageError::Limit)?;
                coding.encode(&redacted())?
            }
            None => {
                limits
                    .check(PAYLOAD_BYTES, length)
                    .map_err(|exceeded| StageError::TooLarge(plan.replacement, exceeded))?;
                redacted()
            }
        };
        Ok(Answer { replacement: Some(replacement), findings, ..Answer::default() })
    }

    /// Each pattern searches alone, so that a match of one can't hide a longer match of another.
    fn search(&self, text: &[u8]) -> (Marks, Vec<Finding>) {
        let (mut marks, mut findings) = (Marks(Vec::new()), Vec::new());
        for pattern in formats_in(text).iter().chain(&self.own) {
            let (mut from, mut count) = (0, 0);
            while let Some(found) = pattern.find(text, from) {
                from = found.end;
                count += u32::from(marks.add(whole_characters(text, found)));
            }
            if count > 0 {
                let kind = format!("secrets.{}", pattern.name);
                findings.push(Finding::new(kind, "A secret was found", count, Severity::High));
            }
        }
        (marks, findings)
    }
}

fn own_patterns(patterns: &[Value], settings: &Settings) -> Result<Vec<Pattern>, String> {
    let bound = |limit: Limit| format!("{} ({})", limit.id(), limit.quantity(settings.get(limit)));
    if patterns.len() as u64 > settings.get(SECRET_PATTERNS) {
        return Err(format!("there are more `patterns` than {}", bound(SECRET_PATTERNS)));
    }
    let most_bytes = usize::try_from(settings.get(SECRET_PATTERN_BYTES)).unwrap_or(usize::MAX);
    let compile = |(place, pattern): (usize, &Value)| {
        let text = pattern.as_str().ok_or_else(|| format!("pattern {place} is not a string; put it in quotes"))?;
        Pattern::new(format!("pattern_{place}"), text, most_bytes).map_err(|cause| match cause {
            Some(cause) => format!("pattern {place} cannot be used: {cause}"),
            None => format!("pattern {place} compiles to more than {}", bound(SECRET_PATTERN_BYTES)),
        })
    };
    (1..).zip(patterns).map(compile).collect()
}

/// The marks and the redacted text, and for a compressed body its two other forms.
fn scratch(coding: Option<Coding>, length: usize, limits: &Limits) -> usize {
    let decoded = limits.size(DECODED_BYTES);
    match coding {
        Some(coding) => decoded / 8 + 3 * decoded + coding.scratch(limits),
        None => length / 8 + (length * REDACTED.len()).min(limits.size(PAYLOAD_BYTES)),
    }
}

/// Patterns match bytes, and text must stay UTF-8.
fn whole_characters(text: &[u8], found: Range<usize>) -> Range<usize> {
    let continues = |byte: &&u8| **byte & 0xc0 == 0x80;
    let before = text[..=found.start].iter().rev().take(3).take_while(continues).count();
    found.start.saturating_sub(before)..found.end + text[found.end..].iter().take(3).take_while(continues).count()
}

impl Marks {
    /// False if all of it was marked already.
    fn add(&mut self, secret: Range<usize>) -> bool {
        self.0.resize(self.0.len().max(secret.end.div_ceil(64)), 0);
        let new = secret.clone().any(|place| !self.has(place));
        secret.for_each(|place| self.0[place / 64] |= 1 << (place % 64));
        new
    }

    fn has(&self, place: usize) -> bool {
        self.0.get(place / 64).is_some_and(|word| word >> (place % 64) & 1 == 1)
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let words = (end / 64..self.0.len()).filter(|word| self.0[*word] != 0);
            let start = words.flat_map(|word| end.max(word * 64)..(word + 1) * 64).find(|place| self.has(*place))?;
            end = (start..).find(|place| !self.has(*place))?;
            Some(start..end)
        })
    }

    fn overwrite(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        self.runs().for_each(|run| bytes[run].fill(b'*'));
        bytes
    }

    fn redact(&self, text: &[u8], length: usize) -> Vec<u8> {
        let (mut redacted, mut copied) = (Vec::with_capacity(length), 0);
        for run in self.runs() {
            redacted.extend_from_slice(&text[copied..run.start]);
            redacted.extend_from_slice(REDACTED);
            copied = run.end;
        }
        redacted.extend_from_slice(&text[copied..]);
        redacted
    }
}

#[cfg(test)]
mod tests;
