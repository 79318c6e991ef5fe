//! This module decides whether a tool's result goes to the model inline, or is saved to a file in
//! the sandbox. For a saved result, the model gets a *receipt* with the file's path and shape.
//!
//! Only size decides. The model is given no choice, because a model that can choose saves
//! everything, reads nothing back, and then asks again.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weir_backend::Sandbox;
use weir_limits::Limits;
use weir_limits::delegate::{FILE_BYTES, FILE_ROWS, INLINE_BYTES, INLINE_ROWS, INLINE_TOKENS};

use super::receipt::Receipt;
use crate::json_rows::JsonRows;
use crate::sandbox_tools::RESULTS_DIR;
use crate::text::{estimate_tokens, excerpt, prefix, sanitize_name, truncate};

/// A saved file's name starts with at most this much of its tool's name.
const MAX_FILE_STEM_BYTES: usize = 64;

/// The router of one delegation's results. It counts the tokens that have been returned inline.
#[derive(Default)]
pub(super) struct ResultRouter {
    inline_tokens: AtomicUsize,
}

/// The form in which the model gets a result.
pub(super) enum RoutedResult {
    Inline(String),
    Saved(Receipt),
}

/// The part of a result that fits in a file, when the whole does not.
struct TruncatedResult {
    text: String,
    /// A sentence for the receipt that says what was left out.
    explanation: String,
}

impl ResultRouter {
    /// Returns `text` inline if it is small and the delegation's inline budget allows. Otherwise
    /// saves it to a file, and returns a receipt.
    ///
    /// If the file cannot be written, the start of the result is returned inline.
    pub(super) async fn route(
        &self,
        tool: &str,
        text: String,
        sandbox: &dyn Sandbox,
        limits: &Limits,
    ) -> RoutedResult {
        let rows = JsonRows::find(&text, limits.size(FILE_ROWS));
        let row_count = rows.as_ref().map_or(0, |rows| rows.count);
        let is_small = limits.check(INLINE_ROWS, row_count).is_ok()
            && limits.check(INLINE_BYTES, text.len()).is_ok();
        if is_small && self.try_count_inline(&text, limits) {
            return RoutedResult::Inline(text);
        }

        let path = result_path(tool, if rows.is_some() { "json" } else { "txt" });
        let truncated = truncate_for_file(&text, rows.as_ref(), limits);
        let content = truncated
            .as_ref()
            .map_or(&text, |truncated| &truncated.text);
        if let Err(error) = sandbox.write_file(&path, content.as_bytes()).await {
            let cause = excerpt(&error.to_string(), limits);
            let start = inline_prefix(&text, rows, limits);
            self.count_inline(&start);
            return RoutedResult::Inline(format!(
                "[This result could not be saved ({cause}), so it is cut to fit.]\n{start}"
            ));
        }

        let mut receipt = Receipt::new(&path, content, limits);
        receipt.incomplete = truncated.map(|truncated| truncated.explanation);
        RoutedResult::Saved(receipt)
    }

    /// Counts text that goes to the model even when the budget is spent, such as the output of its
    /// own code, without which it could not work.
    pub(super) fn count_inline(&self, text: &str) {
        self.inline_tokens
            .fetch_add(estimate_tokens(text.len()), Relaxed);
    }

    /// Returns whether `text` fits in the inline budget, of which 0 means no limit. It is counted
    /// either way, so that once the budget is exceeded all later results go to files.
    fn try_count_inline(&self, text: &str, limits: &Limits) -> bool {
        if limits.get(INLINE_TOKENS) == 0 {
            return true;
        }
        let tokens = estimate_tokens(text.len());
        let total = self.inline_tokens.fetch_add(tokens, Relaxed) + tokens;
        limits.check(INLINE_TOKENS, total).is_ok()
    }
}

fn result_path(tool: &str, extension: &str) -> String {
    let name = sanitize_name(tool);
    format!(
        "{RESULTS_DIR}/{}-{:08x}.{extension}",
        prefix(&name, MAX_FILE_STEM_BYTES),
        fastrand::u32(..)
    )
}

/// Returns as much of the start of a result as may go inline.
fn inline_prefix(text: &str, rows: Option<JsonRows<'_>>, limits: &Limits) -> String {
    let max_bytes = limits.size(INLINE_BYTES);
    let Some(mut rows) = rows else {
        return truncate(text, max_bytes);
    };
    rows.kept.truncate(limits.size(INLINE_ROWS));
    format!(
        "{}\n[there were {} rows]",
        rows.to_json_within(max_bytes),
        rows.count
    )
}

/// Truncates a result that is too large even for a file, or returns `None` if it fits. Rows remain
/// valid JSON.
fn truncate_for_file(
    text: &str,
    rows: Option<&JsonRows<'_>>,
    limits: &Limits,
) -> Option<TruncatedResult> {
    let row_count = rows.map_or(0, |rows| rows.count);
    let Err(exceeded) = limits
        .check(FILE_ROWS, row_count)
        .and_then(|()| limits.check(FILE_BYTES, text.len()))
    else {
        return None;
    };

    let original_size = match rows {
        Some(_) => format!("{row_count} rows"),
        None => format!("{} bytes", text.len()),
    };
    let explanation = format!(
        "the tool returned {original_size} and {exceeded}; \
         ask it for less to get the rest"
    );
    let text = match rows {
        Some(rows) => rows.to_json_within(limits.size(FILE_BYTES)),
        None => prefix(text, limits.size(FILE_BYTES)).into(),
    };
    Some(TruncatedResult { text, explanation })
}
