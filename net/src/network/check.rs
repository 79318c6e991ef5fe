//! This module turns a host that the policy allows into a [`Destination`]. It finds the host's addresses, from a pin
//! or through DNS, and checks every one of them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::Arc;

use weir_l7::{Authority, Host};
use weir_limits::egress;

use super::{HOST_LOOPBACK_NAME, Network};
use crate::address::{AddressRules, Destination, is_blocked_port};
use crate::error::DestinationError;

/// The addresses of a host, before they are checked.
struct Candidates {
    addresses: Arc<[IpAddr]>,
    /// The operator or the user chose the addresses, so they may be internal or loopback.
    trusted: bool,
}

impl Network {
    /// Resolves a host and checks every address. The name leaves the host, so call this only if the policy allows it.
    pub async fn check_destination(
        &self,
        authority: &Authority,
        rules: AddressRules<'_>,
    ) -> Result<Destination, DestinationError> {
        self.resolve_and_check(authority, rules, false, None).await
    }

    /// Checks an `earlier` destination against new `rules`, without looking its name up again.
    pub async fn recheck_destination(
        &self,
        earlier: &Destination,
        rules: AddressRules<'_>,
    ) -> Result<Destination, DestinationError> {
        self.resolve_and_check(&earlier.authority, rules, false, Some(&earlier.addresses)).await
    }

    /// Resolves and checks a service that the operator configured, which may be on loopback or an internal address.
    pub async fn check_service(&self, authority: &Authority) -> Result<Destination, DestinationError> {
        self.resolve_and_check(authority, AddressRules::default(), true, None).await
    }

    async fn resolve_and_check(
        &self,
        authority: &Authority,
        mut rules: AddressRules<'_>,
        is_operator_service: bool,
        earlier_addresses: Option<&Arc<[IpAddr]>>,
    ) -> Result<Destination, DestinationError> {
        if is_blocked_port(authority.port) {
            return Err(DestinationError::BlockedPort);
        }

        let candidates = match (self.fixed_addresses(&authority.host, &mut rules), earlier_addresses) {
            (Some(fixed), _) => fixed,
            (None, Some(earlier)) => Candidates { addresses: Arc::clone(earlier), trusted: false },
            (None, None) => Candidates { addresses: self.resolver.resolve(&authority.host).await?, trusted: false },
        };
        for &address in candidates.addresses.iter() {
            rules.check(address, candidates.trusted || is_operator_service)?;
            if self.is_own_listener(address.to_canonical(), authority.port) {
                return Err(DestinationError::OwnListener);
            }
        }

        // The list is cut only now, so that one forbidden address anywhere in it rejects the host.
        let mut addresses = candidates.addresses;
        if let Err(exceeded) = self.buffers.limits().check(egress::ADDRESSES, addresses.len()) {
            let max_addresses = usize::try_from(exceeded.value()).unwrap_or(usize::MAX);
            addresses = addresses.iter().copied().take(max_addresses).collect();
        }
        Ok(Destination { authority: authority.clone(), addresses, connect_by_address: false })
    }

    /// Returns the addresses of a host that needs no DNS lookup. For [`HOST_LOOPBACK_NAME`], it also adjusts `rules`.
    fn fixed_addresses(&self, host: &Host, rules: &mut AddressRules<'_>) -> Option<Candidates> {
        if rules.is_host_port {
            // A service that listens on `localhost` may have bound either address.
            let addresses = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].into();
            return Some(Candidates { addresses, trusted: true });
        }
        if let Some(literal) = host.ip() {
            return Some(Candidates { addresses: [literal].into(), trusted: false });
        }
        if let Some(&pin) = self.config().pins.get(host) {
            return Some(Candidates { addresses: [pin].into(), trusted: true });
        }
        if host.as_str() == HOST_LOOPBACK_NAME {
            // Policies written for containers list the range of a bridge for this name, and loopback replaces that.
            rules.allowed_ips = &[];
            let trusted = rules.exact_host && rules.from_policy_file;
            return Some(Candidates { addresses: [Ipv4Addr::LOCALHOST.into()].into(), trusted });
        }
        None
    }

    fn is_own_listener(&self, address: IpAddr, port: u16) -> bool {
        // A socket can be bound only to an address of this host.
        let is_local = || address.is_loopback() || UdpSocket::bind((address, 0)).is_ok();
        let config = self.config();
        let mut on_this_port = config.own_listeners.iter().filter(|listener| listener.port() == port);
        on_this_port
            .any(|listener| listener.ip().to_canonical() == address || (listener.ip().is_unspecified() && is_local()))
    }
}
