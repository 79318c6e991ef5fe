//! This module finds the end of a header block, which is an HTTP/1 head or a set of trailers.
//!
//! httparse starts from the beginning on each call and accepts a bare LF. So it is given a block
//! only once the block is complete and all of its lines are known to end in CRLF.

use weir_limits::{Limit, Limits};

use super::error::HttpError;

/// Searches for the blank line that ends a header block, without scanning any byte twice.
///
/// Give it the same growing input until it finds the end. It is then ready for the next block.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadScanner {
    /// The number of bytes that have been searched.
    scanned: usize,
    /// The offset of the current line.
    line_start: usize,
    /// The number of complete lines so far.
    lines: usize,
}

/// A complete header block.
pub(super) struct HeaderBlock<'a> {
    /// The bytes of the block, including the blank line.
    pub(super) bytes: &'a [u8],
    /// The number of lines, not counting the blank one.
    pub(super) lines: usize,
}

impl HeadScanner {
    /// Returns the block at the start of `input`, or `None` while it is incomplete. `limit` bounds
    /// its size.
    pub(super) fn find_block<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
        limit: Limit,
    ) -> Result<Option<HeaderBlock<'a>>, HttpError> {
        let window = &input[..input.len().min(limits.size(limit))];
        let resume_at = self.scanned.min(window.len());
        for offset in memchr::memchr_iter(b'\n', &window[resume_at..]) {
            let line_feed = resume_at + offset;
            if !window[..line_feed].ends_with(b"\r") {
                return Err(HttpError::BareLineFeed);
            }

            let is_blank_line = line_feed == self.line_start + 1;
            if is_blank_line {
                limits.check(limit, line_feed + 1)?;
                let block = HeaderBlock {
                    bytes: &input[..=line_feed],
                    lines: self.lines,
                };
                *self = Self::default();
                return Ok(Some(block));
            }
            self.line_start = line_feed + 1;
            self.lines += 1;
        }

        self.scanned = window.len();
        limits.check(limit, input.len())?;
        Ok(None)
    }
}

impl HeaderBlock<'_> {
    /// Calls `parse` with enough storage for every field of the block. For a typical block, it is
    /// on the stack.
    pub(super) fn with_header_storage<'b, T>(
        &self,
        parse: impl FnOnce(&mut [httparse::Header<'b>]) -> T,
    ) -> T {
        const STACK_HEADERS: usize = 32;
        if self.lines <= STACK_HEADERS {
            parse(&mut [httparse::EMPTY_HEADER; STACK_HEADERS])
        } else {
            parse(&mut vec![httparse::EMPTY_HEADER; self.lines])
        }
    }
}

/// Converts httparse's result for a block that has its blank line, so that a partial parse is an
/// error too.
pub(super) fn require_complete<T>(status: httparse::Result<T>) -> Result<T, HttpError> {
    use httparse::Error::{HeaderName, HeaderValue};
    match status {
        Ok(httparse::Status::Complete(parsed)) => Ok(parsed),
        Err(HeaderName | HeaderValue) => Err(HttpError::Field),
        _ => Err(HttpError::StartLine),
    }
}
