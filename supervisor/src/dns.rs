//! This module is the sandbox's name server.
//!
//! It answers an address query with a fake IP, and asks no other server, so DNS cannot carry data
//! out of the sandbox. Only SRV and TXT queries for allowed names are forwarded. `transport`
//! receives the queries over UDP and TCP, and `answers` and `records` decide on them.

mod answers;
mod matching;
mod plan;
mod records;
mod server;
mod transport;

pub(crate) use self::server::{CapturedDestination, NameServer};
