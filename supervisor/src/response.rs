//! This stage filters a response on its way from the upstream to the client.
//!
//! `filter` defines the trait and the chain. The other modules are filters, which
//! `pipeline::dispatch` puts in order.

pub(crate) mod filter;
pub(crate) mod model;
pub(crate) mod redact;
pub(crate) mod sse_sessions;
pub(crate) mod tool_list;
