//! The sandbox's network: one loopback interface on which every address is local, and the supervisor's listeners.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt};

use super::Supervisor;
use crate::channel::{self, Handle, Setup};
use crate::error::{During, Error, Step};
use crate::inside::{CAPTURE_PORT, DNS, HOSTNAME, OWN_ADDRESS, PROXY};

const LOOPBACK_INDEX: u32 = 1;
const IPV4: u8 = 2;
const IPV6: u8 = 10;

pub(crate) fn raise_loopback() -> io::Result<()> {
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    let kernel = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let index = LOOPBACK_INDEX.to_ne_bytes();
    let up = libc::IFF_UP.to_ne_bytes();
    request(&kernel, libc::RTM_SETLINK, &[[0; 4], index, up, up].concat(), &[])?;

    let own = OWN_ADDRESS.octets();
    let address = [[IPV4, 32, 0, libc::RT_SCOPE_UNIVERSE], index].concat();
    request(&kernel, libc::RTM_NEWADDR, &address, &[(libc::IFA_LOCAL, own), (libc::IFA_ADDRESS, own)])?;

    // `ip route add local default dev lo`: packets for any address stay in this namespace.
    let route = |family| {
        let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_HOST);
        [family, 0, 0, 0, table, libc::RTPROT_BOOT, scope, libc::RTN_LOCAL, 0, 0, 0, 0]
    };
    request(&kernel, libc::RTM_NEWROUTE, &route(IPV4), &[(libc::RTA_OIF, index), (libc::RTA_PREFSRC, own)])?;
    // Where IPv6 is off, such connections fail inside instead of being captured.
    let _ = request(&kernel, libc::RTM_NEWROUTE, &route(IPV6), &[(libc::RTA_OIF, index)]);
    // Lets us, and the command's own servers, bind any port without a capability.
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
}

/// Sends one rtnetlink request, and waits for its acknowledgement.
fn request(kernel: &OwnedFd, kind: u16, body: &[u8], attributes: &[(u16, [u8; 4])]) -> io::Result<()> {
    const HEADER: usize = size_of::<libc::nlmsghdr>();
    let length = u32::try_from(HEADER + body.len() + 8 * attributes.len()).map_err(io::Error::other)?;
    let flags = u16::try_from(libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE).map_err(io::Error::other)?;
    let mut message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    for (kind, value) in attributes {
        message.extend([&8u16.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat());
    }
    rustix::net::send(kernel, &message, SendFlags::empty())?;
    let mut reply = [0; HEADER + 4];
    rustix::net::recv(kernel, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

/// Binds the supervisor's sockets and hands them over. Without a `notifier`, only its `ports` can be captured.
pub(super) fn listen(supervisor: &Supervisor, notifier: Option<OwnedFd>, setup: &Setup) -> Result<(), Error> {
    let dns = UdpSocket::bind(DNS).during(Step::Listen)?;
    dns.set_nonblocking(true).during(Step::Listen)?;
    supervisor.hand_over(Handle::DnsUdp, dns)?;
    supervisor.hand_over(Handle::DnsTcp, listener(DNS.into()).during(Step::Listen)?)?;
    supervisor.hand_over(Handle::Proxy, listener(PROXY.into()).during(Step::Listen)?)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let diag = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG));
    supervisor.hand_over(Handle::SockDiag, diag.during(Step::Listen)?)?;

    let ports = if notifier.is_some() { &[CAPTURE_PORT] } else { &setup.ports[..] };
    let captured = ports.iter().filter(|port| ![0, DNS.port(), PROXY.port()].contains(port));
    let anywhere = captured.clone().map(|&port| (Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED, port));
    let of_host = setup.host_ports.iter().filter(|port| !captured.clone().any(|taken| taken == *port));
    for (v4, v6, port) in anywhere.chain(of_host.map(|&port| (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST, port))) {
        supervisor.hand_over(Handle::Capture, listener((v4, port).into()).during(Step::Listen)?)?;
        match listener((v6, port).into()) {
            Err(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) => {}
            other => supervisor.hand_over(Handle::Capture, other.during(Step::Listen)?)?,
        }
    }
    notifier.map_or(Ok(()), |notifier| supervisor.hand_over(Handle::Notifier, notifier))
}

/// Answers one request for sockets of this namespace: one for IPv4 and, where there is that, one for IPv6.
pub(super) fn lend_sockets(supervisor: &UnixStream) -> io::Result<()> {
    (&*supervisor).read_exact(&mut [0])?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let make = |family| rustix::net::socket_with(family, SocketType::STREAM, flags, None).ok();
    let sockets: Vec<_> = [AddressFamily::INET, AddressFamily::INET6].into_iter().map_while(make).collect();
    channel::send_descriptors(supervisor, &[0], &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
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
