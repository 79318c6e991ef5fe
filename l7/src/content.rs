//! This module holds what the JSON-RPC, MCP, GraphQL and git parsers share: their error type, and
//! the check that a request's body really is plain JSON.

use weir_limits::Exceeded;

use crate::ascii::{starts_with_ignore_case, strip_prefix_ignore_case};
use crate::http::Fields;

/// The reason why a request body or a WebSocket message cannot be evaluated against the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ContentError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("this endpoint takes {0}")]
    Method(&'static str),
    #[error(
        "the body is compressed, multipart, a form or not UTF-8, and only plain \
         JSON is inspected"
    )]
    Encoding,
    #[error("the content is not one JSON value")]
    Json,
    #[error(
        "a key is repeated, or differs only in case from one that is inspected, \
         so servers could disagree on it"
    )]
    AmbiguousKey,
    #[error("the content is malformed: expected {0}")]
    Expected(&'static str),
    #[error(
        "a tool's name must be 1 to 128 letters, digits, `_`, `.` or `-` (see \
         `mcp.strict_tool_names`)"
    )]
    ToolName,
    #[error("Mcp-Method, Mcp-Name or MCP-Protocol-Version does not agree with the body")]
    HeaderMismatch,
    #[error(
        "the GraphQL document has a syntax error, or defines more than operations \
         and fragments"
    )]
    Syntax,
    #[error("a GraphQL fragment is missing, or defined twice")]
    Fragment,
    #[error("`operationName` does not pick exactly one operation of the GraphQL document")]
    OperationName,
    #[error("the request names its GraphQL operation in two ways, which could differ")]
    TwoOperations,
}

/// Rejects a body that the upstream might decode into something other than the JSON that the rules
/// see.
pub(crate) fn require_plain_json(fields: &Fields, body: &[u8]) -> Result<(), ContentError> {
    let media_type = fields.media_type();
    // `curl -d` labels JSON as a form. That is harmless unless a form parser would find a value in
    // the body.
    let could_be_form =
        !media_type.eq_ignore_ascii_case(b"application/json") && body.contains(&b'=');

    if fields.has_content_encoding()
        || fields.get_all("content-type").count() > 1
        || has_other_charset(fields)
        || starts_with_ignore_case(media_type, "multipart")
        || could_be_form
    {
        return Err(ContentError::Encoding);
    }
    Ok(())
}

/// Returns whether Content-Type has a `charset` parameter that is not UTF-8.
fn has_other_charset(fields: &Fields) -> bool {
    const UTF8_SPELLINGS: [&[u8]; 3] = [b"=utf-8", b"=\"utf-8\"", b"=utf8"];

    let content_type = fields.get("content-type").unwrap_or_default();
    let parameters = content_type.split(|byte| *byte == b';').skip(1);
    let mut charsets = parameters
        .filter_map(|parameter| strip_prefix_ignore_case(parameter.trim_ascii(), "charset"));
    charsets.any(|charset| {
        !UTF8_SPELLINGS
            .iter()
            .any(|utf8| charset.eq_ignore_ascii_case(utf8))
    })
}
