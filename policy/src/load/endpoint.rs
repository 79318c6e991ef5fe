//! Reads one endpoint.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;
use std::sync::Arc;

use ipnet::IpNet;
use weir_limits::{Layer, Limit, Settings, Unit, policy};

use super::pattern;
use super::rules::{self, Access, Context, PRESETS};
use crate::eval::decision::RuleSource;
use crate::eval::push::Refs;
use crate::matcher::endpoint::{BodySettings, CredentialHandling, Endpoint, Handling, Protocol, SigningMode};
use crate::matcher::glob::Dialect;
use crate::matcher::host_pattern::{HostPattern, HostPatternError};
use crate::syntax::diagnostic::{limit_message, quote};
use crate::syntax::keys;
use crate::syntax::node::Node;
use crate::syntax::value::{Fields, lookup, suggest_word};

const PROFILE_KEYS: [&str; 2] = ["json_rpc_max_body_bytes", "secrets"];
const MCP_REVISIONS: [&str; 5] = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"];

const PROTOCOLS: [(&str, Protocol); 7] = [
    ("rest", Protocol::Rest),
    ("websocket", Protocol::WebSocket),
    ("graphql", Protocol::GraphQl),
    ("json-rpc", Protocol::JsonRpc),
    ("mcp", Protocol::Mcp),
    ("tcp", Protocol::Tcp),
    ("sql", Protocol::Sql),
];

/// `None` if the endpoint has an error, or can match nothing.
pub(super) fn read(node: Node<'_>, entry: &Arc<str>, binaries: usize, settings: &Settings) -> Option<Endpoint> {
    let errors = node.report().error_count();
    let fields = match node.report().is_profile {
        true => {
            node.fields("an endpoint", &Vec::from_iter(keys::ENDPOINT.iter().map(|key| key.name).chain(PROFILE_KEYS)))
        }
        false => node.fields("an endpoint", keys::ENDPOINT),
    };
    let protocol = fields.choice("protocol", &PROTOCOLS);
    let (host, ports) = (host(&fields, protocol), ports(&fields));
    let enforce = fields.choice("enforcement", &[("enforce", true), ("audit", false)]);
    if protocol.is_none() && fields.get("protocol").is_some_and(|node| node.is_null() || !node.is_empty()) {
        // What the other fields mean is unknown, and errors about them would mislead.
        return None;
    }
    if protocol == Some(Protocol::Tcp) {
        let is_set = |value: Node<'_>| !value.is_empty() && !matches!(value.scalar(), Some("false" | "0"));
        let is_about_requests = |name| keys::ENDPOINT[keys::TCP_KEYS..].iter().any(|key| key.name == name);
        for pair in fields.pairs.iter().filter(|pair| is_about_requests(pair.name) && is_set(pair.value)) {
            pair.key.error(format!("`protocol: tcp` is relayed untouched, so it cannot have `{}`", pair.name));
        }
    }
    if protocol == Some(Protocol::Sql) && enforce == Some(true) {
        fields.get("enforcement")?.error(("SQL is not parsed, so it cannot be enforced", "use `protocol: tcp`"));
    }

    let mcp = fields.get("mcp").map(|node| node.fields("`mcp`", keys::MCP));
    let is_mcp = protocol == Some(Protocol::Mcp);
    for pair in mcp.iter().flat_map(|mcp| &mcp.pairs).filter(|pair| !is_mcp && pair.name != "max_body_bytes") {
        pair.key.error(format!("`mcp.{}` needs `protocol: mcp`", pair.name));
    }
    let mcp_flag = |name| mcp.as_ref().and_then(|mcp| mcp.flag(name));
    let context = Context {
        protocol: protocol.filter(|&protocol| protocol != Protocol::Tcp),
        strict_tool_names: mcp_flag("strict_tool_names").unwrap_or(true),
        allow_all_mcp_methods: is_mcp && mcp_flag("allow_all_known_mcp_methods").unwrap_or(false),
    };
    let (allow, deny) = rules::read(&fields, context);
    let (allowed_ips, broken_ips) = allowed_ips(&fields);
    let skip_tls = skips_tls(&fields);
    let persisted = fields.choice("persisted_queries", &[("deny", false), ("allow_registered", true)]);
    let handling = Handling {
        protocol,
        // SQL is not parsed, so its rules can only be audited.
        enforce: enforce.unwrap_or(protocol != Some(Protocol::Sql)),
        allow_encoded_slash: fields.flag("allow_encoded_slash").unwrap_or(false),
        body_bytes: body_bytes(&fields, mcp.as_ref(), protocol, settings),
        strict_tool_names: context.strict_tool_names,
        websocket_operations: protocol == Some(Protocol::WebSocket) && (allow.judge_bodies() || deny.judge_bodies()),
        credentials: credentials(&fields),
    };
    let claims = ["tls", "allowed_ips", "credential_binding"].into_iter().any(|name| fields.filled(name).is_some());
    let endpoint = Endpoint {
        source: RuleSource {
            entry: entry.clone(),
            line: Some(node.line()),
            has_preset: fields.filled("access").is_some(),
        },
        span: node.span(),
        binaries,
        scope: fields.text("path").and_then(pattern::scope),
        git_push: fields.get("git").and_then(|node| git(node, protocol == Some(Protocol::Rest) && !skip_tls)),
        bodies: BodySettings {
            allow_registered_queries: persisted.unwrap_or(false),
            registered_queries: rules::registry(fields.get("graphql_persisted_queries")),
            allow_all_mcp_methods: context.allow_all_mcp_methods,
            mcp_versions: mcp.iter().flat_map(|mcp| mcp.list("versions")).filter_map(revision).collect(),
            allow_uninspected_credentials: fields.flag("allow_uninspected_credentials").unwrap_or(false),
        },
        claims_requests: context.protocol.is_some() || claims,
        host: host?,
        ports,
        skip_tls,
        allowed_ips,
        has_invalid_ips: broken_ips,
        proposed: fields.flag("proposed").unwrap_or(false),
        handling,
        allow,
        deny,
    };
    warn_about_effect(&endpoint, node, &fields);
    (node.report().error_count() == errors).then_some(endpoint)
}

