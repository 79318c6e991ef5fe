//! Both versions of HTTP as heads and bodies, for clients and upstreams alike. All but `http1` is HTTP/2's.

pub(crate) mod heads;
pub(crate) mod http1;
pub(crate) mod paced;
pub(crate) mod streams;

use weir_limits::{Limit, Limits};

/// The rows' ceilings keep every figure, and the product of streams and window, within what HTTP/2 can say.
pub(crate) fn figure(limits: &Limits, limit: Limit) -> u32 {
    u32::try_from(limits.get(limit)).unwrap_or(u32::MAX)
}
