//! This module finds a policy's endpoints by host and port. `load::index` builds the index.

use std::sync::Arc;

use weir_l7::Host;

use super::endpoint::Endpoint;
use super::endpoint_group::EndpointGroup;
use super::host_index::HostIndex;
use super::host_pattern::HostPattern;

/// Holds all the endpoints of a policy.
#[derive(Debug, Default)]
pub(crate) struct EndpointIndex {
    pub(crate) host_index: HostIndex,
    /// Holds the endpoints of each host pattern, at the id that `host_index` gave the pattern.
    pub(crate) hosts_by_id: Vec<HostEndpoints>,
}

/// The endpoints that have the same host pattern.
#[derive(Debug)]
pub(crate) struct HostEndpoints {
    /// Holds the first of the endpoints, by entry key and line.
    pub(crate) first: Arc<Endpoint>,
    /// Holds each group with its port, sorted by port.
    pub(crate) groups: Vec<(u16, Arc<EndpointGroup>)>,
}

impl EndpointIndex {
    /// Returns the endpoints of each host pattern that matches `host`.
    pub(crate) fn find(&self, host: &Host) -> impl Iterator<Item = &HostEndpoints> {
        self.host_index
            .find(host)
            .into_iter()
            .map(|id| &self.hosts_by_id[id])
    }

    /// Returns every endpoint once.
    pub(crate) fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        let mut endpoints = Vec::new();
        for (port, group) in self.hosts_by_id.iter().flat_map(|host| &host.groups) {
            // An endpoint is in one group for each of its ports.
            let on_first_port = group
                .endpoints
                .iter()
                .filter(|endpoint| endpoint.ports.first() == Some(port));
            endpoints.extend(on_first_port.cloned());
        }
        endpoints
    }
}

impl HostEndpoints {
    /// Returns the host pattern that the endpoints share.
    pub(crate) fn pattern(&self) -> &HostPattern {
        &self.first.host
    }

    /// Returns the groups for `port`, one for each distinct `binaries` list.
    pub(crate) fn groups_on(&self, port: u16) -> impl Iterator<Item = &Arc<EndpointGroup>> {
        let start = self.groups.partition_point(|&(other, _)| other < port);
        self.groups[start..]
            .iter()
            .take_while(move |&&(other, _)| other == port)
            .map(|(_, group)| group)
    }
}
