//! This module defines the pair of addresses that identifies a TCP connection.

use std::net::SocketAddr;

/// The two ends of a client's connection, as the kernel knows them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SocketAddrs {
    /// The address of the client's socket.
    pub(crate) client: SocketAddr,
    /// The address that the client's socket is connected to.
    pub(crate) server: SocketAddr,
}
