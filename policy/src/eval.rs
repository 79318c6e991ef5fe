//! This layer evaluates traffic against a loaded policy.
//!
//! `connection` decides on a destination and a caller, and creates a `grant`. With that grant,
//! `request` evaluates the head of each request. What follows the head is evaluated by `body`,
//! `websocket` or `push`, of which the first two use `message` for each call or operation.

pub(crate) mod body;
mod connection;
pub(crate) mod credentials;
pub(crate) mod decision;
pub(crate) mod grant;
pub(crate) mod host_coverage;
pub(crate) mod inspection;
mod message;
pub(crate) mod push;
pub(crate) mod reason;
mod request;
pub(crate) mod websocket;
