//! This module finds the inode of a client's socket from the addresses of its connection.
//!
//! It sends an exact query over sock_diag(7), which is about a thousand times faster than reading
//! /proc/net/tcp.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use weir_limits::lock;

use super::addrs::SocketAddrs;

/// This is enough for a query, and for the reply about one socket.
const MESSAGE_BYTES: usize = 1024;
/// This cookie (`INET_DIAG_NOCOOKIE`) matches any socket.
const NO_COOKIE: [u8; 8] = [0xff; 8];

/// The kernel's table of the sockets in one network namespace, which is queried through a netlink
/// socket.
pub(super) struct SocketTable(Mutex<OwnedFd>);

impl SocketTable {
    /// Wraps a `NETLINK_SOCK_DIAG` socket that was opened in the namespace of interest.
    pub(super) fn new(sock_diag: OwnedFd) -> Self {
        Self(Mutex::new(sock_diag))
    }

    /// Opens the table of this process's own network namespace.
    pub(super) fn open() -> io::Result<Self> {
        let protocol = Some(netlink::SOCK_DIAG);
        let socket = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        Ok(Self::new(socket))
    }

    /// Returns the inode of the client's socket, or `None` if no process in this namespace has it
    /// open.
    pub(super) fn inode(&self, addrs: SocketAddrs) -> Option<u32> {
        let query = query_for(addrs);
        let mut buffer = [0; MESSAGE_BYTES];
        let request = buffer.get_mut(..query.buffer_len())?;
        query.serialize(request);

        // The kernel has queued its one reply by the time that the send returns, so neither call
        // has to wait.
        let socket = lock(&self.0);
        rustix::net::send(&*socket, request, SendFlags::DONTWAIT).ok()?;
        let (length, _) = rustix::net::recv(&*socket, &mut buffer[..], RecvFlags::DONTWAIT).ok()?;
        drop(socket);

        let reply = NetlinkMessage::<SockDiagMessage>::deserialize(&buffer[..length]).ok()?;
        let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) = reply.payload
        else {
            return None;
        };
        // If there is no such connection, the kernel returns a socket that listens on the client's
        // port instead.
        let is_the_connection = found.header.socket_id.destination_port == addrs.server.port();
        // A socket that has been closed has no inode.
        if !is_the_connection || found.header.inode == 0 {
            return None;
        }
        Some(found.header.inode)
    }
}

/// Builds the query for the TCP socket at the client's end of a connection.
fn query_for(addrs: SocketAddrs) -> NetlinkMessage<SockDiagMessage> {
    let socket_id = SocketId {
        source_port: addrs.client.port(),
        destination_port: addrs.server.port(),
        source_address: addrs.client.ip().to_canonical(),
        destination_address: addrs.server.ip().to_canonical(),
        interface_id: 0,
        cookie: NO_COOKIE,
    };
    let request = InetRequest {
        family: if socket_id.source_address.is_ipv4() {
            AF_INET
        } else {
            AF_INET6
        },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id,
    };

    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST;
    let mut message = NetlinkMessage::new(header, SockDiagMessage::InetRequest(request).into());
    message.finalize();
    message
}