fn host(fields: &Fields<'_>, protocol: Option<Protocol>) -> Option<HostPattern> {
    let tcp = protocol == Some(Protocol::Tcp);
    let Some(node) = fields.filled("host") else {
        if tcp || protocol == Some(Protocol::Mcp) {
            fields.lacks("this protocol needs `host`");
        } else if fields.filled("allowed_ips").is_none() {
            fields.lacks("an endpoint needs `host`, or `allowed_ips` to stand for any host in them");
        }
        return Some(HostPattern::any());
    };
    let text = node.text()?.trim();
    match HostPattern::endpoint(text) {
        Ok(host) if tcp && (text.ends_with('.') || host.exact().is_some_and(|host| host.ip().is_some())) => {
            node.error(("`protocol: tcp` needs a DNS name, without a final dot", "for an address, use `tls: skip`"));
        }
        Ok(host) => return Some(host),
        Err(HostPatternError::Host(error)) if !tcp && !text.contains('*') => {
            let help = "`host` is the name alone; the rest of a URL goes in `port` and `path`";
            node.warn((format!("this endpoint never applies: {error}"), help));
        }
        Err(error) => node.error(error.to_string()),
    }
    None
}

fn ports(fields: &Fields<'_>) -> Vec<u16> {
    let number = |node: Node<'_>| node.number::<NonZeroU16>("a port from 1 to 65535").map(NonZeroU16::get);
    if fields.filled("ports").is_none() {
        return fields.require("port").and_then(number).into_iter().collect();
    }
    let mut ports: Vec<_> = fields.list("ports").filter_map(number).collect();
    ports.sort_unstable();
    ports.dedup();
    if let Some(node) = fields.get("port").filter(|node| node.scalar() != Some("0"))
        && number(node).is_some_and(|port| !ports.contains(&port))
    {
        node.warn(("`port` is ignored beside `ports`", "add it to the list"));
    }
    ports
}

