//! This module defines the pair of addresses that identifies a TCP connection.

use std::net::SocketAddr;

/// The two ends of a client's connection, as the kernel knows them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SocketAddrs {
    pub(crate) client: SocketAddr,
    pub(crate) server: SocketAddr,
}
