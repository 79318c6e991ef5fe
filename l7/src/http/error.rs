//! This module defines the error of the HTTP codec.

use weir_limits::Exceeded;

use crate::host::HostError;
use crate::target::UrlError;

/// The reason why an HTTP message is rejected. No variant holds any of the peer's bytes.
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
    #[error(
        "the only Transfer-Encoding that is accepted is a single `chunked`, in \
         HTTP/1.1"
    )]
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
