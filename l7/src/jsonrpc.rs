//! JSON-RPC 2.0 messages, alone or in a batch.

use std::borrow::Cow;

use weir_limits::Limits;
use weir_limits::rpc::BATCH_ITEMS;

use crate::ContentError::{self, Expected};
use crate::content::require_plain_json;
use crate::http::Request;
use crate::json::{self, Json};

/// The messages of one body.
pub struct RpcMessages<'a> {
    /// Whether they came in an array.
    pub is_batch: bool,
    /// At least one.
    pub all: Vec<RpcMessage<'a>>,
}

/// A request, a notification or a response.
pub struct RpcMessage<'a> {
    /// `None` in a response.
    pub method: Option<Cow<'a, str>>,
    pub(crate) id: Option<Json<'a>>,
    pub(crate) params: Option<Json<'a>>,
}

/// The ids that a body's sender expects answers to. They are the peer's text, and so cannot be printed.
pub struct RequestIds {
    /// Whether the answers belong in an array.
    pub is_batch: bool,
    /// One a line.
    ids: String,
}

/// The most memory that reading a body of `length` bytes takes.
pub fn scratch_bytes(length: usize, limits: &Limits) -> usize {
    let messages = (length / r#"{"jsonrpc":"2.0","method":""}"#.len()).min(limits.size(BATCH_ITEMS));
    json::scratch_bytes(length).saturating_add(messages * 4 * size_of::<RpcMessage<'_>>())
}

impl<'a> RpcMessages<'a> {
    /// Reads the body of a POST.
    pub fn parse_post(head: &Request, body: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        if head.method.as_str() != "POST" {
            return Err(ContentError::Method("only a JSON-RPC POST"));
        }
        require_plain_json(&head.fields, body)?;
        Self::parse(body, limits)
    }

    /// Reads one message or a batch.
    pub fn parse(body: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        let json = Json::parse(body, limits)?;
        Ok(Self { is_batch: json.is_array(), all: json.parse_batch(limits, RpcMessage::parse)? })
    }

    /// `None` if there are only notifications and responses.
    pub fn request_ids(&self) -> Option<RequestIds> {
        let requests = self.all.iter().filter(|message| message.method.is_some());
        let ids = requests.filter_map(|message| message.id.map(Json::text)).collect::<Vec<_>>().join("\n");
        (!ids.is_empty()).then_some(RequestIds { is_batch: self.is_batch, ids })
    }
}

impl<'a> RpcMessage<'a> {
    fn parse(object: Json<'a>) -> Result<Self, ContentError> {
        let [version, id, method, params, result, error] =
            object.members(["jsonrpc", "id", "method", "params", "result", "error"])?;
        if version.and_then(Json::string).as_deref() != Some("2.0") {
            return Err(Expected("`\"jsonrpc\": \"2.0\"`"));
        }
        if id.is_some_and(|id| id.text().starts_with(['{', '[', 't', 'f'])) {
            return Err(Expected("a string or a number as `id`"));
        }
        let method = match (method.map(Json::string), result, error) {
            (Some(Some(name)), None, None) if !name.contains(char::is_control) => Some(name),
            (None, Some(_), None) if id.is_some() => None,
            (None, None, Some(error)) if id.is_some() && error.is_object() => None,
            _ => return Err(Expected("a `method`, or else an `id` with one of `result` and `error`")),
        };
        Ok(Self { method, id, params: params.filter(|params| !params.is_null()) })
    }
}

impl RequestIds {
    /// Each id, as the JSON that was sent.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.ids.lines()
    }
}
