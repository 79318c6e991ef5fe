//! This module reads and writes a child program's standard streams without blocking. It is for the
//! agent, the process that runs programs inside a long-lived sandbox on the host's behalf.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use weir_backend::wire::MAX_CHUNK_BYTES;
use weir_limits::lock;
use weir_proto::control::Text;

/// The largest size that an unprivileged process can give a pipe.
const MAX_PIPE_BYTES: usize = 1 << 20;

/// One end of a pipe, or the master side of a pseudo-terminal.
pub(super) struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    /// Makes `fd` non-blocking, and registers it with the runtime.
    pub(super) fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        rustix::io::ioctl_fionbio(&fd, true)?;
        weir_sys::async_fd::register(fd, Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    /// Returns the underlying descriptor.
    pub(super) fn fd(&self) -> &OwnedFd {
        self.0.get_ref()
    }

    /// Waits for the next chunk. Returns `None` at the end of the stream. This is cancel-safe.
    pub(super) async fn next_chunk(&self) -> Option<Vec<u8>> {
        tokio::task::coop::consume_budget().await;
        // A terminal reports its end as an error.
        let chunk = self
            .0
            .async_io(Interest::READABLE, |_| Ok(self.read()?))
            .await
            .ok()?;
        if chunk.is_empty() { None } else { Some(chunk) }
    }

    /// Returns the chunks that can be read without waiting. The iterator ends even if some program
    /// keeps writing.
    pub(super) fn drain(&self) -> impl Iterator<Item = Vec<u8>> {
        let mut total_bytes = 0;
        std::iter::from_fn(move || {
            if total_bytes >= MAX_PIPE_BYTES {
                return None;
            }
            let chunk = self.read().ok()?;
            total_bytes += chunk.len();
            if chunk.is_empty() { None } else { Some(chunk) }
        })
    }

    fn read(&self) -> Result<Vec<u8>, Errno> {
        let mut chunk = Vec::with_capacity(MAX_CHUNK_BYTES);
        rustix::io::read(self.fd(), rustix::buffer::spare_capacity(&mut chunk))?;
        Ok(chunk)
    }

    /// Writes all of `bytes`. Fails with `BrokenPipe` if the other end is closed.
    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            // A terminal that nobody has open stays both ready and full, so the loop would spin.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    /// Reads and discards the rest in the background, so that a program that is still running
    /// neither blocks nor gets SIGPIPE.
    pub(super) fn discard(self) {
        tokio::spawn(async move { while self.next_chunk().await.is_some() {} });
    }
}

/// Captures the beginning of what a program writes during a call.
///
/// A background task reads the pipe for as long as anything can write to it, and discards what
/// arrives between calls.
#[derive(Clone)]
pub(super) struct OutputCapture {
    pipe: Arc<Pipe>,
    captured: Arc<Mutex<CapturedOutput>>,
}

#[derive(Default)]
struct CapturedOutput {
    head: Vec<u8>,
    max_bytes: u64,
    total_bytes: u64,
}

impl OutputCapture {
    /// Returns the capture, and the end of its pipe to give to a program.
    pub(super) fn new() -> io::Result<(Self, io::PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        let capture = Self {
            pipe: Arc::new(Pipe::new(reader)?),
            captured: Arc::default(),
        };
        let background = capture.clone();
        tokio::spawn(async move {
            while let Some(chunk) = background.pipe.next_chunk().await {
                lock(&background.captured).add(&chunk);
            }
        });
        Ok((capture, writer))
    }

    /// Starts capturing, and keeps the first `max_bytes` of what is read from now on.
    pub(super) fn start(&self, max_bytes: u64) {
        *lock(&self.captured) = CapturedOutput {
            max_bytes,
            ..CapturedOutput::default()
        };
    }

    /// Stops capturing, and returns what was written since [`OutputCapture::start`].
    pub(super) fn take(&self) -> Text {
        let mut captured = lock(&self.captured);
        for chunk in self.pipe.drain() {
            captured.add(&chunk);
        }
        let CapturedOutput {
            head, total_bytes, ..
        } = std::mem::take(&mut *captured);
        Text {
            head: head.into(),
            bytes: total_bytes,
        }
    }
}

impl CapturedOutput {
    fn add(&mut self, chunk: &[u8]) {
        let remaining =
            usize::try_from(self.max_bytes.saturating_sub(self.total_bytes)).unwrap_or(usize::MAX);
        self.head.extend(&chunk[..chunk.len().min(remaining)]);
        self.total_bytes += chunk.len() as u64;
    }
}
