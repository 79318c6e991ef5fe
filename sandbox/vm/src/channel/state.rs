//! One end of the channel, without I/O: frames in, frames out, and the streams in between.
//!
//! Nothing is sent on a stream beyond the room that its reader has promised. So every frame that arrives can be
//! taken at once, and a stream that nobody reads holds up no other.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::task::{Poll, Waker};

use weir_limits::Limits;
use weir_limits::vm::{FRAME_BYTES, QUEUE_BYTES, STREAMS, WINDOW};

use super::frame::{Frame, FrameKind, HEADER_BYTES, ProtocolError};

/// Which end this is. The host's streams have even numbers, and the guest's odd.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Host,
    Guest,
}

/// Why a channel is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CloseReason {
    /// Both ends said goodbye, so the port is between two frames each way.
    Goodbye,
    /// The port failed or closed.
    PortClosed,
    ProtocolError(ProtocolError),
}

pub(crate) struct ChannelState {
    limits: Limits,
    side: Side,
    streams: HashMap<u32, StreamState>,
    /// How many of them this end opened.
    local_stream_count: usize,
    next_stream_id: u32,
    /// Streams that the other end opened, each with the length of its note.
    pending_accepts: VecDeque<(u32, usize)>,
    send_queue: Vec<u8>,
    /// Nothing more is queued once we have said goodbye.
    sent_goodbye: bool,
    close_reason: Option<CloseReason>,
    /// Those who wait for an arrival, a free place or the end.
    waiters: Vec<Waker>,
    /// A writer found the queue full.
    is_congested: bool,
}

#[derive(Default)]
struct StreamState {
    receive_buffer: VecDeque<u8>,
    /// Bytes that were read, and that the other end has not been told of.
    consumed: usize,
    /// Bytes that were sent, and that the other end has not given room for again.
    unacknowledged: usize,
    local: HalfState,
    remote: HalfState,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(Default)]
struct HalfState {
    finished: bool,
    closed: bool,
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

    /// Takes every whole frame of `input`, and returns their length.
    pub(crate) fn receive(&mut self, input: &[u8]) -> usize {
        let mut consumed = 0;
        while self.close_reason.is_none() {
            let applied = match Frame::parse(&input[consumed..], &self.limits) {
                Ok(Some(frame)) => self.apply(frame).map(|()| consumed += HEADER_BYTES + frame.payload.len()),
                Ok(None) => break,
                Err(error) => Err(error),
            };
            if let Err(error) = applied {
                self.terminate(CloseReason::ProtocolError(error));
            }
        }
        consumed
    }

    fn apply(&mut self, Frame { kind, stream_id: id, payload: bytes }: Frame<'_>) -> Result<(), ProtocolError> {
        match kind {
            // A guest answers the host's goodbye, and has none of its own.
            FrameKind::Leave if self.side == Side::Host && !self.sent_goodbye => {
                return Err(ProtocolError::UnexpectedFrame);
            }
            FrameKind::Leave => {
                self.send_goodbye();
                self.terminate(CloseReason::Goodbye);
                return Ok(());
            }
            _ if self.sent_goodbye => return Ok(()),
            FrameKind::Open if self.is_locally_opened(id) || self.streams.contains_key(&id) => {
                return Err(ProtocolError::UnexpectedFrame);
            }
            FrameKind::Open => {
                self.limits.check(STREAMS, self.streams.len() - self.local_stream_count + 1)?;
                self.streams.insert(id, StreamState::default());
                self.pending_accepts.push_back((id, bytes.len()));
                self.waiters.drain(..).for_each(Waker::wake);
            }
            _ => {}
        }
        let stream =
            self.streams.get_mut(&id).filter(|stream| !stream.remote.closed).ok_or(ProtocolError::UnexpectedFrame)?;
        match kind {
            FrameKind::Open | FrameKind::Data | FrameKind::Finish if stream.remote.finished => {
                return Err(ProtocolError::UnexpectedFrame);
            }
            FrameKind::Open | FrameKind::Data if stream.local.closed => {}
            FrameKind::Open | FrameKind::Data => {
                self.limits.check(WINDOW, stream.consumed + stream.receive_buffer.len() + bytes.len())?;
                // Left to itself, the inbox would double its way past the window.
                let needed = stream.receive_buffer.len() + bytes.len();
                stream.receive_buffer.reserve_exact(needed.next_power_of_two() - stream.receive_buffer.len());
                stream.receive_buffer.extend(bytes);
            }
            FrameKind::Credit => {
                let credit = u32::from_le_bytes(bytes.try_into().map_err(|_| ProtocolError::Malformed)?) as usize;
                stream.unacknowledged =
                    stream.unacknowledged.checked_sub(credit).ok_or(ProtocolError::UnexpectedFrame)?;
            }
            FrameKind::Finish => stream.remote.finished = true,
            FrameKind::Close | FrameKind::Leave => stream.remote.closed = true,
        }
        stream.wake();
        self.remove_if_closed(id);
        Ok(())
    }

