//! This module decompresses DEFLATE data one bounded step at a time.
//!
//! Each step writes into a slice that the caller provides, so a decompression bomb cannot make it
//! allocate. WebSocket messages, redacted responses and middleware bodies are all inflated here,
//! each under its own limit.

use flate2::{Decompress, FlushDecompress, Status};

/// The largest window that DEFLATE allows is 32 KiB, or 2^15 bytes.
const MAX_WINDOW_BITS: u8 = 15;

/// The container around the DEFLATE data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeflateFormat {
    /// There is no container, as in WebSocket's permessage-deflate.
    Raw,
    /// The container is zlib (RFC 1950), which HTTP calls `deflate`.
    Zlib,
    /// The container is gzip (RFC 1952).
    Gzip,
}

/// An incremental decompressor for one stream, or for several in a row, such as the members of a
/// gzip file.
pub struct Inflater {
    format: DeflateFormat,
    /// The state of the current stream, or `None` between two streams.
    stream: Option<Decompress>,
    total_in: usize,
    total_out: usize,
}

/// The result of one call of [`Inflater::step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct InflateStep {
    /// The number of input bytes that were read.
    pub consumed: usize,
    /// The number of output bytes that were written. This counts the bytes before any corruption
    /// too.
    pub produced: usize,
    /// The state of the stream after the step.
    pub status: InflateStatus,
}

/// The state of a compressed stream after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InflateStatus {
    /// The stream needs more input, or more space for its output.
    InProgress,
    /// The stream has ended. The next step starts a new one.
    StreamEnd,
    /// The data is invalid.
    Corrupt,
}

impl DeflateFormat {
    fn new_stream(self) -> Decompress {
        match self {
            Self::Raw => Decompress::new(false),
            Self::Zlib => Decompress::new(true),
            Self::Gzip => Decompress::new_gzip(MAX_WINDOW_BITS),
        }
    }
}

impl Inflater {
    /// Creates an inflater. Its window is not allocated until the first step.
    pub fn new(format: DeflateFormat) -> Self {
        Self {
            format,
            stream: None,
            total_in: 0,
            total_out: 0,
        }
    }

    /// Creates an inflater that has begun its first stream, so that its steps allocate nothing
    /// until that stream ends.
    pub fn preallocated(format: DeflateFormat) -> Self {
        Self {
            stream: Some(format.new_stream()),
            ..Self::new(format)
        }
    }

    /// Inflates from the start of `input` into `output`, which must not be empty.
    ///
    /// If the step fills `output`, another step may produce more even without new input.
    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> InflateStep {
        let stream = self.stream.get_or_insert_with(|| self.format.new_stream());

        let in_before = stream.total_in();
        let out_before = stream.total_out();
        let result = stream.decompress(input, output, FlushDecompress::None);
        let consumed = usize::try_from(stream.total_in() - in_before).unwrap_or(input.len());
        let produced = usize::try_from(stream.total_out() - out_before).unwrap_or(output.len());
        self.total_in = self.total_in.saturating_add(consumed);
        self.total_out = self.total_out.saturating_add(produced);

        let status = match result {
            Err(_) => InflateStatus::Corrupt,
            Ok(Status::StreamEnd) => {
                self.stream = None;
                InflateStatus::StreamEnd
            }
            // Without this, a caller that loops until its input is consumed would never finish.
            Ok(_) if consumed == 0 && produced == 0 && !input.is_empty() => InflateStatus::Corrupt,
            Ok(_) => InflateStatus::InProgress,
        };
        InflateStep {
            consumed,
            produced,
            status,
        }
    }

    /// Returns whether every stream that has started has also ended.
    pub fn is_between_streams(&self) -> bool {
        self.stream.is_none()
    }

    /// Returns the number of compressed bytes read so far, over all streams.
    pub fn total_in(&self) -> usize {
        self.total_in
    }

    /// Returns the number of bytes produced so far, over all streams.
    pub fn total_out(&self) -> usize {
        self.total_out
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    fn gzip(text: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn consecutive_gzip_members_inflate_through_a_small_buffer() {
        let compressed = [gzip(b"hello, "), gzip(b"world")].concat();
        let mut inflater = Inflater::new(DeflateFormat::Gzip);
        let mut input = &compressed[..];
        let mut text = Vec::new();
        while !input.is_empty() {
            let mut output = [0; 3];
            let step = inflater.step(input, &mut output);
            assert_ne!(step.status, InflateStatus::Corrupt);
            text.extend_from_slice(&output[..step.produced]);
            input = &input[step.consumed..];
        }

        assert_eq!(text, b"hello, world");
        assert!(inflater.is_between_streams());
        assert_eq!(inflater.total_in(), compressed.len());
        assert_eq!(inflater.total_out(), text.len());
    }

    #[test]
    fn data_in_another_format_is_corrupt() {
        let step = Inflater::new(DeflateFormat::Zlib).step(&gzip(b"hello"), &mut [0; 16]);
        assert_eq!(step.status, InflateStatus::Corrupt);
    }
}
