//! Limits on WebSocket sessions whose frames weir parses.

use super::row::rows;
use crate::unit::{KIB, MIB, MINUTE, SECOND};

rows! {
    after super::rpc::END;

    TEXT_BYTES = "websocket.text_message_bytes" {
        "A client's text message, both as it is sent and once it is inflated",
        owner: "l7", Size, Message,
        range: (KIB, 4 * MIB, 4 * MIB), Policy,
        on_exceeded: "Close 1009, at the frame header or inflated byte that exceeds \
             the limit",
        test: "text_is_bounded_as_sent_and_as_inflated",
    }
    FRAGMENTS = "websocket.fragments" {
        "Frames in one message from a client, including empty frames",
        owner: "l7", Count, Message,
        range: (1, 4096, 4096), Policy,
        on_exceeded: "Close 1002",
        test: "fragments_are_counted_for_each_message",
    }
    BINARY_FRAME_BYTES = "websocket.binary_frame_bytes" {
        "One binary frame from a client, which is relayed as it arrives",
        owner: "l7", Size, Message,
        range: (KIB, 16 * MIB, 16 * MIB), Policy,
        on_exceeded: "Close 1002, at the frame's header",
        test: "a_binary_frame_streams_up_to_its_bound",
    }
    ASSEMBLIES = "websocket.assemblies" {
        "Text messages that are being read, evaluated or forwarded",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 32, 32), Policy,
        on_exceeded: "The message waits unread for up to `websocket.assembly_wait`",
        test: "assemblies_admit_32_queue_64_and_shed_the_next",
    }
    ASSEMBLY_WAITERS = "websocket.assembly_waiters" {
        "Text messages that are queued for `websocket.assemblies`",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 64, 64), Policy,
        on_exceeded: "Close 1013, before the payload is read or memory is reserved for \
             it",
        test: "assemblies_admit_32_queue_64_and_shed_the_next",
    }
    ASSEMBLY_WAIT = "websocket.assembly_wait" {
        "A text message's wait for `websocket.assemblies`",
        owner: "supervisor", Time, Message,
        range: (10, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "Close 1013",
        test: "the_wait_for_an_assembly_times_out",
    }
    ASSEMBLY_IDLE = "websocket.assembly_idle" {
        "The idle time within a text message",
        owner: "supervisor", Time, Message,
        range: (100, 30 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "Close 1002",
        test: "the_idle_timeout_applies_within_a_message_and_not_between_messages",
    }
    ASSEMBLY_TOTAL = "websocket.assembly_total" {
        "The total time to read a text message from its admission, including control \
         frames between its fragments",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "Close 1002",
        test: "neither_fragments_nor_pings_extend_the_total_timeout",
    }
    FORWARD = "websocket.forward" {
        "The time to send a text message upstream: header, payload and flush",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "Both connections are aborted without a close frame, and the \
             assembly permit is released",
        test: "forwarding_a_message_to_a_non_reading_upstream_times_out",
    }
}
