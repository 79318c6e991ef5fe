//! This module parses the JSON-RPC 2.0 messages in a request body, which has one message or a batch
//! of them.

use std::borrow::Cow;

use weir_limits::Limits;
use weir_limits::rpc::BATCH_ITEMS;

use crate::content::ContentError::{self, Expected};
use crate::content::require_plain_json;
use crate::http::Request;
use crate::json::{self, Json};

/// No valid message is shorter than this one.
const SHORTEST_MESSAGE: &str = r#"{"jsonrpc":"2.0","method":""}"#;
/// Each message is charged this much memory, which covers the vectors that grow while a batch is
/// parsed.
const SCRATCH_PER_MESSAGE: usize = 4 * size_of::<RpcMessage<'_>>();

/// The messages of one body.
pub struct RpcMessages<'a> {
    /// Whether the messages came in an array.
    pub is_batch: bool,
    /// The messages, of which there is at least one.
    pub all: Vec<RpcMessage<'a>>,
}

/// A request, a notification or a response.
pub struct RpcMessage<'a> {
    /// The method, or `None` in a response.
    pub method: Option<Cow<'a, str>>,
    /// The id, or `None` in a notification.
    pub(crate) id: Option<Json<'a>>,
    /// The parameters, or `None` if they are missing or `null`.
    pub(crate) params: Option<Json<'a>>,
}

/// The ids of the requests in a body, which an error response must repeat.
///
/// The ids are text from a peer, so this type does not implement `Debug`.
pub struct RequestIds {
    /// Whether the responses belong in an array.
    pub is_batch: bool,
    /// The JSON text of the ids, one on each line.
    ids: String,
}

/// Returns an upper bound on the memory that parsing a body of `length` bytes needs.
pub fn scratch_bytes(length: usize, limits: &Limits) -> usize {
    let max_messages = (length / SHORTEST_MESSAGE.len()).min(limits.size(BATCH_ITEMS));
    json::scratch_bytes(length).saturating_add(max_messages * SCRATCH_PER_MESSAGE)
}

impl<'a> RpcMessages<'a> {
    /// Parses the body of a request, which must be a POST of plain JSON.
    pub fn parse_post(
        head: &Request,
        body: &'a [u8],
        limits: &Limits,
    ) -> Result<Self, ContentError> {
        if head.method.as_str() != "POST" {
            return Err(ContentError::Method("only a JSON-RPC POST"));
        }
        require_plain_json(&head.fields, body)?;
        Self::parse(body, limits)
    }

    /// Parses one message or a batch.
    pub fn parse(body: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        let json = Json::parse(body, limits)?;
        Ok(Self {
            is_batch: json.is_array(),
            all: json.parse_batch(limits, RpcMessage::parse)?,
        })
    }

    /// Returns the ids of the requests, or `None` if there are only notifications and responses.
    pub fn request_ids(&self) -> Option<RequestIds> {
        let calls = self.all.iter().filter(|message| message.method.is_some());
        let ids: Vec<_> = calls
            .filter_map(|message| message.id.map(Json::text))
            .collect();
        if ids.is_empty() {
            return None;
        }
        Some(RequestIds {
            is_batch: self.is_batch,
            ids: ids.join("\n"),
        })
    }
}

impl<'a> RpcMessage<'a> {
    fn parse(object: Json<'a>) -> Result<Self, ContentError> {
        let [version, id, method, params, result, error] =
            object.members(["jsonrpc", "id", "method", "params", "result", "error"])?;
        if version.and_then(Json::string).as_deref() != Some("2.0") {
            return Err(Expected("`\"jsonrpc\": \"2.0\"`"));
        }
        // These characters start an object, an array, `true` and `false`.
        if id.is_some_and(|id| id.text().starts_with(['{', '[', 't', 'f'])) {
            return Err(Expected("a string or a number as `id`"));
        }

        let method = match (method.map(Json::string), result, error) {
            // This is a request or a notification, whose method is a string. The next two are
            // responses.
            (Some(Some(name)), None, None) if !name.contains(char::is_control) => Some(name),
            (None, Some(_), None) if id.is_some() => None,
            (None, None, Some(error)) if id.is_some() && error.is_object() => None,
            _ => {
                return Err(Expected(
                    "a `method`, or else an `id` with one of `result` and `error`",
                ));
            }
        };
        Ok(Self {
            method,
            id,
            params: params.and_then(Json::non_null),
        })
    }
}

impl RequestIds {
    /// Returns each id, as the JSON text that was sent.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.ids.lines()
    }
}
