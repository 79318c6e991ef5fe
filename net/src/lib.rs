//! This crate connects the supervisor to upstreams. It resolves names, checks their addresses,
//! dials them directly or through a corporate proxy, and pools the connections. It also has both
//! sides of TLS, and the sandbox's CA.
//!
//! [`Network`] is the entry point. Dialling takes a [`Destination`], and only the address checks of
//! [`Network`] can create one that has addresses, so a forgotten check does not compile.

mod address;
mod ca;
mod dial;
mod error;
mod fair_udp;
mod fake_ip;
mod network;
mod pool;
mod resolve;
mod stream;
mod tls;
mod upstream;
mod upstream_proxy;

pub use address::{AddressClass, AddressRules, Destination, is_blocked_port};
pub use ca::CertificateAuthority;
pub use dial::{BoxedFuture, Dialer, limit_socket_buffers};
pub use error::{
    CaError, DestinationError, DialError, TlsError, TransportError, UpstreamProxyError,
};
pub use fair_udp::FairUdpReceiver;
pub use fake_ip::{FakeIpRange, FakeIpRangeError};
pub use network::{HOST_LOOPBACK_NAME, Network, NetworkConfig, OriginProtocol};
pub use resolve::{DnsLookup, ResolvedAddresses, ServiceResolver};
pub use stream::{AsyncTransport, BufferedReader, BufferedStream, BufferedWriter};
pub use tls::{AcceptedTls, AlpnOffer, ClientHello, TrustError, TrustStore, accept_tls};
pub use upstream::{ConnectionLease, Upstream};
pub use upstream_proxy::{UpstreamProxy, UpstreamProxyConfigError};
