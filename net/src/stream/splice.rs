//! Moving bytes between two TCP sockets inside the kernel.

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
use weir_limits::{BufferPool, Deadline, Permit};

use super::{BufferedReader, BufferedWriter, SharedTransport, TransportError};
use crate::lock;

/// How much a tunnel moves before it gathers, and again after each time that it has waited in vain.
const BULK_THRESHOLD_BYTES: usize = 1 << 20;

/// While this lasts, a socket wakes its reader only for a large piece. A sender's small ones cost as much each.
struct LowWatermarkGuard(SharedTransport);

#[derive(Clone)]
struct ReceiveLowWatermark;

nix::setsockopt_impl!(ReceiveLowWatermark, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize, SetUsize);

impl LowWatermarkGuard {
    fn start(io: &SharedTransport, bytes: usize) -> Self {
        let watermark = Self(Arc::clone(io));
        watermark.wake_at(bytes);
        watermark
    }

    fn wake_at(&self, bytes: usize) {
        lock(&self.0).tcp().map(|socket| setsockopt(socket, ReceiveLowWatermark, &bytes));
    }
}

/// The kernel then reports what has come meanwhile.
impl Drop for LowWatermarkGuard {
    fn drop(&mut self) {
        self.wake_at(1);
    }
}

struct Pipe {
    read_end: OwnedFd,
    write_end: OwnedFd,
    size: usize,
    _permit: Permit,
}

impl Pipe {
    /// The kernel refuses to enlarge it for a user who has too many, and a small one is slower than copying.
    fn open(buffers: &BufferPool) -> Option<Self> {
        let permit = buffers.pipe()?;
        let (read_end, write_end) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let size = buffers.limits().size(PIPE_BYTES);
        fcntl_setpipe_size(&write_end, size).ok()?;
        Some(Self { read_end, write_end, size, _permit: permit })
    }
}

impl BufferedWriter {
    /// Sends on what `from` receives, without copying it, until that pauses or ends. `moved` hears of each piece.
    ///
    /// It does nothing unless both are plain TCP with nothing buffered, and a pipe is free. An error is this side's:
    /// `from` reports its own at its next fill.
    pub async fn splice(&mut self, from: &mut BufferedReader, on_progress: impl Fn()) -> Result<(), TransportError> {
        let is_tcp = |io: &SharedTransport| lock(io).tcp().is_some();
        let possible = from.is_drained() && self.staged.is_empty() && is_tcp(&from.io) && is_tcp(&self.io);
        let Some(pipe) = possible.then(|| Pipe::open(from.buffers())).flatten() else { return Ok(()) };
        let (pause, stall) = (Deadline::idle(&self.limits, PIPE_IDLE), Deadline::idle(&self.limits, STALL));
        let (linger, mut bulk_bytes, mut watermark) = (Deadline::idle(&self.limits, PIPE_GATHER), 0, None);
        loop {
            if bulk_bytes >= BULK_THRESHOLD_BYTES && watermark.is_none() {
                watermark = Some(LowWatermarkGuard::start(&from.io, pipe.size / 2));
            }
            let take = |socket: &TcpStream| transfer(socket, &pipe.write_end, pipe.size);
            let wait = if watermark.is_some() { linger } else { pause };
            let mut in_pipe = match wait.run(poll_fn(|cx| poll_socket_io(&from.io, Interest::READABLE, cx, take))).await
            {
                Err(_) if watermark.take().is_some() => {
                    bulk_bytes = 0;
                    continue;
                }
                Ok(Ok(0)) | Err(_) => return Ok(()),
                Ok(Ok(taken)) => taken,
                Ok(Err(error)) => {
                    from.terminal_result = Some(Err(error.into()));
                    return Ok(());
                }
            };
            on_progress();
            bulk_bytes = in_pipe.saturating_add(bulk_bytes);
            self.write_in_progress = true;
            while in_pipe > 0 {
                let give = |socket: &TcpStream| transfer(&pipe.read_end, socket, in_pipe);
                match stall.run(poll_fn(|cx| poll_socket_io(&self.io, Interest::WRITABLE, cx, give))).await?? {
                    0 => return Err(TransportError::AsyncTransport(ErrorKind::WriteZero)),
                    given => in_pipe -= given,
                }
            }
            self.write_in_progress = false;
        }
    }
}

fn transfer(from: impl AsFd, to: impl AsFd, max_len: usize) -> io::Result<usize> {
    Ok(rustix::pipe::splice(from, None, to, None, max_len, SpliceFlags::NONBLOCK)?)
}

