//! This stage carries traffic that is not a series of HTTP requests: tunnels and WebSocket
//! sessions.

mod direction;
pub(crate) mod tunnel;
pub(crate) mod websocket;
