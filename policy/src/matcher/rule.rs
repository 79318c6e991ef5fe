//! This module defines the compiled rules for HTTP requests, GraphQL operations, JSON-RPC and MCP
//! calls, and git pushes.

use weir_l7::Target;
use weir_l7::graphql::{Operation, OperationType};
use weir_l7::mcp::{McpMessage, TOOLS_CALL};

use super::glob::{Dialect, Glob};

/// A client's WebSocket text message is evaluated as a request with this method.
pub const WEBSOCKET_TEXT: &str = "WEBSOCKET_TEXT";

/// Says whether a rule allows or denies. Ambiguous input matches a deny rule and does not match an
/// allow rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Allow,
    Deny,
}

impl Effect {
    /// Returns the glob dialect for the patterns of such a rule.
    pub(crate) fn dialect(self, separator: u8) -> Dialect {
        match self {
            Self::Allow => Dialect::Narrow(separator),
            Self::Deny => Dialect::Wide(separator),
        }
    }
}

/// The allow rules or the deny rules of one endpoint, grouped by what they match.
#[derive(Debug, Default)]
pub(crate) struct Rules {
    pub(crate) requests: Vec<RequestRule>,
    pub(crate) operations: Vec<OperationRule>,
    pub(crate) calls: Vec<CallRule>,
}

impl Rules {
    /// Returns whether any rule matches on the content of a body or a WebSocket message.
    pub(crate) fn has_body_rules(&self) -> bool {
        !self.operations.is_empty() || !self.calls.is_empty()
    }
}

/// One glob, or a list of globs of which any may match.
#[derive(Debug)]
pub(crate) struct Matcher(pub(crate) Box<[Glob]>);

impl Matcher {
    /// Returns whether any of the globs matches `text`.
    pub(crate) fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|glob| glob.matches(text))
    }

    /// Returns whether `text` could use `..` to move into or out of a directory that a wildcard
    /// pattern names.
    fn is_path_traversal(&self, text: &str) -> bool {
        let names_directory = |glob: &Glob| !glob.is_literal() && glob.has_literal_byte(b'/');
        self.0.iter().any(names_directory) && text.split('/').any(|segment| segment == "..")
    }
}

/// A matcher for the query parameter or the tool argument with a given name.
#[derive(Debug)]
pub(crate) struct NamedMatcher {
    pub(crate) name: Box<str>,
    pub(crate) matcher: Matcher,
}

/// A rule on the head of an HTTP request. A field that is `None` matches anything.
#[derive(Debug)]
pub(crate) struct RequestRule {
    pub(crate) line: u32,
    pub(crate) method: Option<Box<str>>,
    pub(crate) path: Option<Glob>,
    pub(crate) query: Box<[NamedMatcher]>,
}

/// The parts of an HTTP request that a [`RequestRule`] matches.
#[derive(Clone, Copy)]
pub(crate) struct RequestFacts<'a> {
    pub(crate) method: &'a str,
    /// Holds one reading of the path, which is one way in which a server may interpret it.
    pub(crate) path: &'a str,
    /// Supplies the query. If any rule has a `query`, the caller has checked that it decodes.
    pub(crate) target: &'a Target,
}

impl RequestRule {
    /// Returns whether the method, the path and every listed query parameter match.
    pub(crate) fn matches(&self, request: RequestFacts<'_>, effect: Effect) -> bool {
        let method_matches = |method: &str| {
            method.eq_ignore_ascii_case(request.method)
                || (method == "GET" && request.method.eq_ignore_ascii_case("HEAD"))
        };
        self.method.as_deref().is_none_or(method_matches)
            && self
                .path
                .as_ref()
                .is_none_or(|glob| glob.matches(request.path))
            && self
                .query
                .iter()
                .all(|parameter| parameter_matches(parameter, request.target, effect))
    }
}

/// A parameter may be repeated. An allow rule needs at least one value and must match them all,
/// while one is enough for a deny rule.
fn parameter_matches(parameter: &NamedMatcher, target: &Target, effect: Effect) -> bool {
    let pairs = target
        .query_pairs()
        .flatten()
        .filter(|(name, _)| **name == *parameter.name);
    let mut results = pairs.map(|(_, value)| parameter.matcher.matches(&value));
    match effect {
        Effect::Allow => results.next() == Some(true) && results.all(|matched| matched),
        Effect::Deny => results.any(|matched| matched),
    }
}

