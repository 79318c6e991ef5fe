//! Replacing secrets in text that arrives in pieces.

use crate::secret::Echo;

/// Holds back only an end that could be the start of a secret.
#[derive(Default)]
pub(super) struct Stream {
    held: Vec<u8>,
    /// Whether a replacement is cut or padded to the length of what it replaces.
    keeps_length: bool,
}

impl Stream {
    pub(super) fn new(keeps_length: bool) -> Self {
        Self { held: Vec::new(), keeps_length }
    }

    /// The result does not depend on where the text is split. Of two matches the first wins, and then the longer.
    pub(super) fn push(&mut self, echoes: &[Echo], data: &[u8], last: bool, out: &mut Vec<u8>) {
        let mut joined = std::mem::take(&mut self.held);
        let text = if joined.is_empty() {
            data
        } else {
            joined.extend_from_slice(data);
            &joined
        };
        let forms = || echoes.iter().flat_map(|echo| echo.secret.forms().iter().map(move |form| (form, echo)));
        let unfinished = |from: usize| {
            let starts = forms().filter(|_| !last).filter_map(|(form, _)| partial(&text[from..], form.needle()));
            starts.min().map_or(text.len(), |start| from + start)
        };
        let mut found: Vec<_> = forms().filter_map(|(form, echo)| Some((form.find(text)?, form, echo))).collect();
        let (mut done, mut held) = (0, unfinished(0));
        while let Some(&(at, form, echo)) =
            found.iter().filter(|(at, ..)| *at < held).min_by_key(|(at, form, _)| (*at, !form.needle().len()))
        {
            out.extend_from_slice(&text[done..at]);
            let end = out.len() + form.needle().len();
            out.extend_from_slice(echo.shown_as.as_bytes());
            if self.keeps_length {
                out.resize(end, b'*');
            }
            done = at + form.needle().len();
            if held < done {
                held = unfinished(done);
            }
            found.retain_mut(|(at, form, _)| *at >= done || form.find(&text[done..]).map(|n| *at = done + n).is_some());
        }
        out.extend_from_slice(&text[done..held]);
        self.held = text[held..].to_vec();
    }
}

/// Where the longest end of `text` begins that is a start of `needle`, and not all of it.
fn partial(text: &[u8], needle: &[u8]) -> Option<usize> {
    let from = (text.len() + 1).saturating_sub(needle.len());
    let mut starts = memchr::memchr_iter(*needle.first()?, &text[from..]).map(|at| from + at);
    starts.find(|&at| needle.starts_with(&text[at..]))
}
