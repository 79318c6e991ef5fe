//! Decodes a request body's `Content-Encoding` within a size limit, and encodes the redacted body
//! again.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use ruzstd::decoding::errors::FrameDecoderError;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use weir_l7::http::Fields;
use weir_l7::inflate::{DeflateFormat, InflateStatus, Inflater};
use weir_limits::Limits;
use weir_limits::middleware::{DECODED_BYTES, ZSTD_WINDOW_BYTES};

use crate::error::StageError;

/// An upper bound on the memory for a codec's tables and blocks.
const CODEC_STATE_BYTES: usize = 1 << 20;
/// The number of bytes that are decoded between two checks of the size limit.
const CHUNK_BYTES: usize = 4096;

/// A supported value of `Content-Encoding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ContentCoding {
    Gzip,
    Zstd,
}

impl ContentCoding {
    /// Returns the coding of a request's body, or `None` if it is not compressed. Any other coding
    /// is an error.
    pub(super) fn from_headers(fields: &Fields) -> Result<Option<Self>, StageError> {
        let is_identity = |name: &[u8]| name.eq_ignore_ascii_case(b"identity");
        // gRPC compresses each message separately, which is not supported.
        if !fields.list("grpc-encoding").all(is_identity) {
            return Err(StageError::UnknownEncoding);
        }

        let mut codings = fields
            .list("content-encoding")
            .filter(|name| !is_identity(name));
        let Some(name) = codings.next() else {
            return Ok(None);
        };
        if codings.next().is_some() {
            return Err(StageError::UnknownEncoding);
        }
        match &name.to_ascii_lowercase()[..] {
            b"gzip" | b"x-gzip" => Ok(Some(Self::Gzip)),
            b"zstd" => Ok(Some(Self::Zstd)),
            _ => Err(StageError::UnknownEncoding),
        }
    }

    /// Returns the most memory that the codec needs, apart from its input and output.
    pub(super) fn codec_bytes(self, limits: &Limits) -> usize {
        match self {
            Self::Gzip => CODEC_STATE_BYTES,
            Self::Zstd => CODEC_STATE_BYTES + limits.size(ZSTD_WINDOW_BYTES),
        }
    }

    /// Decodes every gzip member or zstd frame in `encoded`. Trailing bytes are an error, since the
    /// upstream server might read them.
    pub(super) fn decode(self, encoded: &[u8], limits: &Limits) -> Result<Vec<u8>, StageError> {
        // Pages that are never written cost nothing, whereas growing the buffer would need two
        // copies at once.
        let mut decoded = Vec::with_capacity(limits.size(DECODED_BYTES) + 1);
        match self {
            Self::Gzip => decode_gzip(encoded, &mut decoded, limits)?,
            Self::Zstd => decode_zstd(encoded, &mut decoded, limits)?,
        }
        Ok(decoded)
    }

    /// Compresses `content` at the fastest level.
    pub(super) fn encode(self, content: &[u8]) -> Result<Vec<u8>, StageError> {
        match self {
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
                encoder
                    .write_all(content)
                    .and_then(|()| encoder.finish())
                    .map_err(|_| StageError::BadEncoding)
            }
            Self::Zstd => Ok(compress_to_vec(content, CompressionLevel::Fastest)),
        }
    }
}

fn decode_gzip(
    mut encoded: &[u8],
    decoded: &mut Vec<u8>,
    limits: &Limits,
) -> Result<(), StageError> {
    let mut inflater = Inflater::new(DeflateFormat::Gzip);
    let mut chunk = [0; CHUNK_BYTES];
    loop {
        let step = inflater.step(encoded, &mut chunk);
        append_within_limit(decoded, &chunk[..step.produced], limits)?;
        encoded = &encoded[step.consumed..];
        match step.status {
            InflateStatus::StreamEnd if encoded.is_empty() => return Ok(()),
            InflateStatus::Corrupt => return Err(StageError::BadEncoding),
            // The input has ended in the middle of a member.
            InflateStatus::InProgress if encoded.is_empty() && step.produced == 0 => {
                return Err(StageError::BadEncoding);
            }
            InflateStatus::StreamEnd | InflateStatus::InProgress => {}
        }
    }
}

