//! This module reads an endpoint's `access`, `rules` and `deny_rules`.
//!
//! The keys that a rule may have depend on the endpoint's protocol. Rules on HTTP requests are read
//! here, and rules on operations and calls in `body_rules`.

use weir_l7::graphql::OperationType;
use weir_l7::mcp::TOOLS_CALL;

use super::body_rules::{self, RuleContext};
use super::pattern;
use crate::matcher::endpoint::Protocol;
use crate::matcher::rule::{Effect, OperationRule, RequestRule, Rules, WEBSOCKET_TEXT};
use crate::syntax::fields::{Fields, Pair};
use crate::syntax::keys;
use crate::syntax::message::{Message, quote, suggest};
use crate::syntax::node::{Node, TextNode, lookup_keyword, suggest_keyword};
use crate::syntax::yaml::NodeKind;

const REQUEST_KEYS: [&str; 3] = ["method", "path", "query"];
const OPERATION_KEYS: [&str; 3] = ["operation_type", "operation_name", "fields"];
const TOOL_KEYS: [&str; 3] = ["tool", "params", "arguments"];

/// A misspelt method is corrected to one of these.
const COMMON_METHODS: [&str; 7] = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"];
/// These methods get no warning either.
const RARE_METHODS: [&str; 11] = [
    "CONNECT",
    "TRACE",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
];

/// The value of `access`, which stands for a fixed list of allow rules.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Preset {
    ReadOnly,
    ReadWrite,
    Full,
}

/// Gives the keyword of each preset.
pub(super) const PRESETS: [(&str, Preset); 3] = [
    ("read-only", Preset::ReadOnly),
    ("read-write", Preset::ReadWrite),
    ("full", Preset::Full),
];

/// All the rules of one endpoint.
pub(super) struct EndpointRules {
    pub(super) allow: Rules,
    pub(super) deny: Rules,
}

/// Reads the rules of `endpoint`, and checks that they make sense together.
pub(super) fn read(endpoint: &Fields<'_>, context: RuleContext) -> EndpointRules {
    let mut allow = read_access(endpoint, context);
    let mut deny = Rules::default();
    if context.protocol.is_none()
        && let Some(node) = endpoint.non_empty("deny_rules")
    {
        node.error_with_help(
            "`deny_rules` need a protocol that is inspected",
            "add `protocol: rest`",
        );
    }

    let report = endpoint.node.report();
    let errors_before = report.error_count();
    let mut any_allow_has_content = false;
    // This gets the node of each call rule: the allow rules, and then the deny rules. Each `resize`
    // below appends `node` if it became such a rule.
    let mut call_nodes = Vec::new();
    for item in endpoint.list("rules") {
        let Some(node) = item
            .fields("an item of `rules`", keys::ALLOW)
            .require("allow")
        else {
            continue;
        };
        any_allow_has_content |= match node.kind() {
            NodeKind::Map => node.raw_pairs().any(|(_, value)| !value.is_empty()),
            // Any other value is empty, or gets an error of its own from `read_rule`.
            _ => false,
        };
        read_rule(node, Effect::Allow, context, &mut allow);
        call_nodes.resize(allow.calls.len(), node);
    }
    for node in endpoint.list("deny_rules") {
        read_rule(node, Effect::Deny, context, &mut deny);
        call_nodes.resize(allow.calls.len() + deny.calls.len(), node);
    }
    allow.requests.shrink_to_fit();

    let rules = EndpointRules { allow, deny };
    if let Some(list) = endpoint.non_empty("rules") {
        if !any_allow_has_content
            && !context.allow_all_mcp_methods
            && report.error_count() == errors_before
        {
            list.error("every `allow` here is empty, so nothing is allowed");
        }
        reject_shadowing_rules(&rules, list, &call_nodes);
    }
    rules
}

