//! Endpoints that could match the same traffic must agree on how it is handled, or their order would decide.

use std::sync::Arc;

use crate::load::work_budget::Steps;
use crate::matcher::endpoint::{Endpoint, Handling};
use crate::syntax::diagnostic::{Report, quote};

/// The endpoints of one host pattern and port.
pub(crate) struct Slot<'a> {
    port: u16,
    /// Stands for all of them in what concerns the connection.
    first: &'a Endpoint,
    /// Those that say how requests are handled, in groups that agree, sorted by specificity.
    groups: Vec<Group<'a>>,
}

struct Group<'a> {
    specificity: usize,
    handling: &'a Handling,
    /// One for each distinct path.
    endpoints: Vec<&'a Endpoint>,
}

impl<'a> Slot<'a> {
    /// `endpoints` is not empty.
    pub(crate) fn new(port: u16, endpoints: &[&'a Arc<Endpoint>], report: &Report<'_>) -> Self {
        let first = &**endpoints[0];
        for other in &endpoints[1..] {
            conflict(first, other, port, connection_difference(first, other), report);
        }
        let claiming = endpoints.iter().filter(|endpoint| endpoint.claims_requests);
        let mut sorted: Vec<_> = claiming.map(|&endpoint| (endpoint.specificity(), &**endpoint)).collect();
        sorted.sort_by_key(|&(specificity, endpoint)| (specificity, &endpoint.handling, endpoint.path()));
        sorted.dedup_by_key(|&mut (_, endpoint)| (&endpoint.handling, endpoint.path()));
        let groups = sorted.chunk_by(|a, b| a.0 == b.0 && a.1.handling == b.1.handling).map(|group| Group {
            specificity: group[0].0,
            handling: &group[0].1.handling,
            endpoints: group.iter().map(|&(_, endpoint)| endpoint).collect(),
        });
        Self { port, first, groups: groups.collect() }
    }

    /// Reports what contradicts `other`, which may be this slot itself.
    pub(crate) fn compare(&self, other: &Self, report: &Report<'_>, steps: &mut Steps<'_>) -> Option<()> {
        if let Some(setting) = connection_difference(self.first, other.first) {
            conflict(self.first, other.first, self.port, Some(setting), report);
            return Some(());
        }
        steps.spend(self.groups.len() + self.first.allowed_ips.len(), self.first)?;
        for (position, ours) in self.groups.iter().enumerate() {
            let start = match std::ptr::eq(self, other) {
                true => position + 1,
                false => other.groups.partition_point(|group| group.specificity < ours.specificity),
            };
            for theirs in other.groups[start..].iter().take_while(|group| group.specificity == ours.specificity) {
                steps.spend(1, self.first)?;
                let Some(setting) = request_difference(ours.handling, theirs.handling) else { continue };
                for a in &ours.endpoints {
                    steps.spend(theirs.endpoints.len(), a)?;
                    if let Some(b) = theirs.endpoints.iter().find(|b| paths_overlap(a, b) && !are_regions(a, b)) {
                        conflict(a, b, self.port, Some(setting), report);
                    }
                }
            }
        }
        Some(())
    }
}

/// Whether one profile has both, for different regions. S3's patterns meet in names that AWS does not use, such as
/// `s3.s3.amazonaws.com`, and whichever region is taken, the same requests are allowed.
fn are_regions(a: &Endpoint, b: &Endpoint) -> bool {
    a.source.entry == b.source.entry && a.is_from_profile() && {
        let mut moved = a.handling.clone();
        moved.credentials.signing_region.clone_from(&b.handling.credentials.signing_region);
        moved == b.handling
    }
}

fn paths_overlap(a: &Endpoint, b: &Endpoint) -> bool {
    let (Some(a), Some(b)) = (&a.scope, &b.scope) else { return true };
    // `/v1/**` and `/v2/**` part ways in their text, but `/v1/**` and `/v10*` only at the slash that the first needs.
    let subtree_misses = |tree: &str, other: &[u8]| {
        let root = tree.strip_suffix("/**").map(str::len);
        root.and_then(|root| other.get(root)).is_some_and(|&next| next != b'/')
    };
    a.selector.may_overlap(&b.selector)
        && !subtree_misses(&a.text, b.selector.prefix())
        && !subtree_misses(&b.text, a.selector.prefix())
}

fn connection_difference(a: &Endpoint, b: &Endpoint) -> Option<&'static str> {
    first_of([
        (a.is_tcp() != b.is_tcp(), "`protocol: tcp`"),
        (a.skip_tls != b.skip_tls, "`tls: skip`"),
        (a.allowed_ips != b.allowed_ips, "`allowed_ips`"),
    ])
}

fn request_difference(a: &Handling, b: &Handling) -> Option<&'static str> {
    let (ours, theirs) = (&a.credentials, &b.credentials);
    first_of([
        (a.protocol != b.protocol, "`protocol`"),
        (a.enforce != b.enforce, "`enforcement`"),
        (a.allow_encoded_slash != b.allow_encoded_slash, "`allow_encoded_slash`"),
        (a.body_bytes != b.body_bytes, "the largest body"),
        (a.strict_tool_names != b.strict_tool_names, "`mcp.strict_tool_names`"),
        (a.websocket_operations != b.websocket_operations, "having GraphQL operation rules"),
        (ours.websocket_rewrite != theirs.websocket_rewrite, "`websocket_credential_rewrite`"),
        (ours.body_rewrite != theirs.body_rewrite, "`request_body_credential_rewrite`"),
        (ours.provider != theirs.provider, "`credential_binding`"),
        (ours != theirs, "how requests are signed"),
    ])
}

fn first_of<const N: usize>(differences: [(bool, &'static str); N]) -> Option<&'static str> {
    differences.into_iter().find_map(|(differs, setting)| differs.then_some(setting))
}

fn conflict(a: &Endpoint, b: &Endpoint, port: u16, setting: Option<&str>, report: &Report<'_>) {
    let Some(setting) = setting else { return };
    // The policy's endpoint outranks a profile's. One without a host is about addresses, and says nothing of this name.
    if a.is_from_profile() != b.is_from_profile() && [a, b].iter().all(|endpoint| endpoint.host.as_str() != "**") {
        return;
    }
    // A provider's entry is from a later file than any before it, and the report is about the latest.
    let place = |e: &Endpoint| (e.is_from_profile().then_some(e.binaries), e.span.start);
    let (earlier, later) = if place(a) <= place(b) { (a, b) } else { (b, a) };
    let cause = format!(
        "this endpoint is ambiguous: it overlaps {}:{port} of {} on line {}, but differs from it in {setting}",
        earlier.host,
        quote(&earlier.source.entry),
        earlier.source.line.unwrap_or_default(),
    );
    report.error(later.span.clone(), (cause, "make the two agree, or keep them from matching the same traffic"));
}