fn skips_tls(fields: &Fields<'_>) -> bool {
    let Some((text, node)) = fields.text("tls") else { return false };
    let words = [("skip", Some(true)), ("auto", Some(false)), ("terminate", None), ("passthrough", None)];
    match lookup(text, &words) {
        Some(Some(skip)) => return skip,
        Some(None) => node.warn((
            format!("`tls: {text}` is deprecated, and changes nothing: TLS is terminated unless `tls` is `skip`"),
            "remove it",
        )),
        None => node.warn((
            format!("{} is not a value of `tls`, so TLS is terminated", quote(text)),
            suggest_word(text, &words[..2]),
        )),
    }
    false
}

/// The ranges, and whether any entry is one that refuses every connection.
fn allowed_ips(fields: &Fields<'_>) -> (Arc<[IpNet]>, bool) {
    const ALWAYS_BLOCKED: [IpNet; 5] = [
        IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
        IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16),
        IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 32),
        IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 127),
        IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    ];
    let (mut ranges, mut broken) = (Vec::new(), false);
    for (text, node) in fields.list("allowed_ips").filter_map(|node| Some((node.text()?.trim(), node))) {
        let mut refuse = |cause: &str| {
            broken = true;
            node.warn(format!("{} {cause}, so every connection to this endpoint is refused", quote(text)));
        };
        let Some(range) = range(text) else {
            refuse("is not an IP address or a CIDR range");
            continue;
        };
        if ALWAYS_BLOCKED.iter().any(|blocked| blocked.contains(&range) || range.contains(blocked)) {
            refuse("takes in loopback, link-local or unspecified addresses, which are always blocked");
        } else if range.prefix_len() < 16 {
            node.warn((format!("{} is a very wide range", quote(text)), "list only the addresses that are needed"));
        }
        ranges.push(range);
    }
    ranges.sort_unstable();
    ranges.dedup();
    (ranges.into(), broken)
}

/// An IPv4-mapped range becomes IPv4, as addresses do.
fn range(text: &str) -> Option<IpNet> {
    let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?.trunc();
    match (range, range.addr().to_canonical()) {
        (IpNet::V6(_), mapped @ IpAddr::V4(_)) => IpNet::new(mapped, range.prefix_len().checked_sub(96)?).ok(),
        _ => Some(range),
    }
}

/// The largest body, for the protocols whose bodies are read.
fn body_bytes(
    fields: &Fields<'_>,
    mcp: Option<&Fields<'_>>,
    protocol: Option<Protocol>,
    settings: &Settings,
) -> Option<u64> {
    let size = |node: Option<Node<'_>>, limit: Limit| {
        // The row's default is each endpoint's default. It caps what an endpoint asks for only once someone sets it.
        let most = if settings.layer(limit) == Layer::Platform { limit.row().ceiling } else { settings.get(limit) };
        let default = limit.row().default.min(most);
        let Some((node, text)) = node.and_then(|node| Some((node, node.text()?))) else { return default };
        match Unit::Bytes.parse(text) {
            Some(0) => {}
            Some(asked) if asked <= most => return asked,
            Some(asked) => {
                node.error(limit_message(&format!("a body of {} is too large", limit.quantity(asked)), limit, most))
            }
            None => node.error(format!("expected a size such as 65536 or 64KiB, found {}", quote(text))),
        }
        default
    };
    let row = if protocol == Some(Protocol::Mcp) { policy::MCP_BODY_BYTES } else { policy::JSON_RPC_BODY_BYTES };
    let json_rpc =
        fields.get("json_rpc").and_then(|node| node.fields("`json_rpc`", keys::JSON_RPC).get("max_body_bytes"));
    if let Some(hidden) = json_rpc.filter(|_| mcp.is_some()) {
        hidden.warn("`json_rpc` is ignored beside `mcp`");
    }
    let calls =
        size(mcp.map_or(json_rpc, |mcp| mcp.get("max_body_bytes")).or(fields.get("json_rpc_max_body_bytes")), row);
    let operations = size(fields.get("graphql_max_body_bytes"), policy::GRAPHQL_BODY_BYTES);
    match protocol? {
        Protocol::GraphQl => Some(operations),
        Protocol::JsonRpc | Protocol::Mcp => Some(calls),
        _ => None,
    }
}

