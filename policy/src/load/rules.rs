//! Reads `access`, `rules` and `deny_rules`, whose fields depend on the endpoint's protocol.

use std::collections::HashMap;

use weir_l7::graphql::{Operation, OperationType};
use weir_l7::mcp::TOOLS_CALL;

use super::pattern;
use crate::matcher::endpoint::Protocol;
use crate::matcher::glob::{Glob, SPECIAL};
use crate::matcher::rule::{CallRule, Effect, OperationRule, RequestRule, Rules, WEBSOCKET_TEXT};
use crate::syntax::diagnostic::{quote, suggest};
use crate::syntax::keys;
use crate::syntax::node::Node;
use crate::syntax::value::{Fields, lookup, suggest_word};

const REQUEST_KEYS: [&str; 3] = ["method", "path", "query"];
const OPERATION_KEYS: [&str; 3] = ["operation_type", "operation_name", "fields"];
const TOOL_KEYS: [&str; 3] = ["tool", "params", "arguments"];

/// The three methods of `read-only` come first, then the three that `read-write` adds.
const METHODS: [&str; 18] = [
    "GET",
    "HEAD",
    "OPTIONS",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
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
const OPERATION_TYPES: [(&str, Option<OperationType>); 4] = [
    ("query", Some(OperationType::Query)),
    ("mutation", Some(OperationType::Mutation)),
    ("subscription", Some(OperationType::Subscription)),
    ("*", None),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    ReadOnly,
    ReadWrite,
    Full,
}

pub(super) const PRESETS: [(&str, Access); 3] =
    [("read-only", Access::ReadOnly), ("read-write", Access::ReadWrite), ("full", Access::Full)];

/// What the rules of an endpoint depend on.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub(super) protocol: Option<Protocol>,
    pub(super) strict_tool_names: bool,
    pub(super) allow_all_mcp_methods: bool,
}

/// The allow rules and the deny rules of an endpoint.
pub(super) fn read(endpoint: &Fields<'_>, context: Context) -> (Rules, Rules) {
    let (mut allow, mut deny) = (Rules::default(), Rules::default());
    let access = endpoint.text("access");
    let listed = endpoint.filled("rules");
    let calls = matches!(context.protocol, Some(Protocol::JsonRpc | Protocol::Mcp));
    match (access, listed, context.protocol) {
        (Some((_, node)), ..) if calls => {
            node.error(("`access` presets do not exist for this protocol", "use `rules`"))
        }
        (Some((_, node)), Some(_), _) => node.error(("an endpoint has `access` or `rules`, not both", "keep one")),
        (Some((text, node)), None, protocol) => preset(text, node, protocol, &mut allow),
        (None, None, Some(_)) if context.allow_all_mcp_methods => {}
        (None, None, Some(_)) if calls => endpoint.lacks("this protocol needs `rules`"),
        (None, None, Some(_)) => endpoint.lacks(("this protocol needs `access` or `rules`", "try `access: read-only`")),
        (None, ..) => {}
    }
    if let Some(node) = endpoint.filled("deny_rules").filter(|_| context.protocol.is_none()) {
        node.error(("`deny_rules` need a protocol that is inspected", "add `protocol: rest`"));
    }

    // The node of each call rule, for the check across rules.
    let mut call_nodes = [Vec::new(), Vec::new()];
    let errors = listed.map(|node| node.report().error_count());
    let mut any_filled = false;
    for node in
        endpoint.list("rules").filter_map(|node| node.fields("an item of `rules`", keys::ALLOW).require("allow"))
    {
        any_filled |= node.children().skip(1).step_by(2).any(|value| !value.is_empty());
        rule(node, Effect::Allow, context, &mut allow);
        call_nodes[0].resize(allow.calls.len(), node);
    }
    for node in endpoint.list("deny_rules") {
        rule(node, Effect::Deny, context, &mut deny);
        call_nodes[1].resize(deny.calls.len(), node);
    }
    allow.requests.shrink_to_fit();
    let Some(listed) = listed else { return (allow, deny) };

    if !any_filled && !context.allow_all_mcp_methods && errors == Some(listed.report().error_count()) {
        listed.error("every `allow` here is empty, so nothing is allowed");
    }
    if !allow.operations.is_empty() && allow.requests.iter().any(|rule| rule.method.as_deref() == Some(WEBSOCKET_TEXT))
    {
        listed.error("a WEBSOCKET_TEXT rule would allow every message, whatever the operation rules beside it say");
    }
    if allow.calls.iter().any(|rule| rule.tool.is_some()) {
        for (rule, node) in allow.calls.iter().chain(&deny.calls).zip(call_nodes.concat()) {
            if rule.tool.is_none() && rule.arguments.is_empty() && rule.method.matches(TOOLS_CALL) {
                node.error(("this rule covers every `tools/call`, but other rules name tools", "give it a `tool` too"));
            }
        }
    }
    (allow, deny)
}

