//! One stream of the channel, which behaves as a TCP connection does.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Channel;

/// Bytes both ways between the host and a guest. Clones are the same stream, so that one can read while another
/// writes, and it closes with the last of them.
#[derive(Clone)]
pub struct ChannelStream(Arc<StreamHandle>);

struct StreamHandle {
    channel: Channel,
    id: u32,
}

impl ChannelStream {
    pub(super) fn new(channel: &Channel, id: u32) -> ChannelStream {
        ChannelStream(Arc::new(StreamHandle { channel: channel.clone(), id }))
    }

    /// Makes the coming drop look like a failure to the other end.
    pub fn abort(&self) {
        self.0.channel.with(|state| state.reset(self.0.id));
    }

    /// Waits until the other end has let go. Only for when there is nothing more to read.
    pub(crate) async fn peer_closed(&self) {
        poll_fn(|context| self.0.channel.with(|state| state.poll_peer_closed(self.0.id, context.waker()))).await;
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        self.channel.with(|state| state.close(self.id));
    }
}

impl AsyncRead for ChannelStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // So that a stream that is always ready does not starve its task's neighbours.
        let turn = ready!(tokio::task::coop::poll_proceed(context));
        let StreamHandle { channel, id } = &*self.0;
        let count = ready!(channel.with(|state| state.read(*id, into.initialize_unfilled(), context.waker())))?;
        turn.made_progress();
        into.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ChannelStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.channel.with(|state| state.write(self.0.id, bytes, context.waker()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.channel.with(|state| state.finish(self.0.id));
        Poll::Ready(Ok(()))
    }
}
