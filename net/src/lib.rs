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
mod proxy;
mod resolve;
mod tls;
mod upstream;
mod wire;

pub use address::{Class, Destination, Reach, Unreachable, is_blocked_port};
pub use ca::{Ca, CaError};
pub use dial::{Dial, DialError, Pending, cap_buffers};
pub use fair_udp::FairReceiver;
pub use fake_ip::{FakeIpRange, FakeIpRangeError};
pub use network::{Network, NetworkConfig, OriginProtocol, THIS_MACHINE};
pub use proxy::{ProxyError, ProxySettingError, UpstreamProxy};
pub use resolve::{Answer, Lookup};
pub use tls::{Accepted, ClientHello, Offer, TlsError, Trust, TrustError, accept_tls};
pub use upstream::{Lease, Upstream};
use weir_limits::lock;
pub use wire::{Io, Reader, Wire, WireError, Writer};