fn preset(text: &str, node: Node<'_>, protocol: Option<Protocol>, allow: &mut Rules) {
    let Some(access) = lookup(text, &PRESETS) else {
        return node
            .warn((format!("{} is not a preset, and allows nothing", quote(text)), suggest_word(text, &PRESETS)));
    };
    let line = node.line();
    if protocol == Some(Protocol::GraphQl) {
        let kinds = match access {
            Access::ReadOnly => &OPERATION_TYPES[..1],
            Access::ReadWrite => &OPERATION_TYPES[..2],
            Access::Full => &OPERATION_TYPES[3..],
        };
        return allow.operations.extend(kinds.iter().map(|&(_, kind)| OperationRule {
            line,
            kind,
            name: None,
            fields: None,
        }));
    }
    let methods: &[&str] = match (protocol, access) {
        (_, Access::Full) => &["*"],
        (Some(Protocol::WebSocket), Access::ReadOnly) => &["GET"],
        (Some(Protocol::WebSocket), Access::ReadWrite) => &["GET", WEBSOCKET_TEXT],
        (_, Access::ReadOnly) => &METHODS[..3],
        (_, Access::ReadWrite) => &METHODS[..6],
    };
    allow.requests.extend(methods.iter().map(|&method| RequestRule {
        line,
        method: (method != "*").then(|| method.into()),
        path: None,
        query: Box::default(),
    }));
}

fn rule(node: Node<'_>, effect: Effect, context: Context, rules: &mut Rules) {
    let fields = node.fields("a rule", keys::RULE);
    let given = |keys: &[&str]| fields.pairs.iter().find(|pair| keys.contains(&pair.name) && !pair.value.is_empty());
    let ignore = |keys: &[&str]| {
        if let Some(pair) = given(keys) {
            pair.key.warn(format!("`{}` means nothing for this protocol, and is ignored", pair.name));
        }
    };
    if let Some(pair) = given(&TOOL_KEYS).filter(|_| context.protocol != Some(Protocol::Mcp)) {
        pair.key.error(format!("`{}` needs `protocol: mcp`", pair.name));
    }
    if context.protocol != Some(Protocol::Sql) {
        ignore(&["command"]);
    }
    match context.protocol {
        Some(Protocol::JsonRpc | Protocol::Mcp) => {
            if let Some(pair) = given(&["path", "query"]) {
                pair.key.error((format!("a rule on calls cannot have `{}`", pair.name), "`path` goes on the endpoint"));
            }
            ignore(&OPERATION_KEYS);
            rules.calls.extend(call(node, &fields, effect, context));
        }
        Some(Protocol::GraphQl) => {
            ignore(&REQUEST_KEYS);
            rules.operations.push(operation(node, &fields, effect));
        }
        Some(Protocol::WebSocket) if given(&OPERATION_KEYS).is_some() => {
            if let Some(pair) = given(&REQUEST_KEYS) {
                pair.key.error((format!("a rule on operations cannot have `{}`", pair.name), "write two rules"));
            }
            rules.operations.push(operation(node, &fields, effect));
        }
        Some(Protocol::Sql) if given(&REQUEST_KEYS).is_none() => {}
        _ => {
            ignore(&OPERATION_KEYS);
            rules.requests.extend(request(node, &fields, effect, context));
        }
    }
}

fn request(node: Node<'_>, fields: &Fields<'_>, effect: Effect, context: Context) -> Option<RequestRule> {
    let method = fields.text("method").map(|(text, node)| (text.trim().to_ascii_uppercase(), node));
    match method.as_ref().map(|(method, node)| (method.as_str(), node)) {
        Some((WEBSOCKET_TEXT, _)) if context.protocol == Some(Protocol::WebSocket) => {}
        Some((WEBSOCKET_TEXT, node)) => {
            node.warn("this rule never applies: only `protocol: websocket` checks messages")
        }
        Some((method, node)) if method != "*" && !METHODS.contains(&method) => {
            node.warn((
                format!("{} is not a known HTTP method", quote(method)),
                suggest(method, METHODS[..7].iter().copied()),
            ));
        }
        _ => {}
    }
    let path = fields.text("path").map(|(text, node)| pattern::path(text, node, effect.dialect(b'/')));
    let query = pattern::matchers(fields.get("query"), effect.dialect(b'.'));
    if effect == Effect::Allow && (method.is_none() || path.is_none()) {
        let cause = "this rule never applies: an allow rule needs both `method` and `path`";
        node.warn((cause, "`method: \"*\"` and `path: \"/**\"` match anything"));
        return None;
    }
    let method = method.map(|(method, _)| method).filter(|method| method != "*").map(String::into_boxed_str);
    // `**` matches however a server reads the path, so there is nothing to judge and no reason to normalise it.
    let path = path.filter(|_| fields.text("path").is_some_and(|(text, _)| text != "**"));
    Some(RequestRule { line: node.line(), method, path, query })
}

