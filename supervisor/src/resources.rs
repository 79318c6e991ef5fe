//! This module groups the limits and the memory pools, which every stage of the supervisor draws
//! on.

use weir_limits::{BodyPools, BufferPool, Limits};

/// The limits and memory pools of one supervisor. They outlive every reload, which only changes
/// their sizes.
pub(crate) struct Resources {
    pub(crate) limits: Limits,
    /// The memory for data in transit, such as read buffers and large heads.
    pub(crate) buffers: BufferPool,
    /// The memory for buffered bodies and for the scratch space that parsing them takes.
    pub(crate) pools: BodyPools,
}

impl Resources {
    /// Creates the body pools under the same limits as `buffers`.
    pub(crate) fn new(buffers: BufferPool) -> Self {
        let limits = buffers.limits().clone();
        let pools = BodyPools::new(&limits);
        Self {
            limits,
            buffers,
            pools,
        }
    }
}
