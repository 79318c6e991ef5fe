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
use weir_limits::{Buffers, Deadline, Permit};

use super::{Reader, Shared, WireError, Writer};
use crate::lock;

/// How much a tunnel moves before it gathers, and again after each time that it has waited in vain.
const STREAK: usize = 1 << 20;

/// While this lasts, a socket wakes its reader only for a large piece. A sender's small ones cost as much each.
struct Gathering(Shared);

#[derive(Clone)]
struct LowWater;

nix::setsockopt_impl!(LowWater, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize, SetUsize);

impl Gathering {
    fn start(io: &Shared, bytes: usize) -> Self {
        let gathering = Self(Arc::clone(io));
        gathering.wake_at(bytes);
        gathering
    }

    fn wake_at(&self, bytes: usize) {
        lock(&self.0).tcp().map(|socket| setsockopt(socket, LowWater, &bytes));
    }
}

/// The kernel then reports what has come meanwhile.
impl Drop for Gathering {
    fn drop(&mut self) {
        self.wake_at(1);
    }
}

struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    size: usize,
    _permit: Permit,
}

impl Pipe {
    /// The kernel refuses to enlarge it for a user who has too many, and a small one is slower than copying.
    fn open(buffers: &Buffers) -> Option<Self> {
        let permit = buffers.pipe()?;
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let size = buffers.limits().size(PIPE_BYTES);
        fcntl_setpipe_size(&inlet, size).ok()?;
        Some(Self { outlet, inlet, size, _permit: permit })
    }
}

impl Writer {
    /// Sends on what `from` receives, without copying it, until that pauses or ends. `moved` hears of each piece.
    ///
    /// It does nothing unless both are plain TCP with nothing buffered, and a pipe is free. An error is this side's:
    /// `from` reports its own at its next fill.
    pub async fn splice(&mut self, from: &mut Reader, moved: impl Fn()) -> Result<(), WireError> {
        let is_tcp = |io: &Shared| lock(io).tcp().is_some();
        let possible = from.is_drained() && self.staged.is_empty() && is_tcp(&from.io) && is_tcp(&self.io);
        let Some(pipe) = possible.then(|| Pipe::open(from.buffers())).flatten() else { return Ok(()) };
        let (pause, stall) = (Deadline::idle(&self.limits, PIPE_IDLE), Deadline::idle(&self.limits, STALL));
        let (linger, mut streak, mut gathering) = (Deadline::idle(&self.limits, PIPE_GATHER), 0, None);
        loop {
            if streak >= STREAK && gathering.is_none() {
                gathering = Some(Gathering::start(&from.io, pipe.size / 2));
            }
            let take = |socket: &TcpStream| transfer(socket, &pipe.inlet, pipe.size);
            let wait = if gathering.is_some() { linger } else { pause };
            let mut held = match wait.run(poll_fn(|cx| when_ready(&from.io, Interest::READABLE, cx, take))).await {
                Err(_) if gathering.take().is_some() => {
                    streak = 0;
                    continue;
                }
                Ok(Ok(0)) | Err(_) => return Ok(()),
                Ok(Ok(taken)) => taken,
                Ok(Err(error)) => {
                    from.ending = Some(Err(error.into()));
                    return Ok(());
                }
            };
            moved();
            streak = held.saturating_add(streak);
            self.sending = true;
            while held > 0 {
                let give = |socket: &TcpStream| transfer(&pipe.outlet, socket, held);
                match stall.run(poll_fn(|cx| when_ready(&self.io, Interest::WRITABLE, cx, give))).await?? {
                    0 => return Err(WireError::Io(ErrorKind::WriteZero)),
                    given => held -= given,
                }
            }
            self.sending = false;
        }
    }
}

fn transfer(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(rustix::pipe::splice(from, None, to, None, most, SpliceFlags::NONBLOCK)?)
}

fn when_ready(
    io: &Shared,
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
    use crate::Wire;

    fn connection(buffers: &Buffers) -> (Wire, net::TcpStream) {
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let far = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let near = listener.accept().unwrap().0;
        near.set_nonblocking(true).unwrap();
        (Wire::new(TcpStream::from_std(near).unwrap(), buffers), far)
    }

    #[tokio::test]
    async fn a_transfer_larger_than_its_pipe_arrives_whole() {
        let buffers = Buffers::new(&Limits::default());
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
        let buffers = Buffers::new(&limits);
        let ((mut source, mut sender), (mut sink, mut receiver)) = (connection(&buffers), connection(&buffers));
        // The sender stays open, and goes on only once all that it has sent has arrived.
        let peers = std::thread::spawn(move || {
            for length in [4 * STREAK + 1, 1, 1] {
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
    async fn a_pause_gives_the_pipe_back_and_without_one_nothing_is_spliced() {
        let limits = Limits::default();
        let buffers = Buffers::new(&limits);
        let ((mut source, _sender), (mut sink, _receiver)) = (connection(&buffers), connection(&buffers));
        let mut taken: Vec<_> = std::iter::from_fn(|| buffers.pipe()).collect();
        assert_eq!(taken.len(), 8);
        for milliseconds in [0, 250] {
            let began = tokio::time::Instant::now();
            sink.writer.splice(&mut source.reader, || panic!("nothing was sent")).await.unwrap();
            assert_eq!((began.elapsed().as_millis(), limits.reading(PIPES).in_use), (milliseconds, taken.len() as u64));
            taken.pop();
        }
    }

    #[tokio::test]
    async fn a_reset_of_the_source_is_left_for_its_reader() {
        let buffers = Buffers::new(&Limits::default());
        let ((mut source, sender), (mut sink, _receiver)) = (connection(&buffers), connection(&buffers));
        rustix::net::sockopt::set_socket_linger(&sender, Some(std::time::Duration::ZERO)).unwrap();
        drop(sender);
        assert_eq!(sink.writer.splice(&mut source.reader, || ()).await, Ok(()));
        assert_eq!(source.reader.fill().await, Err(WireError::Io(ErrorKind::ConnectionReset)));
    }
}
