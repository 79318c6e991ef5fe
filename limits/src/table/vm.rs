//! Limits on a VM sandbox, on its channel to the host, and on the files that are copied over that
//! channel.

use super::row::rows;
use crate::unit::{HOUR, KIB, MIB, MINUTE};

rows! {
    after super::backend::END;

    ANSWER = "vm.answer_timeout" {
        "The wait for a guest to boot, for each reply from the guest or from QEMU, and \
         for each 16 KiB of a copy",
        owner: "sandbox/vm", Time, Sandbox,
        range: (10, 2 * MINUTE, HOUR), Operator,
        on_exceeded: "The start, suspend or copy fails",
        test: "a_silent_or_trickling_peer_times_out",
    }
    STREAMS = "vm.streams" {
        "Streams that each end has open on a VM's channel. Each connection or DNS \
         query from the guest uses one",
        owner: "sandbox/vm", Count, Sandbox,
        range: (1024, 1024, 1024), Platform,
        on_exceeded: "The next stream waits. If a guest opens one regardless, its \
             channel is closed",
        test: "a_stream_over_the_limit_waits_and_a_forced_one_is_rejected",
    }
    WINDOW = "vm.stream_window" {
        "Unread bytes of one stream on a VM's channel. They are in addition to the \
         supervisor's memory ceiling",
        owner: "sandbox/vm", Size, Connection,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The stream's writer waits. If a guest sends more, its channel is \
             closed",
        test: "a_stalled_stream_fills_its_window_and_blocks_no_other_stream",
    }
    FRAME_BYTES = "vm.frame_bytes" {
        "One frame on a VM's channel",
        owner: "sandbox/vm", Size, Message,
        range: (16 * KIB, 16 * KIB, 16 * KIB), Platform,
        on_exceeded: "The guest's channel is closed",
        test: "a_frame_over_the_limit_is_rejected_by_its_header",
    }
    QUEUE_BYTES = "vm.queue_bytes" {
        "Frames that the other end of a VM's channel has not yet read",
        owner: "sandbox/vm", Size, Sandbox,
        range: (512 * KIB, 512 * KIB, 512 * KIB), Platform,
        on_exceeded: "Writers wait once the queue is a quarter full. If a guest asks \
             for replies beyond the limit, its channel is closed",
        test: "a_peer_that_never_reads_cannot_grow_the_queue",
    }
    MESSAGE_BYTES = "vm.message_bytes" {
        "One message to or from a guest's init, such as the extra roots that it is to \
         trust, or one from QEMU",
        owner: "sandbox/vm", Size, Message,
        range: (MIB, MIB, MIB), Platform,
        on_exceeded: "The start, suspend or copy fails",
        test: "a_message_over_the_limit_is_rejected_unread",
    }
    CONSOLE_BYTES = "vm.console_bytes" {
        "The latest output of QEMU and the guest's kernel, which is kept to explain a \
         failure",
        owner: "sandbox/vm", Size, Sandbox,
        range: (2 * KIB, 2 * KIB, 2 * KIB), Platform,
        on_exceeded: "The oldest output is dropped",
        test: "only_the_tail_of_the_console_is_kept_and_it_is_sanitized",
    }
    TREE_ENTRIES = "vm.tree_entries" {
        "The files, links and directories in one tree that `weir run` copies into or \
         out of a VM. Their list is in addition to the supervisor's memory ceiling",
        owner: "sandbox/vm", Count, Sandbox,
        range: (1, 250_000, 4_000_000), Policy,
        on_exceeded: "The copy stops before any file has changed, and weir exits with \
             125. `weir recover` allows the ceiling",
        test: "a_tree_is_limited_in_entries_and_bytes",
    }
    LISTED_CONFLICTS = "vm.listed_conflicts" {
        "The changes from a VM that `weir run` lists as not applied",
        owner: "sandbox/vm", Count, Sandbox,
        range: (1, 20, 10_000), Operator,
        on_exceeded: "The rest are counted. Every such file is still saved",
        test: "a_newer_edit_on_the_host_wins_and_the_other_is_saved",
    }
}
