//! GraphQL over WebSocket, in both dialects: `graphql-transport-ws` and the older `graphql-ws`.

use weir_limits::Limits;

use super::TextMessage;
use crate::ContentError;
use crate::graphql::{self, GraphqlQuery};
use crate::json::Json;

impl TextMessage {
    /// What the message asks a GraphQL server to run, or `None` if it only manages the session.
    pub fn graphql_query(&self, limits: &Limits) -> Result<Option<GraphqlQuery>, ContentError> {
        let [message_type, id, payload] =
            Json::parse(self.as_str().as_bytes(), limits)?.members(["type", "id", "payload"])?;
        match message_type.and_then(Json::string).as_deref() {
            Some("connection_init" | "connection_terminate" | "ping" | "pong" | "complete" | "stop") => Ok(None),
            Some("subscribe" | "start") => {
                let payload = payload.filter(|payload| payload.is_object() && id.and_then(Json::string).is_some());
                let payload = payload.ok_or(ContentError::Expected("a string `id` and an object as `payload`"))?;
                graphql::parse_object(payload, limits).map(Some)
            }
            _ => Err(ContentError::Expected("a `type` that a GraphQL client sends, such as `subscribe`")),
        }
    }
}
