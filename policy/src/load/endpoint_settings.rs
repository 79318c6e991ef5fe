//! This module reads the settings of an endpoint other than its destination and its rules: TLS,
//! MCP, body sizes, git and credentials.

use weir_limits::{Layer, Limit, Settings, Unit, policy};

use super::pattern;
use crate::matcher::endpoint::{CredentialHandling, Protocol, SigningMode};
use crate::matcher::glob::Dialect;
use crate::matcher::rule::{GitRule, Matcher};
use crate::syntax::fields::Fields;
use crate::syntax::keys;
use crate::syntax::message::{limit_message, quote};
use crate::syntax::node::{Node, TextNode, lookup_keyword, suggest_keyword};

const MCP_REVISIONS: [&str; 5] = [
    "2024-11-05",
    "2025-03-26",
    "2025-06-18",
    "2025-11-25",
    "2026-07-28",
];

const SIGNING_MODES: [(&str, SigningMode); 3] = [
    ("sigv4", SigningMode::FollowClient),
    ("sigv4:body", SigningMode::Body),
    ("sigv4:no_body", SigningMode::NoBody),
];

/// Reads `tls`, and returns whether it is `skip`.
pub(super) fn read_skip_tls(fields: &Fields<'_>) -> bool {
    let Some(TextNode { text, node }) = fields.text("tls") else {
        return false;
    };
    let keywords = [("skip", true), ("auto", false)];
    if let Some(skip) = lookup_keyword(text, &keywords) {
        return skip;
    }

    if lookup_keyword(text, &[("terminate", ()), ("passthrough", ())]).is_some() {
        let message = format!(
            "`tls: {text}` is deprecated, and changes nothing: \
             TLS is terminated unless `tls` is `skip`"
        );
        node.warn_with_help(message, "remove it");
    } else {
        let message = format!(
            "{} is not a value of `tls`, so TLS is terminated",
            quote(text)
        );
        node.warn_with_help(message, suggest_keyword(text, &keywords));
    }
    false
}

/// The `mcp` section of an endpoint, with defaults for what it omits.
pub(super) struct McpSection<'a> {
    /// Holds the section's keys, if the endpoint has the section.
    fields: Option<Fields<'a>>,
    pub(super) strict_tool_names: bool,
    pub(super) allow_all_methods: bool,
    pub(super) versions: Box<[Box<str>]>,
}

/// Reads `mcp`. Under any other protocol, the section may have only `max_body_bytes`.
pub(super) fn read_mcp<'a>(endpoint: &Fields<'a>, protocol: Option<Protocol>) -> McpSection<'a> {
    let Some(node) = endpoint.get("mcp") else {
        return McpSection {
            fields: None,
            strict_tool_names: true,
            allow_all_methods: false,
            versions: Box::default(),
        };
    };
    let fields = node.fields("`mcp`", keys::MCP);
    let is_mcp = protocol == Some(Protocol::Mcp);
    if !is_mcp {
        for pair in fields
            .pairs
            .iter()
            .filter(|pair| pair.name != "max_body_bytes")
        {
            pair.key
                .error(format!("`mcp.{}` needs `protocol: mcp`", pair.name));
        }
    }
    McpSection {
        strict_tool_names: fields.boolean("strict_tool_names").unwrap_or(true),
        allow_all_methods: is_mcp && fields.is_true("allow_all_known_mcp_methods"),
        versions: fields
            .text_list("versions")
            .into_iter()
            .map(read_revision)
            .collect(),
        fields: Some(fields),
    }
}

fn read_revision(revision: TextNode<'_>) -> Box<str> {
    let TextNode { text, node } = revision;
    let with_zeroed_digits = text
        .bytes()
        .map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
    if !with_zeroed_digits.eq(*b"0000-00-00") {
        node.error(format!(
            "expected the date of an MCP revision, such as 2025-06-18, found {}",
            quote(text)
        ));
    } else if !MCP_REVISIONS.contains(&text) {
        node.warn_with_help(
            format!("{text} is not a known MCP revision"),
            format!("those are {}", MCP_REVISIONS.join(", ")),
        );
    }
    text.into()
}

