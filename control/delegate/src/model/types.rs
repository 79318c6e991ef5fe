//! This module defines prompts and replies in a form that does not depend on the model's wire
//! format.

use serde_json::Value;

use crate::tool::{Arguments, Output, ToolSpec};

/// One request to the model.
///
/// The fields are in the order in which they are sent. What changes most often comes last, so that
/// it does not invalidate the provider's cached prefix.
pub(crate) struct Prompt<'a> {
    pub(crate) tools: &'a [ToolSpec],
    pub(crate) system: &'a str,
    /// The first user message.
    pub(crate) task: &'a str,
    pub(crate) exchanges: &'a [Exchange],
    /// A final message about the remaining budget. It is not kept in the history.
    pub(crate) note: Option<&'a str>,
}

/// One reply from the model.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ModelReply {
    /// The reply in the API's own form. Later requests must send it back unchanged, because it may
    /// hold signed reasoning.
    pub(crate) message: Value,
    pub(crate) text: String,
    pub(crate) calls: Vec<ToolCall>,
    /// Whether the model stopped because it reached `model.reply_tokens`.
    pub(crate) truncated: bool,
    /// The number of tokens in the request and the reply together.
    pub(crate) tokens: usize,
}

/// One tool call in a reply.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ToolCall {
    /// The id by which the call's result refers to it.
    pub(crate) id: String,
    pub(crate) name: String,
    /// The arguments, or `None` if the model sent something other than a JSON object.
    pub(crate) arguments: Option<Arguments>,
}

/// A reply that made tool calls, together with their results.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Exchange {
    pub(crate) reply: ModelReply,
    /// The results, in the order of the calls.
    pub(crate) results: Vec<Output>,
}

impl Exchange {
    /// Pairs each call with its result.
    pub(super) fn calls_with_results(&self) -> impl Iterator<Item = (&ToolCall, &Output)> {
        self.reply.calls.iter().zip(&self.results)
    }
}

/// Adds up the token counts under `keys` in a response's `usage` object. A missing key counts as
/// zero.
pub(super) fn sum_usage(usage: &Value, keys: &[&str]) -> usize {
    let counts = keys.iter().filter_map(|key| usage[key].as_u64());
    counts
        .fold(0, u64::saturating_add)
        .try_into()
        .unwrap_or(usize::MAX)
}
