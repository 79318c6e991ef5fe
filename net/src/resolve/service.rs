//! This module resolves the names of services that the operator configures, such as a middleware
//! service or a model endpoint.
//!
//! The binary is linked statically, so it cannot use `getaddrinfo`, which loads NSS modules. Client
//! libraries that would call it are given a [`ServiceResolver`] instead.

use std::net::IpAddr;

use weir_l7::Host;
use weir_limits::egress::LOOKUP;
use weir_limits::{Deadline, Limits};

use super::lookup::DnsLookup;
use super::system::SystemLookup;
use crate::error::DestinationError;

/// Resolves names through `/etc/hosts` and `/etc/resolv.conf`, without NSS.
///
/// It has no cache and does not check addresses, so it must not be used for a name that a sandbox
/// chooses.
#[derive(Clone)]
pub struct ServiceResolver {
    lookup: SystemLookup,
    limits: Limits,
}

impl ServiceResolver {
    /// Creates a resolver. The system's files are not read until the first lookup.
    pub fn new(limits: &Limits) -> Self {
        Self {
            lookup: SystemLookup::new(limits),
            limits: limits.clone(),
        }
    }

    /// Returns at least one address of `host`, IPv4 first, within the timeout `dns.lookup`.
    ///
    /// An IP address, with or without brackets, resolves to itself.
    pub async fn resolve(&self, host: &str) -> Result<Vec<IpAddr>, DestinationError> {
        let host = Host::parse(host).map_err(|_| DestinationError::Unresolved)?;
        if let Some(address) = host.ip() {
            return Ok(vec![address]);
        }

        let deadline = Deadline::total(&self.limits, LOOKUP);
        deadline.run(self.lookup.refresh()).await??;
        match deadline.run(self.lookup.lookup(&host)).await? {
            Some(resolved) if !resolved.addresses.is_empty() => Ok(resolved.addresses),
            _ => Err(DestinationError::Unresolved),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn addresses_and_special_use_names_resolve_without_a_name_server() {
        let resolver = ServiceResolver::new(&Limits::default());
        for (host, expected) in [
            ("192.0.2.1", "192.0.2.1"),
            ("[::1]", "::1"),
            ("app.localhost", "127.0.0.1"),
        ] {
            assert_eq!(
                resolver.resolve(host).await.unwrap()[0].to_string(),
                expected
            );
        }
        for host in ["app.invalid", "not a name"] {
            assert_eq!(
                resolver.resolve(host).await,
                Err(DestinationError::Unresolved)
            );
        }
    }
}
