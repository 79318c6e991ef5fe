//! Where a tool's result goes: to the model, or to a file. Its size decides, and the model has no say, because a
//! model that can choose saves everything, reads nothing back, and asks again.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weir_backend::Sandbox;
use weir_limits::Limits;
use weir_limits::delegate::{FILE_BYTES, FILE_ROWS, INLINE_BYTES, INLINE_ROWS, INLINE_TOKENS};

use crate::agent::receipt::Receipt;
use crate::json_rows::JsonRows;
use crate::text::{estimate_tokens, excerpt, prefix, sanitize_name, truncate_with_note};

/// Under the home, since `/tmp` does not outlive a cold start, and the ledger would go on naming its files.
pub(crate) const RESULTS_DIR: &str = "/home/user/weir_results";

/// One delegation's account of what it has returned inline.
#[derive(Default)]
pub(crate) struct ResultRouter {
    inline_tokens: AtomicUsize,
}

pub(crate) enum RoutedResult {
    Inline(String),
    Saved(Receipt),
}

impl ResultRouter {
    pub(crate) async fn route(&self, tool: &str, text: String, sandbox: &dyn Sandbox, limits: &Limits) -> RoutedResult {
        let rows = JsonRows::find(&text, limits.size(FILE_ROWS));
        let small = limits.check(INLINE_ROWS, rows.as_ref().map_or(0, |rows| rows.count)).is_ok()
            && limits.check(INLINE_BYTES, text.len()).is_ok();
        if small && self.try_count_inline(&text, limits) {
            return RoutedResult::Inline(text);
        }
        let extension = if rows.is_some() { "json" } else { "txt" };
        let path = format!("{RESULTS_DIR}/{}-{:08x}.{extension}", prefix(&sanitize_name(tool), 64), fastrand::u32(..));
        let shortened = truncate_for_file(&text, rows.as_ref(), limits);
        let kept = shortened.as_ref().map_or(text.as_str(), |(kept, _)| kept);
        if let Err(error) = sandbox.write_file(&path, kept.as_bytes()).await {
            let (start, cause) = (inline_prefix(&text, rows, limits), excerpt(&error.to_string(), limits));
            self.count_inline(&start);
            return RoutedResult::Inline(format!(
                "[This result could not be saved ({cause}), so it is cut to fit.]\n{start}"
            ));
        }
        let mut receipt = Receipt::new(&path, kept, limits);
        receipt.incomplete = shortened.map(|(_, why)| why);
        RoutedResult::Saved(receipt)
    }

    /// Counts text that goes to the model whatever has been spent: without its code's output, it would be blind.
    pub(crate) fn count_inline(&self, text: &str) {
        self.inline_tokens.fetch_add(estimate_tokens(text.len()), Relaxed);
    }

    /// Counts `text` whether it fits or not, so that once the budget is passed, all the rest goes to files.
    fn try_count_inline(&self, text: &str, limits: &Limits) -> bool {
        let cost = estimate_tokens(text.len());
        limits.get(INLINE_TOKENS) == 0
            || limits.check(INLINE_TOKENS, self.inline_tokens.fetch_add(cost, Relaxed) + cost).is_ok()
    }
}

/// As much as may go inline.
fn inline_prefix(text: &str, rows: Option<JsonRows<'_>>, limits: &Limits) -> String {
    let Some(mut rows) = rows else { return truncate_with_note(text, limits.size(INLINE_BYTES), 0) };
    rows.kept.truncate(limits.size(INLINE_ROWS));
    format!("{}\n[there were {} rows]", rows.to_json_within(limits.size(INLINE_BYTES)), rows.count)
}

/// What is kept of a result that is too large even for a file, and the words for that. Rows stay whole JSON.
fn truncate_for_file(text: &str, rows: Option<&JsonRows<'_>>, limits: &Limits) -> Option<(String, String)> {
    let passed = limits.check(FILE_ROWS, rows.map_or(0, |rows| rows.count));
    let passed = passed.and_then(|()| limits.check(FILE_BYTES, text.len())).err()?;
    let (kept, whole) = match rows {
        Some(rows) => (rows.to_json_within(limits.size(FILE_BYTES)), format!("{} rows", rows.count)),
        None => (prefix(text, limits.size(FILE_BYTES)).into(), format!("{} bytes", text.len())),
    };
    Some((kept, format!("the tool returned {whole} and {passed}; ask it for less to get the rest")))
}
