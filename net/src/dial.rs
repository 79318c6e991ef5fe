//! Opening a TCP connection to a checked destination.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::pin::Pin;

use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};
use tokio::net::TcpSocket;
use tokio::time::timeout;
use weir_limits::{BufferPool, Deadline, Exceeded, Limits, egress};

use crate::address::Destination;
use crate::stream::BufferedStream;
use crate::tls::TlsError;
use crate::upstream_proxy::UpstreamProxyError;

/// The future of a [`Dialer`] or a [`Lookup`](crate::Lookup).
pub type BoxedFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Where connections come from.
pub trait Dialer: Send + Sync + 'static {
    /// Connects to one address. The caller supplies the deadline.
    fn dial<'a>(&'a self, address: SocketAddr, buffers: &'a BufferPool) -> BoxedFuture<'a, io::Result<BufferedStream>>;
}

/// Why no upstream connection was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum DialError {
    #[error("could not connect: {0}")]
    Io(ErrorKind),
    #[error("could not connect: {0}")]
    Limit(#[from] Exceeded),
    #[error("TLS with the upstream failed: {0}")]
    Tls(#[from] TlsError),
    #[error("the corporate proxy {0}")]
    Proxy(#[from] UpstreamProxyError),
}

pub(crate) struct TcpDialer;

impl Dialer for TcpDialer {
    fn dial<'a>(&'a self, address: SocketAddr, buffers: &'a BufferPool) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        Box::pin(async move {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            limit_socket_buffers(&socket, buffers.limits())?;
            let stream = socket.connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(BufferedStream::new(stream, buffers))
        })
    }
}

/// Applies `egress.socket_buffer_bytes`, if it is set.
pub fn limit_socket_buffers(socket: impl AsFd, limits: &Limits) -> io::Result<()> {
    // The kernel doubles what it is given.
    let half = limits.size(egress::SOCKET_BUFFER).div_ceil(2);
    if half > 0 {
        set_socket_recv_buffer_size(&socket, half)?;
        set_socket_send_buffer_size(&socket, half)?;
    }
    Ok(())
}

/// Connects to the first address that answers.
pub(crate) async fn connect(
    dialer: &dyn Dialer,
    destination: &Destination,
    buffers: &BufferPool,
) -> Result<(BufferedStream, IpAddr), DialError> {
    let attempts = destination.addresses.iter().map(|&address| async move {
        let stream = dialer.dial(SocketAddr::new(address, destination.authority.port), buffers).await;
        stream.map(|stream| (stream, address)).map_err(|error| DialError::Io(error.kind()))
    });
    first_success(Deadline::total(buffers.limits(), egress::CONNECT), attempts.collect()).await
}

/// Each attempt gets an equal share of the time that is left, so a dead address can't use it all.
pub(crate) async fn first_success<T>(
    deadline: Deadline<'_>,
    attempts: Vec<impl Future<Output = Result<T, DialError>>>,
) -> Result<T, DialError> {
    let (count, mut failure) = (attempts.len(), None);
    for (tried, attempt) in attempts.into_iter().enumerate() {
        let late = Err(DialError::Io(ErrorKind::TimedOut));
        let outcome = match u32::try_from(count - tried).unwrap_or(u32::MAX) {
            1 => deadline.run(attempt).await?,
            left => timeout(deadline.remaining() / left, attempt).await.unwrap_or(late),
        };
        match outcome {
            Ok(done) => return Ok(done),
            Err(error) => failure.get_or_insert(error),
        };
    }
    Err(failure.unwrap_or(DialError::Io(ErrorKind::AddrNotAvailable)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;
    use weir_l7::Authority;

    use super::*;

    /// Only an address that ends in 1 answers.
    struct MockDialer;

    impl Dialer for MockDialer {
        fn dial<'a>(
            &'a self,
            address: SocketAddr,
            buffers: &'a BufferPool,
        ) -> BoxedFuture<'a, io::Result<BufferedStream>> {
            match address.ip().to_string().ends_with('1') {
                true => Box::pin(async { Ok(BufferedStream::new(tokio::io::duplex(1).0, buffers)) }),
                false => Box::pin(std::future::pending()),
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn addresses_share_the_connect_deadline() {
        let buffers = BufferPool::new(&Limits::default());
        for (last_octets, seconds, reached) in [([2, 3, 1], 20, true), ([2, 3, 4], 30, false)] {
            let addresses = last_octets.map(|last| IpAddr::from([192, 0, 2, last])).into();
            let destination =
                Destination { authority: Authority::parse("a:1", None).unwrap(), addresses, connect_by_address: false };
            let started = Instant::now();
            assert_eq!(connect(&MockDialer, &destination, &buffers).await.is_ok(), reached);
            assert_eq!(started.elapsed(), Duration::from_secs(seconds));
        }
        assert_eq!(buffers.limits().reading(egress::CONNECT).hits, 1);
    }
}
