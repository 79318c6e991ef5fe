//! The state of one of the streams between host and guest, and how the peer's frames change it.
//! Flow control is by credit: the receiver tells the sender how many bytes it has consumed.

use std::collections::VecDeque;
use std::task::Waker;

use weir_limits::Limits;
use weir_limits::vm::WINDOW;

use super::frame::{FrameKind, ProtocolError};

/// The buffer, flow-control counters and waiting tasks of one stream.
#[derive(Default)]
pub(super) struct StreamState {
    pub(super) receive_buffer: VecDeque<u8>,
    /// The bytes that the application has read, and that have not yet been credited to the peer.
    pub(super) uncredited: usize,
    /// The bytes that have been sent, and that the peer has not yet credited back.
    pub(super) in_flight: usize,
    pub(super) local: HalfState,
    pub(super) remote: HalfState,
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}

/// Records how far one end has got in shutting a stream down.
#[derive(Default)]
pub(super) struct HalfState {
    /// Whether this end will send no more data.
    pub(super) finished: bool,
    /// Whether this end has dropped the stream.
    pub(super) closed: bool,
}

impl StreamState {
    /// Applies a frame that the peer sent on this stream, and wakes the stream's tasks.
    pub(super) fn receive(
        &mut self,
        kind: FrameKind,
        payload: &[u8],
        limits: &Limits,
    ) -> Result<(), ProtocolError> {
        if self.remote.closed {
            return Err(ProtocolError::UnexpectedFrame);
        }
        match kind {
            FrameKind::Open | FrameKind::Data | FrameKind::Finish if self.remote.finished => {
                return Err(ProtocolError::UnexpectedFrame);
            }
            // The peer sent this before it saw our `Close`, so it is discarded.
            FrameKind::Open | FrameKind::Data if self.local.closed => {}
            FrameKind::Open | FrameKind::Data => self.buffer(payload, limits)?,
            FrameKind::Credit => {
                let credit =
                    u32::from_le_bytes(payload.try_into().map_err(|_| ProtocolError::Malformed)?);
                self.in_flight = self
                    .in_flight
                    .checked_sub(credit as usize)
                    .ok_or(ProtocolError::UnexpectedFrame)?;
            }
            FrameKind::Finish => self.remote.finished = true,
            FrameKind::Close | FrameKind::Goodbye => self.remote.closed = true,
        }
        self.wake();
        Ok(())
    }

    fn buffer(&mut self, payload: &[u8], limits: &Limits) -> Result<(), ProtocolError> {
        let needed = self.receive_buffer.len() + payload.len();
        limits.check(WINDOW, self.uncredited + needed)?;
        // The buffer's own growth could double its capacity to more than the window.
        self.receive_buffer
            .reserve_exact(needed.next_power_of_two() - self.receive_buffer.len());
        self.receive_buffer.extend(payload);
        Ok(())
    }

    /// Wakes the tasks that are waiting to read or write.
    pub(super) fn wake(&mut self) {
        for waker in [self.reader.take(), self.writer.take()]
            .into_iter()
            .flatten()
        {
            waker.wake();
        }
    }
}
