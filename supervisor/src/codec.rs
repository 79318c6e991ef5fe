//! Both versions of HTTP as heads and bodies, for clients and upstreams alike. All but `http1` is HTTP/2's.

#[path = "codec/http2/heads.rs"]
pub(crate) mod heads;
#[path = "codec/http1.rs"]
pub(crate) mod http1;
#[path = "codec/http2/paced.rs"]
pub(crate) mod paced;
#[path = "codec/http2/send.rs"]
pub(crate) mod streams;

use weir_limits::{Limit, Limits};

/// The rows' ceilings keep every figure, and the product of streams and window, within what HTTP/2 can say.
pub(crate) fn figure(limits: &Limits, limit: Limit) -> u32 {
    u32::try_from(limits.get(limit)).unwrap_or(u32::MAX)
}
