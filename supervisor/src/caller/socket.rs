//! From a connection's addresses to the inode of the client's socket.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::addrs::SocketAddrs;
use weir_limits::lock;

/// The kernel's table of one network namespace's sockets.
pub(super) struct SocketTable(Mutex<OwnedFd>);

impl SocketTable {
    pub(super) fn new(sock_diag: OwnedFd) -> Self {
        Self(Mutex::new(sock_diag))
    }

    pub(super) fn open() -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        Ok(Self::new(rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    pub(super) fn inode(&self, SocketAddrs { client, server }: SocketAddrs) -> Option<u32> {
        let socket_id = SocketId {
            source_port: client.port(),
            destination_port: server.port(),
            source_address: client.ip().to_canonical(),
            destination_address: server.ip().to_canonical(),
            interface_id: 0,
            cookie: [0xff; 8],
        };
        let family = if socket_id.source_address.is_ipv4() { AF_INET } else { AF_INET6 };
        let (extensions, states) = (ExtensionFlags::empty(), StateFlags::all());
        let query = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST;
        let mut message = NetlinkMessage::new(header, SockDiagMessage::InetRequest(query).into());
        message.finalize();
        let mut bytes = [0; 1024];
        let request = bytes.get_mut(..message.buffer_len())?;
        message.serialize(request);

        // The kernel has queued its one reply by the time that the send returns.
        let socket = lock(&self.0);
        rustix::net::send(&*socket, request, SendFlags::DONTWAIT).ok()?;
        let (length, _) = rustix::net::recv(&*socket, &mut bytes[..], RecvFlags::DONTWAIT).ok()?;
        drop(socket);

        let reply = NetlinkMessage::<SockDiagMessage>::deserialize(&bytes[..length]).ok()?;
        let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) = reply.payload else { return None };
        // With no such connection, the kernel offers a socket that listens on the client's port instead.
        (found.header.socket_id.destination_port == server.port() && found.header.inode != 0)
            .then_some(found.header.inode)
    }
}
