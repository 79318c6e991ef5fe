//! This module parses GraphQL over WebSocket, in both `graphql-transport-ws` and the older
//! `graphql-ws`.

use weir_limits::Limits;

use super::message::TextMessage;
use crate::content::ContentError::{self, Expected};
use crate::graphql::{self, GraphqlQuery};
use crate::json::Json;

impl TextMessage {
    /// Returns the query that the message asks the server to run, or `None` if it only manages the
    /// session.
    pub fn graphql_query(&self, limits: &Limits) -> Result<Option<GraphqlQuery>, ContentError> {
        let message = Json::parse(self.as_str().as_bytes(), limits)?;
        let [message_type, id, payload] = message.members(["type", "id", "payload"])?;
        match message_type.and_then(Json::string).as_deref() {
            Some(
                "connection_init" | "connection_terminate" | "ping" | "pong" | "complete" | "stop",
            ) => Ok(None),
            Some("subscribe" | "start") => {
                let has_string_id = id.and_then(Json::string).is_some();
                match payload {
                    Some(payload) if payload.is_object() && has_string_id => {
                        graphql::parse_object(payload, limits).map(Some)
                    }
                    _ => Err(Expected("a string `id` and an object as `payload`")),
                }
            }
            _ => Err(Expected(
                "a `type` that a GraphQL client sends, such as `subscribe`",
            )),
        }
    }
}
