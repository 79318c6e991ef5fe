//! The sandbox's network: one loopback interface on which every address is local, and the supervisor's listeners.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::SupervisorChannel;
use crate::channel::{self, FdKind, InitConfig};
use crate::error::{Error, SetupStep, StepContext};
use crate::inside::{CAPTURE_PORT, DNS, HOSTNAME, PROXY, SANDBOX_ADDRESS};
use crate::{netlink, nftables, sys};

const LOOPBACK_INDEX: u32 = 1;
const IPV4: u8 = 2;
const IPV6: u8 = 10;
pub(super) const LOW_PORTS_SYSCTL: &str = "/proc/sys/net/ipv4/ip_unprivileged_port_start";

pub(crate) fn configure_loopback() -> io::Result<()> {
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    let socket = netlink::socket(None)?;
    let index = LOOPBACK_INDEX.to_ne_bytes();
    let up = libc::IFF_UP.to_ne_bytes();
    request(&socket, libc::RTM_SETLINK, &[[0; 4], index, up, up].concat(), &[])?;

    let own = SANDBOX_ADDRESS.octets();
    let address = [[IPV4, 32, 0, libc::RT_SCOPE_UNIVERSE], index].concat();
    request(&socket, libc::RTM_NEWADDR, &address, &[(libc::IFA_LOCAL, own), (libc::IFA_ADDRESS, own)])?;

    // `ip route add local default dev lo`: packets for any address stay in this namespace.
    let route = |family| {
        let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_HOST);
        [family, 0, 0, 0, table, libc::RTPROT_BOOT, scope, libc::RTN_LOCAL, 0, 0, 0, 0]
    };
    request(&socket, libc::RTM_NEWROUTE, &route(IPV4), &[(libc::RTA_OIF, index), (libc::RTA_PREFSRC, own)])?;
    // Where IPv6 is off, such connections fail inside instead of being captured.
    let _ = request(&socket, libc::RTM_NEWROUTE, &route(IPV6), &[(libc::RTA_OIF, index)]);
    Ok(())
}

/// Lets us, and the command's own servers, bind any port without a capability.
pub(crate) fn allow_low_ports() -> io::Result<()> {
    std::fs::write(LOW_PORTS_SYSCTL, "0")
}

/// Sends one rtnetlink request, and waits for its acknowledgement.
fn request(socket: &OwnedFd, kind: u16, body: &[u8], attributes: &[(u16, [u8; 4])]) -> io::Result<()> {
    let mut body = body.to_vec();
    body.extend(attributes.iter().flat_map(|(kind, value)| netlink::attribute(*kind, value)));
    netlink::exchange(socket, &netlink::message(kind, libc::NLM_F_ACK | libc::NLM_F_CREATE, &body)).map(drop)
}

/// How connections for other machines come to the supervisor, best first.
pub(super) enum CaptureMethod {
    Nftables(TransparentProxy),
    /// The descriptor on which seccomp announces each `connect`.
    Seccomp(OwnedFd),
    /// There is a listener on each port that the policy names.
    ListedPorts,
}

/// The nftables rules, and the listeners that they hand connections to.
pub(super) struct TransparentProxy {
    nftables: OwnedFd,
    listeners: Vec<OwnedFd>,
}

impl TransparentProxy {
    /// Needs `CAP_NET_ADMIN`. If this fails, as on a kernel without `nft_tproxy`, nothing has changed.
    pub(super) fn install() -> io::Result<Self> {
        let listeners = listeners(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED, CAPTURE_PORT)?;
        for listener in &listeners {
            make_transparent(listener)?;
            // An accepted connection holds the port that was asked for. This lets a server inside bind that port too.
            sockopt::set_socket_reuseaddr(listener, true)?;
        }
        Ok(Self { nftables: nftables::install()?, listeners })
    }
}

/// `IP_TRANSPARENT`, which serves for IPv6 sockets as well.
fn make_transparent(socket: &OwnedFd) -> io::Result<()> {
    let (on, length): (libc::c_int, libc::socklen_t) = (1, 4);
    // SAFETY: `on` is `length` readable bytes, and outlives the call.
    let set = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_TRANSPARENT, (&raw const on).cast(), length)
    };
    sys::checked(set).map(drop)
}

/// Binds the supervisor's sockets and hands them over.
pub(super) fn bind_listeners(
    supervisor: &SupervisorChannel,
    method: CaptureMethod,
    config: &InitConfig,
) -> Result<(), Error> {
    let dns = UdpSocket::bind(DNS).during(SetupStep::Listen)?;
    dns.set_nonblocking(true).during(SetupStep::Listen)?;
    supervisor.send_fd(FdKind::DnsUdp, dns)?;
    supervisor.send_fd(FdKind::DnsTcp, listener(DNS.into()).during(SetupStep::Listen)?)?;
    supervisor.send_fd(FdKind::Proxy, listener(PROXY.into()).during(SetupStep::Listen)?)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let diag = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(SOCK_DIAG));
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
            ports.extend(config.fallback_ports.iter().filter(|port| ![0, DNS.port(), PROXY.port()].contains(port)));
        }
    }
    for &port in &ports {
        sockets.extend(listeners(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED, port).during(SetupStep::Listen)?);
    }
    for &port in config.host_ports.iter().filter(|port| !ports.contains(port)) {
        sockets.extend(listeners(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST, port).during(SetupStep::Listen)?);
    }
    sockets.into_iter().try_for_each(|socket| supervisor.send_fd(FdKind::Capture, socket))
}

/// Answers one request for sockets of this namespace: one for IPv4 and, where there is that, one for IPv6.
pub(super) fn send_port_forward_sockets(supervisor: &UnixStream) -> io::Result<()> {
    (&*supervisor).read_exact(&mut [0])?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let make = |family| rustix::net::socket_with(family, SocketType::STREAM, flags, None).ok();
    let sockets: Vec<_> = [AddressFamily::INET, AddressFamily::INET6].into_iter().map_while(make).collect();
    channel::send_with_fds(supervisor, &[0], &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
}

/// A listener for IPv4 and, where there is that, one for IPv6.
fn listeners(v4: Ipv4Addr, v6: Ipv6Addr, port: u16) -> Result<Vec<OwnedFd>, Errno> {
    let mut sockets = vec![listener((v4, port).into())?];
    match listener((v6, port).into()) {
        Err(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) => {}
        other => sockets.push(other?),
    }
    Ok(sockets)
}

fn listener(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    rustix::net::bind(&socket, &address)?;
    // The kernel cuts this down to its own bound, `somaxconn`.
    rustix::net::listen(&socket, i32::MAX)?;
    Ok(socket)
}
