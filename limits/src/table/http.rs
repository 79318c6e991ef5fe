//! Limits on HTTP/1 heads, chunks and trailers, and the timeouts of an HTTP exchange.

use super::row::rows;
use crate::unit::{HOUR, KIB, MINUTE, SECOND};

rows! {
    after super::egress::END;

    CONNECT_HEAD_BYTES = "http.connect_head_bytes" {
        "The head of a CONNECT request",
        owner: "l7", Size, Message,
        range: (KIB, 8 * KIB, 8 * KIB), Policy,
        on_exceeded: "431, and the connection is closed",
        test: "heads_are_bounded",
    }
    REQUEST_HEAD_BYTES = "http.request_head_bytes" {
        "The head of any request other than CONNECT",
        owner: "l7", Size, Message,
        range: (KIB, 16 * KIB, 16 * KIB), Policy,
        on_exceeded: "431, and the connection is closed",
        test: "heads_are_bounded",
    }
    RESPONSE_HEAD_BYTES = "http.response_head_bytes" {
        "The head of a response",
        owner: "l7", Size, Message,
        range: (KIB, 32 * KIB, 32 * KIB), Policy,
        on_exceeded: "502",
        test: "heads_are_bounded",
    }
    HEAD_FIELDS = "http.head_fields" {
        "Header fields in one head",
        owner: "l7", Count, Message,
        range: (16, 256, 256), Policy,
        on_exceeded: "431 for a request, 502 for a response",
        test: "fields_are_counted",
    }
    INTERIM_RESPONSES = "http.interim_responses" {
        "1xx responses before the final one",
        owner: "supervisor", Count, Message,
        range: (1, 16, 16), Policy,
        on_exceeded: "502",
        test: "interim_responses_are_counted",
    }
    CHUNK_LINE_BYTES = "http.chunk_line_bytes" {
        "One chunk-size line, extensions included",
        owner: "l7", Size, Message,
        range: (32, 16 * KIB, 16 * KIB), Policy,
        on_exceeded: "The relay ends. The client gets 400 if no response has begun",
        test: "a_chunk_size_line_is_bounded",
    }
    TRAILER_BYTES = "http.trailer_bytes" {
        "The trailer block of a chunked body",
        owner: "l7", Size, Message,
        range: (2, 16 * KIB, 16 * KIB), Policy,
        on_exceeded: "The relay ends. The client gets 400 if no response has begun",
        test: "trailers_are_bounded",
    }
    TRAILER_FIELDS = "http.trailer_fields" {
        "Fields in a trailer block",
        owner: "l7", Count, Message,
        range: (0, 128, 128), Policy,
        on_exceeded: "The relay ends. The client gets 400 if no response has begun",
        test: "trailers_are_bounded",
    }
    HEAD_IDLE = "http.head_idle" {
        "The idle time within a head, a chunk-size line, trailers or an HTTP/2 control \
         frame, from a client or an upstream",
        owner: "supervisor", Time, Message,
        range: (100, 30 * SECOND, MINUTE), Policy,
        on_exceeded: "408 for a request, 504 for a response that has not begun. An \
             HTTP/2 connection is closed",
        test: "a_stalled_head_times_out",
    }
    HEAD_TOTAL = "http.head_total" {
        "The total time to read a head, a chunk-size line, trailers or an HTTP/2 \
         control frame, from its first byte",
        owner: "supervisor", Time, Message,
        range: (100, MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "408 for a request, 504 for a response that has not begun. An \
             HTTP/2 connection is closed",
        test: "a_slow_head_times_out",
    }
    KEEP_ALIVE = "http.keep_alive" {
        "The idle time between requests on a client's connection",
        owner: "supervisor", Time, Connection,
        range: (SECOND, 10 * MINUTE, HOUR), Policy,
        on_exceeded: "The connection is closed",
        test: "an_idle_keep_alive_is_closed",
    }
    RESPONSE_WAIT = "http.response_wait" {
        "The wait for a response to begin, once the request has been sent",
        owner: "supervisor", Time, Message,
        range: (SECOND, 30 * MINUTE, 24 * HOUR), Policy,
        on_exceeded: "504",
        test: "an_upstream_may_take_until_the_response_timeout",
    }
    SILENT_CLIENT = "egress.silent_client" {
        "The wait for a client's first bytes on a connection that must carry HTTP, on \
         a port other than 80 and 443",
        owner: "supervisor", Time, Connection,
        range: (100, SECOND, MINUTE), Operator,
        on_exceeded: "The upstream is dialled. If it speaks first, the connection is \
             rejected because it is not HTTP",
        test: "a_server_first_protocol_is_rejected_where_rules_apply",
    }
    OVERFLOW_CONNECTIONS = "egress.overflow_connections" {
        "Captured connections beyond `egress.connections` that are served for up to \
         `egress.refusal`, so that their clients can read the 503",
        owner: "supervisor", Budget, Sandbox,
        range: (4, 4, 4), Platform,
        on_exceeded: "The connection is reset",
        test: "a_captured_connection_over_the_limit_gets_an_error_or_a_reset",
    }
    HALF_CLOSED = "http.half_closed_wait" {
        "How long nothing is sent to a client that has half-closed. Most such clients \
         have disconnected, and their upstream should stop working",
        owner: "supervisor", Time, Message,
        range: (100, 2 * SECOND, HOUR), Policy,
        on_exceeded: "Before the response, the client is probed with one byte of the \
             status line, and the upstream is closed if the client has gone. \
             Afterwards, the response is aborted",
        test: "a_silent_response_to_a_half_closed_client_times_out",
    }
    EOF_IDLE = "http.eof_idle" {
        "The idle time in a close-delimited response, unless it is SSE or NDJSON",
        owner: "supervisor", Time, Message,
        range: (100, 5 * SECOND, 5 * SECOND), Policy,
        on_exceeded: "The client's connection is aborted, so that the body does not \
             look complete",
        test: "a_close_delimited_body_may_pause_for_five_seconds",
    }
}
