//! This module compares a new endpoint with the endpoints that a policy already has.
//!
//! Endpoints that can match the same traffic must agree on how it is handled, or the policy does
//! not load. A new endpoint therefore inherits those settings.

use weir_policy::hosts_overlap;
use weir_policy::yaml::YamlNode;

use super::lookup::NodeLookup;
use crate::draft::EndpointDraft;
use crate::yaml_value::YamlValue;

/// Endpoints that handle the same requests must agree on these keys, as well as on `protocol` and
/// `enforcement`.
const INHERITED_KEYS: [&str; 9] = [
    "graphql_max_body_bytes",
    "json_rpc",
    "mcp",
    "websocket_credential_rewrite",
    "request_body_credential_rewrite",
    "credential_signing",
    "signing_service",
    "signing_region",
    "credential_binding",
];

/// These keys of `mcp` say what one endpoint allows, and endpoints need not agree on them.
const UNINHERITED_MCP_KEYS: [&str; 2] = ["allow_all_known_mcp_methods", "versions"];

/// Returns the endpoints under `entries`, the value of `network_policies`, that share a host and a
/// port with `draft`.
pub(super) fn overlapping_endpoints<'a>(
    entries: Option<YamlNode<'a>>,
    draft: &EndpointDraft,
) -> Vec<YamlNode<'a>> {
    let entries = entries.into_iter().flat_map(YamlNode::pairs);
    let endpoints = entries.flat_map(|(_, entry)| entry.items_of("endpoints"));
    endpoints
        .filter(|&endpoint| overlaps(endpoint, draft))
        .collect()
}

/// Copies into `draft` the settings that it must share with the `overlapping` endpoints.
pub(super) fn inherit_settings(draft: &mut EndpointDraft, overlapping: &[YamlNode<'_>]) {
    // The existing endpoints agree on connection settings, so the first one represents them all.
    let Some(first) = overlapping.first() else {
        return;
    };
    if draft.allowed_ips.is_empty() {
        draft.allowed_ips = first
            .items_of("allowed_ips")
            .iter()
            .map(|range| range.text().into())
            .collect();
    }

    let skips_tls = first.keyword_of("tls") == "skip";
    let is_tcp = first.keyword_of("protocol") == "tcp";
    if skips_tls || is_tcp {
        // A tunnel can have no request settings, so only the destination is kept.
        let EndpointDraft {
            host,
            ports,
            allowed_ips,
            proposed,
            ..
        } = std::mem::take(draft);
        let tls = if skips_tls { "skip" } else { "" }.into();
        let protocol = if is_tcp { "tcp" } else { "" }.into();
        *draft = EndpointDraft {
            host,
            ports,
            allowed_ips,
            proposed,
            tls,
            protocol,
            ..EndpointDraft::default()
        };
        return;
    }

    let handles_same_requests = |other: &YamlNode<'_>| {
        other.keyword_of("protocol") == draft.protocol && path_scope(*other) == draft.path
    };
    if draft.is_inspected()
        && let Some(existing) = overlapping.iter().copied().find(handles_same_requests)
    {
        inherit_request_settings(draft, existing);
    }
}

fn inherit_request_settings(draft: &mut EndpointDraft, existing: YamlNode<'_>) {
    draft.enforcement = if existing.keyword_of("enforcement") == "audit" {
        "audit"
    } else {
        "enforce"
    }
    .into();
    draft.allow_encoded_slash |= existing.keyword_of("allow_encoded_slash") == "true";

    draft.extra_settings.clear();
    for key in INHERITED_KEYS {
        if let Some(setting) = existing.get(key).map(copy_setting)
            && !setting.is_empty()
        {
            draft.extra_settings.push((key.into(), setting));
        }
    }
}

/// Copies a setting that is a scalar or a map of scalars.
fn copy_setting(node: YamlNode<'_>) -> YamlValue {
    if node.scalar().is_some() {
        return copy_scalar(node);
    }
    let inherited = node
        .pairs()
        .filter(|(key, _)| !UNINHERITED_MCP_KEYS.contains(&key.text()));
    YamlValue::Map(
        inherited
            .map(|(key, value)| (key.text().into(), copy_scalar(value)))
            .collect(),
    )
}

fn copy_scalar(node: YamlNode<'_>) -> YamlValue {
    let text = node.text();
    if matches!(text, "true" | "false") || text.parse::<u64>().is_ok() {
        YamlValue::Literal(text.into())
    } else {
        YamlValue::String(text.into())
    }
}

/// Returns the endpoint of `entry` to which the rules of `draft` can be added without allowing more
/// than `draft` does.
pub(super) fn find_extendable_endpoint<'a>(
    entry: YamlNode<'a>,
    draft: &EndpointDraft,
) -> Option<YamlNode<'a>> {
    let endpoints = entry.get("endpoints")?;
    if entry.is_shared() || endpoints.is_shared() {
        return None;
    }
    let extendable = endpoints
        .items()
        .filter(|&endpoint| can_extend(endpoint, draft));
    extendable.max_by_key(|&endpoint| path_scope(endpoint).len())
}

/// Returns whether the rules of `draft` can be appended to those of the existing `endpoint`.
fn can_extend(endpoint: YamlNode<'_>, draft: &EndpointDraft) -> bool {
    let protocol = endpoint.keyword_of("protocol");
    let has_same_protocol =
        protocol == draft.protocol || (protocol == "websocket" && draft.protocol == "rest");
    let scope = path_scope(endpoint);
    let covers_path = scope.is_empty() || scope == draft.path;
    // An endpoint with a YAML anchor or alias is used elsewhere too, where the new rules must not
    // apply.
    if !has_same_protocol || !covers_path || endpoint.is_shared() {
        return false;
    }

    // Every GraphQL endpoint that covers an operation must allow it, so adding a second endpoint
    // would not help.
    if protocol == "graphql" {
        return overlaps(endpoint, draft);
    }
    let has_own_rules = endpoint
        .get("rules")
        .is_some_and(|rules| !rules.is_shared() && rules.items().next().is_some());
    has_own_rules && endpoint.keyword_of("host") == draft.host && ports(endpoint) == draft.ports
}

/// Returns whether `endpoint` and `draft` share a host and a port. An endpoint without a host
/// matches every host.
fn overlaps(endpoint: YamlNode<'_>, draft: &EndpointDraft) -> bool {
    let host = endpoint.text_of("host");
    let shares_port = ports(endpoint)
        .iter()
        .any(|port| draft.ports.contains(port));
    shares_port && (host.is_empty() || hosts_overlap(host, &draft.host))
}

fn ports(endpoint: YamlNode<'_>) -> Vec<u16> {
    match &endpoint.items_of("ports")[..] {
        [] => endpoint.text_of("port").parse().into_iter().collect(),
        listed => listed
            .iter()
            .filter_map(|port| port.text().parse().ok())
            .collect(),
    }
}

/// Returns the endpoint's `path`, or an empty string if the endpoint covers every path.
fn path_scope(endpoint: YamlNode<'_>) -> &str {
    match endpoint.text_of("path") {
        "**" | "/**" => "",
        path => path,
    }
}
