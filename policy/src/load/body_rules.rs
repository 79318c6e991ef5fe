//! This module reads the rules that match on a request's body: those on GraphQL operations, and
//! those on JSON-RPC and MCP calls.

use std::collections::HashMap;

use weir_l7::graphql::{Operation, OperationType};
use weir_l7::mcp::TOOLS_CALL;

use super::pattern;
use crate::matcher::endpoint::Protocol;
use crate::matcher::glob::{Glob, METACHARACTERS};
use crate::matcher::rule::{CallRule, Effect, OperationRule};
use crate::syntax::fields::Fields;
use crate::syntax::keys;
use crate::syntax::message::{Message, quote};
use crate::syntax::node::{TextNode, suggest_keyword};

/// Gives the values of `operation_type`. The last one, `*`, is valid only in a rule.
const OPERATION_TYPES: [(&str, Option<OperationType>); 4] = [
    ("query", Some(OperationType::Query)),
    ("mutation", Some(OperationType::Mutation)),
    ("subscription", Some(OperationType::Subscription)),
    ("*", None),
];

/// The settings of an endpoint that affect how its rules are read.
#[derive(Clone, Copy)]
pub(super) struct RuleContext {
    /// Gives the protocol, or `None` if the endpoint has none that is inspected.
    pub(super) protocol: Option<Protocol>,
    pub(super) strict_tool_names: bool,
    pub(super) allow_all_mcp_methods: bool,
}

/// Reads a rule on GraphQL operations.
pub(super) fn read_operation_rule(fields: &Fields<'_>, effect: Effect) -> OperationRule {
    let dialect = effect.dialect(b'.');
    let root_fields = read_root_fields(fields);
    OperationRule {
        line: fields.node.line(),
        operation_type: read_operation_type(fields, &OPERATION_TYPES),
        name: fields
            .text("operation_name")
            .map(|name| pattern::compile_glob(name, dialect)),
        root_fields: if root_fields.is_empty() {
            None
        } else {
            Some(pattern::compile_matcher(&root_fields, dialect))
        },
    }
}

/// Reads an endpoint's `graphql_persisted_queries`, which gives the operation that each query id
/// stands for.
pub(super) fn read_persisted_queries(endpoint: &Fields<'_>) -> HashMap<Box<str>, Operation> {
    let [concrete_types @ .., _wildcard] = &OPERATION_TYPES;
    let mut operations = HashMap::new();
    for pair in endpoint.map("graphql_persisted_queries") {
        let fields = pair.value.fields("a persisted query", keys::OPERATION);
        let name = fields.string("operation_name");
        let root_fields = read_root_fields(&fields)
            .into_iter()
            .map(|field| field.text.into())
            .collect();
        if let Some(operation_type) = read_operation_type(&fields, concrete_types) {
            operations.insert(
                pair.name.into(),
                Operation {
                    operation_type,
                    name,
                    root_fields,
                },
            );
        }
    }
    operations
}

fn read_operation_type(
    fields: &Fields<'_>,
    keywords: &[(&str, Option<OperationType>)],
) -> Option<OperationType> {
    if fields.non_empty("operation_type").is_none() {
        fields.report_missing(Message::with_help(
            "an operation needs `operation_type`",
            suggest_keyword("", keywords),
        ));
        return None;
    }
    fields.keyword("operation_type", keywords).flatten()
}

fn read_root_fields<'a>(fields: &Fields<'a>) -> Vec<TextNode<'a>> {
    let names = fields.text_list("fields");
    for name in names.iter().filter(|name| name.text.trim().is_empty()) {
        name.node.error("a field's name may not be empty");
    }
    names
}

/// Reads a rule on JSON-RPC or MCP calls. It returns `None` after an error.
pub(super) fn read_call_rule(
    fields: &Fields<'_>,
    effect: Effect,
    context: RuleContext,
) -> Option<CallRule> {
    let line = fields.node.line();
    let method = fields.text("method");
    if method.is_none() && !context.allow_all_mcp_methods {
        fields.report_missing(Message::with_help(
            "a rule on calls needs `method`",
            "for an MCP tool, that is `method: tools/call`",
        ));
        return None;
    }
    if context.protocol == Some(Protocol::JsonRpc) {
        return Some(CallRule {
            line,
            method: compile_json_rpc_method(method?),
            tool: None,
            arguments: Box::default(),
        });
    }

    let tools = read_tool_patterns(fields, context);
    let arguments = pattern::read_named_matchers(fields.map("arguments"), effect.dialect(b'/'));
    if let Some(argument) = arguments
        .iter()
        .find(|argument| argument.name.split('.').any(str::is_empty))
    {
        let name = quote(&argument.name);
        fields.node.error(format!(
            "{name} is not a dotted path into the arguments, such as `repo.owner`"
        ));
    }

    let restricts_tools = tools.is_some() || !arguments.is_empty();
    let method = match method {
        Some(method) => compile_mcp_method(method, restricts_tools, effect)?,
        None if restricts_tools => Glob::literal(TOOLS_CALL),
        None => Glob::anything(),
    };
    let tool = tools.map(|tools| pattern::compile_matcher(&tools, effect.dialect(b'.')));
    Some(CallRule {
        line,
        method,
        tool,
        arguments,
    })
}

fn compile_json_rpc_method(method: TextNode<'_>) -> Glob {
    if method.text == "*" {
        return Glob::anything();
    }
    if has_wildcards(method.text) {
        method
            .node
            .error("a JSON-RPC method is an exact name, or `*` alone");
    }
    Glob::literal(method.text)
}

fn compile_mcp_method(method: TextNode<'_>, restricts_tools: bool, effect: Effect) -> Option<Glob> {
    if restricts_tools && method.text != TOOLS_CALL {
        method
            .node
            .error("a rule on a tool or its arguments needs `method: tools/call`");
    } else if method.text.contains(METACHARACTERS) && !method.text.starts_with("tools/") {
        method.node.error_with_help(
            "an MCP method can be a pattern only below `tools/`",
            "for every method, set `mcp.allow_all_known_mcp_methods: true`",
        );
        return None;
    }
    Some(pattern::compile_glob(method, effect.dialect(b'.')))
}

/// Reads the patterns for a tool's name, from `params.name` or else from `tool`.
fn read_tool_patterns<'a>(fields: &Fields<'a>, context: RuleContext) -> Option<Vec<TextNode<'a>>> {
    let params_name = fields
        .get("params")
        .and_then(|node| node.fields("`params`", keys::PARAMS).get("name"));
    let tool = fields.get("tool");
    if let (Some(_), Some(ignored)) = (params_name, tool) {
        ignored.warn("`tool` is ignored beside `params.name`");
    }

    let patterns = pattern::read_matcher(params_name.or(tool)?);
    if !context.strict_tool_names {
        for pattern in patterns
            .iter()
            .filter(|pattern| has_wildcards(pattern.text))
        {
            pattern.node.error(
                "a tool pattern needs `mcp.strict_tool_names: true`, \
                 which bounds what it can match",
            );
        }
    }
    Some(patterns)
}

fn has_wildcards(text: &str) -> bool {
    text.contains(['*', '?', '[', ']', '{', '}'])
}
