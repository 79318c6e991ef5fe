//! This module adapts HTTP/1 and HTTP/2 to the version-independent heads and bodies that the
//! pipeline works with.
//!
//! The same adapters serve client connections and upstream connections.

pub(crate) mod http1;
pub(crate) mod http2;
