//! This module extracts from a client's MCP message what policy rules match on: the method, the
//! tool, its arguments and the protocol revision.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use weir_limits::rpc::TOOL_NAME_BYTES;

use crate::ascii::starts_with_ignore_case;
use crate::content::ContentError::{self, Expected};
use crate::http::{Fields, Request};
use crate::json::{self, Json};
use crate::jsonrpc::{RpcMessage, RpcMessages};

/// This method runs a tool.
pub const TOOLS_CALL: &str = "tools/call";
/// This method lists a server's tools.
pub const TOOLS_LIST: &str = "tools/list";

/// A request may declare its revision in this header.
pub(super) const REVISION_HEADER: &str = "mcp-protocol-version";
/// A message may declare its revision under this key of `params._meta`.
pub(super) const REVISION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
/// Revisions are dates, so they can be compared with this one as strings.
const FIRST_REVISION_WITHOUT_BATCHES: &str = "2025-06-18";

/// A double-precision number holds this many decimal digits exactly.
const EXACT_DIGITS: usize = 15;

/// One message from a client, as policy rules see it.
#[derive(Default)]
pub struct McpMessage<'a> {
    /// The JSON-RPC method, or `None` for a response and for an HTTP request without a body.
    pub method: Option<&'a str>,
    /// The name of the tool, if the method is `tools/call`.
    pub tool: Option<Cow<'a, str>>,
    /// The protocol revision that the message declares. Revisions before 2025-06-18 have no way to
    /// declare one.
    pub revision: Option<Cow<'a, str>>,
    arguments: Option<Json<'a>>,
}

impl<'a> McpMessage<'a> {
    /// Parses a request without a body, which is the GET that opens an event stream or the DELETE
    /// that ends a session.
    pub fn parse_bodiless(head: &'a Request, body: &[u8]) -> Result<Self, ContentError> {
        let is_mcp = match head.method.as_str() {
            "GET" => head
                .fields
                .list("accept")
                .any(|item| starts_with_ignore_case(item, "text/event-stream")),
            "DELETE" => head.fields.get("mcp-session-id").is_some(),
            _ => false,
        };
        if !is_mcp || !body.is_empty() {
            return Err(ContentError::Method(
                "an MCP POST, an empty GET that accepts text/event-stream, \
                 or an empty DELETE with Mcp-Session-Id",
            ));
        }
        let in_body = None;
        Ok(Self {
            revision: declared_revision(&head.fields, in_body)?,
            ..Self::default()
        })
    }

    /// Parses each of a request's `messages`, and checks it against the headers that repeat parts
    /// of it.
    ///
    /// With `strict_names`, a tool's name must satisfy [`is_strict_tool_name`].
    pub fn parse_all(
        fields: &'a Fields,
        messages: &'a RpcMessages<'a>,
        strict_names: bool,
    ) -> Result<Vec<Self>, ContentError> {
        let mut parsed = Vec::with_capacity(messages.all.len());
        for message in &messages.all {
            let message = Self::parse(fields, message)?;
            if messages.is_batch
                && message.revision.as_deref() >= Some(FIRST_REVISION_WITHOUT_BATCHES)
            {
                return Err(Expected(
                    "a single message, since MCP has had no batches from 2025-06-18 on",
                ));
            }
            if strict_names
                && message
                    .tool
                    .as_deref()
                    .is_some_and(|name| !is_strict_tool_name(name))
            {
                return Err(ContentError::ToolName);
            }
            parsed.push(message);
        }
        Ok(parsed)
    }

    fn parse(fields: &'a Fields, message: &'a RpcMessage<'a>) -> Result<Self, ContentError> {
        let method = message.method.as_deref();
        let is_tool_call = method == Some(TOOLS_CALL);
        // A lenient server might run a tool for `Tools/Call`, which no rule on tools would have
        // matched.
        if !is_tool_call
            && method.is_some_and(|method| json::is_lookalike(method.trim(), TOOLS_CALL))
        {
            return Err(Expected("`tools/call` in lower case, without spaces"));
        }

        let params = match message.params {
            Some(params) => params.members(["name", "uri", "arguments", "_meta"])?,
            None => Default::default(),
        };
        let [name, uri, arguments, meta] = params.map(|value| value.and_then(Json::non_null));
        // The subject is the tool, prompt or resource that the Mcp-Name header repeats.
        let subject = match method {
            Some(TOOLS_CALL | "prompts/get") => Some(
                name.and_then(string_without_nul)
                    .ok_or(Expected("a string as `params.name`"))?,
            ),
            Some("resources/read") => Some(
                uri.and_then(string_without_nul)
                    .ok_or(Expected("a string as `params.uri`"))?,
            ),
            _ => None,
        };
        if is_tool_call && arguments.is_some_and(|arguments| !arguments.is_object()) {
            return Err(Expected("an object as `params.arguments`"));
        }

        check_mirrored_headers(fields, method, subject.as_deref())?;
        let revision = declared_revision(fields, revision_in_meta(meta)?)?;
        let tool = if is_tool_call { subject } else { None };
        Ok(Self {
            method,
            tool,
            revision,
            arguments,
        })
    }

