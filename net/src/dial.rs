//! Opening a TCP connection to a checked destination.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;

use tokio::net::TcpStream;
use tokio::time::timeout;
use weir_limits::{Buffers, Deadline, Exceeded, egress};

use crate::address::Destination;
use crate::tls::TlsError;
use crate::wire::Wire;

/// The future of a [`Dial`] or a [`Lookup`](crate::Lookup).
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Where connections come from.
pub trait Dial: Send + Sync + 'static {
    /// Connects to one address. The caller supplies the deadline.
    fn dial<'a>(&'a self, address: SocketAddr, buffers: &'a Buffers) -> Pending<'a, io::Result<Wire>>;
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
}

pub(crate) struct Tcp;

impl Dial for Tcp {
    fn dial<'a>(&'a self, address: SocketAddr, buffers: &'a Buffers) -> Pending<'a, io::Result<Wire>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(Wire::new(stream, buffers))
        })
    }
}

/// Tries the addresses in turn. Each gets an equal share of the time that is left, so a dead one can't use it all.
pub(crate) async fn connect(
    dialer: &dyn Dial,
    to: &Destination,
    buffers: &Buffers,
) -> Result<(Wire, IpAddr), DialError> {
    let deadline = Deadline::total(buffers.limits(), egress::CONNECT);
    let mut failure = ErrorKind::AddrNotAvailable;
    for (tried, address) in to.addresses.iter().enumerate() {
        let attempt = dialer.dial(SocketAddr::new(*address, to.authority.port), buffers);
        let outcome = match u32::try_from(to.addresses.len() - tried).unwrap_or(u32::MAX) {
            1 => deadline.run(attempt).await?,
            left => timeout(deadline.remaining() / left, attempt).await.unwrap_or(Err(ErrorKind::TimedOut.into())),
        };
        match outcome {
            Ok(wire) => return Ok((wire, *address)),
            Err(error) if tried == 0 => failure = error.kind(),
            Err(_) => {}
        }
    }
    Err(DialError::Io(failure))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;
    use weir_l7::Authority;
    use weir_limits::Limits;

    use super::*;

    /// Only an address that ends in 1 answers.
    struct Patchy;

    impl Dial for Patchy {
        fn dial<'a>(&'a self, address: SocketAddr, buffers: &'a Buffers) -> Pending<'a, io::Result<Wire>> {
            match address.ip().to_string().ends_with('1') {
                true => Box::pin(async { Ok(Wire::new(tokio::io::duplex(1).0, buffers)) }),
                false => Box::pin(std::future::pending()),
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn addresses_share_the_connect_deadline() {
        let buffers = Buffers::new(&Limits::default());
        for (last_octets, seconds, reached) in [([2, 3, 1], 20, true), ([2, 3, 4], 30, false)] {
            let addresses = last_octets.map(|last| IpAddr::from([192, 0, 2, last])).into();
            let to = Destination { authority: Authority::parse("a:1", None).unwrap(), addresses };
            let began = Instant::now();
            assert_eq!(connect(&Patchy, &to, &buffers).await.is_ok(), reached);
            assert_eq!(began.elapsed(), Duration::from_secs(seconds));
        }
        assert_eq!(buffers.limits().reading(egress::CONNECT).hits, 1);
    }
}
