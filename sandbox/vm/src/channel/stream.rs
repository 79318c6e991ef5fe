//! The asynchronous handle to one of the streams that the channel multiplexes over the VM's serial
//! port.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::port::SharedState;

/// A bidirectional byte stream between the host and a guest, which behaves like a TCP connection.
///
/// Clones refer to the same stream, so that one task can read while another writes. The stream
/// closes when the last clone is dropped.
#[derive(Clone)]
pub struct ChannelStream(Arc<StreamHandle>);

/// Closes its stream when it is dropped.
struct StreamHandle {
    channel: Arc<SharedState>,
    id: u32,
}

impl ChannelStream {
    pub(super) fn new(channel: Arc<SharedState>, id: u32) -> ChannelStream {
        ChannelStream(Arc::new(StreamHandle { channel, id }))
    }

    /// Makes the peer see a reset, and not a clean end, when this stream is dropped.
    pub(crate) fn abort(&self) {
        self.0.channel.update(|state| state.reset(self.0.id));
    }

    /// Waits until the peer has dropped the stream. It must not be used while a read is pending.
    pub(crate) async fn peer_closed(&self) {
        poll_fn(|context| {
            self.0
                .channel
                .update(|state| state.poll_peer_closed(self.0.id, context.waker()))
        })
        .await;
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        self.channel.update(|state| state.close(self.id));
    }
}

impl weir_net::AsyncTransport for ChannelStream {
    fn reset(&self) {
        self.abort();
    }
}

impl AsyncRead for ChannelStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Using tokio's cooperative budget keeps a stream that is always ready from starving other
        // tasks.
        let coop = ready!(tokio::task::coop::poll_proceed(context));
        let StreamHandle { channel, id } = &*self.0;
        let count = ready!(channel.update(|state| state.read(
            *id,
            buffer.initialize_unfilled(),
            context.waker()
        )))?;
        coop.made_progress();
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ChannelStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0
            .channel
            .update(|state| state.write(self.0.id, bytes, context.waker()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.channel.update(|state| state.finish(self.0.id));
        Poll::Ready(Ok(()))
    }
}
