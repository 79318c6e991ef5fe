//! What MCP adds to JSON-RPC, in every revision from 2024-11-05 to 2026-07-28.
//!
//! Each request is read alone: nothing here depends on a session.

mod response_id;
#[cfg(test)]
mod tests;
mod tool_lists;

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use weir_limits::rpc::TOOL_NAME_BYTES;

pub use self::response_id::ResponseIdScanner;
pub use self::tool_lists::{ReplyChunk, ToolListSplitter, filter_reply, filter_tool_list};
use crate::ContentError::{self, Expected};
use crate::http::{Fields, Request};
use crate::json::{self, Json};
use crate::jsonrpc::{RpcMessage, RpcMessages};

/// The method that runs a tool.
pub const TOOLS_CALL: &str = "tools/call";
/// The method whose result lists the tools.
pub const TOOLS_LIST: &str = "tools/list";

const REVISION_HEADER: &str = "mcp-protocol-version";
const REVISION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const FIRST_REVISION_WITHOUT_BATCHES: &str = "2025-06-18";

/// A double holds this many decimal digits exactly.
const EXACT_DIGITS: usize = 15;

/// One message, as rules see it.
#[derive(Default)]
pub struct McpMessage<'a> {
    /// `None` for a response, and for a request that has no body.
    pub method: Option<&'a str>,
    /// The tool of a `tools/call`.
    pub tool: Option<Cow<'a, str>>,
    /// The revision that it declares. Before 2025-06-18 there was no way to.
    pub revision: Option<Cow<'a, str>>,
    arguments: Option<Json<'a>>,
}

impl<'a> McpMessage<'a> {
    /// Reads a request without a body: the GET that opens a stream, or the DELETE that ends a session.
    pub fn parse_bodiless(head: &'a Request, body: &[u8]) -> Result<Self, ContentError> {
        let is_stream =
            |item: &[u8]| item.get(..17).is_some_and(|name| name.eq_ignore_ascii_case(b"text/event-stream"));
        let known = match head.method.as_str() {
            "GET" => head.fields.list("accept").any(is_stream),
            "DELETE" => head.fields.get("mcp-session-id").is_some(),
            _ => false,
        };
        if !known || !body.is_empty() {
            let forms =
                "an MCP POST, an empty GET that accepts text/event-stream, or an empty DELETE with Mcp-Session-Id";
            return Err(ContentError::Method(forms));
        }
        Ok(Self { revision: declared_revision(&head.fields, None)?, ..Self::default() })
    }

    /// Reads each message, and checks it against the header fields that mirror it.
    pub fn parse_all(
        fields: &'a Fields,
        messages: &'a RpcMessages<'a>,
        strict_names: bool,
    ) -> Result<Vec<Self>, ContentError> {
        let read = |message| match Self::parse(fields, message)? {
            call if messages.is_batch && call.revision.as_deref() >= Some(FIRST_REVISION_WITHOUT_BATCHES) => {
                Err(Expected("a single message, since MCP has had no batches from 2025-06-18 on"))
            }
            Self { tool: Some(name), .. } if strict_names && !is_strict_tool_name(&name) => Err(ContentError::ToolName),
            call => Ok(call),
        };
        messages.all.iter().map(read).collect()
    }

    fn parse(fields: &'a Fields, message: &'a RpcMessage<'a>) -> Result<Self, ContentError> {
        let method = message.method.as_deref();
        if method.is_some_and(|method| method != TOOLS_CALL && json::is_lookalike(method.trim(), TOOLS_CALL)) {
            return Err(Expected("`tools/call` in lower case, without spaces"));
        }
        let params = message.params.map(|params| params.members(["name", "uri", "arguments", "_meta"])).transpose()?;
        let [name, uri, arguments, meta] = params.unwrap_or_default().map(|value| value.filter(|v| !v.is_null()));
        let text = |value: Option<Json<'a>>| value.and_then(Json::string).filter(|text| !text.contains('\0'));
        let subject = match method {
            Some(TOOLS_CALL | "prompts/get") => Some(text(name).ok_or(Expected("a string as `params.name`"))?),
            Some("resources/read") => Some(text(uri).ok_or(Expected("a string as `params.uri`"))?),
            _ => None,
        };
        let is_call = method == Some(TOOLS_CALL);
        if is_call && arguments.is_some_and(|arguments| !arguments.is_object()) {
            return Err(Expected("an object as `params.arguments`"));
        }
        let agrees = fields.get_all("mcp-method").all(|field| method.is_some_and(|method| field == method.as_bytes()))
            && subject
                .as_ref()
                .is_none_or(|subject| fields.get_all("mcp-name").all(|field| header_matches(field, subject)));
        if !agrees {
            return Err(ContentError::HeaderMismatch);
        }
        let [declared] = meta.map(|meta| meta.members([REVISION_KEY])).transpose()?.unwrap_or_default();
        let declared = declared.map(|date| date.string().ok_or(Expected("a string as the revision"))).transpose()?;
        Ok(Self {
            method,
            tool: subject.filter(|_| is_call),
            revision: declared_revision(fields, declared)?,
            arguments,
        })
    }

    /// The argument at a dotted path, if it is a string, a boolean or a number that every server reads alike.
    pub fn argument(&self, path: &str) -> Option<Cow<'a, str>> {
        let value = path.split('.').try_fold(self.arguments?, |object, name| object.members([name]).ok()?[0])?;
        let text = value.text();
        match text.bytes().next()? {
            b'"' => value.string().filter(|text| !text.contains('\0')),
            b'{' | b'[' | b'n' => None,
            b't' | b'f' => Some(text.into()),
            // `42.0` and `4.2e1` are 42 to the server, and must not slip past a rule on `42`.
            _ if text.contains(['e', 'E']) || text == "-0" => None,
            _ if text.contains('.') && (text.ends_with('0') || text.len() > EXACT_DIGITS + 1) => None,
            _ => Some(text.into()),
        }
    }
}

/// Whether a tool's name is of the form that MCP recommends.
pub fn is_strict_tool_name(name: &str) -> bool {
    (1..=TOOL_NAME_BYTES.row().ceiling).contains(&(name.len() as u64))
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn declared_revision<'a>(
    fields: &'a Fields,
    in_body: Option<Cow<'a, str>>,
) -> Result<Option<Cow<'a, str>>, ContentError> {
    let revision = in_body.or_else(|| fields.get(REVISION_HEADER).map(String::from_utf8_lossy));
    let agree = fields.get_all(REVISION_HEADER).all(|field| revision.as_deref().map(str::as_bytes) == Some(field));
    if agree { Ok(revision) } else { Err(ContentError::HeaderMismatch) }
}

fn header_matches(field: &[u8], text: &str) -> bool {
    match field.strip_prefix(b"=?base64?").and_then(|rest| rest.strip_suffix(b"?=")) {
        Some(encoded) => STANDARD.decode(encoded).is_ok_and(|decoded| decoded == text.as_bytes()),
        None => field == text.as_bytes(),
    }
}
