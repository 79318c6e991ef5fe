//! This module validates the policy entries that the AI agent in the sandbox proposes. One that
//! nobody may approve is rejected before it is shown to a person.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use weir_net::{AddressClass, HOST_LOOPBACK_NAME};
use weir_policy::{AllowFlag, hosts_overlap};

use super::error::ProposalError;
use crate::draft::{EndpointDraft, EntryDraft};
use crate::review::{literal_address, parse_ip_range};

/// Holds one address from each loopback or link-local block that a wide range could enclose between
/// its ends.
const FORBIDDEN_BLOCK_SAMPLES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

impl EntryDraft {
    /// Rejects a proposed entry that names this machine's loopback or a blocked address, or that
    /// could never apply.
    pub fn validate_proposal(&self) -> Result<(), ProposalError> {
        if let Some(path) = self
            .binaries
            .iter()
            .find(|path| !path.starts_with(['/', '*']))
        {
            return Err(ProposalError::RelativeBinary(path.clone()));
        }
        self.endpoints.iter().try_for_each(validate_endpoint)
    }
}

fn validate_endpoint(endpoint: &EndpointDraft) -> Result<(), ProposalError> {
    let host = &endpoint.host;
    if is_forbidden_host(host) {
        return Err(ProposalError::ForbiddenHost(host.clone()));
    }
    // `--allow` accepts the same hosts and patterns as an endpoint. The added port makes a port in
    // `host` an error.
    if let Err(source) = format!("{host}:1").parse::<AllowFlag>() {
        return Err(ProposalError::InvalidHost {
            host: host.clone(),
            source,
        });
    }
    if let Some(range) = endpoint
        .allowed_ips
        .iter()
        .find(|range| !is_permitted_range(range))
    {
        return Err(ProposalError::InvalidRange(range.clone()));
    }
    if !matches!(&*endpoint.access, "" | "read-only" | "read-write" | "full") {
        return Err(ProposalError::InvalidAccess);
    }
    if !endpoint.proposed {
        return Err(ProposalError::NotMarkedProposed);
    }
    Ok(())
}

/// Returns whether a host or a pattern names this machine's loopback or a blocked address.
/// Learning, questions and proposals never open such a host.
pub fn is_forbidden_host(host: &str) -> bool {
    literal_address(host).is_some_and(is_forbidden_address)
        || host == "localhost"
        || host.ends_with(".localhost")
        || hosts_overlap(host, HOST_LOOPBACK_NAME)
}

fn is_forbidden_address(address: IpAddr) -> bool {
    matches!(
        AddressClass::of(address),
        AddressClass::Loopback | AddressClass::Blocked
    )
}

fn is_permitted_range(text: &str) -> bool {
    parse_ip_range(text).is_some_and(|range| {
        !is_forbidden_address(range.network())
            && !is_forbidden_address(range.broadcast())
            && !FORBIDDEN_BLOCK_SAMPLES
                .iter()
                .any(|address| range.contains(address))
    })
}
