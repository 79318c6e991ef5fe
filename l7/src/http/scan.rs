//! Finding where a block of lines ends.

use weir_limits::{Limit, Limits};

use super::HttpError;

/// Looks for the blank line that ends a head or trailers, without going over any byte twice.
///
/// Give it the same growing input until it finds the end. It is then ready for the next block.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadScanner {
    scanned: usize,
    line_start: usize,
    lines: usize,
}

/// A complete block, blank line included.
pub(super) struct HeaderBlock<'a> {
    pub(super) bytes: &'a [u8],
    /// Not counting the blank one.
    pub(super) lines: usize,
}

impl HeadScanner {
    pub(super) fn find_block<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
        limit: Limit,
    ) -> Result<Option<HeaderBlock<'a>>, HttpError> {
        let window = &input[..input.len().min(limits.size(limit))];
        let from = self.scanned.min(window.len());
        for at in memchr::memchr_iter(b'\n', &window[from..]).map(|at| from + at) {
            if !window[..at].ends_with(b"\r") {
                return Err(HttpError::BareLineFeed);
            }
            if at == self.line_start + 1 {
                limits.check(limit, at + 1)?;
                return Ok(Some(HeaderBlock { bytes: &input[..=at], lines: std::mem::take(self).lines }));
            }
            self.line_start = at + 1;
            self.lines += 1;
        }
        self.scanned = window.len();
        limits.check(limit, input.len())?;
        Ok(None)
    }
}

impl HeaderBlock<'_> {
    /// Runs `parse` with room for every field of the block: on the stack for an ordinary one.
    pub(super) fn with_header_storage<'b, T>(&self, parse: impl FnOnce(&mut [httparse::Header<'b>]) -> T) -> T {
        const STACK_HEADERS: usize = 32;
        if self.lines <= STACK_HEADERS {
            parse(&mut [httparse::EMPTY_HEADER; STACK_HEADERS])
        } else {
            parse(&mut vec![httparse::EMPTY_HEADER; self.lines])
        }
    }
}

/// Names the fault in a block that has its blank line and still did not parse.
pub(super) fn require_complete<T>(status: httparse::Result<T>) -> Result<T, HttpError> {
    use httparse::Error::{HeaderName, HeaderValue};
    match status {
        Ok(httparse::Status::Complete(parsed)) => Ok(parsed),
        Err(HeaderName | HeaderValue) => Err(HttpError::Field),
        _ => Err(HttpError::StartLine),
    }
}
