//! This module configures a sandbox's only network interface: a loopback on which every address is
//! local.

use std::io;
use std::os::fd::OwnedFd;

use crate::netlink;
use crate::well_known::{HOSTNAME, SANDBOX_ADDRESS};

const LOOPBACK_INDEX: u32 = 1;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
/// The prefix length of a single IPv4 address.
const HOST_PREFIX: u8 = 32;
/// The sysctl that sets the lowest port which a process may bind without a capability.
pub(crate) const LOW_PORTS_SYSCTL: &str = "/proc/sys/net/ipv4/ip_unprivileged_port_start";

/// Sets the host name, brings the loopback interface up, and routes every address to it.
pub fn configure_loopback() -> io::Result<()> {
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    let socket = netlink::socket(None)?;
    let index = LOOPBACK_INDEX.to_ne_bytes();

    // `ip link set lo up`. The fields of `ifinfomsg` are the family and type, the index, the flags
    // and their mask.
    let up = libc::IFF_UP.to_ne_bytes();
    request(
        &socket,
        libc::RTM_SETLINK,
        &[[0; 4], index, up, up].concat(),
        &[],
    )?;

    // `ip address add 192.0.0.8/32 dev lo` The fields of `ifaddrmsg` are the family, the prefix
    // length, the flags, the scope and the index.
    let ip = SANDBOX_ADDRESS.octets();
    let address = [[AF_INET, HOST_PREFIX, 0, libc::RT_SCOPE_UNIVERSE], index].concat();
    request(
        &socket,
        libc::RTM_NEWADDR,
        &address,
        &[(libc::IFA_LOCAL, ip), (libc::IFA_ADDRESS, ip)],
    )?;

    // `ip route add local default dev lo`: packets for any address stay in this namespace. In
    // `rtmsg`, the three zeros are the two prefix lengths and the type of service, and the last
    // four are the flags.
    let route = |family| {
        [
            family,
            0,
            0,
            0,
            libc::RT_TABLE_MAIN,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_HOST,
            libc::RTN_LOCAL,
            0,
            0,
            0,
            0,
        ]
    };
    request(
        &socket,
        libc::RTM_NEWROUTE,
        &route(AF_INET),
        &[(libc::RTA_OIF, index), (libc::RTA_PREFSRC, ip)],
    )?;
    // Where IPv6 is off, IPv6 connections fail inside the sandbox instead of reaching weir's proxy.
    let _ = request(
        &socket,
        libc::RTM_NEWROUTE,
        &route(AF_INET6),
        &[(libc::RTA_OIF, index)],
    );
    Ok(())
}

/// Lets weir, and the command's own servers, bind any port without a capability.
pub fn allow_low_ports() -> io::Result<()> {
    std::fs::write(LOW_PORTS_SYSCTL, "0")
}

/// Sends one rtnetlink request, and waits for its acknowledgement.
fn request(
    socket: &OwnedFd,
    kind: u16,
    body: &[u8],
    attributes: &[(u16, [u8; 4])],
) -> io::Result<()> {
    let mut body = body.to_vec();
    body.extend(
        attributes
            .iter()
            .flat_map(|(kind, value)| netlink::attribute(*kind, value)),
    );
    netlink::exchange(
        socket,
        &netlink::message(kind, libc::NLM_F_ACK | libc::NLM_F_CREATE, &body),
    )?;
    Ok(())
}
