//! This module defines the error for an invalid or ambiguous request target.

use weir_limits::Exceeded;

/// The reason why a request target is rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    /// The target has a space or a control character, the path is not ASCII, or the query is not
    /// UTF-8.
    #[error(
        "the request target holds a space, a control character or a non-ASCII \
         byte; percent-encode it"
    )]
    Character,
    /// The target has a `#`.
    #[error("the request target holds a fragment (`#`)")]
    Fragment,
    /// The path has no leading slash.
    #[error("the request path does not start with `/`")]
    Relative,
    /// The path exceeds its length limit.
    #[error("the request path is too long: {0}")]
    TooLong(Exceeded),
    /// The [readings](crate::PathReadings) of the path exceed their size limit.
    #[error(
        "servers could read the request path in more ways than the limit \
         http.path_readings_bytes admits"
    )]
    TooManyReadings,
    /// The [readings](crate::PathReadings) of the path select different endpoints of the policy.
    #[error(
        "servers could read the request path in several ways, which belong to \
         different endpoints of the policy"
    )]
    AmbiguousEndpoint,
    /// The path has a `%` without two hex digits after it.
    #[error("the request path holds a `%` that two hex digits do not follow")]
    Escape,
    /// The path has one of `%00` to `%1F`, or `%7F`.
    #[error("the request path holds an encoded control character")]
    EncodedControl,
    /// The path has `%2F`, and the endpoint does not allow that.
    #[error(
        "the request path holds an encoded slash (%2F); set `allow_encoded_slash: \
         true` on the endpoint to allow it"
    )]
    EncodedSlash,
    /// The path has a form such as `..%2F`, which an upstream may or may not resolve.
    #[error("the request path holds `.` or `..` next to an encoded slash")]
    DotBesideEncodedSlash,
    /// The path has more `..` segments than segments before them.
    #[error("the request path climbs above `/`")]
    AboveRoot,
    /// The query cannot be decoded.
    #[error("the query holds a malformed `%` escape, or is not UTF-8 once decoded")]
    Query,
}
