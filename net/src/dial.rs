//! This module opens TCP connections to a checked [`Destination`], trying its addresses in turn
//! under one timeout.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::pin::Pin;

use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};
use tokio::net::TcpSocket;
use tokio::time::timeout;
use weir_limits::{BufferPool, Deadline, Limits, egress};

use crate::address::Destination;
use crate::error::DialError;
use crate::stream::BufferedStream;

/// The future that a method of [`Dialer`] or [`DnsLookup`](crate::DnsLookup) returns.
pub type BoxedFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Opens connections. Production code uses TCP, and tests use streams in memory.
pub trait Dialer: Send + Sync + 'static {
    /// Connects to one address. The caller enforces the timeout.
    fn dial<'a>(
        &'a self,
        address: SocketAddr,
        buffers: &'a BufferPool,
    ) -> BoxedFuture<'a, io::Result<BufferedStream>>;
}

/// A new connection, and the address of the destination that it leads to.
pub(crate) struct DialledStream {
    /// The connection, which may be a tunnel through the corporate proxy.
    pub(crate) stream: BufferedStream,
    /// The checked address that was reached.
    pub(crate) address: IpAddr,
}

/// The [`Dialer`] that opens real TCP connections.
pub(crate) struct TcpDialer;

impl Dialer for TcpDialer {
    fn dial<'a>(
        &'a self,
        address: SocketAddr,
        buffers: &'a BufferPool,
    ) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        Box::pin(async move {
            let socket = if address.is_ipv4() {
                TcpSocket::new_v4()?
            } else {
                TcpSocket::new_v6()?
            };
            limit_socket_buffers(&socket, buffers.limits())?;
            let stream = socket.connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(BufferedStream::new(stream, buffers))
        })
    }
}

/// Limits a socket's kernel buffers to `egress.socket_buffer_bytes`, if that is set.
pub fn limit_socket_buffers(socket: impl AsFd, limits: &Limits) -> io::Result<()> {
    // The kernel doubles what it is given.
    let half = limits.size(egress::SOCKET_BUFFER).div_ceil(2);
    if half > 0 {
        set_socket_recv_buffer_size(&socket, half)?;
        set_socket_send_buffer_size(&socket, half)?;
    }
    Ok(())
}

/// Connects to the first of the destination's addresses that accepts, within the timeout
/// `egress.connect`.
pub(crate) async fn connect(
    dialer: &dyn Dialer,
    destination: &Destination,
    buffers: &BufferPool,
) -> Result<DialledStream, DialError> {
    let attempts = destination.addresses.iter().map(|&address| async move {
        match dialer
            .dial(
                SocketAddr::new(address, destination.authority.port),
                buffers,
            )
            .await
        {
            Ok(stream) => Ok(DialledStream { stream, address }),
            Err(error) => Err(DialError::Io(error.kind())),
        }
    });
    first_success(
        Deadline::total(buffers.limits(), egress::CONNECT),
        attempts.collect(),
    )
    .await
}

/// Runs `attempts` one after another, and returns the first success, or else the first error.
///
/// Each attempt gets an equal share of the remaining time, so that an unresponsive address cannot
/// use it all.
pub(crate) async fn first_success<T>(
    deadline: Deadline<'_>,
    attempts: Vec<impl Future<Output = Result<T, DialError>>>,
) -> Result<T, DialError> {
    let mut attempts_left = u32::try_from(attempts.len()).unwrap_or(u32::MAX);
    let mut first_error = None;
    for attempt in attempts {
        let result = if attempts_left == 1 {
            deadline.run(attempt).await?
        } else {
            let share = deadline.remaining() / attempts_left;
            timeout(share, attempt)
                .await
                .unwrap_or(Err(DialError::Io(ErrorKind::TimedOut)))
        };
        match result {
            Ok(value) => return Ok(value),
            Err(error) => first_error = first_error.or(Some(error)),
        }
        attempts_left -= 1;
    }
    Err(first_error.unwrap_or(DialError::Io(ErrorKind::AddrNotAvailable)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;
    use weir_l7::Authority;

    use super::*;

    /// Connects to an address that ends in 1, and hangs on any other.
    struct MockDialer;

    impl Dialer for MockDialer {
        fn dial<'a>(
            &'a self,
            address: SocketAddr,
            buffers: &'a BufferPool,
        ) -> BoxedFuture<'a, io::Result<BufferedStream>> {
            if !address.ip().to_string().ends_with('1') {
                return Box::pin(std::future::pending());
            }
            let (local, _peer) = tokio::io::duplex(1);
            Box::pin(async { Ok(BufferedStream::new(local, buffers)) })
        }
    }

    #[tokio::test(start_paused = true)]
    async fn addresses_share_the_connect_deadline() {
        let buffers = BufferPool::new(&Limits::default());
        // Each of the three addresses gets 10 of the 30 seconds that `egress.connect` allows by
        // default.
        for (last_octets, seconds, reached) in [([2, 3, 1], 20, true), ([2, 3, 4], 30, false)] {
            let addresses = last_octets
                .map(|last| IpAddr::from([192, 0, 2, last]))
                .into();
            let destination = Destination {
                authority: Authority::parse("a:1", None).unwrap(),
                addresses,
                connect_by_address: false,
            };
            let started = Instant::now();
            assert_eq!(
                connect(&MockDialer, &destination, &buffers).await.is_ok(),
                reached
            );
            assert_eq!(started.elapsed(), Duration::from_secs(seconds));
        }
        assert_eq!(buffers.limits().reading(egress::CONNECT).hits, 1);
    }
}