    /// Returns the text of the argument at a dotted path, such as `repo.owner`.
    ///
    /// Returns `None` unless the argument is a string, a boolean, or a number that every server
    /// reads alike.
    pub fn argument(&self, path: &str) -> Option<Cow<'a, str>> {
        let mut value = self.arguments?;
        for name in path.split('.') {
            value = value.member(name).ok()??;
        }

        let text = value.text();
        // The first byte shows the type: `n` starts `null`, and `t` and `f` start the booleans.
        match text.bytes().next()? {
            b'"' => string_without_nul(value),
            b'{' | b'[' | b'n' => None,
            b't' | b'f' => Some(text.into()),
            _ if is_canonical_number(text) => Some(text.into()),
            _ => None,
        }
    }
}

/// Returns whether a tool's name has the form that MCP recommends.
pub fn is_strict_tool_name(name: &str) -> bool {
    (1..=TOOL_NAME_BYTES.row().ceiling).contains(&(name.len() as u64))
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

/// Returns the value if it is a string without a NUL, at which a server written in C would cut it
/// short.
fn string_without_nul(value: Json<'_>) -> Option<Cow<'_, str>> {
    value.string().filter(|text| !text.contains('\0'))
}

/// Returns whether `number` is the usual spelling of its value.
///
/// To a server, `42.0` and `4.2e1` are both 42, so they must not slip past a deny rule on `42`.
fn is_canonical_number(number: &str) -> bool {
    if number.contains(['e', 'E']) || number == "-0" {
        return false;
    }
    let is_fraction = number.contains('.');
    let has_trailing_zero = number.ends_with('0');
    let may_be_rounded = number.len() > EXACT_DIGITS + ".".len();
    !(is_fraction && (has_trailing_zero || may_be_rounded))
}

/// Checks that the Mcp-Method and Mcp-Name headers agree with the body, since a server may route by
/// either.
fn check_mirrored_headers(
    fields: &Fields,
    method: Option<&str>,
    subject: Option<&str>,
) -> Result<(), ContentError> {
    if fields
        .get_all("mcp-method")
        .any(|value| Some(value) != method.map(str::as_bytes))
    {
        return Err(ContentError::HeaderMismatch);
    }
    if let Some(subject) = subject
        && fields
            .get_all("mcp-name")
            .any(|value| !header_matches(value, subject))
    {
        return Err(ContentError::HeaderMismatch);
    }
    Ok(())
}

/// Returns whether a header's value is `text`, either as it is or in the form `=?base64?...?=`.
fn header_matches(value: &[u8], text: &str) -> bool {
    match value
        .strip_prefix(b"=?base64?")
        .and_then(|rest| rest.strip_suffix(b"?="))
    {
        Some(encoded) => STANDARD
            .decode(encoded)
            .is_ok_and(|decoded| decoded == text.as_bytes()),
        None => value == text.as_bytes(),
    }
}

fn revision_in_meta(meta: Option<Json<'_>>) -> Result<Option<Cow<'_, str>>, ContentError> {
    let Some(meta) = meta else { return Ok(None) };
    let Some(revision) = meta.member(REVISION_KEY)? else {
        return Ok(None);
    };
    let revision = revision
        .string()
        .ok_or(Expected("a string as the revision"))?;
    Ok(Some(revision))
}

/// Returns the revision that the body or the headers declare, and checks that all declarations
/// agree.
fn declared_revision<'a>(
    fields: &'a Fields,
    in_body: Option<Cow<'a, str>>,
) -> Result<Option<Cow<'a, str>>, ContentError> {
    let revision = in_body.or_else(|| fields.get(REVISION_HEADER).map(String::from_utf8_lossy));
    let expected = revision.as_deref().map(str::as_bytes);
    if fields
        .get_all(REVISION_HEADER)
        .any(|value| Some(value) != expected)
    {
        return Err(ContentError::HeaderMismatch);
    }
    Ok(revision)
}
