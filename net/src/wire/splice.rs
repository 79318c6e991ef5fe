//! Moving bytes between two TCP sockets inside the kernel.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with};
use tokio::io::Interest;
use tokio::net::TcpStream;
use weir_limits::egress::{PIPE_BYTES, PIPE_IDLE, STALL};
use weir_limits::{Buffers, Deadline, Permit};

use super::{Reader, Shared, WireError, Writer};
use crate::lock;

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
        loop {
            let take = |socket: &TcpStream| transfer(socket, &pipe.inlet, pipe.size);
            let mut held = match pause.run(poll_fn(|cx| when_ready(&from.io, Interest::READABLE, cx, take))).await {
                Ok(Ok(0)) | Err(_) => return Ok(()),
                Ok(Ok(taken)) => taken,
                Ok(Err(error)) => {
                    from.ending = Some(Err(error.into()));
                    return Ok(());
                }
            };
            moved();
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
