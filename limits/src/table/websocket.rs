//! WebSocket sessions whose frames are parsed.

use super::{KIB, MIB, MINUTE, SECOND};

rows! {
    after super::rpc::END;

    TEXT_BYTES = "websocket.text_message_bytes" {
        "A client's text message, both as it is sent and once it is inflated",
        owner: "l7", Size, Message,
        range: (KIB, 4 * MIB, 4 * MIB), Policy,
        on_exceeded: "Close 1009, at the frame header or the inflated byte that passes it",
        test: "text_is_bounded_as_sent_and_as_inflated",
    }
    FRAGMENTS = "websocket.fragments" {
        "Frames in one message of a client's, empty ones included",
        owner: "l7", Count, Message,
        range: (1, 4096, 4096), Policy,
        on_exceeded: "Close 1002",
        test: "fragments_are_counted_for_each_message",
    }
    BINARY_FRAME_BYTES = "websocket.binary_frame_bytes" {
        "One binary frame of a client's, which is relayed as it arrives",
        owner: "l7", Size, Message,
        range: (KIB, 16 * MIB, 16 * MIB), Policy,
        on_exceeded: "Close 1002, at the frame's header",
        test: "a_binary_frame_streams_up_to_its_bound",
    }
    ASSEMBLIES = "websocket.assemblies" {
        "Text messages that are being read, judged or forwarded",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 32, 32), Policy,
        on_exceeded: "The message waits, unread, within `websocket.assembly_wait`",
        test: "assemblies_admit_32_queue_64_and_shed_the_next",
    }
    ASSEMBLY_WAITERS = "websocket.assembly_waiters" {
        "Text messages in line for an assembly",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 64, 64), Policy,
        on_exceeded: "Close 1013, before the payload is read or has memory",
        test: "assemblies_admit_32_queue_64_and_shed_the_next",
    }
    ASSEMBLY_WAIT = "websocket.assembly_wait" {
        "The wait in that line",
        owner: "supervisor", Time, Message,
        range: (10, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "Close 1013",
        test: "the_wait_for_an_assembly_times_out",
    }
    ASSEMBLY_IDLE = "websocket.assembly_idle" {
        "Silence in the middle of a text message",
        owner: "supervisor", Time, Message,
        range: (100, 30 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "Close 1002",
        test: "the_idle_timeout_applies_within_a_message_and_not_between_messages",
    }
    ASSEMBLY_TOTAL = "websocket.assembly_total" {
        "Reading a text message, from its admission, with the control frames between its fragments",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "Close 1002",
        test: "neither_fragments_nor_pings_extend_the_total_timeout",
    }
    FORWARD = "websocket.forward" {
        "Sending a text message upstream: header, payload and flush",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "Both sides are cut off, with no close frame, and the assembly is returned",
        test: "forwarding_a_message_to_a_non_reading_upstream_times_out",
    }
}
