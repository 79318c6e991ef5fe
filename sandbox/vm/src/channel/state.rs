//! The state machine for one end of the channel, which multiplexes the streams between host and
//! guest over one serial port. It does no I/O: frames go in through [`ChannelState::receive`], and
//! come out through [`ChannelState::transmit`].
//!
//! Each stream has credit-based flow control: a sender never has more than `vm.stream_window` bytes
//! outstanding. So every frame that arrives can be buffered at once, and a stream that nobody reads
//! blocks no other.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::task::{Poll, Waker};

use weir_limits::Limits;
use weir_limits::vm::{FRAME_BYTES, QUEUE_BYTES, STREAMS, WINDOW};

use super::frame::{Frame, FrameKind, HEADER_BYTES, ProtocolError};
use super::stream_state::StreamState;

/// Identifies an end of the channel. Streams that the host opens have even ids, and the guest's
/// have odd ids.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Host = 0,
    Guest = 1,
}

/// The reason that a channel has closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CloseReason {
    /// Both ends sent `Goodbye`. The port is at a frame boundary in both directions, so a new
    /// channel can reuse it.
    Goodbye,
    /// The port failed or reached its end.
    PortClosed,
    /// The peer violated the protocol.
    ProtocolError(ProtocolError),
}

/// One end of the channel, with all of its streams.
pub(crate) struct ChannelState {
    limits: Limits,
    side: Side,
    streams: HashMap<u32, StreamState>,
    /// The number of `streams` that this end opened.
    local_stream_count: usize,
    next_stream_id: u32,
    pending_accepts: VecDeque<PendingAccept>,
    /// Encoded frames that are waiting to be written to the port.
    send_queue: Vec<u8>,
    /// Whether this end has sent `Goodbye`, after which it queues nothing more.
    sent_goodbye: bool,
    close_reason: Option<CloseReason>,
    /// The tasks that are waiting to accept a stream, to open one, or for the channel to close.
    waiters: Vec<Waker>,
    /// Whether a writer has found the send queue too full, and so must be woken when it drains.
    is_congested: bool,
}

/// A stream that the peer has opened and that has not been accepted yet.
struct PendingAccept {
    id: u32,
    /// The length of the stream's header, which is at the front of its receive buffer.
    header_bytes: usize,
}

impl ChannelState {
    pub(crate) fn new(side: Side, limits: &Limits) -> ChannelState {
        ChannelState {
            limits: limits.clone(),
            side,
            streams: HashMap::new(),
            local_stream_count: 0,
            next_stream_id: side as u32,
            pending_accepts: VecDeque::new(),
            send_queue: Vec::new(),
            sent_goodbye: false,
            close_reason: None,
            waiters: Vec::new(),
            is_congested: false,
        }
    }

    /// Processes every complete frame in `input`, and returns the number of bytes consumed. A
    /// protocol error closes the channel.
    pub(crate) fn receive(&mut self, input: &[u8]) -> usize {
        let mut consumed = 0;
        while self.close_reason.is_none() {
            match self.receive_frame(&input[consumed..]) {
                Ok(Some(length)) => consumed += length,
                Ok(None) => break,
                Err(error) => self.terminate(CloseReason::ProtocolError(error)),
            }
        }
        consumed
    }

    /// Processes the frame at the start of `input`. Returns its length, or `None` if it is
    /// incomplete.
    fn receive_frame(&mut self, input: &[u8]) -> Result<Option<usize>, ProtocolError> {
        let Some(frame) = Frame::parse(input, &self.limits)? else {
            return Ok(None);
        };
        if frame.kind == FrameKind::Goodbye {
            self.receive_goodbye()?;
        } else if !self.sent_goodbye {
            if frame.kind == FrameKind::Open {
                self.add_remote_stream(frame.stream_id, frame.payload.len())?;
            }
            let stream = self
                .streams
                .get_mut(&frame.stream_id)
                .ok_or(ProtocolError::UnexpectedFrame)?;
            stream.receive(frame.kind, frame.payload, &self.limits)?;
            self.remove_if_closed(frame.stream_id);
        }
        Ok(Some(HEADER_BYTES + frame.payload.len()))
    }

    fn receive_goodbye(&mut self) -> Result<(), ProtocolError> {
        // Only the host may begin a shutdown. A guest sends `Goodbye` only in reply.
        if self.side == Side::Host && !self.sent_goodbye {
            return Err(ProtocolError::UnexpectedFrame);
        }
        self.send_goodbye();
        self.terminate(CloseReason::Goodbye);
        Ok(())
    }

