//! This module rejects endpoints that could match the same traffic but disagree on how it is
//! handled. Otherwise their order in the file would decide.
//!
//! Endpoints whose hosts and ports overlap must agree on connection settings. If their paths also
//! overlap and are equally specific, they must agree on request settings too.

use std::sync::Arc;

use super::work_budget::{BudgetExhausted, WorkBudget};
use crate::matcher::endpoint::{Endpoint, Handling, PathScope};
use crate::syntax::message::{Message, quote};
use crate::syntax::report::Report;

/// The endpoints of one host pattern and port, arranged for comparison.
pub(super) struct PortEndpoints<'a> {
    port: u16,
    /// Represents all the endpoints in their connection settings.
    first: &'a Endpoint,
    /// Holds the endpoints that have request settings, sorted by specificity.
    classes: Vec<HandlingClass<'a>>,
}

/// Endpoints with equal specificity and equal request settings, which cannot conflict with each
/// other.
struct HandlingClass<'a> {
    specificity: usize,
    handling: &'a Handling,
    /// Holds one endpoint for each distinct path.
    endpoints: Vec<&'a Endpoint>,
}

impl<'a> PortEndpoints<'a> {
    /// Arranges `endpoints`, which must not be empty, and reports those whose connection settings
    /// differ from the first's.
    pub(super) fn new(port: u16, endpoints: &[&'a Arc<Endpoint>], report: &Report<'_>) -> Self {
        let first: &Endpoint = endpoints[0];
        for other in &endpoints[1..] {
            if let Some(setting) = connection_difference(first, other) {
                report_conflict(first, other, port, setting, report);
            }
        }

        let with_handling = endpoints.iter().filter(|endpoint| endpoint.sets_handling);
        let mut sorted: Vec<_> = with_handling
            .map(|&endpoint| (endpoint.specificity(), &**endpoint))
            .collect();
        sorted.sort_by_key(|&(specificity, endpoint)| {
            (specificity, &endpoint.handling, endpoint.path())
        });
        sorted.dedup_by_key(|&mut (_, endpoint)| (&endpoint.handling, endpoint.path()));

        let mut classes: Vec<HandlingClass<'a>> = Vec::new();
        for (specificity, endpoint) in sorted {
            match classes.last_mut() {
                Some(class)
                    if class.specificity == specificity && *class.handling == endpoint.handling =>
                {
                    class.endpoints.push(endpoint);
                }
                _ => classes.push(HandlingClass {
                    specificity,
                    handling: &endpoint.handling,
                    endpoints: vec![endpoint],
                }),
            }
        }
        Self {
            port,
            first,
            classes,
        }
    }

    /// Reports the conflicts between these endpoints and `other`, which may be `self`.
    pub(super) fn compare(
        &self,
        other: &Self,
        report: &Report<'_>,
        budget: &mut WorkBudget<'_>,
    ) -> Result<(), BudgetExhausted> {
        if let Some(setting) = connection_difference(self.first, other.first) {
            report_conflict(self.first, other.first, self.port, setting, report);
            return Ok(());
        }

        budget.spend(
            self.classes.len() + self.first.allowed_ips.len(),
            self.first,
        )?;
        for (position, class) in self.classes.iter().enumerate() {
            // Within one set, each pair of classes is compared only once.
            let start = if std::ptr::eq(self, other) {
                position + 1
            } else {
                other
                    .classes
                    .partition_point(|other| other.specificity < class.specificity)
            };
            for other_class in other.classes[start..]
                .iter()
                .take_while(|other| other.specificity == class.specificity)
            {
                budget.spend(1, self.first)?;
                let Some(setting) = request_difference(class.handling, other_class.handling) else {
                    continue;
                };
                for a in &class.endpoints {
                    budget.spend(other_class.endpoints.len(), a)?;
                    let conflicts =
                        |b: &&&Endpoint| paths_overlap(a, b) && !are_regions_of_one_profile(a, b);
                    if let Some(b) = other_class.endpoints.iter().find(conflicts) {
                        report_conflict(a, b, self.port, setting, report);
                    }
                }
            }
        }
        Ok(())
    }
}

/// Returns whether two endpoints come from one profile and differ only in their signing region.
///
/// S3's patterns overlap in names that AWS does not use, such as `s3.s3.amazonaws.com`. The same
/// requests are allowed whichever region is chosen.
fn are_regions_of_one_profile(a: &Endpoint, b: &Endpoint) -> bool {
    if a.source.entry != b.source.entry || !a.is_from_profile() {
        return false;
    }
    let mut with_other_region = a.handling.clone();
    with_other_region
        .credentials
        .signing_region
        .clone_from(&b.handling.credentials.signing_region);
    with_other_region == b.handling
}

fn paths_overlap(a: &Endpoint, b: &Endpoint) -> bool {
    let (Some(a), Some(b)) = (&a.scope, &b.scope) else {
        return true;
    };
    a.selector.may_overlap(&b.selector) && !subtree_excludes(a, b) && !subtree_excludes(b, a)
}

/// Returns whether `subtree` has the form `/v1/**` and `other` continues that root with something
/// other than a slash, as `/v10*` does. Comparing their prefixes would not show that.
fn subtree_excludes(subtree: &PathScope, other: &PathScope) -> bool {
    let Some(root) = subtree.text.strip_suffix("/**") else {
        return false;
    };
    other
        .selector
        .prefix()
        .get(root.len())
        .is_some_and(|&next| next != b'/')
}

/// Names the first connection setting in which two endpoints differ.
fn connection_difference(a: &Endpoint, b: &Endpoint) -> Option<&'static str> {
    first_difference([
        (a.is_tcp() != b.is_tcp(), "`protocol: tcp`"),
        (a.skip_tls != b.skip_tls, "`tls: skip`"),
        (a.allowed_ips != b.allowed_ips, "`allowed_ips`"),
    ])
}

