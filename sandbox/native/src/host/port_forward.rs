//! This module connects from the host to a server inside the sandbox, for `--publish`.
//!
//! A socket belongs to the network namespace that it was created in. So init, the sandbox's first
//! process, creates the sockets and sends them out, and this process connects them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::net::SendFlags;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Mutex;
use weir_sys::message;

/// The addresses to try, in the order of the sockets that init sends.
const LOOPBACK: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

/// Opens connections to ports on the sandbox's own loopback.
pub struct PortForward {
    /// The socket on which init answers requests. All answers are alike, so one that a cancelled
    /// call leaves unread does no harm.
    init: Mutex<tokio::net::UnixStream>,
}

impl PortForward {
    /// Wraps the socket that init has sent for this purpose. This must be called within a runtime.
    pub(super) fn new(init: OwnedFd) -> io::Result<PortForward> {
        let init = UnixStream::from(init);
        init.set_nonblocking(true)?;
        Ok(PortForward {
            init: Mutex::new(tokio::net::UnixStream::from_std(init)?),
        })
    }

    /// Connects to `port` on 127.0.0.1, or else on ::1, which is the only address that some servers
    /// bind for `localhost`.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let mut outcome = Err(message::protocol_error());
        for (socket, address) in self.request_sockets().await?.into_iter().zip(LOOPBACK) {
            outcome = TcpSocket::from_std_stream(socket.into())
                .connect((address, port).into())
                .await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn request_sockets(&self) -> io::Result<Vec<OwnedFd>> {
        let init = self.init.lock().await;
        // The request and the answer are one byte each, whose value means nothing.
        rustix::net::send(&*init, &[0], SendFlags::NOSIGNAL)?;
        let receive = || message::receive_with_fds(&*init, &mut [0]);
        let (_, sockets) = init
            .async_io(tokio::io::Interest::READABLE, receive)
            .await?;
        Ok(sockets)
    }
}
