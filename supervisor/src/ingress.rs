//! This stage accepts connections, works out what protocol each one carries, and hands its traffic
//! to a later stage.
//!
//! A connection passes through `listener`, `connection` and, if it uses TLS, `tls`. Its requests
//! are then read by `http1` or `http2` and given to the pipeline. A connection that carries another
//! protocol leaves for a relay in `sniff`.

pub(crate) mod admin;
pub(crate) mod client;
pub(crate) mod client_token;
pub(crate) mod connection;
pub(crate) mod guest;
mod http1;
mod http2;
pub(crate) mod listener;
mod open;
pub(crate) mod published;
pub(crate) mod redirect;
mod sniff;
pub(crate) mod tls;
mod undecided;
