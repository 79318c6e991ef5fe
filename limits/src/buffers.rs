//! The pool of I/O buffers. A connection borrows a large buffer only while it has data to relay.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::budget::{Budget, Permit};
use crate::meter::{Exceeded, Limits};
use crate::sync::lock;
use crate::table::egress::PIPES;
use crate::table::process::{RELAY_BUFFER, STREAMS};

/// How many returned buffers are kept for reuse. They count in the base term of the memory ceiling.
const MAX_SPARE_BUFFERS: usize = 8;

/// Hands out buffers, and charges them to the limit `memory.streams`. Clones share the pool.
#[derive(Clone)]
pub struct BufferPool(Arc<BufferPoolInner>);

struct BufferPoolInner {
    limits: Limits,
    budget: Budget,
    pipes: Budget,
    spares: Mutex<Vec<Box<[u8]>>>,
}

/// A byte buffer whose memory is accounted for, either by the pool or by its connection's fixed
/// allowance.
#[derive(Default)]
pub struct Buffer {
    bytes: Box<[u8]>,
    _permit: Option<Permit>,
    /// The pool to which a relay buffer's memory returns.
    pool: Option<BufferPool>,
}

impl BufferPool {
    /// A connection may hold this many bytes in each direction without charging them to the pool.
    pub const UNPOOLED_BYTES: usize = 4096;

    /// Creates an empty pool. Memory is allocated only as buffers are borrowed.
    pub fn new(limits: &Limits) -> Self {
        Self(Arc::new(BufferPoolInner {
            limits: limits.clone(),
            budget: Budget::new(limits, STREAMS),
            pipes: Budget::new(limits, PIPES),
            spares: Mutex::default(),
        }))
    }

    /// Returns the limits that the pool and its users work under.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// Borrows a relay buffer, or returns `None` if the pool is nearly full. The buffer is charged
    /// twice, because TLS holds an encrypted copy of its contents until they are sent.
    ///
    /// A stream can do without a relay buffer, but a large HTTP head can't do without its buffer.
    /// The last quarter of the pool is therefore kept for heads.
    pub fn relay(&self) -> Option<Buffer> {
        let limits = &self.0.limits;
        let size = limits.size(RELAY_BUFFER);
        let charge = 2 * size;
        let in_use_after = (self.0.budget.in_use() + charge) as u64;
        limits
            .check_within(STREAMS, in_use_after, limits.get(STREAMS) / 4 * 3)
            .ok()?;
        let permit = self.0.budget.try_acquire(charge).ok()?;

        let bytes = match self.spares().pop() {
            // A reload may have changed the size since the spare was allocated.
            Some(spare) if spare.len() == size => spare,
            _ => vec![0; size].into(),
        };
        Some(Buffer {
            bytes,
            _permit: Some(permit),
            pool: Some(self.clone()),
        })
    }

    /// Allocates a buffer of exactly `size` bytes. It is charged to the pool only if it is larger
    /// than [`BufferPool::UNPOOLED_BYTES`].
    pub fn exact(&self, size: usize) -> Result<Buffer, Exceeded> {
        let permit = if size > Self::UNPOOLED_BYTES {
            Some(self.reserve(size)?)
        } else {
            None
        };
        Ok(Buffer {
            bytes: vec![0; size].into(),
            _permit: permit,
            pool: None,
        })
    }

    /// Charges the pool for `size` bytes that the caller allocates itself.
    pub fn reserve(&self, size: usize) -> Result<Permit, Exceeded> {
        self.0.budget.try_acquire(size)
    }

    /// Returns a permit to open one pipe for `splice`, or `None` if all are in use.
    pub fn pipe(&self) -> Option<Permit> {
        self.0.pipes.try_acquire(1).ok()
    }

    fn spares(&self) -> MutexGuard<'_, Vec<Box<[u8]>>> {
        lock(&self.0.spares)
    }
}

impl Buffer {
    /// Returns whether this buffer came from [`BufferPool::relay`].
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
        let Some(pool) = &self.pool else { return };
        let mut spares = pool.spares();
        if spares.len() < MAX_SPARE_BUFFERS {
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
        settings
            .set(Layer::Operator, "memory.streams", "1MiB")
            .unwrap();
        let buffers = BufferPool::new(&Limits::new(&settings));
        let borrowed: Vec<_> = std::iter::from_fn(|| buffers.relay()).collect();
        assert_eq!(borrowed.len(), 6);
        let heads = buffers.exact(256 << 10).unwrap();
        assert_eq!(
            buffers
                .exact(BufferPool::UNPOOLED_BYTES)
                .map(|own| own.len()),
            Ok(BufferPool::UNPOOLED_BYTES)
        );
        assert_eq!(
            buffers
                .exact(BufferPool::UNPOOLED_BYTES + 1)
                .err()
                .map(Exceeded::limit),
            Some(STREAMS)
        );
        drop((borrowed, heads));
        assert_eq!(buffers.limits().reading(STREAMS).in_use, 0);
    }
}
