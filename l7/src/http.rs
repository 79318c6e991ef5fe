//! HTTP messages as the pipeline sees them, and their HTTP/1 form.
//!
//! A head is parsed into a [`Request`] or [`Response`] that holds nothing hop-by-hop, and what goes on is always
//! written from that value. Whatever two parsers could frame differently is refused.

mod body;
mod fields;
mod request;
mod request_line;
mod response;
mod scan;
mod sniff;

pub use body::{BodyDecoder, BodyEvent, Framing, encode_chunk_size, encode_last_chunk};
pub use fields::Fields;
pub use request::{Method, Request, RequestHead};
pub use request_line::RequestLineMatcher;
pub use response::Response;
pub use scan::HeadScanner;
pub use sniff::{SniffedProtocol, is_http_server_greeting};

use weir_limits::Exceeded;

use crate::{HostError, UrlError};

/// Why a message is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum HttpError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("the message is not HTTP/1.0 or HTTP/1.1")]
    StartLine,
    #[error("a line ends in LF without CR")]
    BareLineFeed,
    #[error("a header field is folded, or has a bad name or a control character")]
    Field,
    #[error("Content-Length is not one decimal number")]
    ContentLength,
    #[error("the message has both Content-Length and Transfer-Encoding")]
    LengthAndTransferEncoding,
    #[error("the only Transfer-Encoding that is accepted is a single `chunked`, in HTTP/1.1")]
    TransferEncoding,
    #[error("Connection names Host or a framing field")]
    ConnectionOption,
    #[error("a request needs exactly one Host")]
    HostCount,
    #[error("the head holds something that HTTP/2 cannot carry")]
    NotForHttp2,
    #[error("a chunk is malformed")]
    Chunk,
    #[error("the connection ended in the middle of a message")]
    Truncated,
    #[error("the CONNECT target is invalid: {0}")]
    Connect(HostError),
    #[error(transparent)]
    Target(#[from] UrlError),
}

#[cfg(test)]
mod tests;
