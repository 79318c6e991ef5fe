//! The names, addresses and files that are the same in every sandbox, native or VM.

use std::net::{Ipv4Addr, SocketAddrV4};

pub(crate) const HOSTNAME: &str = "weir";
pub(crate) const DNS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 53), 53);
/// This port and the next are above the ephemeral range, and no development server's default.
pub(crate) const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080);
pub(crate) const CAPTURE_PORT: u16 = 61443;
/// The ports that weir itself listens on inside.
pub const RESERVED_PORTS: [u16; 3] = [DNS.port(), PROXY.port(), CAPTURE_PORT];
/// The dummy address of RFC 7600. With only 127.0.0.1, `AI_ADDRCONFIG` takes the machine to be offline.
pub(crate) const SANDBOX_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);

/// Where distributions keep their roots.
pub(crate) const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The text of `/etc/hosts`.
pub(crate) fn hosts_file() -> String {
    format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n")
}