    fn add_remote_stream(&mut self, id: u32, header_bytes: usize) -> Result<(), ProtocolError> {
        if self.is_locally_opened(id) || self.streams.contains_key(&id) {
            return Err(ProtocolError::UnexpectedFrame);
        }
        let remote_stream_count = self.streams.len() - self.local_stream_count;
        self.limits.check(STREAMS, remote_stream_count + 1)?;
        self.streams.insert(id, StreamState::default());
        self.pending_accepts
            .push_back(PendingAccept { id, header_bytes });
        self.wake_waiters();
        Ok(())
    }

    /// Takes the queued frames for writing to the port, and wakes the writers that were waiting for
    /// space.
    pub(crate) fn transmit(&mut self) -> Vec<u8> {
        if std::mem::take(&mut self.is_congested) {
            self.streams
                .values_mut()
                .filter_map(|stream| stream.writer.take())
                .for_each(Waker::wake);
            self.wake_waiters();
        }
        std::mem::take(&mut self.send_queue)
    }

    pub(super) fn has_output(&self) -> bool {
        !self.send_queue.is_empty()
    }

    /// Opens a stream that starts with `header`, and returns its id. It is pending while this end
    /// has `vm.streams` open.
    pub(crate) fn open(&mut self, header: &[u8], waker: &Waker) -> Poll<io::Result<u32>> {
        if self.is_closing() {
            return Poll::Ready(Err(io::ErrorKind::NotConnected.into()));
        }
        self.limits
            .check(FRAME_BYTES, header.len())
            .map_err(io::Error::other)?;
        if self.local_stream_count >= self.limits.size(STREAMS) || self.check_congestion() {
            return self.register_waiter(waker);
        }

        // Ids step by two to keep their parity. After they wrap around, those still in use are
        // skipped.
        while self.streams.contains_key(&self.next_stream_id) {
            self.next_stream_id = self.next_stream_id.wrapping_add(2);
        }
        let id = self.next_stream_id;
        self.next_stream_id = id.wrapping_add(2);

        self.streams.insert(
            id,
            StreamState {
                in_flight: header.len(),
                ..StreamState::default()
            },
        );
        self.local_stream_count += 1;
        self.enqueue(FrameKind::Open, id, header);
        Poll::Ready(Ok(id))
    }

    /// Returns the id and header of the next stream that the peer opened, or `None` once the
    /// channel has closed.
    pub(crate) fn accept(&mut self, waker: &Waker) -> Poll<Option<(u32, Vec<u8>)>> {
        if self.close_reason.is_some() {
            return Poll::Ready(None);
        }
        let Some(PendingAccept { id, header_bytes }) = self.pending_accepts.pop_front() else {
            return self.register_waiter(waker);
        };

        // The header is read like any other data, so that the peer gets credit for it.
        let mut header = vec![0; header_bytes];
        let mut filled = 0;
        while let Poll::Ready(Ok(count @ 1..)) = self.read(id, &mut header[filled..], Waker::noop())
        {
            filled += count;
        }
        Poll::Ready(Some((id, header)))
    }

    /// Reads from a stream. It returns zero after the peer has finished, and an error after the
    /// peer has reset the stream.
    pub(crate) fn read(
        &mut self,
        id: u32,
        buffer: &mut [u8],
        waker: &Waker,
    ) -> Poll<io::Result<usize>> {
        let is_closing = self.is_closing();
        let stream = self
            .streams
            .get_mut(&id)
            .ok_or(io::ErrorKind::NotConnected)?;
        if stream.receive_buffer.is_empty() && !stream.remote.finished {
            if stream.remote.closed || is_closing {
                return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
            }
            // An idle stream keeps no buffer.
            stream.receive_buffer = VecDeque::new();
            stream.reader = Some(waker.clone());
            return Poll::Pending;
        }

        let count = stream.receive_buffer.read(buffer)?;
        stream.uncredited += count;
        // Credit is returned in batches of half a window.
        if stream.uncredited >= self.limits.size(WINDOW) / 2 && !stream.remote.closed {
            let credit = std::mem::take(&mut stream.uncredited);
            self.enqueue(
                FrameKind::Credit,
                id,
                &credit.to_le_bytes()[..size_of::<u32>()],
            );
        }
        Poll::Ready(Ok(count))
    }

