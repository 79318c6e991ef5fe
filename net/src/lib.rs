//! Reaching a destination: resolving, address classes, dialling, the pool, TLS and the CA.
//!
//! [`Network::check`] is the only way to get a [`Destination`], and nothing is dialled without one.

mod address;
mod ca;
mod dial;
mod fair_udp;
mod fake_ip;
mod network;
mod pool;
mod resolve;
mod stream;
mod tls;
mod upstream;
mod upstream_proxy;

pub use address::{AddressClass, AddressRules, Destination, DestinationError, is_blocked_port};
pub use ca::{CaError, CertificateAuthority};
pub use dial::{BoxedFuture, DialError, Dialer, limit_socket_buffers};
pub use fair_udp::FairUdpReceiver;
pub use fake_ip::{FakeIpRange, FakeIpRangeError};
pub use network::{HOST_LOOPBACK_NAME, Network, NetworkConfig, OriginProtocol};
pub use resolve::{DnsLookup, ResolvedAddresses, ServiceResolver};
pub use stream::{AsyncTransport, BufferedReader, BufferedStream, BufferedWriter, TransportError};
pub use tls::{AcceptedTls, AlpnOffer, ClientHello, TlsError, TrustError, TrustStore, accept_tls};
pub use upstream::{ConnectionLease, Upstream};
pub use upstream_proxy::{UpstreamProxy, UpstreamProxyConfigError, UpstreamProxyError};
use weir_limits::lock;
