//! The VM and its channel.

use super::{HOUR, KIB, MIB, MINUTE};

rows! {
    after super::backend::END;

    ANSWER = "vm.answer_timeout" {
        "The wait for a guest to boot, for each answer from it or from QEMU, and for each 16 KiB of a copy",
        owner: "sandbox", Time, Sandbox,
        range: (10, 2 * MINUTE, HOUR), Operator,
        on_exceeded: "The start, suspend or copy fails",
        test: "a_silent_or_trickling_peer_times_out",
    }
    STREAMS = "vm.streams" {
        "The streams that each end has open on the channel. A guest's connection or DNS query is one",
        owner: "sandbox", Count, Sandbox,
        range: (1024, 1024, 1024), Platform,
        on_exceeded: "The next waits for a place. A guest that opens one regardless loses its channel",
        test: "a_stream_over_the_limit_waits_and_a_forced_one_is_rejected",
    }
    WINDOW = "vm.stream_window" {
        "Unread bytes of one stream. They come on top of the supervisor's memory ceiling",
        owner: "sandbox", Size, Connection,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "That stream's writer waits. A guest that sends more loses its channel",
        test: "a_stalled_stream_fills_its_window_and_blocks_no_other_stream",
    }
    FRAME_BYTES = "vm.frame_bytes" {
        "One frame on the channel",
        owner: "sandbox", Size, Message,
        range: (16 * KIB, 16 * KIB, 16 * KIB), Platform,
        on_exceeded: "The guest loses its channel",
        test: "a_frame_over_the_limit_is_rejected_by_its_header",
    }
    QUEUE_BYTES = "vm.queue_bytes" {
        "Frames that the other end of the channel has yet to read",
        owner: "sandbox", Size, Sandbox,
        range: (512 * KIB, 512 * KIB, 512 * KIB), Platform,
        on_exceeded: "Writers wait from a quarter of it. A guest that asks for answers beyond it loses its channel",
        test: "a_peer_that_never_reads_cannot_grow_the_queue",
    }
    MESSAGE_BYTES = "vm.message_bytes" {
        "One message to or from a guest's init, such as the extra roots that it is to trust, or one from QEMU",
        owner: "sandbox", Size, Message,
        range: (MIB, MIB, MIB), Platform,
        on_exceeded: "The start, suspend or copy fails",
        test: "a_message_over_the_limit_is_rejected_unread",
    }
    CONSOLE_BYTES = "vm.console_bytes" {
        "What QEMU and the guest's kernel last printed, kept to explain a failure",
        owner: "sandbox", Size, Sandbox,
        range: (2 * KIB, 2 * KIB, 2 * KIB), Platform,
        on_exceeded: "The oldest is dropped",
        test: "only_the_tail_of_the_console_is_kept_and_it_is_sanitized",
    }
    TREE_ENTRIES = "vm.tree_entries" {
        "The files, links and directories of one tree that `weir run` copies, each way. Its list of them comes on top \
         of the supervisor's memory ceiling",
        owner: "sandbox", Count, Sandbox,
        range: (1, 250_000, 4_000_000), Policy,
        on_exceeded: "The copy stops before any file has changed, and weir exits with 125. `weir recover` allows the ceiling",
        test: "a_tree_is_limited_in_entries_and_bytes",
    }
    LISTED_CONFLICTS = "vm.listed_conflicts" {
        "The changes that `weir run` names as not applied",
        owner: "sandbox", Count, Sandbox,
        range: (1, 20, 10_000), Operator,
        on_exceeded: "The rest are counted. Every such file is still saved",
        test: "a_newer_edit_on_the_host_wins_and_the_other_is_saved",
    }
}
