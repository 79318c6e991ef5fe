//! This module has both sides of TLS. The supervisor terminates a client's TLS with a certificate
//! from the sandbox's CA (`accept`), and makes its own verified connection to the upstream
//! (`connect`, `trust` and `verify`).

mod accept;
mod alpn;
mod certificate;
mod client_auth;
mod connect;
mod handshake;
mod provider;
#[cfg(test)]
mod tests;
mod trust;
mod verify;

pub use self::accept::{AcceptedTls, ClientHello, accept_tls};
pub(crate) use self::alpn::ALPN_HTTP2;
pub use self::alpn::AlpnOffer;
pub(crate) use self::connect::ConnectedTls;
#[cfg(test)]
pub(crate) use self::provider::crypto_provider;
pub use self::trust::{TrustError, TrustStore};
