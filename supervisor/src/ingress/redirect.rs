//! Connections and name queries that a firewall has redirected to one port.

use std::net::SocketAddr;

use rustix::net::sockopt::ip_original_dst;
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::Supervisor;
use crate::listen::ListenerKind;

const DNS_PORT: u16 = 53;

impl Supervisor {
    /// Serves the IPv4 connections that netfilter has redirected to `tcp`, and DNS on both sockets.
    pub async fn serve_redirected(&self, udp: UdpSocket, tcp: TcpListener) -> ! {
        let accept = async || {
            let (stream, _) = tcp.accept().await?;
            let door = door(&stream);
            Ok((stream, door))
        };
        tokio::select! {
            never = self.serve_datagrams(&udp) => never,
            never = self.accept_from(accept) => never,
        }
    }
}

/// A connection that was not redirected names no destination, so all that it can want is DNS.
fn door(stream: &TcpStream) -> ListenerKind {
    match ip_original_dst(stream).map(SocketAddr::V4) {
        Ok(meant) if meant.port() != DNS_PORT && stream.local_addr().is_ok_and(|own| own != meant) => {
            ListenerKind::Captured(meant)
        }
        _ => ListenerKind::Dns,
    }
}
