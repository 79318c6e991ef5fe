//! Copies bytes in both directions between a stream to the host and a socket in the guest.

use std::io;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use weir_limits::Limits;
use weir_limits::vm::FRAME_BYTES;

use crate::channel::ChannelStream;

/// Relays to a TCP connection. A failure on either side resets the other.
pub(super) async fn relay_tcp(
    stream: ChannelStream,
    mut socket: TcpStream,
    limits: &Limits,
) -> io::Result<()> {
    let (reader, writer) = socket.split();
    if relay(stream, reader, writer, limits).await.is_err() {
        // Closing with a zero linger sends a TCP reset.
        socket.set_zero_linger()?;
    }
    Ok(())
}

/// Relays to the two halves of a socket until the host drops the stream. After an error, the stream
/// is reset.
pub(super) async fn relay(
    stream: ChannelStream,
    socket_reader: impl AsyncRead + Unpin,
    mut socket_writer: impl AsyncWrite + Unpin,
    limits: &Limits,
) -> io::Result<()> {
    let buffer_bytes = limits.size(FRAME_BYTES);
    let host_to_guest = async {
        tokio::io::copy_buf(
            &mut BufReader::with_capacity(buffer_bytes, stream.clone()),
            &mut socket_writer,
        )
        .await?;
        socket_writer.shutdown().await?;
        stream.peer_closed().await;
        Ok(())
    };
    let guest_to_host = async {
        let mut stream = stream.clone();
        let copied = tokio::io::copy_buf(
            &mut BufReader::with_capacity(buffer_bytes, socket_reader),
            &mut stream,
        )
        .await;
        // A broken pipe means that the host has stopped reading. What it had already sent must
        // still be delivered.
        if let Err(error) = copied
            && error.kind() != io::ErrorKind::BrokenPipe
        {
            return Err(error);
        }
        stream.shutdown().await?;
        std::future::pending().await
    };

    let outcome: io::Result<()> = tokio::select! {
        outcome = host_to_guest => outcome,
        outcome = guest_to_host => outcome,
    };
    if outcome.is_err() {
        stream.abort();
    }
    outcome
}