fn revision(node: Node<'_>) -> Option<Box<str>> {
    let text = node.text()?;
    let shape = text.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
    if !shape.eq(*b"0000-00-00") {
        node.error(format!("expected the date of an MCP revision, such as 2025-06-18, found {}", quote(text)));
    } else if !MCP_REVISIONS.contains(&text) {
        node.warn((format!("{text} is not a known MCP revision"), format!("those are {}", MCP_REVISIONS.join(", "))));
    }
    Some(text.into())
}

fn git(node: Node<'_>, is_rest: bool) -> Option<Refs> {
    if !is_rest {
        node.error("`git` needs `protocol: rest`, without `tls: skip`");
    }
    let fields = node.fields("`git`", keys::GIT);
    fields.require("push")?;
    let list = |name| {
        let refs: Vec<_> = fields.list(name).filter_map(|node| Some((node.text()?, node))).collect();
        for (_, node) in refs.iter().filter(|(text, _)| !text.starts_with("refs/") && !text.starts_with("**")) {
            node.warn(("this never matches: a pushed ref has its full name", "a branch is `refs/heads/NAME`"));
        }
        pattern::matcher(&refs, Dialect::Narrow(b'/'))
    };
    Some(Refs { line: node.line(), push: list("push"), delete: list("delete") })
}

fn credentials(fields: &Fields<'_>) -> CredentialHandling {
    let text = |name| fields.text(name).map(|(text, _)| text.into());
    let modes = [
        ("sigv4", SigningMode::FollowClient),
        ("sigv4:body", SigningMode::Body),
        ("sigv4:no_body", SigningMode::NoBody),
    ];
    let provider = |node: Node<'_>| {
        let node = node.fields("`credential_binding`", keys::BINDING).require("provider")?;
        let name = node.text()?;
        if name.trim().is_empty() {
            node.error("`provider` may not be empty");
        }
        Some(name.into())
    };
    let credentials = CredentialHandling {
        websocket_rewrite: fields.flag("websocket_credential_rewrite").unwrap_or(false),
        body_rewrite: fields.flag("request_body_credential_rewrite").unwrap_or(false),
        signing: fields.choice("credential_signing", &modes),
        signing_service: text("signing_service"),
        signing_region: text("signing_region"),
        provider: fields.get("credential_binding").and_then(provider),
    };
    if let Some(node) = fields.get("credential_signing").filter(|_| credentials.signing.is_some()) {
        if credentials.signing_service.is_none() {
            node.error(("`credential_signing` needs `signing_service`", "for example, `signing_service: s3`"));
        }
        if credentials.body_rewrite {
            node.error("`credential_signing` cannot be used with `request_body_credential_rewrite`");
        }
    }
    credentials
}

/// Warns where an endpoint restricts less than it seems to, or allows less.
fn warn_about_effect(endpoint: &Endpoint, node: Node<'_>, fields: &Fields<'_>) {
    let is_full = |node: &Node<'_>| node.scalar().and_then(|text| lookup(text, &PRESETS)) == Some(Access::Full);
    let preset = fields.filled("access").filter(|node| !is_full(node));
    let scope = fields.get("path").filter(|_| endpoint.scope.is_some());
    let restriction = preset.or(fields.filled("rules")).or(fields.filled("deny_rules")).or(scope);
    let restriction = restriction.or(fields.get("git"));
    match restriction {
        Some(node) if endpoint.skip_tls => {
            node.warn(("this never applies: `tls: skip` relays every request unseen", "remove `tls: skip`"));
        }
        Some(node) if !endpoint.is_inspected() => {
            node.warn((
                "this never applies: an endpoint without `protocol` has no request rules",
                "add `protocol: rest`",
            ));
        }
        _ if endpoint.handling.protocol == Some(Protocol::Sql) => {
            node.warn(("SQL is not parsed, and traffic that is not HTTP is refused here", "use `protocol: tcp`"));
        }
        _ => {}
    }
}
