//! Endpoints by host and port.

use std::collections::BTreeMap;
use std::sync::Arc;

use weir_l7::Host;

use crate::load::ambiguity::Slot;
use crate::load::work_budget::Steps;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_group::EndpointGroup;
use crate::matcher::host_pattern::{HostIndex, HostPattern};
use crate::syntax::diagnostic::Report;

/// What is charged for the things that take memory, in units of one comparison.
const STEPS_PER_LABEL: usize = 8;
const STEPS_PER_PORT: usize = 64;
const STEPS_PER_RULE: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct EndpointIndex {
    hosts: HostIndex,
    /// By the number that `hosts` gives their pattern.
    pub(crate) hosts_by_id: Vec<HostEndpoints>,
}

/// The endpoints of one host pattern.
#[derive(Debug)]
pub(crate) struct HostEndpoints {
    /// The first of them.
    pub(crate) first: Arc<Endpoint>,
    /// Sorted by port.
    pub(crate) bundles: Vec<(u16, Arc<EndpointGroup>)>,
}

/// A site while it is being built: its first endpoint, and all of them by port.
type Members<'a> = (&'a Arc<Endpoint>, BTreeMap<u16, Vec<&'a Arc<Endpoint>>>);

impl EndpointIndex {
    /// Indexes endpoints that are in the order of their sources, and reports those that contradict each other.
    pub(crate) fn build(endpoints: &[Arc<Endpoint>], report: &Report<'_>, steps: &mut Steps<'_>) -> Option<Self> {
        let mut hosts = HostIndex::default();
        let mut members: Vec<Members<'_>> = Vec::new();
        for endpoint in endpoints {
            let rules = endpoint.allow.requests.len() + endpoint.deny.requests.len();
            let per_port = STEPS_PER_PORT + STEPS_PER_RULE * rules;
            let cost = STEPS_PER_LABEL * endpoint.host.label_count() + per_port.saturating_mul(endpoint.ports.len());
            steps.spend(cost, endpoint)?;
            let site = hosts.insert(&endpoint.host);
            if site == members.len() {
                members.push((endpoint, BTreeMap::new()));
            }
            for &port in &endpoint.ports {
                members[site].1.entry(port).or_default().push(endpoint);
            }
        }

        let slots: Vec<BTreeMap<u16, Slot<'_>>> = members
            .iter()
            .map(|(_, ports)| ports.iter().map(|(&port, list)| (port, Slot::new(port, list, report))).collect())
            .collect();
        for (site, (first, _)) in members.iter().enumerate() {
            // Two exact hosts overlap only if they are one site, and a wildcard finds the exact hosts below it.
            let (mut others, cost) =
                if first.host.exact().is_some() { (vec![site], 0) } else { hosts.overlapping(&first.host) };
            steps.spend(cost, first)?;
            others.retain(|&other| other >= site || members[other].0.host.exact().is_some());
            others.sort_unstable();
            for other in others {
                steps.spend(slots[site].len(), first)?;
                for (port, ours) in &slots[site] {
                    if let Some(theirs) = slots[other].get(port) {
                        ours.compare(theirs, report, steps)?;
                    }
                }
            }
        }
        drop(slots);

        let site = |(first, ports): Members<'_>| {
            let mut bundles = Vec::with_capacity(ports.len());
            for (port, mut list) in ports {
                list.sort_by_key(|endpoint| endpoint.binaries);
                for shared in list.chunk_by(|a, b| a.binaries == b.binaries) {
                    bundles.push((port, Arc::new(EndpointGroup::new(shared.iter().copied().cloned().collect()))));
                }
            }
            HostEndpoints { first: first.clone(), bundles }
        };
        Some(Self { hosts, hosts_by_id: members.into_iter().map(site).collect() })
    }

    pub(crate) fn find(&self, host: &Host) -> impl Iterator<Item = &HostEndpoints> {
        self.hosts.find(host).into_iter().map(|site| &self.hosts_by_id[site])
    }
}

impl HostEndpoints {
    pub(crate) fn host(&self) -> &HostPattern {
        &self.first.host
    }

    pub(crate) fn on(&self, port: u16) -> impl Iterator<Item = &Arc<EndpointGroup>> {
        let start = self.bundles.partition_point(|&(other, _)| other < port);
        self.bundles[start..].iter().take_while(move |&&(other, _)| other == port).map(|(_, bundle)| bundle)
    }
}