    /// The frames to write next.
    pub(crate) fn transmit(&mut self) -> Vec<u8> {
        if std::mem::take(&mut self.is_congested) {
            self.streams.values_mut().filter_map(|stream| stream.writer.take()).for_each(Waker::wake);
            self.waiters.drain(..).for_each(Waker::wake);
        }
        std::mem::take(&mut self.send_queue)
    }

    pub(super) fn has_output(&self) -> bool {
        !self.send_queue.is_empty()
    }

    pub(crate) fn open(&mut self, header: &[u8], waker: &Waker) -> Poll<io::Result<u32>> {
        if self.is_closing() {
            return Poll::Ready(Err(io::ErrorKind::NotConnected.into()));
        }
        self.limits.check(FRAME_BYTES, header.len()).map_err(io::Error::other)?;
        if self.local_stream_count >= self.limits.size(STREAMS) || self.check_congestion() {
            return self.register_waiter(waker);
        }
        while self.streams.contains_key(&self.next_stream_id) {
            self.next_stream_id = self.next_stream_id.wrapping_add(2);
        }
        let id = self.next_stream_id;
        self.next_stream_id = id.wrapping_add(2);
        self.streams.insert(id, StreamState { unacknowledged: header.len(), ..StreamState::default() });
        self.local_stream_count += 1;
        self.enqueue(FrameKind::Open, id, header);
        Poll::Ready(Ok(id))
    }

    /// The next stream that the other end opened, with its note. `None` once the channel is over.
    pub(crate) fn accept(&mut self, waker: &Waker) -> Poll<Option<(u32, Vec<u8>)>> {
        if self.close_reason.is_some() {
            return Poll::Ready(None);
        }
        let Some((id, length)) = self.pending_accepts.pop_front() else { return self.register_waiter(waker) };
        let mut header = vec![0; length];
        let mut filled = 0;
        while let Poll::Ready(Ok(count @ 1..)) = self.read(id, &mut header[filled..], Waker::noop()) {
            filled += count;
        }
        Poll::Ready(Some((id, header)))
    }

    pub(crate) fn read(&mut self, id: u32, buffer: &mut [u8], waker: &Waker) -> Poll<io::Result<usize>> {
        let is_closing = self.is_closing();
        let stream = self.streams.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        if stream.receive_buffer.is_empty() && !stream.remote.finished {
            if stream.remote.closed || is_closing {
                return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
            }
            stream.receive_buffer = VecDeque::new();
            stream.reader = Some(waker.clone());
            return Poll::Pending;
        }
        let count = stream.receive_buffer.read(buffer)?;
        stream.consumed += count;
        if stream.consumed >= self.limits.size(WINDOW) / 2 && !stream.remote.closed {
            let credit = std::mem::take(&mut stream.consumed);
            self.enqueue(FrameKind::Credit, id, &credit.to_le_bytes()[..4]);
        }
        Poll::Ready(Ok(count))
    }

