//! This module represents HTTP bodies independently of their framing, so that one pipeline serves
//! HTTP/1 and HTTP/2.
//!
//! A body is normally streamed from a [`BodySource`] to a [`BodySink`]. It is read into a
//! [`BufferedBody`] only when a rule, middleware or credential injection needs all of it.

mod buffered;
mod pacer;
mod prefixed;
mod replay;
mod stream;

pub(crate) use self::buffered::{BodyLimit, BufferedBody, MiddlewareBuffering, bytes_or_empty};
pub(crate) use self::pacer::{Pacer, TURN_BYTES};
pub(crate) use self::prefixed::{BodyPrefix, PrefixedBody};
pub(crate) use self::replay::ReplayBody;
pub(crate) use self::stream::{
    BodyFrame, BodySink, BodySource, PumpError, RequestBody, ResponseWriter, continue_response,
    pump,
};
