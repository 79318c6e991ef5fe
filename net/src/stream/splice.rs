//! This module relays a tunnel's bytes between two TCP sockets with splice(2), so that they are
//! never copied to user space.

#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use nix::libc;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::SetUsize;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with};
use tokio::io::Interest;
use tokio::net::TcpStream;
use weir_limits::egress::{PIPE_BYTES, PIPE_GATHER, PIPE_IDLE, STALL};
use weir_limits::{BufferPool, Deadline, Permit, lock};

use super::reader::BufferedReader;
use super::transport::SharedTransport;
use super::writer::BufferedWriter;
use crate::error::TransportError;

/// A tunnel that has moved this much is taken for a bulk transfer, and starts to wait for large
/// reads. The count starts again whenever such a wait times out.
const BULK_THRESHOLD_BYTES: usize = 1 << 20;

/// The socket option `SO_RCVLOWAT`, for which nix has no type of its own.
#[derive(Clone)]
struct ReceiveLowWatermark;

nix::setsockopt_impl!(
    ReceiveLowWatermark,
    libc::SOL_SOCKET,
    libc::SO_RCVLOWAT,
    usize,
    SetUsize
);

/// While this guard lives, a socket becomes readable only once it has received a given number of
/// bytes.
///
/// A wake-up costs the same for a small read as for a large one, so this makes a bulk transfer
/// cheaper.
struct LowWatermarkGuard(SharedTransport);

impl LowWatermarkGuard {
    fn new(io: &SharedTransport, bytes: usize) -> Self {
        let guard = Self(Arc::clone(io));
        guard.set_watermark(bytes);
        guard
    }

    fn set_watermark(&self, bytes: usize) {
        if let Some(socket) = lock(&self.0).tcp() {
            // The watermark is only an optimization.
            let _ = setsockopt(socket, ReceiveLowWatermark, &bytes);
        }
    }
}

/// Restores the default, after which the kernel reports any bytes that arrived in the meantime.
impl Drop for LowWatermarkGuard {
    fn drop(&mut self) {
        self.set_watermark(1);
    }
}

/// The pipe through which spliced bytes pass. It counts towards a limit on pipes.
struct Pipe {
    read_end: OwnedFd,
    write_end: OwnedFd,
    size: usize,
    _permit: Permit,
}

impl Pipe {
    /// Opens a large pipe, or returns `None` if there is none to be had.
    ///
    /// The kernel does not enlarge a pipe for a user who has too many, and a small pipe is slower
    /// than copying.
    fn open(buffers: &BufferPool) -> Option<Self> {
        let permit = buffers.pipe()?;
        let (read_end, write_end) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let size = buffers.limits().size(PIPE_BYTES);
        fcntl_setpipe_size(&write_end, size).ok()?;
        Some(Self {
            read_end,
            write_end,
            size,
            _permit: permit,
        })
    }

    /// Waits until `source` is readable, and moves its bytes into the pipe. Returns 0 at the end of
    /// the stream.
    async fn fill_from(&self, source: &SharedTransport) -> io::Result<usize> {
        let operation = |socket: &TcpStream| splice(socket, &self.write_end, self.size);
        poll_fn(|cx| poll_socket_io(source, Interest::READABLE, cx, operation)).await
    }

    /// Waits until `sink` is writable, and moves at most `max_len` bytes from the pipe into it.
    async fn drain_to(&self, sink: &SharedTransport, max_len: usize) -> io::Result<usize> {
        let operation = |socket: &TcpStream| splice(&self.read_end, socket, max_len);
        poll_fn(|cx| poll_socket_io(sink, Interest::WRITABLE, cx, operation)).await
    }
}

impl BufferedWriter {
    /// Forwards what `source` receives without copying it, until `source` goes idle or ends.
    ///
    /// `on_progress` is called whenever bytes arrive. This method does nothing unless both streams
    /// are plain TCP with nothing buffered, and a pipe is available. An error concerns this writer:
    /// `source` reports its own errors at its next read.
    pub async fn splice(
        &mut self,
        source: &mut BufferedReader,
        on_progress: impl Fn(),
    ) -> Result<(), TransportError> {
        let is_tcp = |io: &SharedTransport| lock(io).tcp().is_some();
        if !source.is_drained()
            || !self.staged.is_empty()
            || !is_tcp(&source.io)
            || !is_tcp(&self.io)
        {
            return Ok(());
        }
        let Some(pipe) = Pipe::open(source.buffers()) else {
            return Ok(());
        };

        let idle_timeout = Deadline::idle(&self.limits, PIPE_IDLE);
        let watermark_timeout = Deadline::idle(&self.limits, PIPE_GATHER);
        let write_timeout = Deadline::idle(&self.limits, STALL);
        let mut bulk_bytes = 0;
        let mut watermark = None;
        loop {
            if bulk_bytes >= BULK_THRESHOLD_BYTES && watermark.is_none() {
                watermark = Some(LowWatermarkGuard::new(&source.io, pipe.size / 2));
            }

            let read_timeout = if watermark.is_some() {
                watermark_timeout
            } else {
                idle_timeout
            };
            let Ok(read) = read_timeout.run(pipe.fill_from(&source.io)).await else {
                if watermark.is_none() {
                    // The source is idle, so the pipe is given back.
                    return Ok(());
                }
                // The bulk transfer is over, and its last bytes may be waiting below the watermark.
                watermark = None;
                bulk_bytes = 0;
                continue;
            };
            let mut in_pipe = match read {
                Ok(0) => return Ok(()),
                Ok(received) => received,
                Err(error) => {
                    source.terminal_result = Some(Err(error.into()));
                    return Ok(());
                }
            };
            on_progress();
            bulk_bytes = in_pipe.saturating_add(bulk_bytes);

            self.write_in_progress = true;
            while in_pipe > 0 {
                match write_timeout
                    .run(pipe.drain_to(&self.io, in_pipe))
                    .await??
                {
                    0 => return Err(TransportError::Io(ErrorKind::WriteZero)),
                    sent => in_pipe -= sent,
                }
            }
            self.write_in_progress = false;
        }
    }
}

fn splice(from: impl AsFd, to: impl AsFd, max_len: usize) -> io::Result<usize> {
    Ok(rustix::pipe::splice(
        from,
        None,
        to,
        None,
        max_len,
        SpliceFlags::NONBLOCK,
    )?)
}

/// Runs a non-blocking `operation` on the transport's socket once the socket is ready for it.
fn poll_socket_io(
    io: &SharedTransport,
    interest: Interest,
    cx: &mut Context<'_>,
    operation: impl Fn(&TcpStream) -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    let io = lock(io);
    let socket = io.tcp().ok_or(ErrorKind::Unsupported)?;
    loop {
        let readiness = if interest.is_readable() {
            socket.poll_read_ready(cx)
        } else {
            socket.poll_write_ready(cx)
        };
        ready!(readiness)?;
        match socket.try_io(interest, || operation(socket)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return Poll::Ready(result),
        }
    }
}
