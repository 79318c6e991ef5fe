//! Limits on HTTP/2 connections, streams, flow-control windows and send buffers.

use super::row::rows;
use crate::unit::{HOUR, KIB, MIB, MINUTE};

rows! {
    after super::websocket::END;

    CONNECTIONS = "http2.connections" {
        "HTTP/2 connections, with clients and with upstreams",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 160, 65_536), Policy,
        on_exceeded: "A client that supports HTTP/1.1 is served over that, and any \
             other is disconnected. A request that needs a new upstream connection \
             gets 503",
        test: "over_the_http2_connection_limit_only_http1_is_served",
    }
    STREAMS = "http2.streams" {
        "Open HTTP/2 streams of all clients. One destination may use \
         `egress.destination_percent` of them",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 200, 65_536), Policy,
        on_exceeded: "The stream is queued. A released permit goes to the host that \
             has the fewest streams",
        test: "streams_are_budgeted_across_connections_and_destinations",
    }
    WAITING_BYTES = "http2.waiting_bytes" {
        "The heads and flow-control windows of all streams that are queued for \
         `http2.streams`. The memory is borrowed from `memory.streams`, and is at most \
         half of that",
        owner: "supervisor", Size, Sandbox,
        range: (0, 16 * MIB, 1024 * MIB), Policy,
        on_exceeded: "REFUSED_STREAM",
        test: "the_queue_of_streams_is_bounded_in_size_and_time",
    }
    STREAM_WAIT = "http2.stream_wait" {
        "A stream's wait for `http2.streams`",
        owner: "supervisor", Time, Message,
        range: (100, 10 * MINUTE, HOUR), Policy,
        on_exceeded: "REFUSED_STREAM",
        test: "the_queue_of_streams_is_bounded_in_size_and_time",
    }
    CONNECTION_STREAMS = "http2.connection_streams" {
        "Open streams on one connection, as announced to the client",
        owner: "supervisor", Count, Connection,
        range: (1, 100, 1000), Policy,
        on_exceeded: "The client waits for a stream to end, or gets REFUSED_STREAM",
        test: "streams_per_connection_are_bounded",
    }
    CLIENT_WINDOW = "http2.client_window_bytes" {
        "The flow-control window of one client stream. A connection's window covers \
         all its streams",
        owner: "supervisor", Size, Message,
        range: (64 * KIB, 64 * KIB, MIB), Policy,
        on_exceeded: "Back-pressure. A client that ignores it gets FLOW_CONTROL_ERROR",
        test: "a_stalled_stream_buffers_one_window_and_blocks_no_other",
    }
    UPSTREAM_WINDOW = "http2.upstream_window_bytes" {
        "The flow-control window of one upstream stream",
        owner: "supervisor", Size, Message,
        range: (64 * KIB, 256 * KIB, 2 * MIB), Policy,
        on_exceeded: "Back-pressure. An upstream that ignores it gets \
             FLOW_CONTROL_ERROR",
        test: "an_upstream_runs_one_window_ahead_of_a_non_reading_client",
    }
    SEND_BUFFER = "http2.send_buffer_bytes" {
        "The send buffer of one stream, to a client or an upstream",
        owner: "supervisor", Size, Message,
        range: (16 * KIB, 32 * KIB, MIB), Policy,
        on_exceeded: "Back-pressure, for up to `egress.stall`. 1xx responses that \
             together exceed the buffer are dropped",
        test: "an_upstream_runs_one_window_ahead_of_a_non_reading_client",
    }
    QUEUED_FRAMES = "http2.queued_frames" {
        "Frames in one stream's send buffer, each of which costs more memory than its \
         payload",
        owner: "supervisor", Count, Message,
        range: (32, 32, 32), Platform,
        on_exceeded: "Back-pressure, for up to `egress.stall`",
        test: "frames_queued_for_a_non_reading_client_are_bounded",
    }
    HEADER_LIST = "http2.header_list_bytes" {
        "A request's decoded header fields, plus 32 bytes for each. \
         `http.response_head_bytes` bounds those of a response",
        owner: "supervisor", Size, Message,
        range: (KIB, 16 * KIB, 16 * KIB), Policy,
        on_exceeded: "431. Far beyond the limit, the stream or the connection is \
             reset, and no hit is counted",
        test: "a_header_list_is_bounded",
    }
    RESETS = "http2.resets" {
        "Streams that a peer resets before weir has accepted them, and streams that \
         the peer forces weir to reset",
        owner: "supervisor", Count, Connection,
        range: (1, 200, 1024), Policy,
        on_exceeded: "GOAWAY with ENHANCE_YOUR_CALM",
        test: "a_flood_of_resets_ends_the_connection",
    }
}
