//! The framing of the control protocol. A frame is a four-byte big-endian length followed by a
//! message of `control.proto`.

use std::io;

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use weir_limits::Limits;
use weir_limits::backend::{
    FILE_BYTES, FRAME_BYTES, INTERRUPT_GRACE, LISTING_ENTRIES, OPERATION_TIMEOUT, OUTPUT_BYTES,
};
use weir_proto::control::Terms as CallLimits;

/// The size limit for a frame that carries neither a file nor an operation's output.
pub const MAX_SMALL_FRAME_BYTES: u64 = FRAME_BYTES.row().default;

/// The most data that one frame of a stream carries. The rest of a small frame is left for the
/// message's envelope.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the value is fixed, and small"
)]
pub const MAX_CHUNK_BYTES: usize = MAX_SMALL_FRAME_BYTES as usize / 2;

/// Returns the limits that the agent, weir's process inside a sandbox, applies to a call with the
/// default timeout.
pub fn default_call_limits(limits: &Limits) -> CallLimits {
    CallLimits {
        timeout_ms: limits.get(OPERATION_TIMEOUT),
        grace_ms: limits.get(INTERRUPT_GRACE),
        output_bytes: limits.get(OUTPUT_BYTES),
        file_bytes: limits.get(FILE_BYTES),
        listing_entries: limits.get(LISTING_ENTRIES),
        cold: false,
    }
}

/// Appends `message` to `buffer` as a frame, so that several frames can be sent in one write.
pub fn append(mut buffer: Vec<u8>, message: &impl Message) -> io::Result<Vec<u8>> {
    let length = message.encoded_len();
    buffer.extend(
        u32::try_from(length)
            .map_err(io::Error::other)?
            .to_be_bytes(),
    );
    buffer.try_reserve_exact(length)?;
    message.encode(&mut buffer)?;
    Ok(buffer)
}

/// Writes one frame and flushes it.
pub async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> io::Result<()> {
    writer.write_all(&append(Vec::new(), message)?).await?;
    writer.flush().await
}

/// Reads one frame of at most `max_bytes` bytes. A longer or malformed frame is an `InvalidData`
/// error. This is not cancel-safe.
pub async fn receive<M: Message + Default>(
    reader: &mut (impl AsyncRead + Unpin),
    max_bytes: u64,
) -> io::Result<M> {
    let length = reader.read_u32().await?;
    if u64::from(length) > max_bytes {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "a frame is too long",
        ));
    }

    let mut body = Vec::new();
    body.try_reserve_exact(length as usize)?;
    let mut unread = reader.take(length.into());
    while unread.limit() > 0 {
        if unread.read_buf(&mut body).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    M::decode(Bytes::from(body))
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "a frame is malformed"))
}

/// Copies a frame whose `length` has already been read from `reader` to `writer`, in chunks and
/// without parsing it.
///
/// `preamble` is sent first, in the same write as the first chunk.
pub(crate) async fn relay_frame(
    preamble: Vec<u8>,
    length: u32,
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut chunk = preamble;
    chunk.extend(length.to_be_bytes());
    chunk.reserve_exact(MAX_CHUNK_BYTES.min(length as usize));

    let mut unread = reader.take(length.into());
    loop {
        if unread.limit() > 0 && unread.read_buf(&mut chunk).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        writer.write_all(&chunk).await?;
        if unread.limit() == 0 {
            return writer.flush().await;
        }
        chunk.clear();
    }
}

#[cfg(test)]
mod tests {
    use weir_proto::control::Content;

    use super::*;

    #[tokio::test]
    async fn a_frame_over_the_limit_is_rejected_unread() {
        let message = Content {
            bytes: vec![7; 100].into(),
            size: 1,
        };
        let frame = append(Vec::new(), &message).unwrap();
        let length = message.encoded_len() as u64;
        assert_eq!(
            receive::<Content>(&mut &frame[..], length).await.unwrap(),
            message
        );

        let mut unread = &frame[..];
        let too_long = receive::<Content>(&mut unread, length - 1)
            .await
            .unwrap_err();
        assert_eq!(
            (too_long.kind(), unread.len() as u64),
            (io::ErrorKind::InvalidData, length)
        );

        let truncated = receive::<Content>(&mut &frame[..frame.len() / 2], length)
            .await
            .unwrap_err();
        assert_eq!(truncated.kind(), io::ErrorKind::UnexpectedEof);
    }
}
