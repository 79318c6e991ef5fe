//! This module reads one item of `endpoints`. It reads the destination itself, and leaves the rules
//! to `rules` and the other settings to `endpoint_settings`.

use std::num::NonZeroU16;
use std::sync::Arc;

use weir_limits::Settings;

use super::body_rules::{self, RuleContext};
use super::rules::{self, EndpointRules, PRESETS, Preset};
use super::{address_ranges, endpoint_settings, pattern};
use crate::matcher::endpoint::{BodySettings, Endpoint, Handling, Protocol};
use crate::matcher::host_pattern::{HostPattern, HostPatternError};
use crate::matcher::source::RuleSource;
use crate::syntax::fields::Fields;
use crate::syntax::keys;
use crate::syntax::message::Message;
use crate::syntax::node::{Node, lookup_keyword};

/// An endpoint in the profile of a credential provider may have these keys in addition to a
/// policy's.
const PROFILE_KEYS: [&str; 2] = ["json_rpc_max_body_bytes", "secrets"];

const PROTOCOLS: [(&str, Protocol); 7] = [
    ("rest", Protocol::Rest),
    ("websocket", Protocol::WebSocket),
    ("graphql", Protocol::GraphQl),
    ("json-rpc", Protocol::JsonRpc),
    ("mcp", Protocol::Mcp),
    ("tcp", Protocol::Tcp),
    ("sql", Protocol::Sql),
];

/// Reads an endpoint of the entry `entry_key`. It returns `None` if the endpoint has an error or
/// can match nothing.
pub(super) fn read(
    node: Node<'_>,
    entry_key: &Arc<str>,
    binaries_id: usize,
    settings: &Settings,
) -> Option<Endpoint> {
    let errors_before = node.report().error_count();
    let fields = read_fields(node);
    let protocol = fields.keyword("protocol", &PROTOCOLS);
    let host = read_host(&fields, protocol);
    let ports = read_ports(&fields);
    let enforce = fields.keyword("enforcement", &[("enforce", true), ("audit", false)]);

    // With an invalid protocol, the meaning of the other keys is unknown, and errors about them
    // would mislead.
    let has_invalid_protocol = protocol.is_none()
        && fields
            .get("protocol")
            .is_some_and(|node| node.is_null() || !node.is_empty());
    if has_invalid_protocol {
        return None;
    }
    if protocol == Some(Protocol::Tcp) {
        reject_request_settings(&fields);
    }
    let is_sql = protocol == Some(Protocol::Sql);
    if is_sql && enforce == Some(true) {
        fields.get("enforcement")?.error_with_help(
            "SQL is not parsed, so it cannot be enforced",
            "use `protocol: tcp`",
        );
    }

    let mcp = endpoint_settings::read_mcp(&fields, protocol);
    let context = RuleContext {
        protocol: protocol.filter(|&protocol| protocol != Protocol::Tcp),
        strict_tool_names: mcp.strict_tool_names,
        allow_all_mcp_methods: mcp.allow_all_methods,
    };
    let EndpointRules { allow, deny } = rules::read(&fields, context);
    let allowed_ips = address_ranges::read(&fields.text_list("allowed_ips"));
    let skip_tls = endpoint_settings::read_skip_tls(&fields);

    let handling = Handling {
        protocol,
        // SQL is not parsed, so its rules can only be audited.
        enforce: enforce.unwrap_or(!is_sql),
        allow_encoded_slash: fields.is_true("allow_encoded_slash"),
        max_body_bytes: endpoint_settings::read_max_body_bytes(&fields, &mcp, protocol, settings),
        strict_tool_names: mcp.strict_tool_names,
        has_websocket_operations: protocol == Some(Protocol::WebSocket)
            && (allow.has_body_rules() || deny.has_body_rules()),
        credentials: endpoint_settings::read_credentials(&fields),
    };
    let persisted_queries = fields.keyword(
        "persisted_queries",
        &[("deny", false), ("allow_registered", true)],
    );
    let body_settings = BodySettings {
        allow_registered_queries: persisted_queries.unwrap_or(false),
        registered_queries: body_rules::read_persisted_queries(&fields),
        allow_all_mcp_methods: mcp.allow_all_methods,
        mcp_versions: mcp.versions,
        allow_uninspected_credentials: fields.is_true("allow_uninspected_credentials"),
    };
    let scope = fields.text("path").and_then(pattern::compile_scope);
    let is_inspected_rest = protocol == Some(Protocol::Rest) && !skip_tls;
    let git = fields
        .get("git")
        .and_then(|node| endpoint_settings::read_git(node, is_inspected_rest));
    let sets_handling = context.protocol.is_some()
        || ["tls", "allowed_ips", "credential_binding"]
            .iter()
            .any(|name| fields.non_empty(name).is_some());

    let endpoint = Endpoint {
        source: RuleSource {
            entry: Arc::clone(entry_key),
            line: Some(node.line()),
            has_preset: fields.non_empty("access").is_some(),
        },
        span: node.span(),
        binaries_id,
        host: host?,
        ports,
        scope,
        skip_tls,
        allowed_ips: allowed_ips.ranges,
        has_invalid_ips: allowed_ips.has_invalid,
        proposed: fields.is_true("proposed"),
        sets_handling,
        handling,
        allow,
        deny,
        git,
        body_settings,
    };
    warn_of_ineffective_settings(&endpoint, &fields);
    if node.report().error_count() == errors_before {
        Some(endpoint)
    } else {
        None
    }
}

