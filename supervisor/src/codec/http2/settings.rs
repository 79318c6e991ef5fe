//! This module derives h2's settings from the limits, for connections to clients and to upstreams.

use weir_limits::http::RESPONSE_HEAD_BYTES;
use weir_limits::http2::{
    CLIENT_WINDOW, CONNECTION_STREAMS, HEADER_LIST, RESETS, SEND_BUFFER, UPSTREAM_WINDOW,
};
use weir_limits::{Limit, Limits};

/// h2 accepts a header list that is this much larger than the limit. The supervisor then rejects it
/// itself, which lets it explain and count the error.
const HEADER_LIST_SLACK_BYTES: u32 = 4096;

/// Returns the settings for serving a client.
pub(crate) fn server_settings(limits: &Limits) -> h2::server::Builder {
    let streams = value_u32(limits, CONNECTION_STREAMS);
    let window = value_u32(limits, CLIENT_WINDOW);
    let mut builder = h2::server::Builder::new();
    builder
        .max_concurrent_streams(streams)
        .initial_window_size(window)
        // With a smaller window, streams that are waiting for a permit could starve the stream that
        // holds it.
        .initial_connection_window_size(streams * window)
        .max_send_buffer_size(limits.size(SEND_BUFFER))
        .max_header_list_size(value_u32(limits, HEADER_LIST) + HEADER_LIST_SLACK_BYTES)
        .max_pending_accept_reset_streams(limits.size(RESETS))
        .max_concurrent_reset_streams(limits.size(RESETS))
        .max_local_error_reset_streams(Some(limits.size(RESETS)));
    builder
}

/// Returns the settings for connecting to an upstream.
pub(crate) fn client_settings(limits: &Limits) -> h2::client::Builder {
    let streams = value_u32(limits, CONNECTION_STREAMS);
    let window = value_u32(limits, UPSTREAM_WINDOW);
    let mut builder = h2::client::Builder::new();
    builder
        .enable_push(false)
        .initial_window_size(window)
        .initial_connection_window_size(streams * window)
        .max_send_buffer_size(limits.size(SEND_BUFFER))
        .max_header_list_size(value_u32(limits, RESPONSE_HEAD_BYTES))
        .max_concurrent_reset_streams(limits.size(RESETS))
        .max_local_error_reset_streams(Some(limits.size(RESETS)));
    builder
}

/// Returns a limit's value as h2 takes it. The limits' ceilings keep each value, and the product of
/// streams and window, within what HTTP/2 can express.
pub(super) fn value_u32(limits: &Limits, limit: Limit) -> u32 {
    u32::try_from(limits.get(limit)).unwrap_or(u32::MAX)
}
