//! These helpers compose the text of errors and warnings about a policy.

use weir_limits::Limit;

use super::mask::mask_keys;

/// A message quotes at most this much of a value from the file.
const MAX_QUOTED_BYTES: usize = 80;

/// The text of an error or a warning that has no location yet.
#[derive(PartialEq)]
pub(crate) struct Message {
    /// Says what is wrong.
    pub(crate) text: String,
    /// Says how to fix it.
    pub(crate) help: Option<String>,
}

impl Message {
    /// Creates a message without a help line.
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            help: None,
        }
    }

    /// Creates a message with a line that says how to fix the problem.
    pub(crate) fn with_help(text: impl Into<String>, help: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            help: Some(help.into()),
        }
    }
}

/// Appends the id and the `value` of an exceeded limit to the description of a `problem`.
pub(crate) fn limit_message(problem: &str, limit: Limit, value: u64) -> String {
    format!(
        "{problem}: the limit {} is {}",
        limit.id(),
        limit.quantity(value)
    )
}

/// Puts text from the file in backquotes, cut to a readable length and with API keys masked.
pub(crate) fn quote(text: &str) -> String {
    let start = mask_keys(truncate(text));
    let ellipsis = if start.len() < text.len() { "..." } else { "" };
    format!("`{start}{ellipsis}`")
}

/// Suggests the `known` word that `written` is probably a misspelling of. If none is close, it
/// lists them all.
pub(crate) fn suggest<'a>(written: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let written = truncate(written).to_ascii_lowercase();
    let distance_to = |word: &str| strsim::osa_distance(&word.to_ascii_lowercase(), &written);
    match known.clone().map(|word| (distance_to(word), word)).min() {
        // Up to a third of the letters may be wrong.
        Some((distance, word)) if distance <= word.len().div_ceil(3) => {
            format!("did you mean `{word}`?")
        }
        _ => format!(
            "expected one of {}",
            known.map(quote).collect::<Vec<_>>().join(", ")
        ),
    }
}

fn truncate(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_QUOTED_BYTES)]
}
