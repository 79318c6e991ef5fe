//! This stage sends an authorized request to its upstream, and streams the response back.
//!
//! `forward` is the entry point. It gets a connection from `connector`, and runs the exchange in
//! `http1` or `http2`.

pub(crate) mod connections;
pub(crate) mod connector;
pub(crate) mod forward;
mod http1;
mod http2;
mod multiplexed;
mod transfer;
