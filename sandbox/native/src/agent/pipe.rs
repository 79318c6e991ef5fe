//! The agent's end of a program's standard streams.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use weir_backend::wire::PIECE;
use weir_limits::lock;
use weir_proto::control::Text;

use crate::sys;

/// The most that a pipe can be made to hold without privilege.
const CAPACITY: usize = 1 << 20;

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
    pub(super) async fn next(&self) -> Option<Vec<u8>> {
        tokio::task::coop::consume_budget().await;
        // A terminal ends with an error.
        self.0.async_io(Interest::READABLE, |_| Ok(self.read()?)).await.ok().filter(|piece| !piece.is_empty())
    }

    /// What has been written so far. It ends even if some program goes on writing.
    pub(super) fn pending(&self) -> impl Iterator<Item = Vec<u8>> {
        let mut taken = 0;
        std::iter::from_fn(move || {
            let piece = (taken < CAPACITY).then(|| self.read().ok())?.filter(|piece| !piece.is_empty())?;
            taken += piece.len();
            Some(piece)
        })
    }

    fn read(&self) -> Result<Vec<u8>, Errno> {
        let mut piece = Vec::with_capacity(PIECE);
        rustix::io::read(self.fd(), rustix::buffer::spare_capacity(&mut piece))?;
        Ok(piece)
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
        tokio::spawn(async move { while self.next().await.is_some() {} });
    }
}

/// Reads a pipe for as long as anything can write to it, and keeps the start of what comes during a call.
pub(super) struct Tap(Arc<(Pipe, Mutex<Kept>)>);

#[derive(Default)]
struct Kept {
    head: Vec<u8>,
    most: u64,
    bytes: u64,
}

impl Tap {
    /// With the end to give to a program.
    pub(super) fn new() -> io::Result<(Self, io::PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        let shared = Arc::new((Pipe::new(reader)?, Mutex::default()));
        let tap = Self(Arc::clone(&shared));
        tokio::spawn(async move {
            while let Some(piece) = tap.0.0.next().await {
                tap.kept().add(&piece);
            }
        });
        Ok((Self(shared), writer))
    }

    /// Keeps up to `most` bytes of what is read from here on.
    pub(super) fn keep(&self, most: u64) {
        *self.kept() = Kept { most, ..Kept::default() };
    }

    /// All that was written since [`Tap::keep`]. Nothing more is kept.
    pub(super) fn take(&self) -> Text {
        let mut kept = self.kept();
        self.0.0.pending().for_each(|piece| kept.add(&piece));
        let Kept { head, bytes, .. } = std::mem::take(&mut *kept);
        Text { head: head.into(), bytes }
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        lock(&self.0.1)
    }
}

impl Kept {
    fn add(&mut self, piece: &[u8]) {
        let room = usize::try_from(self.most.saturating_sub(self.bytes)).unwrap_or(usize::MAX);
        self.head.extend(&piece[..piece.len().min(room)]);
        self.bytes += piece.len() as u64;
    }
}
