//! Where a tool's result goes: to the model, or to a file. Its size decides, and the model has no say, because a
//! model that can choose saves everything, reads nothing back, and asks again.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weir_backend::Backend;
use weir_limits::Limits;
use weir_limits::delegate::{FILE_BYTES, FILE_ROWS, INLINE_BYTES, INLINE_ROWS, INLINE_TOKENS};

use crate::receipt::Receipt;
use crate::rows::Rows;
use crate::text::{cut, excerpt, head, plain, tokens};

/// Under the home, since `/tmp` does not outlive a cold start, and the ledger would go on naming its files.
pub(crate) const RESULTS: &str = "/home/user/weir_results";

/// One delegation's account of what it has returned inline.
#[derive(Default)]
pub(crate) struct Router {
    spent: AtomicUsize,
}

pub(crate) enum Routed {
    Inline(String),
    Saved(Receipt),
}

impl Router {
    pub(crate) async fn route(&self, tool: &str, text: String, sandbox: &dyn Backend, limits: &Limits) -> Routed {
        let rows = Rows::find(&text, limits.size(FILE_ROWS));
        let small = limits.check(INLINE_ROWS, rows.as_ref().map_or(0, |rows| rows.count)).is_ok()
            && limits.check(INLINE_BYTES, text.len()).is_ok();
        if small && self.afford(&text, limits) {
            return Routed::Inline(text);
        }
        let ending = if rows.is_some() { "json" } else { "txt" };
        let path = format!("{RESULTS}/{}-{:08x}.{ending}", head(&plain(tool), 64), fastrand::u32(..));
        let shortened = shorten(&text, rows.as_ref(), limits);
        let kept = shortened.as_ref().map_or(text.as_str(), |(kept, _)| kept);
        if let Err(error) = sandbox.write_file(&path, kept.as_bytes()).await {
            let (start, cause) = (start(&text, rows, limits), excerpt(&error.to_string(), limits));
            self.spend(&start);
            return Routed::Inline(format!(
                "[This result could not be saved ({cause}), so it is cut to fit.]\n{start}"
            ));
        }
        let mut receipt = Receipt::new(&path, kept, limits);
        receipt.incomplete = shortened.map(|(_, why)| why);
        Routed::Saved(receipt)
    }

    /// Counts text that goes to the model whatever has been spent: without its code's output, it would be blind.
    pub(crate) fn spend(&self, text: &str) {
        self.spent.fetch_add(tokens(text.len()), Relaxed);
    }

    /// Counts `text` whether it fits or not, so that once the budget is passed, all the rest goes to files.
    fn afford(&self, text: &str, limits: &Limits) -> bool {
        let cost = tokens(text.len());
        limits.get(INLINE_TOKENS) == 0
            || limits.check(INLINE_TOKENS, self.spent.fetch_add(cost, Relaxed) + cost).is_ok()
    }
}

/// As much as may go inline.
fn start(text: &str, rows: Option<Rows<'_>>, limits: &Limits) -> String {
    let Some(mut rows) = rows else { return cut(text, limits.size(INLINE_BYTES), 0) };
    rows.first.truncate(limits.size(INLINE_ROWS));
    format!("{}\n[there were {} rows]", rows.rewrite(limits.size(INLINE_BYTES)), rows.count)
}

/// What is kept of a result that is too large even for a file, and the words for that. Rows stay whole JSON.
fn shorten(text: &str, rows: Option<&Rows<'_>>, limits: &Limits) -> Option<(String, String)> {
    let passed = limits.check(FILE_ROWS, rows.map_or(0, |rows| rows.count));
    let passed = passed.and_then(|()| limits.check(FILE_BYTES, text.len())).err()?;
    let (kept, whole) = match rows {
        Some(rows) => (rows.rewrite(limits.size(FILE_BYTES)), format!("{} rows", rows.count)),
        None => (head(text, limits.size(FILE_BYTES)).into(), format!("{} bytes", text.len())),
    };
    Some((kept, format!("the tool returned {whole} and {passed}; ask it for less to get the rest")))
}
