//! The channel multiplexes many byte streams over one serial port, which is the VM's only way in or
//! out.
//!
//! `frame` defines the wire format, and `state` is the protocol's state machine, which does no I/O.
//! `port` runs two threads that move frames between that state and the port, so a [`ChannelStream`]
//! can be used from any thread or runtime.

mod frame;
mod port;
mod state;
mod stream;
mod stream_state;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread;

use weir_limits::Limits;

pub use self::frame::ProtocolError;
use self::port::SharedState;
pub(crate) use self::state::{ChannelState, CloseReason, Side};
pub use self::stream::ChannelStream;

/// A handle to one end of the channel. Clones refer to the same end.
#[derive(Clone)]
pub(crate) struct Channel(Arc<SharedState>);

impl Channel {
    /// Starts the threads that serve a port until the channel closes.
    ///
    /// Also returns the writer thread, which exits once the last frame has been written.
    pub(crate) fn start(
        side: Side,
        reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
        limits: &Limits,
    ) -> io::Result<(Channel, thread::JoinHandle<()>)> {
        let shared = Arc::new(SharedState::new(ChannelState::new(side, limits)));
        port::spawn_reader(Arc::clone(&shared), reader, limits)?;
        let writer_thread = port::spawn_writer(Arc::clone(&shared), writer)?;
        Ok((Channel(shared), writer_thread))
    }

    /// Opens a stream, waiting while `vm.streams` are already open. `header` tells the peer what
    /// the stream is for.
    pub(crate) async fn open(&self, header: &[u8]) -> io::Result<ChannelStream> {
        let id =
            poll_fn(|context| self.0.update(|state| state.open(header, context.waker()))).await?;
        Ok(ChannelStream::new(Arc::clone(&self.0), id))
    }

    /// Returns the next stream that the peer opens, with its header, or `None` once the channel has
    /// closed.
    pub(crate) async fn accept(&self) -> Option<(ChannelStream, Vec<u8>)> {
        let (id, header) =
            poll_fn(|context| self.0.update(|state| state.accept(context.waker()))).await?;
        Some((ChannelStream::new(Arc::clone(&self.0), id), header))
    }

    /// Begins an orderly shutdown, which resets every stream and asks the peer to send nothing
    /// more.
    pub(crate) fn send_goodbye(&self) {
        self.0.update(ChannelState::send_goodbye);
    }

    /// Waits until the channel has closed, and returns the reason.
    pub(crate) async fn closed(&self) -> CloseReason {
        poll_fn(|context| self.0.update(|state| state.poll_closed(context.waker()))).await
    }
}
