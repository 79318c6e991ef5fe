//! HTTP/2.

use super::{HOUR, KIB, MIB, MINUTE};

rows! {
    after super::websocket::END;

    CONNECTIONS = "http2.connections" {
        "HTTP/2 connections, with clients and with upstreams",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 160, 65_536), Policy,
        on_exceeded: "A client that can is served over HTTP/1.1; another is closed. A request that needs a new upstream gets 503",
        test: "over_the_http2_connection_limit_only_http1_is_served",
    }
    STREAMS = "http2.streams" {
        "Open streams of all clients, of which one destination may hold `egress.destination_percent`",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 200, 65_536), Policy,
        on_exceeded: "The stream waits. A freed place goes to the host that has the fewest",
        test: "streams_are_budgeted_across_connections_and_destinations",
    }
    WAITING_BYTES = "http2.waiting_bytes" {
        "What the streams that wait for a place hold together: their heads, and what their windows let in. It is borrowed from `memory.streams`, and is at most half of that",
        owner: "supervisor", Size, Sandbox,
        range: (0, 16 * MIB, 1024 * MIB), Policy,
        on_exceeded: "REFUSED_STREAM",
        test: "the_queue_of_streams_is_bounded_in_size_and_time",
    }
    STREAM_WAIT = "http2.stream_wait" {
        "The wait for a place in `http2.streams`",
        owner: "supervisor", Time, Message,
        range: (100, 10 * MINUTE, HOUR), Policy,
        on_exceeded: "REFUSED_STREAM",
        test: "the_queue_of_streams_is_bounded_in_size_and_time",
    }
    CONNECTION_STREAMS = "http2.connection_streams" {
        "Open streams on one connection, as announced to the client",
        owner: "supervisor", Count, Connection,
        range: (1, 100, 1000), Policy,
        on_exceeded: "The client waits for one to end, or gets REFUSED_STREAM",
        test: "streams_per_connection_are_bounded",
    }
    CLIENT_WINDOW = "http2.client_window_bytes" {
        "What a client may send on one stream ahead of the origin. A connection's window covers all its streams",
        owner: "supervisor", Size, Message,
        range: (64 * KIB, 64 * KIB, MIB), Policy,
        on_exceeded: "Back-pressure; FLOW_CONTROL_ERROR for a client that ignores it",
        test: "a_stalled_stream_buffers_one_window_and_blocks_no_other",
    }
    UPSTREAM_WINDOW = "http2.upstream_window_bytes" {
        "What an upstream may send on one stream ahead of the client",
        owner: "supervisor", Size, Message,
        range: (64 * KIB, 256 * KIB, 2 * MIB), Policy,
        on_exceeded: "Back-pressure; FLOW_CONTROL_ERROR for an upstream that ignores it",
        test: "an_upstream_runs_one_window_ahead_of_a_non_reading_client",
    }
    SEND_BUFFER = "http2.send_buffer_bytes" {
        "What waits to be written on one stream, to either side",
        owner: "supervisor", Size, Message,
        range: (16 * KIB, 32 * KIB, MIB), Policy,
        on_exceeded: "Back-pressure, within `egress.stall`. 1xx responses that together pass it are left out",
        test: "an_upstream_runs_one_window_ahead_of_a_non_reading_client",
    }
    QUEUED_FRAMES = "http2.queued_frames" {
        "The frames in that buffer, each of which costs more than its bytes",
        owner: "supervisor", Count, Message,
        range: (32, 32, 32), Platform,
        on_exceeded: "Back-pressure, within `egress.stall`",
        test: "frames_queued_for_a_non_reading_client_are_bounded",
    }
    HEADER_LIST = "http2.header_list_bytes" {
        "A request's fields once unpacked, with 32 bytes more for each. A response's are under `http.response_head_bytes`",
        owner: "supervisor", Size, Message,
        range: (KIB, 16 * KIB, 16 * KIB), Policy,
        on_exceeded: "431. Far past it, the stream or the connection is reset, and no hit is counted",
        test: "a_header_list_is_bounded",
    }
    RESETS = "http2.resets" {
        "Streams that a peer resets before they are even taken up, and streams that it forces weir to reset",
        owner: "supervisor", Count, Connection,
        range: (1, 200, 1024), Policy,
        on_exceeded: "GOAWAY with ENHANCE_YOUR_CALM",
        test: "a_flood_of_resets_ends_the_connection",
    }
}
