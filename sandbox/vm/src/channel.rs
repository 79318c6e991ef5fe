//! The VM's one way in or out: many byte streams over one serial port.
//!
//! Two threads move frames between the port and `state`, so a stream can be used from any thread or runtime.

mod frame;
mod state;
mod stream;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Poll;
use std::thread;

use weir_limits::Limits;
use weir_limits::vm::FRAME_BYTES;

pub use self::frame::ProtocolError;
pub(super) use self::state::{ChannelState, CloseReason, Side};
pub use self::stream::ChannelStream;
use super::lock;

/// One end of the channel. Clones are the same end.
#[derive(Clone)]
pub(super) struct Channel(Arc<Shared>);

struct Shared {
    state: Mutex<ChannelState>,
    /// Tells the writing thread that there are frames, or that there will be no more.
    output: Condvar,
}

impl Channel {
    /// Serves a port until the channel ends. The handle is done once the last frame has been written.
    pub(super) fn start(
        side: Side,
        (input, output): (impl Read + Send + 'static, impl Write + Send + 'static),
        limits: &Limits,
    ) -> io::Result<(Channel, thread::JoinHandle<()>)> {
        let channel =
            Channel(Arc::new(Shared { state: Mutex::new(ChannelState::new(side, limits)), output: Condvar::new() }));
        let (reading, writing) = (channel.clone(), channel.clone());
        let buffer = vec![0; 4 * limits.size(FRAME_BYTES)];
        thread::Builder::new().name("weir-vm-read".into()).spawn(move || reading.read_port(input, buffer))?;
        let writer = thread::Builder::new().name("weir-vm-write".into()).spawn(move || writing.write_port(output))?;
        Ok((channel, writer))
    }

    /// A new stream, once there is a place for one. `note` tells the other end what it is for.
    pub(super) async fn open(&self, note: &[u8]) -> io::Result<ChannelStream> {
        let id = poll_fn(|context| self.with(|state| state.open(note, context.waker()))).await?;
        Ok(ChannelStream::new(self, id))
    }

    /// The next stream that the other end opens, with its note. `None` once the channel has ended.
    pub(super) async fn accept(&self) -> Option<(ChannelStream, Vec<u8>)> {
        let (id, note) = poll_fn(|context| self.with(|state| state.accept(context.waker()))).await?;
        Some((ChannelStream::new(self, id), note))
    }

    /// Cuts every stream, and asks the other end to send nothing more.
    pub(super) fn send_goodbye(&self) {
        self.with(ChannelState::send_goodbye);
    }

    pub(super) fn close_reason(&self) -> Option<CloseReason> {
        self.with(|state| state.close_reason())
    }

    pub(super) async fn closed(&self) -> CloseReason {
        poll_fn(|context| {
            self.with(|state| state.close_reason().map_or_else(|| state.register_waiter(context.waker()), Poll::Ready))
        })
        .await
    }

    fn with<T>(&self, change: impl FnOnce(&mut ChannelState) -> T) -> T {
        let mut state = lock(&self.0.state);
        let was_idle = !state.has_output();
        let outcome = change(&mut state);
        if (was_idle && state.has_output()) || state.close_reason().is_some() {
            self.0.output.notify_one();
        }
        outcome
    }

    fn read_port(&self, mut port: impl Read, mut buffer: Vec<u8>) {
        let mut filled = 0;
        while self.close_reason().is_none() {
            match port.read(&mut buffer[filled..]) {
                Ok(count @ 1..) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => self.with(|state| state.terminate(CloseReason::PortClosed)),
            }
            let taken = self.with(|state| state.receive(&buffer[..filled]));
            buffer.copy_within(taken..filled, 0);
            filled -= taken;
        }
    }

    fn write_port(&self, mut port: impl Write) {
        loop {
            let is_idle = |state: &mut ChannelState| !state.has_output() && state.close_reason().is_none();
            let waited = self.0.output.wait_while(lock(&self.0.state), is_idle);
            let frames = waited.unwrap_or_else(PoisonError::into_inner).transmit();
            if frames.is_empty() {
                return;
            }
            if port.write_all(&frames).is_err() {
                return self.with(|state| state.terminate(CloseReason::PortClosed));
            }
        }
    }
}
