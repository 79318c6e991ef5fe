//! This module keeps a sub-agent from repeating a tool call that cannot turn out differently: one
//! that failed permanently, or that found nothing.
//!
//! It is a negative cache only. A result that has data is always fetched again, and no entry
//! outlives its delegation. A doubtful case is not cached, because a model that repeats a call is
//! usually right to do so.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use weir_limits::Limits;
use weir_limits::delegate::SETTLED_REPEATS;

use crate::error::ServerError;
use crate::json_rows::JsonRows;
use crate::tool::{Arguments, Output};

/// The JSON-RPC codes for invalid parameters, an unknown method and an invalid request.
const PERMANENT_RPC_CODES: RangeInclusive<i32> = -32602..=-32600;
/// The HTTP statuses that blame the request itself.
const PERMANENT_HTTP_STATUSES: [u16; 7] = [400, 403, 405, 410, 413, 414, 422];
/// An error whose text contains one of these is taken to be transient.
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

/// The reason why repeating a call would give the same result.
#[derive(Clone, Copy)]
pub(super) enum RepeatReason {
    PermanentError,
    EmptyResult,
}

/// One delegation's calls that are not worth repeating.
#[derive(Default)]
pub(super) struct CallCache {
    entries: HashMap<String, CachedCall>,
    /// The number of calls in a row that were answered from the cache.
    consecutive_hits: usize,
}

struct CachedCall {
    reason: RepeatReason,
    output: Output,
}

impl CallCache {
    /// Returns the cache key of a call. The order of the arguments does not matter.
    pub(super) fn key(tool: &str, arguments: &Arguments) -> String {
        let mut canonical = Value::Object(arguments.clone());
        canonical.sort_all_objects();
        format!("{tool} {canonical}")
    }

    /// Returns a cached call's output, preceded by a note that says why it was not run again. After
    /// too many hits in a row, the note tells the model to stop.
    pub(super) fn get(&mut self, key: &str, limits: &Limits) -> Option<Output> {
        let Some(cached) = self.entries.get(key) else {
            self.reset_hits();
            return None;
        };
        self.consecutive_hits += 1;

        let reason = match cached.reason {
            RepeatReason::PermanentError => "it was refused for a reason that will not change",
            RepeatReason::EmptyResult => "it found nothing",
        };
        let advice = if limits
            .check(SETTLED_REPEATS, self.consecutive_hits + 1)
            .is_ok()
        {
            "Change the arguments or try another way."
        } else {
            "You are repeating yourself. \
             Stop calling tools, and report what you have and what blocked you."
        };
        let text = format!(
            "[This exact call was already made, and {reason}, \
             so it was not run again. {advice}]\n{}",
            cached.output.text
        );
        Some(Output {
            text,
            failed: cached.output.failed,
        })
    }

    /// Records that the model has done something other than repeat a cached call.
    pub(super) fn reset_hits(&mut self) {
        self.consecutive_hits = 0;
    }

    pub(super) fn insert(&mut self, key: String, reason: RepeatReason, output: &Output) {
        self.entries.insert(
            key,
            CachedCall {
                reason,
                output: output.clone(),
            },
        );
    }
}

/// Returns why the same call would give the same result again, or `None` if it might not. An
/// error's text is consulted only if it has no code or status.
pub(super) fn repeat_reason(result: &Result<Output, ServerError>) -> Option<RepeatReason> {
    let is_permanent_error = match result {
        Err(ServerError::Rpc { code, .. }) => PERMANENT_RPC_CODES.contains(code),
        Err(ServerError::Status(status)) => PERMANENT_HTTP_STATUSES.contains(status),
        Err(_) => false,
        Ok(output) if output.failed || is_error_object(&output.text) => {
            !looks_transient(&output.text)
        }
        Ok(output) if is_empty_result(&output.text) => return Some(RepeatReason::EmptyResult),
        Ok(_) => false,
    };
    if is_permanent_error {
        Some(RepeatReason::PermanentError)
    } else {
        None
    }
}

/// Returns whether `text` is `{"error": ...}` with no rows. Some servers report errors that way,
/// without flagging the result as failed.
fn is_error_object(text: &str) -> bool {
    #[derive(Deserialize)]
    struct ErrorBody<'a> {
        #[serde(borrow)]
        error: &'a RawValue,
    }

    if !text.trim_start().starts_with('{') {
        return false;
    }
    let Ok(body) = serde_json::from_str::<ErrorBody<'_>>(text) else {
        return false;
    };
    let error = body.error.get();
    let is_string_or_object = error.starts_with(['"', '{']);
    is_string_or_object
        && !matches!(error, "\"\"" | "{}")
        && JsonRows::count_in(text).unwrap_or(0) == 0
}

fn is_empty_result(text: &str) -> bool {
    text.trim().is_empty() || JsonRows::count_in(text) == Some(0)
}

/// Returns whether an error's text has a marker or an HTTP status that suggests a transient
/// failure. A false match costs only a second call.
fn looks_transient(text: &str) -> bool {
    let text = text.to_lowercase().replace(['_', '-'], " ");
    let mut numbers = text.split(|c: char| !c.is_ascii_digit());
    TRANSIENT_MARKERS.iter().any(|marker| text.contains(marker))
        || numbers.any(|number| matches!(number.parse(), Ok(408 | 429 | 500..600_u16)))
}