fn operation(node: Node<'_>, fields: &Fields<'_>, effect: Effect) -> OperationRule {
    let dialect = effect.dialect(b'.');
    let names = root_fields(fields);
    OperationRule {
        line: node.line(),
        kind: operation_type(fields, &OPERATION_TYPES),
        name: fields.text("operation_name").map(|(text, node)| pattern::glob(text, node, dialect)),
        fields: (!names.is_empty()).then(|| pattern::matcher(&names, dialect)),
    }
}

fn operation_type(fields: &Fields<'_>, words: &[(&str, Option<OperationType>)]) -> Option<OperationType> {
    if fields.filled("operation_type").is_none() {
        fields.lacks(("an operation needs `operation_type`", suggest_word("", words)));
        return None;
    }
    fields.choice("operation_type", words).flatten()
}

fn root_fields<'a>(fields: &Fields<'a>) -> Vec<(&'a str, Node<'a>)> {
    let names: Vec<_> = fields.list("fields").filter_map(|node| Some((node.text()?, node))).collect();
    for (_, node) in names.iter().filter(|(name, _)| name.trim().is_empty()) {
        node.error("a field's name may not be empty");
    }
    names
}

/// `graphql_persisted_queries`.
pub(super) fn registry(node: Option<Node<'_>>) -> HashMap<Box<str>, Operation> {
    let entry = |node: Node<'_>| {
        let fields = node.fields("a persisted query", keys::OPERATION);
        let name = fields.text("operation_name").map(|(name, _)| name.into());
        let names = root_fields(&fields).into_iter().map(|(name, _)| name.into()).collect();
        Some(Operation { operation_type: operation_type(&fields, &OPERATION_TYPES[..3])?, name, root_fields: names })
    };
    let pairs = node.map(Node::map).unwrap_or_default();
    pairs.into_iter().filter_map(|pair| Some((pair.name.into(), entry(pair.value)?))).collect()
}

fn call(node: Node<'_>, fields: &Fields<'_>, effect: Effect, context: Context) -> Option<CallRule> {
    let line = node.line();
    let method = fields.text("method");
    if method.is_none() && !context.allow_all_mcp_methods {
        fields.lacks(("a rule on calls needs `method`", "for an MCP tool, that is `method: tools/call`"));
        return None;
    }
    let is_glob = |text: &str| text.contains(['*', '?', '[', ']', '{', '}']);
    if context.protocol == Some(Protocol::JsonRpc) {
        let (text, node) = method?;
        if text != "*" && is_glob(text) {
            node.error("a JSON-RPC method is an exact name, or `*` alone");
        }
        let method = if text == "*" { Glob::constant(true) } else { Glob::literal(text) };
        return Some(CallRule { line, method, tool: None, arguments: Box::default() });
    }

    let by_params = fields.get("params").and_then(|node| node.fields("`params`", keys::PARAMS).get("name"));
    if let Some(tool) = fields.get("tool").filter(|_| by_params.is_some()) {
        tool.warn("`tool` is ignored beside `params.name`");
    }
    let tools = by_params.or(fields.get("tool")).map(pattern::alternatives);
    for (_, node) in tools.iter().flatten().filter(|(text, _)| !context.strict_tool_names && is_glob(text)) {
        node.error("a tool pattern needs `mcp.strict_tool_names: true`, which bounds what it can match");
    }
    let arguments = pattern::matchers(fields.get("arguments"), effect.dialect(b'/'));
    if let Some((path, _)) = arguments.iter().find(|(path, _)| path.split('.').any(str::is_empty)) {
        node.error(format!("{} is not a dotted path into the arguments, such as `repo.owner`", quote(path)));
    }
    let about_a_tool = tools.is_some() || !arguments.is_empty();
    let method = match method {
        None if about_a_tool => Glob::literal(TOOLS_CALL),
        None => Glob::constant(true),
        Some((text, node)) => {
            if about_a_tool && text != TOOLS_CALL {
                node.error("a rule on a tool or its arguments needs `method: tools/call`");
            } else if text.contains(SPECIAL) && !text.starts_with("tools/") {
                let help = "for every method, set `mcp.allow_all_known_mcp_methods: true`";
                node.error(("an MCP method can be a pattern only below `tools/`", help));
                return None;
            }
            pattern::glob(text, node, effect.dialect(b'.'))
        }
    };
    Some(CallRule { line, method, tool: tools.map(|tools| pattern::matcher(&tools, effect.dialect(b'.'))), arguments })
}
