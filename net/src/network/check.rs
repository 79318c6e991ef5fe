//! This module turns a host that the policy allows into a [`Destination`]. It finds the host's
//! addresses, and checks every one of them. They come from DNS, unless the operator has pinned the
//! name to a fixed address under `[network.hosts]`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::Arc;

use weir_l7::{Authority, Host};
use weir_limits::egress;

use super::{HOST_LOOPBACK_NAME, Network};
use crate::address::AddressTrust::{self, Trusted, Untrusted};
use crate::address::{AddressRules, Destination, is_blocked_port};
use crate::error::DestinationError;

/// The addresses of a host, before they are checked.
struct Candidates {
    addresses: Arc<[IpAddr]>,
    trust: AddressTrust,
}

/// The reason for a check, which decides where the addresses come from and whether they are
/// trusted.
#[derive(Clone, Copy)]
enum CheckPurpose<'a> {
    /// A sandbox asks for the host.
    NewDestination,
    /// The rules have changed since the host resolved to these addresses.
    Recheck(&'a Arc<[IpAddr]>),
    /// The operator configured the host, so any address that it has is trusted.
    OperatorService,
}

impl Network {
    /// Resolves a host and checks every address. The name leaves the host, so call this only if the
    /// policy allows it.
    pub async fn check_destination(
        &self,
        authority: &Authority,
        rules: AddressRules<'_>,
    ) -> Result<Destination, DestinationError> {
        self.resolve_and_check(authority, rules, CheckPurpose::NewDestination)
            .await
    }

    /// Checks an `earlier` destination against new `rules`, without looking its name up again.
    pub async fn recheck_destination(
        &self,
        earlier: &Destination,
        rules: AddressRules<'_>,
    ) -> Result<Destination, DestinationError> {
        self.resolve_and_check(
            &earlier.authority,
            rules,
            CheckPurpose::Recheck(&earlier.addresses),
        )
        .await
    }

    /// Resolves and checks a service that the operator configured, which may be on loopback or an
    /// internal address.
    pub async fn check_service(
        &self,
        authority: &Authority,
    ) -> Result<Destination, DestinationError> {
        self.resolve_and_check(
            authority,
            AddressRules::default(),
            CheckPurpose::OperatorService,
        )
        .await
    }

    async fn resolve_and_check(
        &self,
        authority: &Authority,
        mut rules: AddressRules<'_>,
        purpose: CheckPurpose<'_>,
    ) -> Result<Destination, DestinationError> {
        if is_blocked_port(authority.port) {
            return Err(DestinationError::BlockedPort);
        }

        let candidates = match (self.fixed_addresses(&authority.host, &mut rules), purpose) {
            (Some(fixed), _) => fixed,
            (None, CheckPurpose::Recheck(earlier)) => Candidates {
                addresses: Arc::clone(earlier),
                trust: Untrusted,
            },
            (None, _) => Candidates {
                addresses: self.resolver.resolve(&authority.host).await?,
                trust: Untrusted,
            },
        };
        let trust = if matches!(purpose, CheckPurpose::OperatorService) {
            Trusted
        } else {
            candidates.trust
        };
        for &address in candidates.addresses.iter() {
            rules.check(address, trust)?;
            if self.is_own_listener(address.to_canonical(), authority.port) {
                return Err(DestinationError::OwnListener);
            }
        }

        // The list is cut only now, so that one forbidden address anywhere in it rejects the host.
        let mut addresses = candidates.addresses;
        if let Err(exceeded) = self
            .buffers
            .limits()
            .check(egress::ADDRESSES, addresses.len())
        {
            let max_addresses = usize::try_from(exceeded.value()).unwrap_or(usize::MAX);
            addresses = addresses.iter().copied().take(max_addresses).collect();
        }
        Ok(Destination {
            authority: authority.clone(),
            addresses,
            connect_by_address: false,
        })
    }

    /// Returns the addresses of a host that needs no DNS lookup. For [`HOST_LOOPBACK_NAME`], it
    /// also adjusts `rules`.
    fn fixed_addresses(&self, host: &Host, rules: &mut AddressRules<'_>) -> Option<Candidates> {
        if rules.is_host_port {
            // A service that listens on `localhost` may have bound either address.
            let addresses = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].into();
            return Some(Candidates {
                addresses,
                trust: Trusted,
            });
        }
        if let Some(literal) = host.ip() {
            return Some(Candidates {
                addresses: [literal].into(),
                trust: Untrusted,
            });
        }
        if let Some(&pin) = self.config().pins.get(host) {
            return Some(Candidates {
                addresses: [pin].into(),
                trust: Trusted,
            });
        }
        if host.as_str() == HOST_LOOPBACK_NAME {
            // A policy written for containers has the container bridge's range in `allowed_ips` for
            // this name. Here the name means loopback, so that list is ignored.
            rules.allowed_ips = &[];
            // Only a policy file that spells the name out opens the host's loopback.
            let trust = if rules.exact_host && rules.from_policy_file {
                Trusted
            } else {
                Untrusted
            };
            return Some(Candidates {
                addresses: [Ipv4Addr::LOCALHOST.into()].into(),
                trust,
            });
        }
        None
    }

    /// Returns whether weir itself listens there. A listener on the unspecified address covers
    /// every local address.
    fn is_own_listener(&self, address: IpAddr, port: u16) -> bool {
        // A socket can be bound only to an address of this host.
        let is_local = || address.is_loopback() || UdpSocket::bind((address, 0)).is_ok();
        let config = self.config();
        let mut on_this_port = config
            .own_listeners
            .iter()
            .filter(|listener| listener.port() == port);
        on_this_port.any(|listener| {
            listener.ip().to_canonical() == address
                || (listener.ip().is_unspecified() && is_local())
        })
    }
}
