//! Using the channel from code that blocks, such as a copy of files, without ever waiting for good.

use std::io::{self, Read, Write};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::vm::{ANSWER, FRAME_BYTES};

use super::ChannelStream;

/// A stream that fails unless it ends, or moves a frame's worth of bytes, within each `vm.answer_timeout`.
pub(super) struct BlockingStream {
    stream: ChannelStream,
    limits: Limits,
    due: Instant,
    moved: usize,
}

impl BlockingStream {
    pub(super) fn new(stream: ChannelStream, limits: &Limits) -> BlockingStream {
        BlockingStream { stream, limits: limits.clone(), due: answer_deadline(limits), moved: 0 }
    }

    fn count(&mut self, moved: usize) -> usize {
        self.moved += moved;
        if self.moved >= self.limits.size(FRAME_BYTES) {
            (self.moved, self.due) = (0, answer_deadline(&self.limits));
        }
        moved
    }
}

impl Read for BlockingStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        wait_until(self.due, &self.limits, self.stream.read(into))?.map(|count| self.count(count))
    }
}

impl Write for BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        wait_until(self.due, &self.limits, self.stream.write(bytes))?.map(|count| self.count(count))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks this thread until `work` is done, for at most `vm.answer_timeout`.
pub(super) fn block_on<T>(limits: &Limits, work: impl Future<Output = T>) -> io::Result<T> {
    wait_until(answer_deadline(limits), limits, work)
}

pub(super) fn answer_deadline(limits: &Limits) -> Instant {
    Instant::now() + limits.time(ANSWER)
}

pub(super) fn timeout_error(limits: &Limits) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, limits.hit(ANSWER))
}

fn wait_until<T>(due: Instant, limits: &Limits, work: impl Future<Output = T>) -> io::Result<T> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // A task's turn is only renewed when it yields to its runtime, which this never does.
    let mut work = pin!(tokio::task::coop::unconstrained(work));
    loop {
        if let Poll::Ready(done) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(done);
        }
        thread::park_timeout(due.checked_duration_since(Instant::now()).ok_or_else(|| timeout_error(limits))?);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
