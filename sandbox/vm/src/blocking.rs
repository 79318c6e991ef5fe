//! Blocking access to the channel (the streams between host and guest), for synchronous code such
//! as a copy of files. Every wait has a timeout, because the guest may never answer.

use std::io::{self, Read, Write};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::vm::{ANSWER, FRAME_BYTES};

use crate::channel::ChannelStream;

/// Adapts a [`ChannelStream`] to [`Read`] and [`Write`].
///
/// It fails unless a full frame's worth of bytes moves within each `vm.answer_timeout`, so a peer
/// cannot keep it alive by trickling single bytes.
pub(crate) struct BlockingStream {
    stream: ChannelStream,
    limits: Limits,
    deadline: Instant,
    /// The bytes read or written since the deadline was last extended.
    transferred: usize,
}

impl BlockingStream {
    pub(crate) fn new(stream: ChannelStream, limits: &Limits) -> BlockingStream {
        BlockingStream {
            stream,
            limits: limits.clone(),
            deadline: answer_deadline(limits),
            transferred: 0,
        }
    }

    fn record_progress(&mut self, count: usize) {
        self.transferred += count;
        if self.transferred >= self.limits.size(FRAME_BYTES) {
            self.transferred = 0;
            self.deadline = answer_deadline(&self.limits);
        }
    }
}

impl Read for BlockingStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = block_until(self.deadline, &self.limits, self.stream.read(buffer))??;
        self.record_progress(count);
        Ok(count)
    }
}

impl Write for BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = block_until(self.deadline, &self.limits, self.stream.write(bytes))??;
        self.record_progress(count);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks this thread until `future` completes, for at most `vm.answer_timeout`.
pub(crate) fn block_on<T>(limits: &Limits, future: impl Future<Output = T>) -> io::Result<T> {
    block_until(answer_deadline(limits), limits, future)
}

/// Returns the instant that is one `vm.answer_timeout` from now.
pub(crate) fn answer_deadline(limits: &Limits) -> Instant {
    Instant::now() + limits.time(ANSWER)
}

/// Counts a hit of `vm.answer_timeout`, and returns the error that names it.
pub(crate) fn timeout_error(limits: &Limits) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, limits.hit(ANSWER))
}

fn block_until<T>(
    deadline: Instant,
    limits: &Limits,
    future: impl Future<Output = T>,
) -> io::Result<T> {
    let waker = Waker::from(Arc::new(ThreadWaker(thread::current())));
    // Tokio's cooperative budget is refilled only when a task yields to its runtime, which this
    // loop never does.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        let Some(remaining) = deadline.checked_duration_since(Instant::now()) else {
            return Err(timeout_error(limits));
        };
        thread::park_timeout(remaining);
    }
}

/// A waker that unparks a thread.
struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
