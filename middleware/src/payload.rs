//! The buffered request body or WebSocket message that middleware inspects.

use std::sync::Arc;

use weir_l7::http::Fields;

/// The kind of traffic that a payload comes from.
#[derive(Clone, Copy)]
pub(crate) enum PayloadOrigin<'a> {
    /// The payload is the body of a request with these headers.
    RequestBody(&'a Fields),
    /// The payload is a WebSocket text message.
    WebSocketMessage,
}

/// A body or a message in memory, together with the permits for that memory.
pub trait BufferedPayload: Send + Sync {
    /// Returns the body or the message.
    fn bytes(&self) -> &[u8];
}

/// A payload that a worker thread can share. The worker's reference keeps the permits, so the
/// memory stays accounted for even if the request is cancelled while the worker is reading it.
pub type SharedPayload = Arc<dyn BufferedPayload>;

impl BufferedPayload for String {
    fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }
}
