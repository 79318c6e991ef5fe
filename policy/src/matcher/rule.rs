//! Compiled rules: for requests, for GraphQL operations, and for JSON-RPC and MCP calls.

use weir_l7::Target;
use weir_l7::graphql::{Operation, OperationType};
use weir_l7::mcp::{McpMessage, TOOLS_CALL};

use crate::matcher::glob::{Dialect, Glob};

/// The method under which a client's WebSocket text message is judged.
pub const WEBSOCKET_TEXT: &str = "WEBSOCKET_TEXT";

/// Which list a rule is in. What is in doubt matches a deny rule, and does not match an allow rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Allow,
    Deny,
}

impl Effect {
    pub(crate) fn dialect(self, separator: u8) -> Dialect {
        match self {
            Self::Allow => Dialect::Narrow(separator),
            Self::Deny => Dialect::Wide(separator),
        }
    }
}

/// One list of an endpoint, sorted by what each rule looks at.
#[derive(Debug, Default)]
pub(crate) struct Rules {
    pub(crate) requests: Vec<RequestRule>,
    pub(crate) operations: Vec<OperationRule>,
    pub(crate) calls: Vec<CallRule>,
}

impl Rules {
    pub(crate) fn judge_bodies(&self) -> bool {
        !self.operations.is_empty() || !self.calls.is_empty()
    }
}

/// A glob, or `any` of several.
#[derive(Debug)]
pub(crate) struct Matcher(pub(crate) Box<[Glob]>);

impl Matcher {
    pub(crate) fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|glob| glob.matches(text))
    }

    /// Whether `text` is a path that may climb into or out of a directory that a wildcard pattern names.
    fn is_escaped_by(&self, text: &str) -> bool {
        let names_directory = |glob: &Glob| !glob.is_literal() && glob.names_byte(b'/');
        self.0.iter().any(names_directory) && text.split('/').any(|segment| segment == "..")
    }
}

/// A rule on a request's head. What is `None` matches anything.
#[derive(Debug)]
pub(crate) struct RequestRule {
    pub(crate) line: u32,
    pub(crate) method: Option<Box<str>>,
    pub(crate) path: Option<Glob>,
    pub(crate) query: Box<[(Box<str>, Matcher)]>,
}

/// A request as rules see it.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) method: &'a str,
    /// One reading of the path.
    pub(crate) path: &'a str,
    /// For its query, which decodes if any rule looks at it.
    pub(crate) target: &'a Target,
}

impl RequestRule {
    pub(crate) fn matches(&self, request: Request<'_>, effect: Effect) -> bool {
        let method = |ours: &str| {
            ours.eq_ignore_ascii_case(request.method) || (ours == "GET" && request.method.eq_ignore_ascii_case("HEAD"))
        };
        let parameter = |(name, matcher): &(Box<str>, Matcher)| {
            let pairs = request.target.query_pairs().flatten();
            let mut values = pairs.filter(|(key, _)| **key == **name).map(|(_, value)| matcher.matches(&value));
            match effect {
                Effect::Allow => values.next() == Some(true) && values.all(|matched| matched),
                Effect::Deny => values.any(|matched| matched),
            }
        };
        self.method.as_deref().is_none_or(method)
            && self.path.as_ref().is_none_or(|glob| glob.matches(request.path))
            && self.query.iter().all(parameter)
    }
}

/// A rule on a GraphQL operation. What is `None` matches anything.
#[derive(Debug)]
pub(crate) struct OperationRule {
    pub(crate) line: u32,
    pub(crate) kind: Option<OperationType>,
    pub(crate) name: Option<Glob>,
    pub(crate) fields: Option<Matcher>,
}

impl OperationRule {
    /// An allow rule must cover every root field, and a deny rule any. A registry entry may list no fields, and then
    /// they are in doubt.
    pub(crate) fn matches(&self, operation: &Operation, effect: Effect) -> bool {
        let fields = |matcher: &Matcher| match effect {
            _ if operation.root_fields.is_empty() => effect == Effect::Deny,
            Effect::Allow => operation.root_fields.iter().all(|field| matcher.matches(field)),
            Effect::Deny => operation.root_fields.iter().any(|field| matcher.matches(field)),
        };
        self.kind.is_none_or(|kind| kind == operation.operation_type)
            && self.name.as_ref().is_none_or(|glob| glob.matches(operation.name.as_deref().unwrap_or_default()))
            && self.fields.as_ref().is_none_or(fields)
    }
}

/// A rule on a JSON-RPC or MCP call.
#[derive(Debug)]
pub(crate) struct CallRule {
    pub(crate) line: u32,
    pub(crate) method: Glob,
    pub(crate) tool: Option<Matcher>,
    /// By dotted path into the call's arguments.
    pub(crate) arguments: Box<[(Box<str>, Matcher)]>,
}

/// What a rule on calls is asked about.
#[derive(Clone, Copy)]
pub(crate) enum Asked<'a> {
    /// A JSON-RPC call.
    Method(&'a str),
    Mcp(&'a McpMessage<'a>),
    /// A call of this tool, with whichever arguments give it the best chance.
    Tool(&'a str),
}

impl<'a> Asked<'a> {
    /// `None` for what is not a call: an MCP response, or a request without a body.
    pub(crate) fn method(self) -> Option<&'a str> {
        match self {
            Self::Method(method) => Some(method),
            Self::Mcp(call) => call.method,
            Self::Tool(_) => Some(TOOLS_CALL),
        }
    }
}

impl CallRule {
    pub(crate) fn matches(&self, asked: Asked<'_>, effect: Effect) -> bool {
        let tool = match asked {
            Asked::Method(_) => None,
            Asked::Mcp(call) => call.tool.as_deref(),
            Asked::Tool(tool) => Some(tool),
        };
        let argument = |(path, matcher): &(Box<str>, Matcher)| match asked {
            Asked::Mcp(call) => match call.argument(path) {
                Some(value) if !matcher.is_escaped_by(&value) => matcher.matches(&value),
                _ => effect == Effect::Deny,
            },
            Asked::Method(_) | Asked::Tool(_) => effect == Effect::Allow,
        };
        asked.method().is_some_and(|method| self.method.matches(method))
            && self.tool.as_ref().is_none_or(|matcher| tool.is_some_and(|tool| matcher.matches(tool)))
            && self.arguments.iter().all(argument)
    }
}