fn decode_zstd(
    mut encoded: &[u8],
    decoded: &mut Vec<u8>,
    limits: &Limits,
) -> Result<(), StageError> {
    let mut decoder = FrameDecoder::new();
    decoder.set_max_window_size(limits.get(ZSTD_WINDOW_BYTES));
    let mut chunk = [0; CHUNK_BYTES];
    while !encoded.is_empty() {
        let mut frame = match StreamingDecoder::new_with_decoder(&mut encoded, &mut decoder) {
            Ok(frame) => frame,
            Err(FrameDecoderError::WindowSizeTooBig { .. }) => {
                return Err(limits.hit(ZSTD_WINDOW_BYTES).into());
            }
            Err(_) => return Err(StageError::BadEncoding),
        };
        loop {
            match frame
                .read(&mut chunk)
                .map_err(|_| StageError::BadEncoding)?
            {
                0 => break,
                length => append_within_limit(decoded, &chunk[..length], limits)?,
            }
        }
    }
    Ok(())
}

fn append_within_limit(
    decoded: &mut Vec<u8>,
    chunk: &[u8],
    limits: &Limits,
) -> Result<(), StageError> {
    limits.check(DECODED_BYTES, decoded.len() + chunk.len())?;
    decoded.extend_from_slice(chunk);
    Ok(())
}

#[cfg(test)]
mod tests {
    use weir_limits::{Layer, Settings};

    use super::*;

    #[test]
    fn decompression_stops_at_its_limit() {
        let mut settings = Settings::default();
        settings
            .set(Layer::Policy, "middleware.decoded_bytes", "64KiB")
            .unwrap();
        let limits = Limits::new(&settings);
        let exceeded_limit =
            |decoded: Result<Vec<u8>, StageError>| decoded.unwrap_err().exceeded().unwrap().limit();
        for coding in [ContentCoding::Gzip, ContentCoding::Zstd] {
            let [half, one] = [32_768, 1].map(|length| coding.encode(&vec![b'a'; length]).unwrap());
            assert_eq!(
                coding.decode(&half.repeat(2), &limits),
                Ok(vec![b'a'; 65_536])
            );
            assert_eq!(
                exceeded_limit(coding.decode(&[half.repeat(2), one].concat(), &limits)),
                DECODED_BYTES
            );
        }

        // This builds an empty zstd frame: the magic number, no flags, the window descriptor, and
        // an empty last block.
        let frame = |window: u8| [b"\x28\xb5\x2f\xfd\x00", &[window][..], b"\x01\x00\x00"].concat();
        // The descriptor's top five bits are an exponent, for 2^(10 + 13) bytes. Each unit in the
        // rest adds an eighth.
        let eight_mib = 13 << 3;
        let nine_mib = eight_mib + 1;
        assert_eq!(
            ContentCoding::Zstd.decode(&frame(eight_mib), &limits),
            Ok(Vec::new())
        );
        assert_eq!(
            exceeded_limit(ContentCoding::Zstd.decode(&frame(nine_mib), &limits)),
            ZSTD_WINDOW_BYTES
        );
    }

    #[test]
    fn a_body_that_cannot_be_fully_decoded_is_an_error() {
        for coding in [ContentCoding::Gzip, ContentCoding::Zstd] {
            let whole = coding.encode(b"some text").unwrap();
            for invalid in [
                &whole[..whole.len() - 1],
                &[&whole[..], b"more"].concat(),
                b"some text",
            ] {
                assert_eq!(
                    coding.decode(invalid, &Limits::default()),
                    Err(StageError::BadEncoding),
                    "{coding:?}"
                );
            }
        }
        for (value, expected) in [
            ("identity", Ok(None)),
            ("identity, X-Gzip", Ok(Some(ContentCoding::Gzip))),
            ("br", Err(StageError::UnknownEncoding)),
            ("gzip, zstd", Err(StageError::UnknownEncoding)),
        ] {
            let mut fields = Fields::default();
            fields.append("Content-Encoding", value.as_bytes()).unwrap();
            assert_eq!(ContentCoding::from_headers(&fields), expected);
            fields.append("grpc-encoding", b"gzip").unwrap();
            assert_eq!(
                ContentCoding::from_headers(&fields),
                Err(StageError::UnknownEncoding)
            );
        }
    }
}
