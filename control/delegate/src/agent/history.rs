//! This module trims the history that is sent with each call to the model. Without trimming, the
//! tokens sent grow with the square of the number of calls.
//!
//! An *exchange* is one reply of the model with the results of its tool calls. The oldest exchanges
//! are replaced by a *digest*, which has one short line for each tool call.

use serde_json::Value;
use weir_limits::Limits;
use weir_limits::delegate::{EXCERPT_CHARS, HISTORY_TOKENS};

use super::receipt;
use crate::model::{Exchange, ToolCall};
use crate::text::{BYTES_PER_TOKEN, ellipsize};
use crate::tool::Output;
use crate::untrusted::UntrustedBlock;

const DIGEST_TITLE: &str = "Your earlier calls, shortened to save room; do not make them again.";
/// This much of a digest is reserved for the sentence that counts the calls that were left out.
const OMISSION_NOTE_BYTES: usize = 48;
/// Once the excerpts in a digest are this short, old lines are dropped instead of being shortened
/// further.
const MIN_EXCERPT_CHARS: usize = 32;
const MAX_TOOL_NAME_CHARS: usize = 64;

/// A view of the history that fits in `delegate.history_tokens`. The history itself is never
/// changed.
pub(super) struct TrimmedHistory<'a> {
    /// A summary of the dropped exchanges, which keeps the model from repeating their calls.
    pub(super) digest: Option<String>,
    /// The newest exchanges, which are sent whole.
    pub(super) kept: &'a [Exchange],
}

/// Trims the history to its budget, of which the digest gets a quarter.
///
/// Whenever the kept exchanges overflow their share, they are cut to half of it at once. The start
/// of the request then stays the same for several calls, so the provider's prompt cache keeps
/// working. The newest exchange is always kept, because the model has not read it yet.
pub(super) fn trim<'a>(history: &'a [Exchange], limits: &Limits) -> TrimmedHistory<'a> {
    let total_budget = limits.size(HISTORY_TOKENS) * BYTES_PER_TOKEN;
    let digest_budget = total_budget / 4;
    let exchange_budget = total_budget - digest_budget;
    let sizes: Vec<_> = history.iter().map(exchange_bytes).collect();

    // This replays the history's growth, so that every call arrives at the same cut points as the
    // calls before it.
    let mut dropped = 0;
    let mut kept_bytes = 0;
    for (newest, size) in sizes.iter().enumerate() {
        kept_bytes += size;
        let budget = if dropped == 0 {
            total_budget
        } else {
            exchange_budget
        };
        if kept_bytes > budget {
            while dropped < newest && kept_bytes > exchange_budget / 2 {
                kept_bytes -= sizes[dropped];
                dropped += 1;
            }
        }
    }
    TrimmedHistory {
        digest: digest(DIGEST_TITLE, &history[..dropped], digest_budget, limits),
        kept: &history[dropped..],
    }
}

/// Summarises each tool call in one line, in at most `max_bytes`. Returns `None` if no line is
/// shown.
///
/// If the lines do not fit, they are first shortened. Only then are the oldest replaced by a count.
pub(super) fn digest(
    title: &str,
    exchanges: &[Exchange],
    max_bytes: usize,
    limits: &Limits,
) -> Option<String> {
    let mut excerpt_chars = limits.size(EXCERPT_CHARS);
    loop {
        let mut block = UntrustedBlock::default();
        let mut remaining =
            max_bytes.saturating_sub(UntrustedBlock::overhead(title) + OMISSION_NOTE_BYTES);
        let left_out = block.push_newest(
            &call_summaries(exchanges, excerpt_chars),
            &mut remaining,
            str::len,
        );
        if left_out == 0 {
            return block.render(title);
        }
        if excerpt_chars <= MIN_EXCERPT_CHARS {
            return block.render(&format!("{title} The first {left_out} are left out."));
        }
        excerpt_chars = excerpt_chars * 3 / 4;
    }
}

fn exchange_bytes(exchange: &Exchange) -> usize {
    let result_bytes: usize = exchange
        .results
        .iter()
        .map(|result| result.text.len())
        .sum();
    exchange.reply.message.to_string().len() + result_bytes
}

fn call_summaries(exchanges: &[Exchange], excerpt_chars: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for exchange in exchanges {
        for (index, call) in exchange.reply.calls.iter().enumerate() {
            lines.push(summarize_call(
                call,
                exchange.results.get(index),
                excerpt_chars,
            ));
        }
    }
    lines
}

/// Returns `NAME ARGUMENTS -> RESULT`. A call has no result if the delegation stopped while it was
/// running.
fn summarize_call(call: &ToolCall, result: Option<&Output>, excerpt_chars: usize) -> String {
    let name = ellipsize(&call.name, MAX_TOOL_NAME_CHARS);
    let arguments = call.arguments.clone().map_or(Value::Null, Value::Object);
    let arguments = ellipsize(&arguments.to_string(), excerpt_chars);
    let Some(result) = result else {
        return format!("{name} {arguments} -> no result");
    };

    // A saved file's path is useless if it is cut short, so it is given whole.
    if let Some(path) = receipt::saved_path(&result.text) {
        return format!("{name} {arguments} -> saved to {path}");
    }
    let status = if result.failed { "failed: " } else { "" };
    format!(
        "{name} {arguments} -> {status}{}",
        ellipsize(&result.text, excerpt_chars)
    )
}
