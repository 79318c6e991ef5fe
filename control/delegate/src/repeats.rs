//! A call that cannot come out differently is not made twice.
//!
//! This is no cache: a result with data in it is always fetched again, and nothing outlives the delegation. Whatever
//! is in doubt runs again, since a model that repeats a call is usually right to.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use weir_limits::Limits;
use weir_limits::delegate::SETTLED_REPEATS;

use crate::rows::Rows;
use crate::{Output, ServerError};

const REFUSED: &str = "it was refused for a reason that will not change";
const EMPTY: &str = "it found nothing";

/// One delegation's settled calls, by tool and arguments.
#[derive(Default)]
pub(crate) struct Repeats {
    settled: HashMap<String, (&'static str, Output)>,
    in_a_row: usize,
}

impl Repeats {
    /// What `call` returned before, with the reason why that stands.
    pub(crate) fn answer(&mut self, call: &str, limits: &Limits) -> Option<Output> {
        let Some((why, original)) = self.settled.get(call) else {
            self.moved_on();
            return None;
        };
        self.in_a_row += 1;
        let advice = match limits.check(SETTLED_REPEATS, self.in_a_row + 1) {
            Ok(()) => "Change the arguments or try another way.",
            Err(_) => "You are repeating yourself. Stop calling tools, and report what you have and what blocked you.",
        };
        let text = format!("[This exact call was already made, and {why}, so it was not run again. {advice}]");
        Some(Output { text: format!("{text}\n{}", original.text), failed: original.failed })
    }

    pub(crate) fn moved_on(&mut self) {
        self.in_a_row = 0;
    }

    pub(crate) fn settle(&mut self, call: String, why: &'static str, output: &Output) {
        self.settled.insert(call, (why, output.clone()));
    }
}

/// Why the same call would give the same outcome, if it would. Codes and statuses decide where there are any.
pub(crate) fn settled(outcome: &Result<Output, ServerError>) -> Option<&'static str> {
    match outcome {
        // An invalid request, an unknown method, invalid parameters.
        Err(ServerError::Rpc { code: -32602..=-32600, .. }) => Some(REFUSED),
        Err(ServerError::Status(400 | 403 | 405 | 410 | 413 | 414 | 422)) => Some(REFUSED),
        Err(_) => None,
        Ok(output) => match complaint(output) {
            Some(text) => (!may_pass(text)).then_some(REFUSED),
            None => is_empty(&output.text).then_some(EMPTY),
        },
    }
}

/// The text of an error, whether the server flagged it or only wrote `{"error": ...}`.
fn complaint(output: &Output) -> Option<&str> {
    #[derive(Deserialize)]
    struct Unflagged<'a> {
        #[serde(borrow)]
        error: &'a RawValue,
    }
    let said = |body: Unflagged<'_>| body.error.get().starts_with(['"', '{']) && body.error.get().len() > 2;
    let unflagged = || {
        output.text.trim_start().starts_with('{')
            && serde_json::from_str(&output.text).is_ok_and(said)
            && Rows::find(&output.text, 0).is_none_or(|rows| rows.count == 0)
    };
    (output.failed || unflagged()).then_some(&output.text)
}

fn is_empty(text: &str) -> bool {
    text.trim().is_empty() || Rows::find(text, 0).is_some_and(|rows| rows.count == 0)
}

/// A false match costs only a second call.
fn may_pass(text: &str) -> bool {
    const SIGNS: &[&str] = &[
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
    SIGNS.iter().any(|sign| text.contains(sign))
        || numbers.any(|number| matches!(number.parse(), Ok(408 | 429 | 500..600_u16)))
}
