//! This module binds listeners inside the sandbox's network namespace, and sends them out to the
//! supervisor, weir's process on the host.
//!
//! The namespace has no route out. Its outgoing connections are captured: they arrive at these
//! listeners, where the supervisor applies the policy.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use weir_sys::message;
use weir_sys::socket::set_ip_transparent;

use super::channel::SupervisorChannel;
use crate::error::{Error, StepContext};
use crate::nftables;
use crate::protocol::{FdKind, InitConfig};
use crate::setup_step::SetupStep;
use crate::well_known::{CAPTURE_PORT, DNS, PROXY};

/// The ways in which connections to other machines reach the supervisor, best first.
pub(super) enum CaptureMethod {
    /// nftables rules send every connection to one listener.
    Nftables(TransparentProxy),
    /// seccomp reports each `connect` on this descriptor, and the supervisor redirects it.
    Seccomp(OwnedFd),
    /// There is a listener on each port that the policy names.
    ListedPorts,
}

/// The nftables rules, and the listeners that they send connections to.
pub(super) struct TransparentProxy {
    nftables: OwnedFd,
    listeners: Vec<OwnedFd>,
}

impl TransparentProxy {
    /// Binds the listeners and installs the rules, which needs `CAP_NET_ADMIN`. If this fails, as
    /// on a kernel without `nft_tproxy`, nothing has changed.
    pub(super) fn install() -> io::Result<Self> {
        let listeners = listeners(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED, CAPTURE_PORT)?;
        for listener in &listeners {
            set_ip_transparent(listener.as_fd())?;
            // An accepted connection occupies its original destination port. This lets a server in
            // the sandbox bind that port too.
            sockopt::set_socket_reuseaddr(listener, true)?;
        }
        Ok(Self {
            nftables: nftables::install()?,
            listeners,
        })
    }
}

/// Binds the supervisor's sockets, and sends them to it.
pub(super) fn bind_listeners(
    supervisor: &SupervisorChannel,
    method: CaptureMethod,
    config: &InitConfig,
) -> Result<(), Error> {
    let dns = UdpSocket::bind(DNS).during(SetupStep::Listen)?;
    dns.set_nonblocking(true).during(SetupStep::Listen)?;
    supervisor.send_fd(FdKind::DnsUdp, dns)?;
    supervisor.send_fd(
        FdKind::DnsTcp,
        listener(DNS.into()).during(SetupStep::Listen)?,
    )?;
    supervisor.send_fd(
        FdKind::Proxy,
        listener(PROXY.into()).during(SetupStep::Listen)?,
    )?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let diag = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        flags,
        Some(SOCK_DIAG),
    );
    supervisor.send_fd(FdKind::SockDiag, diag.during(SetupStep::Listen)?)?;

    let mut sockets = Vec::new();
    let mut ports = Vec::new();
    match method {
        CaptureMethod::Nftables(proxy) => {
            supervisor.send_fd(FdKind::Nftables, proxy.nftables)?;
            sockets = proxy.listeners;
        }
        CaptureMethod::Seccomp(notifier) => {
            supervisor.send_fd(FdKind::SeccompNotifier, notifier)?;
            ports.push(CAPTURE_PORT);
        }
        CaptureMethod::ListedPorts => {
            // Port 0 cannot be connected to, and the other two are bound already.
            ports.extend(
                config
                    .fallback_ports
                    .iter()
                    .filter(|port| ![0, DNS.port(), PROXY.port()].contains(port)),
            );
        }
    }

    for &port in &ports {
        sockets.extend(
            listeners(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED, port)
                .during(SetupStep::Listen)?,
        );
    }
    for &port in config
        .host_ports
        .iter()
        .filter(|port| !ports.contains(port))
    {
        sockets.extend(
            listeners(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST, port).during(SetupStep::Listen)?,
        );
    }
    sockets
        .into_iter()
        .try_for_each(|socket| supervisor.send_fd(FdKind::Capture, socket))
}

/// Answers one port-forwarding request with unconnected sockets of this namespace: one for IPv4
/// and, if available, one for IPv6.
pub(super) fn send_port_forward_sockets(supervisor: &UnixStream) -> io::Result<()> {
    (&*supervisor).read_exact(&mut [0])?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let make = |family| rustix::net::socket_with(family, SocketType::STREAM, flags, None).ok();
    let sockets: Vec<_> = [AddressFamily::INET, AddressFamily::INET6]
        .into_iter()
        .map_while(make)
        .collect();
    message::send_with_fds(
        supervisor,
        &[0],
        &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
    )
}

/// Binds a listener for IPv4 and, if IPv6 is available, one for that.
fn listeners(v4: Ipv4Addr, v6: Ipv6Addr, port: u16) -> Result<Vec<OwnedFd>, Errno> {
    let mut sockets = vec![listener((v4, port).into())?];
    match listener((v6, port).into()) {
        Err(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) => {}
        other => sockets.push(other?),
    }
    Ok(sockets)
}

fn listener(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    rustix::net::bind(&socket, &address)?;
    // The kernel lowers this backlog to `somaxconn`.
    rustix::net::listen(&socket, i32::MAX)?;
    Ok(socket)
}
