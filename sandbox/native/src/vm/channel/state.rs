//! One end of the channel, without I/O: frames in, frames out, and the streams in between.
//!
//! Nothing is sent on a stream beyond the room that its reader has promised. So every frame that arrives can be
//! taken at once, and a stream that nobody reads holds up no other.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::task::{Poll, Waker};

use weir_limits::Limits;
use weir_limits::vm::{FRAME_BYTES, QUEUE_BYTES, STREAMS, WINDOW};

use super::frame::{Frame, HEADER, Kind, Violation};

/// Which end this is. The host's streams have even numbers, and the guest's odd.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::vm) enum Side {
    Host,
    Guest,
}

/// Why a channel is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::vm) enum End {
    /// Both ends said goodbye, so the port is between two frames each way.
    Left,
    /// The port failed or closed.
    Lost,
    Violated(Violation),
}

pub(in crate::vm) struct State {
    limits: Limits,
    side: Side,
    streams: HashMap<u32, Stream>,
    /// How many of them this end opened.
    opened: usize,
    next: u32,
    /// Streams that the other end opened, each with the length of its note.
    arrivals: VecDeque<(u32, usize)>,
    queue: Vec<u8>,
    /// Nothing more is queued once we have said goodbye.
    leaving: bool,
    end: Option<End>,
    /// Those who wait for an arrival, a free place or the end.
    watchers: Vec<Waker>,
    /// A writer found the queue full.
    crowded: bool,
}

#[derive(Default)]
struct Stream {
    inbox: VecDeque<u8>,
    /// Bytes that were read, and that the other end has not been told of.
    consumed: usize,
    /// Bytes that were sent, and that the other end has not given room for again.
    unacknowledged: usize,
    ours: Progress,
    theirs: Progress,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(Default)]
struct Progress {
    finished: bool,
    closed: bool,
}

impl State {
    pub(in crate::vm) fn new(side: Side, limits: &Limits) -> State {
        State {
            limits: limits.clone(),
            side,
            streams: HashMap::new(),
            opened: 0,
            next: side as u32,
            arrivals: VecDeque::new(),
            queue: Vec::new(),
            leaving: false,
            end: None,
            watchers: Vec::new(),
            crowded: false,
        }
    }

    /// Takes every whole frame of `input`, and returns their length.
    pub(in crate::vm) fn receive(&mut self, input: &[u8]) -> usize {
        let mut taken = 0;
        while self.end.is_none() {
            let applied = match Frame::parse(&input[taken..], &self.limits) {
                Ok(Some(frame)) => self.apply(frame).map(|()| taken += HEADER + frame.bytes.len()),
                Ok(None) => break,
                Err(violation) => Err(violation),
            };
            if let Err(violation) = applied {
                self.stop(End::Violated(violation));
            }
        }
        taken
    }

    fn apply(&mut self, Frame { kind, stream: id, bytes }: Frame<'_>) -> Result<(), Violation> {
        match kind {
            // A guest answers the host's goodbye, and has none of its own.
            Kind::Leave if self.side == Side::Host && !self.leaving => return Err(Violation::OutOfTurn),
            Kind::Leave => {
                self.leave();
                self.stop(End::Left);
                return Ok(());
            }
            _ if self.leaving => return Ok(()),
            Kind::Open if self.is_ours(id) || self.streams.contains_key(&id) => return Err(Violation::OutOfTurn),
            Kind::Open => {
                self.limits.check(STREAMS, self.streams.len() - self.opened + 1)?;
                self.streams.insert(id, Stream::default());
                self.arrivals.push_back((id, bytes.len()));
                self.watchers.drain(..).for_each(Waker::wake);
            }
            _ => {}
        }
        let stream = self.streams.get_mut(&id).filter(|stream| !stream.theirs.closed).ok_or(Violation::OutOfTurn)?;
        match kind {
            Kind::Open | Kind::Data | Kind::Finish if stream.theirs.finished => return Err(Violation::OutOfTurn),
            Kind::Open | Kind::Data if stream.ours.closed => {}
            Kind::Open | Kind::Data => {
                self.limits.check(WINDOW, stream.consumed + stream.inbox.len() + bytes.len())?;
                // Left to itself, the inbox would double its way past the window.
                let needed = stream.inbox.len() + bytes.len();
                stream.inbox.reserve_exact(needed.next_power_of_two() - stream.inbox.len());
                stream.inbox.extend(bytes);
            }
            Kind::Credit => {
                let given = u32::from_le_bytes(bytes.try_into().map_err(|_| Violation::Malformed)?) as usize;
                stream.unacknowledged = stream.unacknowledged.checked_sub(given).ok_or(Violation::OutOfTurn)?;
            }
            Kind::Finish => stream.theirs.finished = true,
            Kind::Close | Kind::Leave => stream.theirs.closed = true,
        }
        stream.wake();
        self.forget_if_closed(id);
        Ok(())
    }

