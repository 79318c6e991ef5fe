//! What a request must be like for its content to have one reading, and why it may have none.

use weir_limits::Exceeded;

use crate::http::Fields;

/// Why a body or a message cannot be judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ContentError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("this endpoint takes {0}")]
    Method(&'static str),
    #[error("the body is compressed, multipart, a form or not UTF-8, and only plain JSON is inspected")]
    Encoding,
    #[error("the content is not one JSON value")]
    Json,
    #[error("a key is repeated, or differs only in case from one that is inspected, so servers could disagree on it")]
    AmbiguousKey,
    #[error("the content is malformed: expected {0}")]
    Expected(&'static str),
    #[error("a tool's name must be 1 to 128 letters, digits, `_`, `.` or `-` (see `mcp.strict_tool_names`)")]
    ToolName,
    #[error("Mcp-Method, Mcp-Name or MCP-Protocol-Version does not agree with the body")]
    HeaderMismatch,
    #[error("the GraphQL document has a syntax error, or defines more than operations and fragments")]
    Syntax,
    #[error("a GraphQL fragment is missing, or defined twice")]
    Fragment,
    #[error("`operationName` does not pick exactly one operation of the GraphQL document")]
    OperationName,
    #[error("the request names its GraphQL operation in two ways, which could differ")]
    TwoOperations,
}

/// Refuses a body that the origin might decode into something other than the JSON that is judged.
pub(crate) fn require_plain_json(fields: &Fields, body: &[u8]) -> Result<(), ContentError> {
    let is = |text: &[u8], word: &str| text.eq_ignore_ascii_case(word.as_bytes());
    let parameters = fields.get("content-type").unwrap_or_default().split(|byte| *byte == b';').skip(1);
    let mut charsets =
        parameters.map(<[u8]>::trim_ascii).filter(|text| text.get(..7).is_some_and(|n| is(n, "charset")));
    let media_type = fields.media_type();
    let plain = fields.list("content-encoding").all(|coding| is(coding, "identity"))
        && fields.get_all("content-type").count() <= 1
        && charsets.all(|text| ["=utf-8", "=\"utf-8\"", "=utf8"].iter().any(|utf8| is(&text[7..], utf8)))
        && !media_type.get(..9).is_some_and(|start| is(start, "multipart"))
        // `curl -d` calls JSON a form. That is harmless unless a form's parser would find a value in it.
        && (is(media_type, "application/json") || !body.contains(&b'='));
    if plain { Ok(()) } else { Err(ContentError::Encoding) }
}
