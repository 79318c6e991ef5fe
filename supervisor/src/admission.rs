//! Admission control decides whether a new connection or HTTP/2 stream is served now, queued or
//! shed.

pub(crate) mod connections;
pub(crate) mod listener_health;
pub(crate) mod per_host;
pub(crate) mod streams;
pub(crate) mod tracker;
