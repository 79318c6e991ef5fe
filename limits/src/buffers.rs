//! The pool that relay buffers are borrowed from.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::budget::{Budget, Permit};
use crate::lock;
use crate::meter::{Exceeded, Limits};
use crate::table::egress::PIPES;
use crate::table::process::{RELAY_BUFFER, STREAMS};

/// Returned buffers that are kept for the next reader. They are part of the base term of the memory ceiling.
const MAX_SPARE_BUFFERS: usize = 8;

/// Lends buffers against `memory.streams`. Clones share the pool.
#[derive(Clone)]
pub struct BufferPool(Arc<BufferPoolInner>);

struct BufferPoolInner {
    limits: Limits,
    budget: Budget,
    pipes: Budget,
    spares: Mutex<Vec<Box<[u8]>>>,
}

/// Bytes that are accounted for, either in the pool or as a connection's own.
#[derive(Default)]
pub struct Buffer {
    bytes: Box<[u8]>,
    _permit: Option<Permit>,
    pool: Option<BufferPool>,
}

impl BufferPool {
    /// What a connection may hold in each direction without borrowing.
    pub const UNPOOLED_BYTES: usize = 4096;

    /// An empty pool: memory is taken from the system only as buffers are borrowed.
    pub fn new(limits: &Limits) -> Self {
        Self(Arc::new(BufferPoolInner {
            limits: limits.clone(),
            budget: Budget::new(limits, STREAMS),
            pipes: Budget::new(limits, PIPES),
            spares: Mutex::default(),
        }))
    }

    /// The bounds that the pool, and whoever borrows from it, works under.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// A relay buffer, if the pool has room. It is charged twice, since TLS holds a sealed copy until it is sent.
    ///
    /// A stream can do without one and a large head can't, so the last quarter of the pool is kept for heads.
    pub fn relay(&self) -> Option<Buffer> {
        let (limits, size) = (&self.0.limits, self.0.limits.size(RELAY_BUFFER));
        let borrowed = limits.reading(STREAMS).in_use + 2 * size as u64;
        limits.check_within(STREAMS, borrowed, limits.get(STREAMS) / 4 * 3).ok()?;
        let permit = self.0.budget.try_acquire(2 * size).ok()?;
        let bytes = self.spares().pop().filter(|spare| spare.len() == size).unwrap_or_else(|| vec![0; size].into());
        Some(Buffer { bytes, _permit: Some(permit), pool: Some(self.clone()) })
    }

    /// A buffer of exactly `size`, which draws on the pool only past [`BufferPool::OWN`].
    pub fn exact(&self, size: usize) -> Result<Buffer, Exceeded> {
        let permit = (size > Self::UNPOOLED_BYTES).then(|| self.reserve(size)).transpose()?;
        Ok(Buffer { bytes: vec![0; size].into(), _permit: permit, pool: None })
    }

    /// Accounts for `size` bytes that are held elsewhere.
    pub fn reserve(&self, size: usize) -> Result<Permit, Exceeded> {
        self.0.budget.try_acquire(size)
    }

    /// Leave to open a pipe, if one is free.
    pub fn pipe(&self) -> Option<Permit> {
        self.0.pipes.try_acquire(1).ok()
    }

    fn spares(&self) -> MutexGuard<'_, Vec<Box<[u8]>>> {
        lock(&self.0.spares)
    }
}

impl Buffer {
    /// Whether this came from [`BufferPool::relay`].
    pub fn is_relay(&self) -> bool {
        self.pool.is_some()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(mut spares) =
            self.pool.as_ref().map(BufferPool::spares).filter(|spares| spares.len() < MAX_SPARE_BUFFERS)
        {
            spares.push(std::mem::take(&mut self.bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Layer, Settings};

    #[test]
    fn the_pool_is_bounded_and_small_buffers_are_not_charged() {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, "memory.streams", "1MiB").unwrap();
        let buffers = BufferPool::new(&Limits::new(&settings));
        let borrowed: Vec<_> = std::iter::from_fn(|| buffers.relay()).collect();
        assert_eq!(borrowed.len(), 6);
        let heads = buffers.exact(256 << 10).unwrap();
        assert_eq!(buffers.exact(BufferPool::UNPOOLED_BYTES).map(|own| own.len()), Ok(BufferPool::UNPOOLED_BYTES));
        assert_eq!(buffers.exact(BufferPool::UNPOOLED_BYTES + 1).err().map(Exceeded::limit), Some(STREAMS));
        drop((borrowed, heads));
        assert_eq!(buffers.limits().reading(STREAMS).in_use, 0);
    }
}
