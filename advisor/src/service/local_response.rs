//! This module defines the JSON responses of `http://policy.local`, the API through which the AI
//! agent in a sandbox reads its policy and proposes rules.

use std::fmt::Display;
use std::sync::Arc;

use serde_json::{Value, json};
use weir_limits::Exceeded;

/// A policy's text is escaped and sent in chunks of at most this many input bytes.
const CHUNK_BYTES: usize = 4096;

/// A JSON response from policy.local.
pub struct LocalResponse {
    /// Gives the HTTP status code.
    pub status: u16,
    body: ResponseBody,
}

enum ResponseBody {
    Json(Value),
    /// Holds the policy's text. It may be megabytes long, so it is never copied whole.
    Policy(Arc<str>),
}

impl LocalResponse {
    /// Creates a response with this JSON document.
    pub(super) fn json(status: u16, document: Value) -> Self {
        Self {
            status,
            body: ResponseBody::Json(document),
        }
    }

    /// Creates the response that carries a policy's text.
    pub(super) fn policy(text: Arc<str>) -> Self {
        Self {
            status: 200,
            body: ResponseBody::Policy(text),
        }
    }

    /// Creates an error response, with a `code` for programs and a `detail` for people.
    pub(super) fn error(status: u16, code: &str, detail: impl Display) -> Self {
        Self::json(
            status,
            json!({ "error": code, "detail": detail.to_string() }),
        )
    }

    /// Creates an error response that also names the limit that was exceeded.
    pub(super) fn limit_error(status: u16, code: &str, exceeded: Exceeded) -> Self {
        Self::json(
            status,
            json!({ "error": code, "detail": exceeded.to_string(), "limit": exceeded.limit().id() }),
        )
    }

    /// Creates the response to a request that used TLS or a port other than 80.
    pub fn wrong_scheme() -> Self {
        Self::error(
            400,
            "invalid_policy_local_scheme",
            "use http://policy.local, on port 80",
        )
    }

    /// Returns the body as a sequence of chunks.
    pub fn body_chunks(&self) -> impl Iterator<Item = String> + Send {
        let (opening, policy_text, closing) = match &self.body {
            ResponseBody::Json(document) => (format!("{document:#}"), "", "\n"),
            ResponseBody::Policy(text) => (
                r#"{"format":"yaml","policy_yaml":""#.into(),
                &**text,
                "\"}\n",
            ),
        };
        std::iter::once(opening)
            .chain(json_escaped_chunks(policy_text))
            .chain([closing.to_owned()])
    }
}

/// Escapes `text` for the inside of a JSON string, one chunk at a time.
fn json_escaped_chunks(mut text: &str) -> impl Iterator<Item = String> + Send {
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let (chunk, rest) = text.split_at(text.floor_char_boundary(CHUNK_BYTES));
        text = rest;
        let quoted = Value::from(chunk).to_string();
        Some(quoted[1..quoted.len() - 1].to_owned())
    })
}