fn poll_socket_io(
    io: &SharedTransport,
    interest: Interest,
    cx: &mut Context<'_>,
    operation: impl Fn(&TcpStream) -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    let io = lock(io);
    let socket = io.tcp().ok_or(ErrorKind::Unsupported)?;
    loop {
        ready!(if interest.is_readable() { socket.poll_read_ready(cx) } else { socket.poll_write_ready(cx) })?;
        match socket.try_io(interest, || operation(socket)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return Poll::Ready(outcome),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::{Read, Write};
    use std::net;

    use weir_limits::Limits;
    use weir_limits::egress::PIPES;

    use super::*;
    use crate::BufferedStream;

    fn connection(buffers: &BufferPool) -> (BufferedStream, net::TcpStream) {
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let local = listener.accept().unwrap().0;
        local.set_nonblocking(true).unwrap();
        (BufferedStream::new(TcpStream::from_std(local).unwrap(), buffers), peer)
    }

    #[tokio::test]
    async fn a_transfer_larger_than_its_pipe_arrives_whole() {
        let buffers = BufferPool::new(&Limits::default());
        let ((mut source, mut sender), (mut sink, mut receiver)) = (connection(&buffers), connection(&buffers));
        let sent: Vec<u8> = (0..1_000_000u32).flat_map(u32::to_le_bytes).collect();
        let copy = sent.clone();
        std::thread::spawn(move || sender.write_all(&copy).unwrap());
        let received = std::thread::spawn(move || {
            let mut all = Vec::new();
            receiver.read_to_end(&mut all).map(|_| all).unwrap()
        });
        let pieces = Cell::new(0);
        while source.reader.fill().await.unwrap() {
            sink.writer.write(source.reader.bytes(), &[]).await.unwrap();
            sink.writer.flush().await.unwrap();
            source.reader.consume(source.reader.bytes().len());
            sink.writer.splice(&mut source.reader, || pieces.set(pieces.get() + 1)).await.unwrap();
        }
        drop(sink);
        assert!(received.join().unwrap() == sent && pieces.get() > 0);
    }

    #[tokio::test]
    async fn what_follows_a_bulk_transfer_is_not_kept_waiting_for_more() {
        let limits = Limits::default();
        let buffers = BufferPool::new(&limits);
        let ((mut source, mut sender), (mut sink, mut receiver)) = (connection(&buffers), connection(&buffers));
        // The sender stays open, and goes on only once all that it has sent has arrived.
        let peers = std::thread::spawn(move || {
            for length in [4 * BULK_THRESHOLD_BYTES + 1, 1, 1] {
                std::thread::scope(|scope| {
                    scope.spawn(|| sender.write_all(&vec![7; length]).unwrap());
                    receiver.read_exact(&mut vec![0; length]).unwrap();
                });
            }
        });
        while !peers.is_finished() {
            sink.writer.splice(&mut source.reader, || ()).await.unwrap();
        }
        peers.join().unwrap();
        assert!(limits.reading(PIPE_GATHER).hits > 0);
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_splice_releases_its_pipe_and_nothing_is_spliced_without_one() {
        let limits = Limits::default();
        let buffers = BufferPool::new(&limits);
        let ((mut source, _sender), (mut sink, _receiver)) = (connection(&buffers), connection(&buffers));
        let mut taken: Vec<_> = std::iter::from_fn(|| buffers.pipe()).collect();
        assert_eq!(taken.len(), 8);
        for milliseconds in [0, 250] {
            let started = tokio::time::Instant::now();
            sink.writer.splice(&mut source.reader, || panic!("nothing was sent")).await.unwrap();
            assert_eq!(
                (started.elapsed().as_millis(), limits.reading(PIPES).in_use),
                (milliseconds, taken.len() as u64)
            );
            taken.pop();
        }
    }

    #[tokio::test]
    async fn a_reset_of_the_source_is_left_for_its_reader() {
        let buffers = BufferPool::new(&Limits::default());
        let ((mut source, sender), (mut sink, _receiver)) = (connection(&buffers), connection(&buffers));
        rustix::net::sockopt::set_socket_linger(&sender, Some(std::time::Duration::ZERO)).unwrap();
        drop(sender);
        assert_eq!(sink.writer.splice(&mut source.reader, || ()).await, Ok(()));
        assert_eq!(source.reader.fill().await, Err(TransportError::AsyncTransport(ErrorKind::ConnectionReset)));
    }
}