    /// Queues as much of `bytes` as one frame and the stream's window allow.
    pub(crate) fn write(
        &mut self,
        id: u32,
        bytes: &[u8],
        waker: &Waker,
    ) -> Poll<io::Result<usize>> {
        let is_closing = self.is_closing();
        let is_congested = self.check_congestion();
        let stream = self
            .streams
            .get_mut(&id)
            .ok_or(io::ErrorKind::NotConnected)?;
        if is_closing || stream.remote.closed || stream.local.finished {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let window = self.limits.size(WINDOW) - stream.in_flight;
        if window == 0 || is_congested {
            stream.writer = Some(waker.clone());
            return Poll::Pending;
        }

        let count = bytes.len().min(window).min(self.limits.size(FRAME_BYTES));
        stream.in_flight += count;
        if count > 0 {
            self.enqueue(FrameKind::Data, id, &bytes[..count]);
        }
        Poll::Ready(Ok(count))
    }

    /// Is ready once the peer has dropped the stream. It replaces the waker of any pending read.
    pub(super) fn poll_peer_closed(&mut self, id: u32, waker: &Waker) -> Poll<()> {
        let is_closing = self.is_closing();
        match self.streams.get_mut(&id) {
            Some(stream) if !stream.remote.closed && !is_closing => {
                stream.reader = Some(waker.clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    /// Half-closes a stream, so that the peer reads its end.
    pub(super) fn finish(&mut self, id: u32) {
        if let Some(stream) = self.streams.get_mut(&id)
            && !stream.local.finished
        {
            stream.local.finished = true;
            self.enqueue(FrameKind::Finish, id, &[]);
        }
    }

    /// Suppresses the stream's `Finish` frame, so that the peer sees the coming close as a reset.
    pub(super) fn reset(&mut self, id: u32) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.local.finished = true;
        }
    }

    /// Drops this end of a stream, finishing it first unless it has been reset.
    pub(crate) fn close(&mut self, id: u32) {
        self.finish(id);
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.local.closed = true;
            stream.receive_buffer = VecDeque::new();
            self.enqueue(FrameKind::Close, id, &[]);
            self.remove_if_closed(id);
        }
    }

    /// Queues this end's last frame. Every stream then behaves as if it had been reset.
    pub(super) fn send_goodbye(&mut self) {
        self.enqueue(FrameKind::Goodbye, 0, &[]);
        self.sent_goodbye = true;
        self.wake_all();
    }

    /// Closes the channel, keeping the first reason given. Queued frames are still sent only after
    /// an orderly shutdown.
    pub(super) fn terminate(&mut self, reason: CloseReason) {
        let first_reason = *self.close_reason.get_or_insert(reason);
        if first_reason != CloseReason::Goodbye {
            self.send_queue = Vec::new();
        }
        self.wake_all();
    }

    pub(super) fn close_reason(&self) -> Option<CloseReason> {
        self.close_reason
    }

    pub(super) fn poll_closed(&mut self, waker: &Waker) -> Poll<CloseReason> {
        match self.close_reason {
            Some(reason) => Poll::Ready(reason),
            None => self.register_waiter(waker),
        }
    }

    fn register_waiter<T>(&mut self, waker: &Waker) -> Poll<T> {
        if !self.waiters.iter().any(|waiter| waiter.will_wake(waker)) {
            // Cancelled tasks leave their wakers here. Waking them all bounds the list, and live
            // tasks register again.
            if self.waiters.len() >= self.limits.size(STREAMS) * 2 {
                self.wake_waiters();
            }
            self.waiters.push(waker.clone());
        }
        Poll::Pending
    }

    /// Queues a frame. The queue overflows only if the peer keeps causing frames without reading
    /// them, which is a protocol error.
    fn enqueue(&mut self, kind: FrameKind, stream_id: u32, payload: &[u8]) {
        if self.is_closing() {
            return;
        }
        match self.limits.check(
            QUEUE_BYTES,
            self.send_queue.len() + HEADER_BYTES + payload.len(),
        ) {
            Ok(()) => Frame {
                kind,
                stream_id,
                payload,
            }
            .encode(&mut self.send_queue),
            Err(exceeded) => self.terminate(CloseReason::ProtocolError(exceeded.into())),
        }
    }

    /// Returns whether data must wait for the send queue to drain, which it must once the queue is
    /// a quarter full.
    ///
    /// The rest of the queue is reserved for control frames, which cannot wait. A well-behaved peer
    /// causes only a few of those for each stream.
    fn check_congestion(&mut self) -> bool {
        self.is_congested |= self.send_queue.len() >= self.limits.size(QUEUE_BYTES) / 4;
        self.is_congested
    }

    /// Forgets a stream once both ends have closed it. Because the opener waits for both, its peer
    /// never counts more open streams than it does.
    fn remove_if_closed(&mut self, id: u32) {
        if self
            .streams
            .get(&id)
            .is_some_and(|stream| stream.local.closed && stream.remote.closed)
        {
            self.streams.remove(&id);
            if self.is_locally_opened(id) {
                self.local_stream_count -= 1;
                self.wake_waiters();
            }
        }
    }

    fn is_locally_opened(&self, id: u32) -> bool {
        id % 2 == self.side as u32
    }

    fn is_closing(&self) -> bool {
        self.sent_goodbye || self.close_reason.is_some()
    }

    fn wake_waiters(&mut self) {
        self.waiters.drain(..).for_each(Waker::wake);
    }

    fn wake_all(&mut self) {
        self.streams.values_mut().for_each(StreamState::wake);
        self.wake_waiters();
    }
}
