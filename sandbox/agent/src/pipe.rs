//! The agent's end of a program's standard streams.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use weir_backend::wire::MAX_CHUNK_BYTES;
use weir_limits::lock;
use weir_proto::control::Text;

use crate::sys;

/// The most that a pipe can be made to hold without privilege.
const MAX_PIPE_BYTES: usize = 1 << 20;

/// One end of a pipe or of a terminal.
pub(super) struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    pub(super) fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        rustix::io::ioctl_fionbio(&fd, true)?;
        sys::register(fd, Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    pub(super) fn fd(&self) -> &OwnedFd {
        self.0.get_ref()
    }

    /// The next piece, or `None` at the end. Cancel-safe.
    pub(super) async fn next_chunk(&self) -> Option<Vec<u8>> {
        tokio::task::coop::consume_budget().await;
        // A terminal ends with an error.
        self.0.async_io(Interest::READABLE, |_| Ok(self.read()?)).await.ok().filter(|chunk| !chunk.is_empty())
    }

    /// What has been written so far. It ends even if some program goes on writing.
    pub(super) fn drain(&self) -> impl Iterator<Item = Vec<u8>> {
        let mut taken = 0;
        std::iter::from_fn(move || {
            let chunk = (taken < MAX_PIPE_BYTES).then(|| self.read().ok())?.filter(|chunk| !chunk.is_empty())?;
            taken += chunk.len();
            Some(chunk)
        })
    }

    fn read(&self) -> Result<Vec<u8>, Errno> {
        let mut chunk = Vec::with_capacity(MAX_CHUNK_BYTES);
        rustix::io::read(self.fd(), rustix::buffer::spare_capacity(&mut chunk))?;
        Ok(chunk)
    }

    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            // A terminal that nobody has open stays both ready and full.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    /// Keeps reading, so that a program left in the background neither blocks nor gets SIGPIPE.
    pub(super) fn discard(self) {
        tokio::spawn(async move { while self.next_chunk().await.is_some() {} });
    }
}

/// Reads a pipe for as long as anything can write to it, and keeps the start of what comes during a call.
pub(super) struct OutputCapture(Arc<(Pipe, Mutex<CapturedOutput>)>);

#[derive(Default)]
struct CapturedOutput {
    head: Vec<u8>,
    max_bytes: u64,
    total_bytes: u64,
}

impl OutputCapture {
    /// With the end to give to a program.
    pub(super) fn new() -> io::Result<(Self, io::PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        let shared = Arc::new((Pipe::new(reader)?, Mutex::default()));
        let tap = Self(Arc::clone(&shared));
        tokio::spawn(async move {
            while let Some(chunk) = tap.0.0.next_chunk().await {
                tap.captured().add(&chunk);
            }
        });
        Ok((Self(shared), writer))
    }

    /// Keeps up to `most` bytes of what is read from here on.
    pub(super) fn start(&self, max_bytes: u64) {
        *self.captured() = CapturedOutput { max_bytes, ..CapturedOutput::default() };
    }

    /// All that was written since [`OutputCapture::keep`]. Nothing more is kept.
    pub(super) fn take(&self) -> Text {
        let mut captured = self.captured();
        self.0.0.drain().for_each(|chunk| captured.add(&chunk));
        let CapturedOutput { head, total_bytes: bytes, .. } = std::mem::take(&mut *captured);
        Text { head: head.into(), bytes }
    }

    fn captured(&self) -> MutexGuard<'_, CapturedOutput> {
        lock(&self.0.1)
    }
}

impl CapturedOutput {
    fn add(&mut self, chunk: &[u8]) {
        let remaining = usize::try_from(self.max_bytes.saturating_sub(self.total_bytes)).unwrap_or(usize::MAX);
        self.head.extend(&chunk[..chunk.len().min(remaining)]);
        self.total_bytes += chunk.len() as u64;
    }
}
