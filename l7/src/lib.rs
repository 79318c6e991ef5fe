//! This crate holds weir's protocol parsers: host names, request targets, DNS, HTTP/1, WebSocket,
//! JSON-RPC, MCP, GraphQL and git's push protocol.
//!
//! The parsers take bytes and return values or events. They do no I/O and read no clock, so unit
//! tests, fuzz targets and `weir policy explain` run the same code as live traffic. They reject any
//! input that a server could parse differently, because a policy decision is only sound if the
//! upstream sees the request that weir saw.

mod ascii;
mod content;
pub mod dns;
pub mod git;
pub mod graphql;
mod host;
pub mod http;
pub mod inflate;
pub mod json;
pub mod jsonrpc;
pub mod mcp;
pub mod protobuf;
mod target;
pub mod websocket;

pub use content::ContentError;
pub use host::{Authority, Host, HostError, default_port};
pub use target::{CanonicalPath, PathReadings, Target, TargetError, Url, UrlError};
