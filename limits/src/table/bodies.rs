//! Limits on buffered bodies and messages: their memory pools, wait queues and timeouts.

use super::row::rows;
use crate::unit::{MIB, MINUTE, SECOND};

rows! {
    after super::sandbox::END;

    BODIES = "memory.bodies" {
        "All buffered bodies and messages, from before each is read until it has been \
         sent",
        owner: "limits", Pool, Sandbox,
        range: (8 * MIB, 256 * MIB, 4096 * MIB), Policy,
        on_exceeded: "The body or message waits unread for up to `memory.body_wait`",
        test: "no_kind_of_body_takes_more_than_half",
    }
    INSPECTED = "memory.inspected_bodies" {
        "The part of `memory.bodies` for MCP, JSON-RPC, GraphQL and the refs of a push",
        owner: "limits", Share, Sandbox,
        range: (4 * MIB, 128 * MIB, 2048 * MIB), Policy,
        on_exceeded: "The request waits unread for up to `memory.body_wait`",
        test: "no_kind_of_body_takes_more_than_half",
    }
    WEBSOCKET_TEXT = "memory.websocket_text" {
        "The part of `memory.bodies` for WebSocket text messages",
        owner: "limits", Share, Sandbox,
        range: (4 * MIB, 128 * MIB, 2048 * MIB), Policy,
        on_exceeded: "The message waits unread for up to `memory.body_wait`",
        test: "no_kind_of_body_takes_more_than_half",
    }
    SCRATCH = "memory.scratch" {
        "Copies, replacements, parser state and decompression state for buffered \
         bodies",
        owner: "limits", Pool, Sandbox,
        range: (4 * MIB, 32 * MIB, 4096 * MIB), Policy,
        on_exceeded: "The work waits for up to `memory.body_wait`. Work that could \
             never fit is rejected with 503 or close 1013",
        test: "scratch_memory_is_bounded",
    }
    BODY_WAITERS = "memory.body_waiters" {
        "Bodies and messages that are queued for `memory.bodies`, for one of its \
         shares or for `memory.scratch`. Each has its own queue",
        owner: "limits", Budget, Sandbox,
        range: (0, 256, 4096), Policy,
        on_exceeded: "503 or close 1013, before the body is read",
        test: "the_queue_for_memory_is_bounded_in_length_and_time",
    }
    BODY_WAIT = "memory.body_wait" {
        "The wait in the queue for `memory.bodies`, for one of its shares or for \
         `memory.scratch`",
        owner: "limits", Time, Message,
        range: (10, 30 * SECOND, 2 * MINUTE), Policy,
        on_exceeded: "503 or close 1013, before the body is read",
        test: "the_queue_for_memory_is_bounded_in_length_and_time",
    }
    BODY_IDLE = "http.body_idle" {
        "The idle time while a body is being buffered",
        owner: "supervisor", Time, Message,
        range: (100, 30 * SECOND, MINUTE), Policy,
        on_exceeded: "408 for a request, 504 for a response",
        test: "a_buffered_body_has_idle_and_total_timeouts",
    }
    BODY_TOTAL = "http.body_total" {
        "The total time to buffer a body, from its admission",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "408 for a request, 504 for a response",
        test: "a_buffered_body_has_idle_and_total_timeouts",
    }
    BODY_FORWARD = "http.body_forward" {
        "The time to send a buffered body",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "The relay ends and the memory is released. The client gets 504 \
             if no response has begun",
        test: "forwarding_a_buffered_body_to_a_non_reading_upstream_times_out",
    }
}
