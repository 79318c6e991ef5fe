//! This module classifies connections that netfilter has redirected to the supervisor's single
//! capture port.

use std::net::SocketAddr;

use rustix::net::sockopt::ip_original_dst;
use tokio::net::TcpStream;

use super::listener::ListenerKind;

const DNS_PORT: u16 = 53;

/// Determines from `SO_ORIGINAL_DST` whether a connection is for the name server or for another
/// destination.
///
/// A connection that was not redirected has no other destination, so it can only be for DNS.
pub(crate) fn classify_redirected(stream: &TcpStream) -> ListenerKind {
    let Ok(original_dst) = ip_original_dst(stream).map(SocketAddr::V4) else {
        return ListenerKind::Dns;
    };
    let was_redirected = stream.local_addr().is_ok_and(|local| local != original_dst);
    if was_redirected && original_dst.port() != DNS_PORT {
        ListenerKind::Captured(original_dst)
    } else {
        ListenerKind::Dns
    }
}
