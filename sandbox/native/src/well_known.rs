//! These names, addresses and paths are the same inside every sandbox, native or VM.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

/// The sandbox's host name.
pub const HOSTNAME: &str = "weir";
/// The address of weir's DNS server.
pub const DNS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 53), 53);
/// The address of the explicit proxy. Its port and [`CAPTURE_PORT`] are above the ephemeral range,
/// and are no development server's default.
pub const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080);
/// The port of the listener to which the sandbox's outgoing connections are redirected, so that
/// weir can apply its policy to them.
pub const CAPTURE_PORT: u16 = 61443;
/// The ports that weir itself listens on inside a sandbox.
pub const RESERVED_PORTS: [u16; 3] = [DNS.port(), PROXY.port(), CAPTURE_PORT];
/// The sandbox's own address, which is the dummy address of RFC 7600. With only 127.0.0.1,
/// `AI_ADDRCONFIG` would treat the machine as offline.
pub const SANDBOX_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);

/// The PEM file with the system's roots and the CA with which weir intercepts TLS.
pub const TRUST_BUNDLE: &str = "/.weir/ca-bundle.pem";
/// The same certificates as in [`TRUST_BUNDLE`], in Java's format.
pub const JAVA_TRUST_STORE: &str = "/.weir/cacerts";
/// The paths at which distributions keep their root certificates.
pub const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Returns the content of `/etc/hosts`.
pub fn hosts_file() -> String {
    format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n")
}

/// Returns whether `address` refers to the sandbox itself.
pub(crate) fn is_sandbox_address(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified() || address == SANDBOX_ADDRESS
}
