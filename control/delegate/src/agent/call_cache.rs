//! A call that cannot come out differently is not made twice.
//!
//! This is no cache: a result with data in it is always fetched again, and nothing outlives the delegation. Whatever
//! is in doubt runs again, since a model that repeats a call is usually right to.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use weir_limits::Limits;
use weir_limits::delegate::SETTLED_REPEATS;

use crate::json_rows::JsonRows;
use crate::{Output, ServerError};

const PERMANENT_ERROR: &str = "it was refused for a reason that will not change";
const EMPTY_RESULT: &str = "it found nothing";

/// One delegation's settled calls, by tool and arguments.
#[derive(Default)]
pub(crate) struct CallCache {
    entries: HashMap<String, (&'static str, Output)>,
    consecutive_hits: usize,
}

impl CallCache {
    /// What `call` returned before, with the reason why that stands.
    pub(crate) fn get(&mut self, call: &str, limits: &Limits) -> Option<Output> {
        let Some((reason, original)) = self.entries.get(call) else {
            self.reset_hits();
            return None;
        };
        self.consecutive_hits += 1;
        let advice = match limits.check(SETTLED_REPEATS, self.consecutive_hits + 1) {
            Ok(()) => "Change the arguments or try another way.",
            Err(_) => "You are repeating yourself. Stop calling tools, and report what you have and what blocked you.",
        };
        let text = format!("[This exact call was already made, and {reason}, so it was not run again. {advice}]");
        Some(Output { text: format!("{text}\n{}", original.text), failed: original.failed })
    }

    pub(crate) fn reset_hits(&mut self) {
        self.consecutive_hits = 0;
    }

    pub(crate) fn insert(&mut self, call: String, reason: &'static str, output: &Output) {
        self.entries.insert(call, (reason, output.clone()));
    }
}

/// Why the same call would give the same outcome, if it would. Codes and statuses decide where there are any.
pub(crate) fn repeat_reason(outcome: &Result<Output, ServerError>) -> Option<&'static str> {
    match outcome {
        // An invalid request, an unknown method, invalid parameters.
        Err(ServerError::Rpc { code: -32602..=-32600, .. }) => Some(PERMANENT_ERROR),
        Err(ServerError::Status(400 | 403 | 405 | 410 | 413 | 414 | 422)) => Some(PERMANENT_ERROR),
        Err(_) => None,
        Ok(output) => match error_text(output) {
            Some(text) => (!looks_transient(text)).then_some(PERMANENT_ERROR),
            None => is_empty(&output.text).then_some(EMPTY_RESULT),
        },
    }
}

/// The text of an error, whether the server flagged it or only wrote `{"error": ...}`.
fn error_text(output: &Output) -> Option<&str> {
    #[derive(Deserialize)]
    struct Unflagged<'a> {
        #[serde(borrow)]
        error: &'a RawValue,
    }
    let is_error = |body: Unflagged<'_>| body.error.get().starts_with(['"', '{']) && body.error.get().len() > 2;
    let unflagged = || {
        output.text.trim_start().starts_with('{')
            && serde_json::from_str(&output.text).is_ok_and(is_error)
            && JsonRows::find(&output.text, 0).is_none_or(|rows| rows.count == 0)
    };
    (output.failed || unflagged()).then_some(&output.text)
}

fn is_empty(text: &str) -> bool {
    text.trim().is_empty() || JsonRows::find(text, 0).is_some_and(|rows| rows.count == 0)
}

/// A false match costs only a second call.
fn looks_transient(text: &str) -> bool {
    const TRANSIENT_MARKERS: &[&str] = &[
        "rate limit",
        "ratelimit",
        "too many",
        "throttl",
        "timeout",
        "timed out",
        "deadline",
        "unavailable",
        "connect",
        "try again",
        "retry",
        "temporar",
        "overload",
        "busy",
        "internal",
        "gateway",
        "not ready",
    ];
    let text = text.to_lowercase().replace(['_', '-'], " ");
    let mut numbers = text.split(|c: char| !c.is_ascii_digit());
    TRANSIENT_MARKERS.iter().any(|sign| text.contains(sign))
        || numbers.any(|number| matches!(number.parse(), Ok(408 | 429 | 500..600_u16)))
}