    /// The frames to write next.
    pub(in crate::vm) fn transmit(&mut self) -> Vec<u8> {
        if std::mem::take(&mut self.crowded) {
            self.streams.values_mut().filter_map(|stream| stream.writer.take()).for_each(Waker::wake);
            self.watchers.drain(..).for_each(Waker::wake);
        }
        std::mem::take(&mut self.queue)
    }

    pub(super) fn has_output(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(in crate::vm) fn open(&mut self, note: &[u8], waker: &Waker) -> Poll<io::Result<u32>> {
        if self.is_over() {
            return Poll::Ready(Err(io::ErrorKind::NotConnected.into()));
        }
        self.limits.check(FRAME_BYTES, note.len()).map_err(io::Error::other)?;
        if self.opened >= self.limits.size(STREAMS) || self.is_crowded() {
            return self.watch(waker);
        }
        while self.streams.contains_key(&self.next) {
            self.next = self.next.wrapping_add(2);
        }
        let id = self.next;
        self.next = id.wrapping_add(2);
        self.streams.insert(id, Stream { unacknowledged: note.len(), ..Stream::default() });
        self.opened += 1;
        self.send(Kind::Open, id, note);
        Poll::Ready(Ok(id))
    }

    /// The next stream that the other end opened, with its note. `None` once the channel is over.
    pub(in crate::vm) fn accept(&mut self, waker: &Waker) -> Poll<Option<(u32, Vec<u8>)>> {
        if self.end.is_some() {
            return Poll::Ready(None);
        }
        let Some((id, length)) = self.arrivals.pop_front() else { return self.watch(waker) };
        let mut note = vec![0; length];
        let mut filled = 0;
        while let Poll::Ready(Ok(count @ 1..)) = self.read(id, &mut note[filled..], Waker::noop()) {
            filled += count;
        }
        Poll::Ready(Some((id, note)))
    }

    pub(in crate::vm) fn read(&mut self, id: u32, into: &mut [u8], waker: &Waker) -> Poll<io::Result<usize>> {
        let is_over = self.is_over();
        let stream = self.streams.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        if stream.inbox.is_empty() && !stream.theirs.finished {
            if stream.theirs.closed || is_over {
                return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
            }
            stream.inbox = VecDeque::new();
            stream.reader = Some(waker.clone());
            return Poll::Pending;
        }
        let count = stream.inbox.read(into)?;
        stream.consumed += count;
        if stream.consumed >= self.limits.size(WINDOW) / 2 && !stream.theirs.closed {
            let given = std::mem::take(&mut stream.consumed);
            self.send(Kind::Credit, id, &given.to_le_bytes()[..4]);
        }
        Poll::Ready(Ok(count))
    }

    pub(in crate::vm) fn write(&mut self, id: u32, bytes: &[u8], waker: &Waker) -> Poll<io::Result<usize>> {
        let (is_over, is_crowded) = (self.is_over(), self.is_crowded());
        let stream = self.streams.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        if is_over || stream.theirs.closed || stream.ours.finished {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let room = self.limits.size(WINDOW) - stream.unacknowledged;
        if room == 0 || is_crowded {
            stream.writer = Some(waker.clone());
            return Poll::Pending;
        }
        let count = bytes.len().min(room).min(self.limits.size(FRAME_BYTES));
        stream.unacknowledged += count;
        if count > 0 {
            self.send(Kind::Data, id, &bytes[..count]);
        }
        Poll::Ready(Ok(count))
    }

    /// Ready once nobody will read what is written. Takes the place of the stream's reader.
    pub(super) fn abandoned(&mut self, id: u32, waker: &Waker) -> Poll<()> {
        let is_over = self.is_over();
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| !stream.theirs.closed && !is_over) else {
            return Poll::Ready(());
        };
        stream.reader = Some(waker.clone());
        Poll::Pending
    }

    pub(super) fn finish(&mut self, id: u32) {
        if self.streams.get_mut(&id).is_some_and(|stream| !std::mem::replace(&mut stream.ours.finished, true)) {
            self.send(Kind::Finish, id, &[]);
        }
    }

    /// Makes sure that no `Finish` follows, so that the other end takes the stream as cut.
    pub(super) fn cut(&mut self, id: u32) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.ours.finished = true;
        }
    }

    pub(in crate::vm) fn close(&mut self, id: u32) {
        self.finish(id);
        if let Some(stream) = self.streams.get_mut(&id) {
            (stream.ours.closed, stream.inbox) = (true, VecDeque::new());
            self.send(Kind::Close, id, &[]);
            self.forget_if_closed(id);
        }
    }

    /// Says goodbye, which cuts every stream.
    pub(super) fn leave(&mut self) {
        self.send(Kind::Leave, 0, &[]);
        self.leaving = true;
        self.wake_all();
    }

    pub(super) fn stop(&mut self, end: End) {
        if *self.end.get_or_insert(end) != End::Left {
            self.queue = Vec::new();
        }
        self.wake_all();
    }

    pub(super) fn end(&self) -> Option<End> {
        self.end
    }

    pub(super) fn watch<T>(&mut self, waker: &Waker) -> Poll<T> {
        if !self.watchers.iter().any(|known| known.will_wake(waker)) {
            // Some may have given up. Those who have not will come back.
            if self.watchers.len() >= self.limits.size(STREAMS) * 2 {
                self.watchers.drain(..).for_each(Waker::wake);
            }
            self.watchers.push(waker.clone());
        }
        Poll::Pending
    }

    fn send(&mut self, kind: Kind, stream: u32, bytes: &[u8]) {
        if self.is_over() {
            return;
        }
        match self.limits.check(QUEUE_BYTES, self.queue.len() + HEADER + bytes.len()) {
            Ok(()) => Frame { kind, stream, bytes }.write(&mut self.queue),
            Err(exceeded) => self.stop(End::Violated(exceeded.into())),
        }
    }

    /// The rest of the queue is for frames that cannot wait, of which an honest peer causes only a few a stream.
    fn is_crowded(&mut self) -> bool {
        self.crowded |= self.queue.len() >= self.limits.size(QUEUE_BYTES) / 4;
        self.crowded
    }

    /// Each end frees a place only after both `Close` frames, so neither ever counts more streams than the opener.
    fn forget_if_closed(&mut self, id: u32) {
        if self.streams.get(&id).is_some_and(|stream| stream.ours.closed && stream.theirs.closed) {
            self.streams.remove(&id);
            if self.is_ours(id) {
                self.opened -= 1;
                self.watchers.drain(..).for_each(Waker::wake);
            }
        }
    }

    fn is_ours(&self, id: u32) -> bool {
        id % 2 == self.side as u32
    }

    fn is_over(&self) -> bool {
        self.leaving || self.end.is_some()
    }

    fn wake_all(&mut self) {
        self.streams.values_mut().for_each(Stream::wake);
        self.watchers.drain(..).for_each(Waker::wake);
    }
}

impl Stream {
    fn wake(&mut self) {
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }
}