/// A rule on a GraphQL operation. A field that is `None` matches anything.
#[derive(Debug)]
pub(crate) struct OperationRule {
    pub(crate) line: u32,
    pub(crate) operation_type: Option<OperationType>,
    pub(crate) name: Option<Glob>,
    pub(crate) root_fields: Option<Matcher>,
}

impl OperationRule {
    /// Returns whether the rule matches. An allow rule must match every root field, while one is
    /// enough for a deny rule.
    pub(crate) fn matches(&self, operation: &Operation, effect: Effect) -> bool {
        let fields = &operation.root_fields;
        // A registered persisted query may list no fields. They are then unknown, so only a deny
        // rule matches.
        let fields_match = |matcher: &Matcher| match effect {
            Effect::Allow => {
                !fields.is_empty() && fields.iter().all(|field| matcher.matches(field))
            }
            Effect::Deny => fields.is_empty() || fields.iter().any(|field| matcher.matches(field)),
        };
        self.operation_type
            .is_none_or(|operation_type| operation_type == operation.operation_type)
            && self
                .name
                .as_ref()
                .is_none_or(|glob| glob.matches(operation.name.as_deref().unwrap_or_default()))
            && self.root_fields.as_ref().is_none_or(fields_match)
    }
}

/// A rule on a JSON-RPC or MCP call.
#[derive(Debug)]
pub(crate) struct CallRule {
    pub(crate) line: u32,
    pub(crate) method: Glob,
    pub(crate) tool: Option<Matcher>,
    /// Holds a matcher for each tool argument, named by a dotted path such as `repo.owner`.
    pub(crate) arguments: Box<[NamedMatcher]>,
}

/// The call that a [`CallRule`] is matched against.
#[derive(Clone, Copy)]
pub(crate) enum CallFacts<'a> {
    /// Stands for a plain JSON-RPC call of this method.
    JsonRpc(&'a str),
    /// Stands for an MCP message that a client has sent.
    Mcp(&'a McpMessage<'a>),
    /// Stands for a hypothetical call of this tool, with the arguments that are most likely to be
    /// allowed. It is used to filter `tools/list`.
    ListedTool(&'a str),
}

impl<'a> CallFacts<'a> {
    /// Returns the method, or `None` for an MCP response or an MCP request without a body.
    pub(crate) fn method(self) -> Option<&'a str> {
        match self {
            Self::JsonRpc(method) => Some(method),
            Self::Mcp(message) => message.method,
            Self::ListedTool(_) => Some(TOOLS_CALL),
        }
    }

    fn tool(self) -> Option<&'a str> {
        match self {
            Self::JsonRpc(_) => None,
            Self::Mcp(message) => message.tool.as_deref(),
            Self::ListedTool(tool) => Some(tool),
        }
    }
}

impl CallRule {
    /// Returns whether the method, the tool and every listed argument match.
    pub(crate) fn matches(&self, call: CallFacts<'_>, effect: Effect) -> bool {
        call.method()
            .is_some_and(|method| self.method.matches(method))
            && self
                .tool
                .as_ref()
                .is_none_or(|matcher| call.tool().is_some_and(|tool| matcher.matches(tool)))
            && self
                .arguments
                .iter()
                .all(|argument| argument_matches(argument, call, effect))
    }

    /// Returns whether the rule names a tool or an argument, and so matches only some `tools/call`
    /// requests.
    pub(crate) fn restricts_tools(&self) -> bool {
        self.tool.is_some() || !self.arguments.is_empty()
    }
}

fn argument_matches(argument: &NamedMatcher, call: CallFacts<'_>, effect: Effect) -> bool {
    // A listed tool has no arguments yet, so they are assumed to satisfy an allow rule and to
    // escape a deny rule.
    let CallFacts::Mcp(message) = call else {
        return effect == Effect::Allow;
    };
    match message.argument(&argument.name) {
        Some(value) if !argument.matcher.is_path_traversal(&value) => {
            argument.matcher.matches(&value)
        }
        // The argument is missing or ambiguous.
        _ => effect == Effect::Deny,
    }
}

/// The `git` section of an endpoint, which lists the refs that a push may change.
#[derive(Debug)]
pub(crate) struct GitRule {
    pub(crate) line: u32,
    /// Matches the refs that may be created or moved.
    pub(crate) push: Matcher,
    /// Matches the refs that may be deleted.
    pub(crate) delete: Matcher,
}
