//! This layer evaluates traffic against a loaded policy.

pub(crate) mod body;
pub(crate) mod connection;
pub(crate) mod credentials;
pub(crate) mod decision;
pub(crate) mod grant;
pub(crate) mod host_coverage;
pub(crate) mod message;
pub(crate) mod push;
pub(crate) mod websocket;