fn read_fields(node: Node<'_>) -> Fields<'_> {
    if !node.report().is_profile {
        return node.fields("an endpoint", keys::ENDPOINT);
    }
    let known: Vec<_> = keys::ENDPOINT
        .iter()
        .map(|key| key.name)
        .chain(PROFILE_KEYS)
        .collect();
    node.fields("an endpoint", &known)
}

/// Reads `host`. An endpoint with `allowed_ips` may omit it, and then matches any host.
fn read_host(fields: &Fields<'_>, protocol: Option<Protocol>) -> Option<HostPattern> {
    let is_tcp = protocol == Some(Protocol::Tcp);
    let Some(node) = fields.non_empty("host") else {
        if is_tcp || protocol == Some(Protocol::Mcp) {
            fields.report_missing(Message::new("this protocol needs `host`"));
        } else if fields.non_empty("allowed_ips").is_none() {
            fields.report_missing(Message::new(
                "an endpoint needs `host`, or `allowed_ips` to stand for any host in them",
            ));
        }
        return Some(HostPattern::any());
    };

    let text = node.text()?.trim();
    match HostPattern::parse_endpoint(text) {
        Ok(host) => {
            let is_address = host.exact().is_some_and(|host| host.ip().is_some());
            if !is_tcp || !(is_address || text.ends_with('.')) {
                return Some(host);
            }
            node.error_with_help(
                "`protocol: tcp` needs a DNS name, without a final dot",
                "for an address, use `tls: skip`",
            );
        }
        Err(HostPatternError::Host(error)) if !is_tcp && !text.contains('*') => node
            .warn_with_help(
                format!("this endpoint never applies: {error}"),
                "`host` is the name alone; the rest of a URL goes in `port` and `path`",
            ),
        Err(error) => node.error(error.to_string()),
    }
    None
}

/// Reads `ports`, or else `port`, and returns the ports in sorted order.
fn read_ports(fields: &Fields<'_>) -> Vec<u16> {
    let read_port = |node: Node<'_>| {
        node.number::<NonZeroU16>("a port from 1 to 65535")
            .map(NonZeroU16::get)
    };
    if fields.non_empty("ports").is_none() {
        return fields
            .require("port")
            .and_then(read_port)
            .into_iter()
            .collect();
    }

    let mut ports: Vec<_> = fields.list("ports").filter_map(read_port).collect();
    ports.sort_unstable();
    ports.dedup();
    // Beside `ports`, `port: 0` means the same as no `port`.
    if let Some(node) = fields.get("port")
        && node.scalar() != Some("0")
        && read_port(node).is_some_and(|port| !ports.contains(&port))
    {
        node.warn_with_help("`port` is ignored beside `ports`", "add it to the list");
    }
    ports
}

/// Reports each key of a `protocol: tcp` endpoint that concerns requests and has more than its zero
/// value.
fn reject_request_settings(fields: &Fields<'_>) {
    for pair in &fields.pairs {
        let concerns_requests = keys::ENDPOINT[keys::TCP_KEYS..]
            .iter()
            .any(|key| key.name == pair.name);
        let is_set = !pair.value.is_empty() && !matches!(pair.value.scalar(), Some("false" | "0"));
        if concerns_requests && is_set {
            pair.key.error(format!(
                "`protocol: tcp` is relayed untouched, so it cannot have `{}`",
                pair.name
            ));
        }
    }
}

/// Warns where an endpoint restricts less than it seems to, or allows less.
fn warn_of_ineffective_settings(endpoint: &Endpoint, fields: &Fields<'_>) {
    let is_full = |node: &Node<'_>| {
        node.scalar()
            .and_then(|text| lookup_keyword(text, &PRESETS))
            == Some(Preset::Full)
    };
    let restrictions = [
        fields.non_empty("access").filter(|node| !is_full(node)),
        fields.non_empty("rules"),
        fields.non_empty("deny_rules"),
        if endpoint.scope.is_some() {
            fields.get("path")
        } else {
            None
        },
        fields.get("git"),
    ];
    match restrictions.into_iter().flatten().next() {
        Some(node) if endpoint.skip_tls => {
            node.warn_with_help(
                "this never applies: `tls: skip` relays every request unseen",
                "remove `tls: skip`",
            );
        }
        Some(node) if !endpoint.is_inspected() => node.warn_with_help(
            "this never applies: an endpoint without `protocol` has no request rules",
            "add `protocol: rest`",
        ),
        _ if endpoint.handling.protocol == Some(Protocol::Sql) => fields.node.warn_with_help(
            "SQL is not parsed, and traffic that is not HTTP is refused here",
            "use `protocol: tcp`",
        ),
        _ => {}
    }
}
