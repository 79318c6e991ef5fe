//! This module explains an addition to a policy in plain words, and warns of its risky parts, so
//! that a person can decide on it.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weir_l7::Host;
use weir_net::AddressClass;
use weir_policy::hosts_overlap;
use weir_text::escape_to_ascii;

use crate::draft::{ANY_PROGRAM, EndpointDraft, RuleDraft};
use crate::edit::AmendedPolicy;
use crate::store::OperatorContext;

/// A range is classified by its first and last address only if its prefix is at least this long. A
/// wider range could hide internal addresses between two public ends.
const MIN_PUBLIC_PREFIX_LEN: u8 = 24;

/// Describes the effect of adding an entry to a policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeReview {
    /// Says who may do what, with one line for each endpoint and an indented line for each of its
    /// rules.
    pub changes: Vec<String>,
    /// Warns of new access for a credential or to an internal address, and of anything that allows
    /// more than it seems to.
    #[serde(rename = "flags")]
    pub warnings: Vec<String>,
    /// Holds the lines that would be added to the policy.
    pub added: String,
    /// Says why the entry cannot be added to the current policy, if it cannot.
    pub problem: Option<String>,
}

impl ChangeReview {
    /// Describes the entry that was added to `amended`.
    pub fn new(amended: &AmendedPolicy, context: &OperatorContext) -> Self {
        let programs: Vec<_> = amended
            .entry
            .binaries
            .iter()
            .map(|path| describe_program(path))
            .collect();
        let mut changes = Vec::new();
        for endpoint in &amended.entry.endpoints {
            changes.push(format!(
                "{} may reach {}, to",
                programs.join(" and "),
                endpoint.destination()
            ));
            changes.extend(
                describe_access(endpoint)
                    .iter()
                    .map(|access| format!("  {access}")),
            );
            changes.extend(
                endpoint
                    .deny_rules
                    .iter()
                    .map(|rule| format!("  but never {}", rule.describe())),
            );
        }

        Self {
            changes: changes.iter().map(|line| escape_to_ascii(line)).collect(),
            warnings: warnings(amended, context),
            added: amended.added.clone(),
            problem: None,
        }
    }
}

/// Describes the programs that a `binaries` pattern matches.
pub(crate) fn describe_program(pattern: &str) -> String {
    if matches!(pattern, ANY_PROGRAM | "**") {
        "any program".into()
    } else if pattern.contains('*') {
        format!("any program that matches {}", escape_to_ascii(pattern))
    } else {
        escape_to_ascii(pattern)
    }
}

/// Describes what an endpoint allows, with one phrase for each rule or one for its preset.
fn describe_access(endpoint: &EndpointDraft) -> Vec<String> {
    if endpoint.is_tunnel() {
        return vec!["send anything, unseen by weir".into()];
    }
    let description = match (&*endpoint.protocol, &*endpoint.access) {
        ("", _) => "send anything",
        (_, "") => return endpoint.rules.iter().map(RuleDraft::describe).collect(),
        (_, "full") => "send any request",
        ("graphql", "read-only") => "run any query",
        ("graphql", _) => "run any query or mutation",
        ("websocket", "read-only") => "open a WebSocket on any path, and send no text",
        ("websocket", _) => "open a WebSocket on any path, and send any text",
        (_, "read-only") => "send GET, HEAD and OPTIONS for any path",
        _ => "send GET, HEAD, OPTIONS, POST, PUT and PATCH for any path",
    };
    vec![description.into()]
}

/// Returns the distinct warnings about the entry that was added to `amended`, as printable ASCII.
pub(crate) fn warnings(amended: &AmendedPolicy, context: &OperatorContext) -> Vec<String> {
    let mut warnings = Vec::new();
    for endpoint in &amended.entry.endpoints {
        warn_of_credentials(endpoint, context, &mut warnings);
        warn_of_internal_addresses(endpoint, context, &mut warnings);
        warn_of_broad_access(endpoint, &mut warnings);
    }
    for host in &amended.newly_restricted_hosts {
        warnings.push(format!(
            "{host} had no rules, so these programs may lose other requests to it"
        ));
    }

    let mut seen = HashSet::new();
    let escaped = warnings.iter().map(|warning| escape_to_ascii(warning));
    escaped
        .filter(|warning| seen.insert(warning.clone()))
        .collect()
}

/// Warns if weir would inject a secret into requests to the endpoint.
fn warn_of_credentials(
    endpoint: &EndpointDraft,
    context: &OperatorContext,
    warnings: &mut Vec<String>,
) {
    const PREFIX: &str = "new reach for a credential";
    let host = &endpoint.host;
    for (provider, provider_hosts) in &context.credentials {
        if hosts_overlap(provider_hosts, host) {
            warnings.push(format!(
                "{PREFIX}: requests to {host} can carry that of {provider}"
            ));
        }
    }
    if endpoint
        .extra_settings
        .iter()
        .any(|(key, _)| key == "credential_binding" || key == "credential_signing")
    {
        warnings.push(format!(
            "{PREFIX}: the policy has weir add one to requests to {host}"
        ));
    }
}

/// Warns if the endpoint can lead to a private address: as its host, through `allowed_ips`, or
/// through a name that the operator has pinned to a fixed address.
fn warn_of_internal_addresses(
    endpoint: &EndpointDraft,
    context: &OperatorContext,
    warnings: &mut Vec<String>,
) {
    const PREFIX: &str = "new reach to an internal address";
    let host = &endpoint.host;
    if literal_address(host).is_some_and(|address| !is_public(address)) {
        warnings.push(format!("{PREFIX}: {host}"));
    }
    for range in endpoint
        .allowed_ips
        .iter()
        .filter(|range| !is_public_range(range))
    {
        warnings.push(format!("{PREFIX}: {host} may be anywhere in {range}"));
    }
    for (name, address) in &context.pins {
        if !is_public(*address) && hosts_overlap(name.as_str(), host) {
            warnings.push(format!(
                "{PREFIX}: the operator file pins {name} to {address}"
            ));
        }
    }
}

/// Warns if the endpoint has a wildcard host, has no rules, or does not enforce them.
fn warn_of_broad_access(endpoint: &EndpointDraft, warnings: &mut Vec<String>) {
    let host = &endpoint.host;
    if host.contains('*') {
        warnings.push(format!(
            "{host} is a pattern, and covers hosts that others may own"
        ));
    }
    if !endpoint.is_inspected() {
        warnings.push(format!("no rule applies to what is sent to {host}"));
    } else if endpoint.enforcement != "enforce" {
        warnings.push(format!(
            "the rules for {host} are only audited: whatever breaks them goes through too"
        ));
    }
}

/// Returns the IP address that `host` spells, or `None` if it is a name or a pattern.
pub(crate) fn literal_address(host: &str) -> Option<IpAddr> {
    Host::parse(host).ok()?.ip()
}

/// Parses an item of `allowed_ips`, which is a CIDR range or a single address.
pub(crate) fn parse_ip_range(text: &str) -> Option<IpNet> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .ok()
}

fn is_public(address: IpAddr) -> bool {
    AddressClass::of(address) == AddressClass::Public
}

fn is_public_range(text: &str) -> bool {
    parse_ip_range(text).is_some_and(|range| {
        range.prefix_len() >= MIN_PUBLIC_PREFIX_LEN
            && is_public(range.network())
            && is_public(range.broadcast())
    })
}
