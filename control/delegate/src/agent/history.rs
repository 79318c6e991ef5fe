//! What is sent again with each call. Left alone, that grows with the square of the work.

use serde_json::Value;
use weir_limits::Limits;
use weir_limits::delegate::{EXCERPT_CHARS, HISTORY_TOKENS};

use crate::model::Exchange;
use crate::text::{BYTES_PER_TOKEN, UntrustedBlock, ellipsize};

/// A view of the history that fits the budget. The history itself is never changed.
pub(crate) struct TrimmedHistory<'a> {
    /// Stands for the exchanges that were shed, so that the model does not fetch them again.
    pub(crate) digest: Option<String>,
    pub(crate) kept: &'a [Exchange],
}

/// The digest has a quarter of the budget. When the rest is full, it is emptied to half at once, so the start of the
/// request stays the same for several calls and a provider's cache goes on working. The newest exchange always stays
/// whole, since the model has yet to read it.
pub(crate) fn trim<'a>(history: &'a [Exchange], limits: &Limits) -> TrimmedHistory<'a> {
    let budget = limits.size(HISTORY_TOKENS) * BYTES_PER_TOKEN;
    let (sizes, for_digest): (Vec<_>, _) = (history.iter().map(exchange_bytes).collect(), budget / 4);
    let (mut dropped, mut kept_bytes) = (0, 0);
    for (newest, size) in sizes.iter().enumerate() {
        kept_bytes += size;
        let room = if dropped == 0 { budget } else { budget - for_digest };
        if kept_bytes > room {
            while dropped < newest && kept_bytes > (budget - for_digest) / 2 {
                kept_bytes -= sizes[dropped];
                dropped += 1;
            }
        }
    }
    let title = "Your earlier calls, shortened to save room; do not make them again.";
    TrimmedHistory { digest: digest(title, &history[..dropped], for_digest, limits), kept: &history[dropped..] }
}

fn exchange_bytes(exchange: &Exchange) -> usize {
    exchange.reply.message.to_string().len() + exchange.results.iter().map(|result| result.text.len()).sum::<usize>()
}

/// A line for each call, in at most `bytes`. Lines get shorter before the oldest are reduced to a count.
pub(crate) fn digest(title: &str, exchanges: &[Exchange], bytes: usize, limits: &Limits) -> Option<String> {
    const FOR_THE_COUNT: usize = 48;
    let mut chars = limits.size(EXCERPT_CHARS);
    loop {
        let (mut fence, mut room) =
            (UntrustedBlock::default(), bytes.saturating_sub(UntrustedBlock::overhead(title) + FOR_THE_COUNT));
        match fence.push_newest(&call_summaries(exchanges, chars), &mut room, str::len) {
            0 => return fence.render(title),
            _ if chars > 32 => chars = chars * 3 / 4,
            more => return fence.render(&format!("{title} The first {more} are left out.")),
        }
    }
}

fn call_summaries(exchanges: &[Exchange], chars: usize) -> Vec<String> {
    let calls = exchanges.iter().flat_map(|exchange| {
        exchange.reply.calls.iter().enumerate().map(|(index, call)| (call, exchange.results.get(index)))
    });
    let lines = calls.map(|(call, result)| {
        let arguments = call.arguments.clone().map(Value::Object).unwrap_or_default().to_string();
        let outcome = match result {
            None => "no result".into(),
            Some(result) => match saved_to(&result.text) {
                Some(path) => format!("saved to {path}"),
                None => format!("{}{}", if result.failed { "failed: " } else { "" }, ellipsize(&result.text, chars)),
            },
        };
        format!("{} {} -> {outcome}", ellipsize(&call.name, 64), ellipsize(&arguments, chars))
    });
    lines.collect()
}

/// The path in a receipt, which is no use cut short.
fn saved_to(text: &str) -> Option<&str> {
    let (path, _) = text.strip_prefix(r#"{"status":"too_large_to_return","saved_to":""#)?.split_once('"')?;
    (path.len() < 128).then_some(path)
}
