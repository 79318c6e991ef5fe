//! Replacing secrets in text that arrives in pieces.

use crate::secret::Echo;

/// In a binary stream, an end of up to this many bytes goes on at once, though it could start a secret.
const UNHELD_BYTES: usize = 3;

/// How a secret is replaced.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Mode {
    /// By its placeholder.
    #[default]
    Text,
    /// By its placeholder, cut or padded to the secret's length, so that lengths and offsets stay true.
    SameLength,
    /// As `SameLength`, where the client may be waiting for the last byte of a message before it sends the next, as in
    /// gRPC. One message in 256 ends in a secret's first byte, and holding that back would stall the call for good.
    BinaryStream,
}

/// Holds back only an end that could be the start of a secret.
#[derive(Default)]
pub(super) struct Stream {
    held: Vec<u8>,
    /// How many bytes at the start of `held` have gone on already.
    sent: usize,
    mode: Mode,
}

impl Stream {
    pub(super) fn new(mode: Mode) -> Self {
        Self { mode, ..Self::default() }
    }

    pub(super) fn push(&mut self, echoes: &[Echo], data: &[u8], last: bool, out: &mut Vec<u8>) {
        let start = out.len();
        self.replace(echoes, data, last, out);
        let repeated = self.sent.min(out.len() - start);
        out.drain(start..start + repeated);
        self.sent -= repeated;
        if self.mode == Mode::BinaryStream && self.held.len() <= UNHELD_BYTES {
            out.extend_from_slice(&self.held[self.sent..]);
            self.sent = self.held.len();
        }
    }

    /// The result does not depend on where the text is split. Of two matches the first wins, and then the longer.
    fn replace(&mut self, echoes: &[Echo], data: &[u8], last: bool, out: &mut Vec<u8>) {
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
            if self.mode != Mode::Text {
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