/// Reports a broad rule that would make the narrower rules beside it meaningless.
fn reject_shadowing_rules(rules: &EndpointRules, list: Node<'_>, call_nodes: &[Node<'_>]) {
    let EndpointRules { allow, deny } = rules;
    let allows_text = allow
        .requests
        .iter()
        .any(|rule| rule.method.as_deref() == Some(WEBSOCKET_TEXT));
    if allows_text && !allow.operations.is_empty() {
        list.error(
            "a WEBSOCKET_TEXT rule would allow every message, \
             whatever the operation rules beside it say",
        );
    }

    if allow.calls.iter().any(|rule| rule.tool.is_some()) {
        for (rule, node) in allow.calls.iter().chain(&deny.calls).zip(call_nodes) {
            if !rule.restricts_tools() && rule.method.matches(TOOLS_CALL) {
                node.error_with_help(
                    "this rule covers every `tools/call`, but other rules name tools",
                    "give it a `tool` too",
                );
            }
        }
    }
}

/// Returns the allow rules that `access` stands for, and checks that an inspected endpoint has
/// either `access` or `rules`.
fn read_access(endpoint: &Fields<'_>, context: RuleContext) -> Rules {
    let has_rules = endpoint.non_empty("rules").is_some();
    let is_rpc = matches!(context.protocol, Some(Protocol::JsonRpc | Protocol::Mcp));
    match endpoint.text("access") {
        Some(access) if is_rpc => access.node.error_with_help(
            "`access` presets do not exist for this protocol",
            "use `rules`",
        ),
        Some(access) if has_rules => access
            .node
            .error_with_help("an endpoint has `access` or `rules`, not both", "keep one"),
        Some(access) => return expand_preset(access, context.protocol),
        None if has_rules || context.protocol.is_none() || context.allow_all_mcp_methods => {}
        None if is_rpc => endpoint.report_missing(Message::new("this protocol needs `rules`")),
        None => endpoint.report_missing(Message::with_help(
            "this protocol needs `access` or `rules`",
            "try `access: read-only`",
        )),
    }
    Rules::default()
}

fn expand_preset(access: TextNode<'_>, protocol: Option<Protocol>) -> Rules {
    let TextNode { text, node } = access;
    let mut rules = Rules::default();
    let Some(preset) = lookup_keyword(text, &PRESETS) else {
        node.warn_with_help(
            format!("{} is not a preset, and allows nothing", quote(text)),
            suggest_keyword(text, &PRESETS),
        );
        return rules;
    };
    let line = node.line();

    if protocol == Some(Protocol::GraphQl) {
        let operation_types: &[_] = match preset {
            Preset::ReadOnly => &[Some(OperationType::Query)],
            Preset::ReadWrite => &[Some(OperationType::Query), Some(OperationType::Mutation)],
            Preset::Full => &[None],
        };
        for &operation_type in operation_types {
            rules.operations.push(OperationRule {
                line,
                operation_type,
                name: None,
                root_fields: None,
            });
        }
        return rules;
    }

    let methods: &[&str] = match (protocol, preset) {
        (_, Preset::Full) => &["*"],
        (Some(Protocol::WebSocket), Preset::ReadOnly) => &["GET"],
        (Some(Protocol::WebSocket), Preset::ReadWrite) => &["GET", WEBSOCKET_TEXT],
        (_, Preset::ReadOnly) => &["GET", "HEAD", "OPTIONS"],
        (_, Preset::ReadWrite) => &["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH"],
    };
    for method in methods {
        rules.requests.push(RequestRule {
            line,
            method: specific_method(method),
            path: None,
            query: Box::default(),
        });
    }
    rules
}

/// Returns `None` for `*`, which matches every method.
fn specific_method(method: &str) -> Option<Box<str>> {
    if method == "*" {
        None
    } else {
        Some(method.into())
    }
}

