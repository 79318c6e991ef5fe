//! This module decides whether a caller may connect to a destination, and collects the rules that
//! then apply into a [`Grant`].
//!
//! The caller is the process that opened the connection. It is allowed by an endpoint of the policy
//! whose `binaries` list matches it, or by an `--allow` flag, which applies to every program.

use std::sync::Arc;

use weir_l7::Authority;

use super::decision::Denial;
use super::grant::{ConnectionMode, Grant};
use super::reason::DenyReason;
use crate::matcher::allow_flag::AllowFlag;
use crate::matcher::binaries::Caller;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_group::EndpointGroup;
use crate::matcher::endpoint_index::HostEndpoints;
use crate::matcher::source::{ALLOW_FLAG, HOST_PORT_FLAG, RuleSource};
use crate::model::policy::Policy;

impl Policy {
    /// Evaluates a connection by its destination and its caller.
    pub fn evaluate_connection(
        &self,
        destination: &Authority,
        caller: Caller<'_>,
    ) -> Result<Grant, Denial> {
        self.evaluate_with_flag(destination, caller, None, ALLOW_FLAG)
    }

    /// Evaluates a connection as if `--allow` named its destination, for `--learn` and `--ask`.
    ///
    /// `flag_name` is reported as the source of whatever is allowed only for that reason.
    pub fn evaluate_connection_as_allowed(
        &self,
        destination: &Authority,
        caller: Caller<'_>,
        flag_name: &str,
    ) -> Result<Grant, Denial> {
        self.evaluate_with_flag(
            destination,
            caller,
            Some(&AllowFlag::for_destination(destination)),
            flag_name,
        )
    }

    /// Evaluates a connection with `extra_flag` added to the policy's own `--allow` flags. What
    /// only a flag allows is attributed to `flag_name`.
    fn evaluate_with_flag(
        &self,
        destination: &Authority,
        caller: Caller<'_>,
        extra_flag: Option<&AllowFlag>,
        flag_name: &str,
    ) -> Result<Grant, Denial> {
        if self
            .allow_flags
            .iter()
            .any(|flag| flag.is_host_port_for(destination))
        {
            return Ok(Grant::without_rules(HOST_PORT_FLAG, ConnectionMode::Tunnel));
        }

        let hosts: Vec<_> = self.index.find(&destination.host).collect();
        let on_port = hosts
            .iter()
            .flat_map(|host| host.groups_on(destination.port))
            .cloned();
        let (groups, mut other_binaries): (Vec<_>, Vec<_>) =
            on_port.partition(|group| self.binaries[group.first().binaries_id].matches(caller));
        let host_flags = || {
            self.allow_flags
                .iter()
                .chain(extra_flag)
                .filter(|flag| flag.host.matches(&destination.host))
        };
        let port_flags = || host_flags().filter(|flag| flag.ports.contains(&destination.port));
        let is_opened_by_flag = port_flags().next().is_some();
        let cli_allow = if is_opened_by_flag {
            Some(RuleSource::named(flag_name))
        } else {
            None
        };

        let first = first_endpoint(&groups);
        let Some(source) = first
            .map(|endpoint| &endpoint.source)
            .or(cli_allow.as_ref())
            .cloned()
        else {
            let flag_names_host = host_flags().next().is_some();
            return Err(explain_denial(
                &hosts,
                &other_binaries,
                caller,
                flag_names_host,
            ));
        };
        if let Some(endpoint) = groups
            .iter()
            .find_map(|group| group.endpoint_with_invalid_ips())
        {
            return Err(Denial {
                reason: DenyReason::InvalidAllowedIps,
                source: Some(endpoint.source.clone()),
            });
        }

        // Other programs' deny rules limit only what the flag adds. It adds nothing if the file
        // already allows this caller everything.
        let is_inspected = groups.iter().any(|group| group.inspected_count > 0);
        let flag_adds_access = cli_allow.is_some() && (is_inspected || groups.is_empty());
        other_binaries.retain(|group| flag_adds_access && group.can_deny());

        // Overlapping endpoints agree on being a tunnel and on `allowed_ips`, so the first
        // represents them all.
        let mode = if first.is_some_and(Endpoint::is_tunnel) {
            ConnectionMode::Tunnel
        } else if is_inspected || !other_binaries.is_empty() {
            ConnectionMode::Inspect
        } else {
            ConnectionMode::Sniff
        };
        // An endpoint without a host is for a range of addresses, and does not restrict a name that
        // the flag opens.
        let ranges_apply =
            cli_allow.is_none() || groups.iter().any(|group| !group.first().host.is_any());
        let allowed_ips = match first {
            Some(endpoint) if ranges_apply => Arc::clone(&endpoint.allowed_ips),
            _ => Arc::default(),
        };
        let is_named_exactly = groups.iter().any(|group| names_exactly(group, destination))
            || port_flags().any(|flag| flag.host.exact().is_some());

        Ok(Grant {
            source,
            mode,
            allowed_ips,
            is_named_exactly,
            groups: groups.into(),
            cli_allow,
            other_binaries: other_binaries.into(),
        })
    }
}

/// Returns the endpoint with the smallest entry key and line, preferring the policy's own to a
/// profile's.
fn first_endpoint(groups: &[Arc<EndpointGroup>]) -> Option<&Endpoint> {
    groups
        .iter()
        .map(|group| group.first())
        .min_by_key(|endpoint| (endpoint.is_from_profile(), &endpoint.source))
}

/// Returns whether `group` names the destination without a wildcard, and so lets it have an
/// internal address.
///
/// A name that an agent proposed does not count, because it may later resolve to any address,
/// whatever it resolved to when it was approved.
fn names_exactly(group: &EndpointGroup, destination: &Authority) -> bool {
    let is_trusted = destination.host.ip().is_some()
        || group.endpoints.iter().any(|endpoint| !endpoint.proposed);
    is_trusted && group.first().host.exact().is_some()
}

/// Finds the most specific reason why nothing allows a connection.
fn explain_denial(
    hosts: &[&HostEndpoints],
    other_binaries: &[Arc<EndpointGroup>],
    caller: Caller<'_>,
    flag_names_host: bool,
) -> Denial {
    if let Some(endpoint) = first_endpoint(other_binaries) {
        let reason = match caller {
            Caller::Unknown => DenyReason::CallerUnknown,
            _ => DenyReason::BinaryNotListed,
        };
        return Denial {
            reason,
            source: Some(endpoint.source.clone()),
        };
    }

    let naming_host = hosts.iter().filter(|host| !host.pattern().is_any());
    let source = naming_host.map(|host| &host.first.source).min().cloned();
    let reason = if source.is_some() || flag_names_host {
        DenyReason::PortNotListed
    } else {
        DenyReason::HostNotListed
    };
    Denial { reason, source }
}
