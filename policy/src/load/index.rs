//! This module builds the index that finds endpoints by host and port, and has `ambiguity` compare
//! those that overlap.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ambiguity::PortEndpoints;
use super::work_budget::{BudgetExhausted, WorkBudget};
use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_group::EndpointGroup;
use crate::matcher::endpoint_index::{EndpointIndex, HostEndpoints};
use crate::matcher::host_index::{HostIndex, Overlaps};
use crate::syntax::report::Report;

/// These are the charges to the work budget for things that take memory. One step is one
/// comparison.
const STEPS_PER_LABEL: usize = 8;
const STEPS_PER_PORT: usize = 64;
const STEPS_PER_RULE: usize = 8;

/// The endpoints of one host pattern, while the index is being built.
struct HostBuilder<'a> {
    first: &'a Arc<Endpoint>,
    by_port: BTreeMap<u16, Vec<&'a Arc<Endpoint>>>,
}

/// Indexes `endpoints`, which must be sorted by source, and reports those that contradict each
/// other.
pub(super) fn build(
    endpoints: &[Arc<Endpoint>],
    report: &Report<'_>,
    budget: &mut WorkBudget<'_>,
) -> Result<EndpointIndex, BudgetExhausted> {
    let mut host_index = HostIndex::default();
    let mut hosts: Vec<HostBuilder<'_>> = Vec::new();
    for endpoint in endpoints {
        budget.spend(indexing_cost(endpoint), endpoint)?;
        let id = host_index.insert(&endpoint.host);
        if id == hosts.len() {
            hosts.push(HostBuilder {
                first: endpoint,
                by_port: BTreeMap::new(),
            });
        }
        for &port in &endpoint.ports {
            hosts[id].by_port.entry(port).or_default().push(endpoint);
        }
    }

    check_overlaps(&hosts, &host_index, report, budget)?;
    Ok(EndpointIndex {
        host_index,
        hosts_by_id: hosts.into_iter().map(HostBuilder::finish).collect(),
    })
}

fn indexing_cost(endpoint: &Endpoint) -> usize {
    let rule_count = endpoint.allow.requests.len() + endpoint.deny.requests.len();
    let per_port = STEPS_PER_PORT + STEPS_PER_RULE * rule_count;
    STEPS_PER_LABEL * endpoint.host.label_count() + per_port.saturating_mul(endpoint.ports.len())
}

/// Compares each pair of overlapping host patterns once, on each port that both have.
fn check_overlaps(
    hosts: &[HostBuilder<'_>],
    host_index: &HostIndex,
    report: &Report<'_>,
    budget: &mut WorkBudget<'_>,
) -> Result<(), BudgetExhausted> {
    let mut ports_by_host: Vec<BTreeMap<u16, PortEndpoints<'_>>> = Vec::new();
    for host in hosts {
        let ports = host
            .by_port
            .iter()
            .map(|(&port, endpoints)| (port, PortEndpoints::new(port, endpoints, report)));
        ports_by_host.push(ports.collect());
    }

    let is_exact = |id: usize| hosts[id].first.host.exact().is_some();
    for (id, host) in hosts.iter().enumerate() {
        // An exact host is compared only with itself, since each wildcard finds the exact hosts
        // that it matches.
        let Overlaps {
            mut pattern_ids,
            steps,
        } = if is_exact(id) {
            Overlaps {
                pattern_ids: vec![id],
                steps: 0,
            }
        } else {
            host_index.overlapping(&host.first.host)
        };
        budget.spend(steps, host.first)?;
        // Two wildcards find each other, so only the one with the lower id makes the comparison.
        pattern_ids.retain(|&other_id| other_id >= id || is_exact(other_id));
        pattern_ids.sort_unstable();

        for other_id in pattern_ids {
            budget.spend(ports_by_host[id].len(), host.first)?;
            for (port, endpoints) in &ports_by_host[id] {
                if let Some(others) = ports_by_host[other_id].get(port) {
                    endpoints.compare(others, report, budget)?;
                }
            }
        }
    }
    Ok(())
}

impl HostBuilder<'_> {
    /// Creates a group for each combination of a port and a `binaries` list.
    fn finish(self) -> HostEndpoints {
        let mut groups = Vec::with_capacity(self.by_port.len());
        for (port, mut endpoints) in self.by_port {
            endpoints.sort_by_key(|endpoint| endpoint.binaries_id);
            for members in endpoints.chunk_by(|a, b| a.binaries_id == b.binaries_id) {
                let members = members
                    .iter()
                    .map(|&endpoint| Arc::clone(endpoint))
                    .collect();
                groups.push((port, Arc::new(EndpointGroup::new(members))));
            }
        }
        HostEndpoints {
            first: Arc::clone(self.first),
            groups,
        }
    }
}
