//! This module resolves host names without the C library, and therefore without NSS.
//!
//! A [`DnsLookup`] is a source of answers, and [`SystemLookup`] is the real one. The [`Resolver`]
//! adds a cache and limits for the names that a sandbox asks for. A [`ServiceResolver`] serves
//! weir's own clients.

mod hosts;
mod lookup;
mod name_servers;
mod resolver;
mod service;
mod system;
#[cfg(test)]
mod tests;

pub use self::lookup::{DnsLookup, ResolvedAddresses};
pub(crate) use self::resolver::Resolver;
pub use self::service::ServiceResolver;
pub(crate) use self::system::SystemLookup;