/// Reads one rule, as the kind that the protocol calls for, and adds it to `rules`.
fn read_rule(node: Node<'_>, effect: Effect, context: RuleContext, rules: &mut Rules) {
    let fields = node.fields("a rule", keys::RULE);
    if context.protocol != Some(Protocol::Mcp)
        && let Some(pair) = first_given(&fields, &TOOL_KEYS)
    {
        pair.key
            .error(format!("`{}` needs `protocol: mcp`", pair.name));
    }
    if context.protocol != Some(Protocol::Sql) {
        warn_if_given(&fields, &["command"]);
    }

    match context.protocol {
        Some(Protocol::JsonRpc | Protocol::Mcp) => {
            if let Some(pair) = first_given(&fields, &["path", "query"]) {
                pair.key.error_with_help(
                    format!("a rule on calls cannot have `{}`", pair.name),
                    "`path` goes on the endpoint",
                );
            }
            warn_if_given(&fields, &OPERATION_KEYS);
            rules
                .calls
                .extend(body_rules::read_call_rule(&fields, effect, context));
        }
        Some(Protocol::GraphQl) => {
            warn_if_given(&fields, &REQUEST_KEYS);
            rules
                .operations
                .push(body_rules::read_operation_rule(&fields, effect));
        }
        Some(Protocol::WebSocket) if first_given(&fields, &OPERATION_KEYS).is_some() => {
            if let Some(pair) = first_given(&fields, &REQUEST_KEYS) {
                pair.key.error_with_help(
                    format!("a rule on operations cannot have `{}`", pair.name),
                    "write two rules",
                );
            }
            rules
                .operations
                .push(body_rules::read_operation_rule(&fields, effect));
        }
        // SQL is not parsed, so a rule on commands compiles to nothing.
        Some(Protocol::Sql) if first_given(&fields, &REQUEST_KEYS).is_none() => {}
        _ => {
            warn_if_given(&fields, &OPERATION_KEYS);
            rules
                .requests
                .extend(read_request_rule(&fields, effect, context));
        }
    }
}

/// Returns the first of the keys `names` that the rule has with a value that is not empty.
fn first_given<'a>(fields: &Fields<'a>, names: &[&str]) -> Option<Pair<'a>> {
    fields
        .pairs
        .iter()
        .copied()
        .find(|pair| names.contains(&pair.name) && !pair.value.is_empty())
}

fn warn_if_given(fields: &Fields<'_>, ignored_names: &[&str]) {
    if let Some(pair) = first_given(fields, ignored_names) {
        pair.key.warn(format!(
            "`{}` means nothing for this protocol, and is ignored",
            pair.name
        ));
    }
}

fn read_request_rule(
    fields: &Fields<'_>,
    effect: Effect,
    context: RuleContext,
) -> Option<RequestRule> {
    let method = fields
        .text("method")
        .map(|method| read_method(method, context));
    let path = fields.text("path");
    let path_glob = match path {
        // `**` matches every reading of a path, so it does not require the path to be normalized.
        None | Some(TextNode { text: "**", .. }) => None,
        Some(path) => Some(pattern::compile_path(path, effect.dialect(b'/'))),
    };
    let query = pattern::read_named_matchers(fields.map("query"), effect.dialect(b'.'));

    if effect == Effect::Allow && (method.is_none() || path.is_none()) {
        fields.node.warn_with_help(
            "this rule never applies: an allow rule needs both `method` and `path`",
            "`method: \"*\"` and `path: \"/**\"` match anything",
        );
        return None;
    }
    let method = method.as_deref().and_then(specific_method);
    Some(RequestRule {
        line: fields.node.line(),
        method,
        path: path_glob,
        query,
    })
}

/// Returns the method in upper case, and warns if no request is likely to have it.
fn read_method(written: TextNode<'_>, context: RuleContext) -> String {
    let method = written.text.trim().to_ascii_uppercase();
    if method == WEBSOCKET_TEXT {
        if context.protocol != Some(Protocol::WebSocket) {
            written
                .node
                .warn("this rule never applies: only `protocol: websocket` checks messages");
        }
    } else if method != "*"
        && !COMMON_METHODS.contains(&&*method)
        && !RARE_METHODS.contains(&&*method)
    {
        written.node.warn_with_help(
            format!("{} is not a known HTTP method", quote(&method)),
            suggest(&method, COMMON_METHODS.into_iter()),
        );
    }
    method
}
