//! Connecting from the host to a server inside. A socket belongs to the network namespace that it was made in, so init
//! makes them, and we connect them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::net::SendFlags;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Mutex;

use crate::channel;

/// In the order of the sockets that init sends.
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The way to the sandbox's own loopback.
pub struct PortForward {
    /// Every answer is like every other, so one that a cancelled call leaves behind does no harm.
    init: Mutex<tokio::net::UnixStream>,
}

impl PortForward {
    pub(super) fn new(init: OwnedFd) -> io::Result<PortForward> {
        let init = UnixStream::from(init);
        init.set_nonblocking(true)?;
        Ok(PortForward { init: Mutex::new(tokio::net::UnixStream::from_std(init)?) })
    }

    /// Connects to `port` on 127.0.0.1, or else on ::1, which is all that some servers take `localhost` to mean.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let mut outcome = Err(channel::protocol_error());
        for (socket, address) in self.request_sockets().await?.into_iter().zip(LOOPBACK) {
            outcome = TcpSocket::from_std_stream(socket.into()).connect((address, port).into()).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn request_sockets(&self) -> io::Result<Vec<OwnedFd>> {
        let init = self.init.lock().await;
        rustix::net::send(&*init, &[0], SendFlags::NOSIGNAL)?;
        init.async_io(tokio::io::Interest::READABLE, || channel::receive_with_fds(&*init, &mut [0]))
            .await
            .map(|(_, request_sockets)| request_sockets)
    }
}