    pub(crate) fn write(&mut self, id: u32, bytes: &[u8], waker: &Waker) -> Poll<io::Result<usize>> {
        let (is_closing, is_congested) = (self.is_closing(), self.check_congestion());
        let stream = self.streams.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        if is_closing || stream.remote.closed || stream.local.finished {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let window = self.limits.size(WINDOW) - stream.unacknowledged;
        if window == 0 || is_congested {
            stream.writer = Some(waker.clone());
            return Poll::Pending;
        }
        let count = bytes.len().min(window).min(self.limits.size(FRAME_BYTES));
        stream.unacknowledged += count;
        if count > 0 {
            self.enqueue(FrameKind::Data, id, &bytes[..count]);
        }
        Poll::Ready(Ok(count))
    }

    /// Ready once nobody will read what is written. Takes the place of the stream's reader.
    pub(super) fn poll_peer_closed(&mut self, id: u32, waker: &Waker) -> Poll<()> {
        let is_closing = self.is_closing();
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| !stream.remote.closed && !is_closing) else {
            return Poll::Ready(());
        };
        stream.reader = Some(waker.clone());
        Poll::Pending
    }

    pub(super) fn finish(&mut self, id: u32) {
        if self.streams.get_mut(&id).is_some_and(|stream| !std::mem::replace(&mut stream.local.finished, true)) {
            self.enqueue(FrameKind::Finish, id, &[]);
        }
    }

    /// Makes sure that no `Finish` follows, so that the other end takes the stream as cut.
    pub(super) fn reset(&mut self, id: u32) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.local.finished = true;
        }
    }

    pub(crate) fn close(&mut self, id: u32) {
        self.finish(id);
        if let Some(stream) = self.streams.get_mut(&id) {
            (stream.local.closed, stream.receive_buffer) = (true, VecDeque::new());
            self.enqueue(FrameKind::Close, id, &[]);
            self.remove_if_closed(id);
        }
    }

    /// Says goodbye, which cuts every stream.
    pub(super) fn send_goodbye(&mut self) {
        self.enqueue(FrameKind::Leave, 0, &[]);
        self.sent_goodbye = true;
        self.wake_all();
    }

    pub(super) fn terminate(&mut self, reason: CloseReason) {
        if *self.close_reason.get_or_insert(reason) != CloseReason::Goodbye {
            self.send_queue = Vec::new();
        }
        self.wake_all();
    }

    pub(super) fn close_reason(&self) -> Option<CloseReason> {
        self.close_reason
    }

    pub(super) fn register_waiter<T>(&mut self, waker: &Waker) -> Poll<T> {
        if !self.waiters.iter().any(|known| known.will_wake(waker)) {
            // Some may have given up. Those who have not will come back.
            if self.waiters.len() >= self.limits.size(STREAMS) * 2 {
                self.waiters.drain(..).for_each(Waker::wake);
            }
            self.waiters.push(waker.clone());
        }
        Poll::Pending
    }

    fn enqueue(&mut self, kind: FrameKind, stream: u32, bytes: &[u8]) {
        if self.is_closing() {
            return;
        }
        match self.limits.check(QUEUE_BYTES, self.send_queue.len() + HEADER_BYTES + bytes.len()) {
            Ok(()) => Frame { kind, stream_id: stream, payload: bytes }.encode(&mut self.send_queue),
            Err(exceeded) => self.terminate(CloseReason::ProtocolError(exceeded.into())),
        }
    }

    /// The rest of the queue is for frames that cannot wait, of which an honest peer causes only a few a stream.
    fn check_congestion(&mut self) -> bool {
        self.is_congested |= self.send_queue.len() >= self.limits.size(QUEUE_BYTES) / 4;
        self.is_congested
    }

    /// Each end frees a place only after both `Close` frames, so neither ever counts more streams than the opener.
    fn remove_if_closed(&mut self, id: u32) {
        if self.streams.get(&id).is_some_and(|stream| stream.local.closed && stream.remote.closed) {
            self.streams.remove(&id);
            if self.is_locally_opened(id) {
                self.local_stream_count -= 1;
                self.waiters.drain(..).for_each(Waker::wake);
            }
        }
    }

    fn is_locally_opened(&self, id: u32) -> bool {
        id % 2 == self.side as u32
    }

    fn is_closing(&self) -> bool {
        self.sent_goodbye || self.close_reason.is_some()
    }

    fn wake_all(&mut self) {
        self.streams.values_mut().for_each(StreamState::wake);
        self.waiters.drain(..).for_each(Waker::wake);
    }
}

impl StreamState {
    fn wake(&mut self) {
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }
}
