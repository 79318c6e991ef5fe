//! Content-Encoding, taken off within a bound and put back on.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use ruzstd::decoding::errors::FrameDecoderError;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use weir_l7::http::Fields;
use weir_limits::Limits;
use weir_limits::middleware::{DECODED_BYTES, ZSTD_WINDOW_BYTES};

use crate::error::StageError;

/// A codec's tables and blocks.
const STATE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coding {
    Gzip,
    Zstd,
}

impl Coding {
    pub(super) fn of(fields: &Fields) -> Result<Option<Self>, StageError> {
        let is_coding = |name: &&[u8]| !name.eq_ignore_ascii_case(b"identity");
        // gRPC compresses each message by itself.
        if fields.list("grpc-encoding").any(|name| is_coding(&name)) {
            return Err(StageError::UnknownEncoding);
        }
        let mut named = fields.list("content-encoding").filter(is_coding);
        match (named.next().map(<[u8]>::to_ascii_lowercase).as_deref(), named.next()) {
            (None, _) => Ok(None),
            (Some(b"gzip" | b"x-gzip"), None) => Ok(Some(Self::Gzip)),
            (Some(b"zstd"), None) => Ok(Some(Self::Zstd)),
            _ => Err(StageError::UnknownEncoding),
        }
    }

    /// What the codec holds, beside its input and output.
    pub(super) fn scratch(self, limits: &Limits) -> usize {
        STATE_BYTES + if self == Self::Zstd { limits.size(ZSTD_WINDOW_BYTES) } else { 0 }
    }

    /// Every member or frame is read, and anything else is a fault: the origin might read it.
    pub(super) fn decode(self, mut encoded: &[u8], limits: &Limits) -> Result<Vec<u8>, StageError> {
        // Pages that are never written cost nothing, and growing would hold two copies at once.
        let mut plain = Vec::with_capacity(limits.size(DECODED_BYTES) + 1);
        if self == Self::Gzip {
            return append(MultiGzDecoder::new(encoded), &mut plain, limits).map(|()| plain);
        }
        let mut state = FrameDecoder::new();
        state.set_max_window_size(limits.get(ZSTD_WINDOW_BYTES));
        while !encoded.is_empty() {
            match StreamingDecoder::new_with_decoder(&mut encoded, &mut state) {
                Ok(frame) => append(frame, &mut plain, limits)?,
                Err(FrameDecoderError::WindowSizeTooBig { .. }) => return Err(limits.hit(ZSTD_WINDOW_BYTES).into()),
                Err(_) => return Err(StageError::BadEncoding),
            }
        }
        Ok(plain)
    }

    pub(super) fn encode(self, plain: &[u8]) -> Result<Vec<u8>, StageError> {
        if self == Self::Zstd {
            return Ok(compress_to_vec(plain, CompressionLevel::Fastest));
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(plain).and_then(|()| encoder.finish()).map_err(|_| StageError::BadEncoding)
    }
}

fn append(mut decoder: impl Read, plain: &mut Vec<u8>, limits: &Limits) -> Result<(), StageError> {
    let mut step = [0; 4096];
    loop {
        let length = decoder.read(&mut step).map_err(|_| StageError::BadEncoding)?;
        if length == 0 {
            return Ok(());
        }
        limits.check(DECODED_BYTES, plain.len() + length)?;
        plain.extend_from_slice(&step[..length]);
    }
}

#[cfg(test)]
mod tests {
    use weir_limits::{Layer, Settings};

    use super::*;

    #[test]
    fn decompression_stops_at_its_limit() {
        let mut settings = Settings::default();
        settings.set(Layer::Policy, "middleware.decoded_bytes", "64KiB").unwrap();
        let limits = Limits::new(&settings);
        let limit_hit = |decoded: Result<Vec<u8>, StageError>| decoded.unwrap_err().exceeded().unwrap().limit();
        for coding in [Coding::Gzip, Coding::Zstd] {
            let [half, one] = [32_768, 1].map(|length| coding.encode(&vec![b'a'; length]).unwrap());
            assert_eq!(coding.decode(&half.repeat(2), &limits), Ok(vec![b'a'; 65_536]));
            assert_eq!(limit_hit(coding.decode(&[half.repeat(2), one].concat(), &limits)), DECODED_BYTES);
        }
        // An empty frame whose window is 8 MiB, and then an eighth more.
        let frame = |window: u8| [b"\x28\xb5\x2f\xfd\x00", &[window][..], b"\x01\x00\x00"].concat();
        assert_eq!(Coding::Zstd.decode(&frame(13 << 3), &limits), Ok(Vec::new()));
        assert_eq!(limit_hit(Coding::Zstd.decode(&frame(13 << 3 | 1), &limits)), ZSTD_WINDOW_BYTES);
    }

    #[test]
    fn a_body_that_cannot_be_fully_decoded_is_an_error() {
        for coding in [Coding::Gzip, Coding::Zstd] {
            let whole = coding.encode(b"some text").unwrap();
            for broken in [&whole[..whole.len() - 1], &[&whole[..], b"more"].concat(), b"some text"] {
                assert_eq!(coding.decode(broken, &Limits::default()), Err(StageError::BadEncoding), "{coding:?}");
            }
        }
        for (value, expected) in [
            ("identity", Ok(None)),
            ("identity, X-Gzip", Ok(Some(Coding::Gzip))),
            ("br", Err(StageError::UnknownEncoding)),
            ("gzip, zstd", Err(StageError::UnknownEncoding)),
        ] {
            let mut fields = Fields::default();
            fields.append("Content-Encoding", value.as_bytes()).unwrap();
            assert_eq!(Coding::of(&fields), expected);
            fields.append("grpc-encoding", b"gzip").unwrap();
            assert_eq!(Coding::of(&fields), Err(StageError::UnknownEncoding));
        }
    }
}
