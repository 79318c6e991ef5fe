//! This module defines the HTTP messages that the proxy works on, and their HTTP/1 codec.
//!
//! A head (the start line and the header fields) is parsed into a [`Request`] or a [`Response`]
//! that has no hop-by-hop fields. The forwarded message is always encoded from that value, and
//! never copied from the input. To prevent request smuggling, any message that two parsers could
//! frame differently is rejected.

mod body;
mod chunked;
mod error;
mod fields;
mod framing;
mod method;
mod request;
mod request_line;
mod response;
mod scan;
mod sniff;
#[cfg(test)]
mod tests;

pub use self::body::{BodyDecoder, BodyEvent};
pub use self::chunked::{encode_chunk_size, encode_last_chunk};
pub use self::error::HttpError;
pub use self::fields::Fields;
pub use self::framing::Framing;
pub use self::method::Method;
pub use self::request::{Request, RequestHead, UrlOrigin};
pub use self::request_line::RequestLineMatcher;
pub use self::response::Response;
pub use self::scan::HeadScanner;
pub use self::sniff::{SniffedProtocol, is_http_server_greeting};