/// Validates every body size setting, and returns the one for `protocol` if its rules match on
/// bodies.
pub(super) fn read_max_body_bytes(
    fields: &Fields<'_>,
    mcp: &McpSection<'_>,
    protocol: Option<Protocol>,
    settings: &Settings,
) -> Option<u64> {
    let json_rpc = fields
        .get("json_rpc")
        .map(|node| node.fields("`json_rpc`", keys::JSON_RPC));
    let mut call_size = json_rpc.and_then(|section| section.get("max_body_bytes"));
    if let Some(mcp) = &mcp.fields {
        if let Some(ignored) = call_size {
            ignored.warn("`json_rpc` is ignored beside `mcp`");
        }
        call_size = mcp.get("max_body_bytes");
    }
    // Only profiles have this spelling.
    let call_size = call_size.or(fields.get("json_rpc_max_body_bytes"));

    let call_limit = if protocol == Some(Protocol::Mcp) {
        policy::MCP_BODY_BYTES
    } else {
        policy::JSON_RPC_BODY_BYTES
    };
    let call_bytes = read_body_size(call_size, call_limit, settings);
    let graphql_bytes = read_body_size(
        fields.get("graphql_max_body_bytes"),
        policy::GRAPHQL_BODY_BYTES,
        settings,
    );
    match protocol? {
        Protocol::GraphQl => Some(graphql_bytes),
        Protocol::JsonRpc | Protocol::Mcp => Some(call_bytes),
        _ => None,
    }
}

/// Reads one body size. An omitted or zero size means the default of `limit`.
fn read_body_size(node: Option<Node<'_>>, limit: Limit, settings: &Settings) -> u64 {
    // An endpoint may ask for more than the default, up to the ceiling, unless the operator or the
    // policy has set the limit.
    let max = if settings.layer(limit) == Layer::Platform {
        limit.row().ceiling
    } else {
        settings.get(limit)
    };
    let default = limit.row().default.min(max);
    let Some(TextNode { text, node }) = node.and_then(Node::text_node) else {
        return default;
    };
    match Unit::Bytes.parse(text) {
        Some(0) => {}
        Some(size) if size <= max => return size,
        Some(size) => node.error(limit_message(
            &format!("a body of {} is too large", limit.quantity(size)),
            limit,
            max,
        )),
        None => node.error(format!(
            "expected a size such as 65536 or 64KiB, found {}",
            quote(text)
        )),
    }
    default
}

/// Reads the `git` section.
pub(super) fn read_git(node: Node<'_>, is_inspected_rest: bool) -> Option<GitRule> {
    if !is_inspected_rest {
        node.error("`git` needs `protocol: rest`, without `tls: skip`");
    }
    let fields = node.fields("`git`", keys::GIT);
    fields.require("push")?;
    Some(GitRule {
        line: node.line(),
        push: read_refs(&fields, "push"),
        delete: read_refs(&fields, "delete"),
    })
}

fn read_refs(git: &Fields<'_>, name: &str) -> Matcher {
    let patterns = git.text_list(name);
    for TextNode { text, node } in &patterns {
        if !text.starts_with("refs/") && !text.starts_with("**") {
            node.warn_with_help(
                "this never matches: a pushed ref has its full name",
                "a branch is `refs/heads/NAME`",
            );
        }
    }
    pattern::compile_matcher(&patterns, Dialect::Narrow(b'/'))
}

/// Reads the keys that say how credentials are injected into the endpoint's requests.
pub(super) fn read_credentials(fields: &Fields<'_>) -> CredentialHandling {
    let credentials = CredentialHandling {
        websocket_rewrite: fields.is_true("websocket_credential_rewrite"),
        body_rewrite: fields.is_true("request_body_credential_rewrite"),
        signing: fields.keyword("credential_signing", &SIGNING_MODES),
        signing_service: fields.string("signing_service"),
        signing_region: fields.string("signing_region"),
        provider: fields.get("credential_binding").and_then(read_provider),
    };
    if credentials.signing.is_some()
        && let Some(node) = fields.get("credential_signing")
    {
        if credentials.signing_service.is_none() {
            node.error_with_help(
                "`credential_signing` needs `signing_service`",
                "for example, `signing_service: s3`",
            );
        }
        if credentials.body_rewrite {
            node.error(
                "`credential_signing` cannot be used with `request_body_credential_rewrite`",
            );
        }
    }
    credentials
}

fn read_provider(binding: Node<'_>) -> Option<Box<str>> {
    let provider = binding
        .fields("`credential_binding`", keys::BINDING)
        .require("provider")?
        .text_node()?;
    if provider.text.trim().is_empty() {
        provider.node.error("`provider` may not be empty");
    }
    Some(provider.text.into())
}
