//! Protocol parsers without I/O: bytes in, events out.

mod content;
pub mod dns;
pub mod git;
pub mod graphql;
mod host;
pub mod http;
pub mod json;
pub mod jsonrpc;
pub mod mcp;
pub mod protobuf;
mod target;
pub mod websocket;

pub use content::ContentError;
pub use host::{Authority, Host, HostError, default_port};
pub use target::{CanonicalPath, PathReadings, Target, TargetError, Url, UrlError};
