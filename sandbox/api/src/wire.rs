//! Frames: a length, and then a message of `control.proto`.

use std::io;

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use weir_limits::Limits;
use weir_limits::backend::{
    FILE_BYTES, FRAME_BYTES, INTERRUPT_GRACE, LISTING_ENTRIES, OPERATION_TIMEOUT, OUTPUT_BYTES,
};
use weir_proto::control::Terms;

/// The bound on a frame that carries no file and no operation's output.
pub const MAX_SMALL_FRAME_BYTES: u64 = FRAME_BYTES.row().default;

/// The most data in one frame of a stream, which leaves room for its envelope.
#[expect(clippy::cast_possible_truncation, reason = "the figure is fixed, and small")]
pub const MAX_CHUNK_BYTES: usize = MAX_SMALL_FRAME_BYTES as usize / 2;

/// The bounds of a call that asks for no time of its own.
pub fn default_terms(limits: &Limits) -> Terms {
    Terms {
        timeout_ms: limits.get(OPERATION_TIMEOUT),
        grace_ms: limits.get(INTERRUPT_GRACE),
        output_bytes: limits.get(OUTPUT_BYTES),
        file_bytes: limits.get(FILE_BYTES),
        listing_entries: limits.get(LISTING_ENTRIES),
        cold: false,
    }
}

/// Adds `message` to `bytes` as a frame, so that several can go in one write.
pub fn append(mut bytes: Vec<u8>, message: &impl Message) -> io::Result<Vec<u8>> {
    let length = message.encoded_len();
    bytes.extend(u32::try_from(length).map_err(io::Error::other)?.to_be_bytes());
    bytes.try_reserve_exact(length)?;
    message.encode(&mut bytes)?;
    Ok(bytes)
}

/// Writes one frame.
pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    to.write_all(&append(Vec::new(), message)?).await?;
    to.flush().await
}

/// Reads one frame of at most `most` bytes. A longer or malformed one is `InvalidData`. Not cancel-safe.
pub async fn receive<M: Message + Default>(from: &mut (impl AsyncRead + Unpin), most: u64) -> io::Result<M> {
    let length = from.read_u32().await?;
    if u64::from(length) > most {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a frame is too long"));
    }
    let mut body = Vec::new();
    body.try_reserve_exact(length as usize)?;
    let mut rest = from.take(length.into());
    while rest.limit() > 0 {
        if rest.read_buf(&mut body).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    M::decode(Bytes::from(body)).map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "a frame is malformed"))
}

/// Writes `before`, and then passes on a frame whose `length` has been read, a piece at a time.
pub(crate) async fn relay(
    mut before: Vec<u8>,
    length: u32,
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    before.extend(length.to_be_bytes());
    before.reserve_exact(MAX_CHUNK_BYTES.min(length as usize));
    let (mut piece, mut rest) = (before, from.take(length.into()));
    loop {
        if rest.limit() > 0 && rest.read_buf(&mut piece).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        to.write_all(&piece).await?;
        if rest.limit() == 0 {
            return to.flush().await;
        }
        piece.clear();
    }
}

#[cfg(test)]
mod tests {
    use weir_proto::control::Content;

    use super::*;

    #[tokio::test]
    async fn a_frame_over_the_limit_is_rejected_unread() {
        let message = Content { bytes: vec![7; 100].into(), size: 1 };
        let (frame, length) = (append(Vec::new(), &message).unwrap(), message.encoded_len() as u64);
        assert_eq!(receive::<Content>(&mut &frame[..], length).await.unwrap(), message);
        let mut unread = &frame[..];
        let refused = receive::<Content>(&mut unread, length - 1).await.unwrap_err();
        assert_eq!((refused.kind(), unread.len() as u64), (io::ErrorKind::InvalidData, length));
        let short = receive::<Content>(&mut &frame[..50], length).await.unwrap_err();
        assert_eq!(short.kind(), io::ErrorKind::UnexpectedEof);
    }
}