/// Names the first request setting in which two endpoints differ.
fn request_difference(a: &Handling, b: &Handling) -> Option<&'static str> {
    first_difference([
        (a.protocol != b.protocol, "`protocol`"),
        (a.enforce != b.enforce, "`enforcement`"),
        (
            a.allow_encoded_slash != b.allow_encoded_slash,
            "`allow_encoded_slash`",
        ),
        (a.max_body_bytes != b.max_body_bytes, "the largest body"),
        (
            a.strict_tool_names != b.strict_tool_names,
            "`mcp.strict_tool_names`",
        ),
        (
            a.has_websocket_operations != b.has_websocket_operations,
            "having GraphQL operation rules",
        ),
        (
            a.credentials.websocket_rewrite != b.credentials.websocket_rewrite,
            "`websocket_credential_rewrite`",
        ),
        (
            a.credentials.body_rewrite != b.credentials.body_rewrite,
            "`request_body_credential_rewrite`",
        ),
        (
            a.credentials.provider != b.credentials.provider,
            "`credential_binding`",
        ),
        (a.credentials != b.credentials, "how requests are signed"),
    ])
}

fn first_difference<const N: usize>(
    comparisons: [(bool, &'static str); N],
) -> Option<&'static str> {
    comparisons
        .into_iter()
        .find(|&(differs, _)| differs)
        .map(|(_, setting)| setting)
}

/// Reports that two endpoints differ in `setting`, at whichever of them was read later.
fn report_conflict(a: &Endpoint, b: &Endpoint, port: u16, setting: &str, report: &Report<'_>) {
    // An endpoint of the policy file takes precedence over one that a credential provider's profile
    // adds, so the two may differ. That does not hold for an endpoint without a host, which is
    // about addresses and says nothing of this name.
    if a.is_from_profile() != b.is_from_profile() && !a.host.is_any() && !b.host.is_any() {
        return;
    }

    // Profiles are read after the policy, each gets the next `binaries_id`, and the report is on
    // the latest file.
    let read_order = |endpoint: &Endpoint| {
        let profile_order = if endpoint.is_from_profile() {
            Some(endpoint.binaries_id)
        } else {
            None
        };
        (profile_order, endpoint.span.start)
    };
    let (earlier, later) = if read_order(a) <= read_order(b) {
        (a, b)
    } else {
        (b, a)
    };
    let text = format!(
        "this endpoint is ambiguous: it overlaps {}:{port} of {} on line {}, \
         but differs from it in {setting}",
        earlier.host,
        quote(&earlier.source.entry),
        earlier.source.line.unwrap_or_default(),
    );
    let help = "make the two agree, or keep them from matching the same traffic";
    report.error(later.span.clone(), Message::with_help(text, help));
}
