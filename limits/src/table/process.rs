//! What the supervisor keeps for itself: memory pools, caller identity, the audit log and the admin listener.

use super::{KIB, MIB, MINUTE, SECOND};

rows! {
    after super::http::END;

    STREAMS = "memory.streams" {
        "Relay buffers, borrowed before a read and returned when the source is dry, and heads of more than 4 KiB",
        owner: "limits", Pool, Sandbox,
        range: (MIB, 40 * MIB, 4096 * MIB), Policy,
        terminal: "Past three quarters, bodies go on through the connection's own 4 KiB. When it is full, a larger head gets 503, or is cut off if its reader is not ready for it",
        test: "an_empty_pool_slows_a_stream_and_sheds_a_large_head",
    }
    RELAY_BUFFER = "memory.relay_buffer_bytes" {
        "One relay buffer. A body or chunk of any size passes through it. It takes the place of OpenShell's 8 KiB chunk buffer, and is borrowed only while bytes move",
        owner: "limits", Size, Connection,
        range: (40 * KIB, 64 * KIB, 256 * KIB), Operator,
        terminal: "Back-pressure: the source is not read until the buffer has been written",
        test: "a_slow_reader_holds_back_the_origin",
    }
    RELEASE = "memory.release" {
        "How long freed memory may stay resident",
        owner: "sandbox", Time, Process,
        range: (10, 250, MINUTE), Operator,
        terminal: "Its pages go back to the system",
        test: "test_the_small_ceiling_holds",
    }

    IDENTIFY = "identity.lookup" {
        "Finding and hashing the program behind a connection, its wait for a turn included",
        owner: "supervisor", Time, Connection,
        range: (100, 20 * SECOND, MINUTE), Operator,
        terminal: "The caller is unknown, which only the binary pattern `/**` admits",
        test: "a_lookup_that_gets_no_turn_leaves_the_caller_unknown",
    }
    IDENTIFIERS = "identity.concurrent_lookups" {
        "Callers that are queued for a quick search of /proc, or in one",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 4, 64), Operator,
        terminal: "The connection waits its turn, within `identity.lookup`",
        test: "a_lookup_that_gets_no_turn_leaves_the_caller_unknown",
    }
    IDENTITY_WAITERS = "identity.lookup_waiters" {
        "Connections that wait for a turn to be identified",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 2048, 65_536), Operator,
        terminal: "The caller is unknown",
        test: "a_lookup_that_gets_no_turn_leaves_the_caller_unknown",
    }
    QUICK_DESCRIPTORS = "identity.quick_descriptors" {
        "Descriptors that a quick search for a caller reads, from the processes that have fewest",
        owner: "supervisor", Count, Connection,
        range: (0, 512, 1 << 30), Operator,
        terminal: "A caller that is not among them waits for a full search, on another thread",
        test: "a_quick_search_passes_over_a_crowded_process",
    }
    HASHING = "identity.hashing" {
        "Programs that are being hashed, each of which is held open",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 32, 32), Operator,
        terminal: "A caller that is, or descends from, one more new program is unknown",
        test: "only_so_many_programs_are_hashed_at_once",
    }
    ANCESTORS = "identity.ancestors" {
        "Ancestors of a caller that binary rules see",
        owner: "supervisor", Count, Connection,
        range: (0, 64, 64), Policy,
        terminal: "More distant ones lend no rights",
        test: "only_so_many_ancestors_are_seen",
    }
    HASHES = "identity.programs" {
        "Programs whose hash is remembered",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 1024, 16_384), Operator,
        terminal: "The least recently seen is forgotten, and trusted afresh on its next use",
        test: "the_least_recent_program_is_forgotten",
    }

    AUDIT_QUEUE = "audit.queue_bytes" {
        "Audit records that wait to be written",
        owner: "audit", Pool, Sandbox,
        range: (16 * KIB, 4 * MIB, 64 * MIB), Operator,
        terminal: "New records are dropped and counted, and the log says how many. The last quarter is only for the records of changes",
        test: "a_full_queue_drops_and_counts",
    }
    AUDIT_IN_PROGRESS = "audit.in_progress" {
        "How long a request that may change something can be under way without a record",
        owner: "supervisor", Time, Connection,
        range: (1, 250, MINUTE), Operator,
        terminal: "It is recorded as In Progress, and again when it ends",
        test: "a_slow_change_is_recorded_before_it_ends",
    }
    AUDIT_FOLD_WINDOW = "audit.fold_window" {
        "How long the repeats of a denial are counted before they are written",
        owner: "audit", Time, Sandbox,
        range: (10, 5 * SECOND, 10 * MINUTE), Operator,
        terminal: "One record gives their count",
        test: "a_count_is_written_without_waiting_for_the_exit",
    }
    AUDIT_FOLDS = "audit.folded_denials" {
        "Distinct denials whose repeats are being counted",
        owner: "audit", Count, Sandbox,
        range: (0, 256, 4096), Operator,
        terminal: "Each repeat of a further one has its own record",
        test: "only_so_many_distinct_denials_are_folded",
    }
    AUDIT_LOCK = "audit.lock_wait" {
        "The wait for another process that has locked the audit log",
        owner: "audit", Time, Sandbox,
        range: (1, 100, 10 * SECOND), Operator,
        terminal: "Records are appended without the lock, and the file is rotated at twice `audit.file_bytes`",
        test: "a_lock_that_is_never_released_loses_nothing",
    }
    AUDIT_PIPE_READER = "audit.pipe_reader" {
        "At start, the wait for a reader if the audit log is a named pipe",
        owner: "audit", Time, Sandbox,
        range: (1, 5 * SECOND, 10 * MINUTE), Operator,
        terminal: "weir does not start",
        test: "a_pipe_that_nothing_reads_is_refused",
    }
    AUDIT_FLUSH = "audit.final_flush" {
        "Writing the last records at exit",
        owner: "audit", Time, Sandbox,
        range: (10, 2 * SECOND, MINUTE), Operator,
        terminal: "weir exits, and says that records were lost",
        test: "a_stuck_sink_does_not_hold_up_the_exit",
    }
    SETTLE = "audit.settle" {
        "At exit, the wait for decisions on connections that the command had just made",
        owner: "supervisor", Time, Sandbox,
        range: (1, 250, 10 * SECOND), Operator,
        terminal: "They are missing from the summary and the log",
        test: "the_exit_waits_briefly_for_open_connections",
    }
    DRAIN = "egress.drain" {
        "After SIGTERM, the wait of `weir proxy` for open requests, tunnels and WebSockets",
        owner: "supervisor", Time, Sandbox,
        range: (0, 8 * SECOND, 3600 * SECOND), Operator,
        terminal: "They are closed and recorded, and it exits",
        test: "a_drain_ends_idle_connections_and_waits_a_while_for_busy_ones",
    }
    DENIALS = "audit.summary_entries" {
        "Distinct denials kept for the summary at exit",
        owner: "audit", Budget, Sandbox,
        range: (1, 64, 1024), Operator,
        terminal: "Further ones are only counted",
        test: "the_summary_keeps_so_many_and_counts_the_rest",
    }

    WORKER_THREADS = "workers.threads" {
        "Threads that compute off the reactor, and as many again for file I/O and for finding callers. One destination uses one at a time",
        owner: "limits", Count, Sandbox,
        range: (2, 2, 2), Platform,
        terminal: "Jobs wait, and destinations take turns",
        test: "a_stalled_key_leaves_a_thread_for_the_others",
    }
    COMPUTE_JOBS = "workers.compute_jobs" {
        "Jobs that wait for a computing thread. One destination may have half",
        owner: "limits", Budget, Sandbox,
        range: (2, 4096, 65536), Operator,
        terminal: "The job is refused, and its request gets 503",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    FILE_JOBS = "workers.file_jobs" {
        "Jobs that wait for a thread that does file I/O. One file may have half",
        owner: "limits", Budget, Sandbox,
        range: (2, 1024, 65536), Operator,
        terminal: "The job is refused, as if the file could not be used",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    LOOKUP_JOBS = "workers.lookup_jobs" {
        "Jobs that wait for a thread that finds callers. Quick searches and full ones may have half each",
        owner: "limits", Budget, Sandbox,
        range: (2, 4096, 65536), Operator,
        terminal: "The caller is unknown",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    INLINE_BYTES = "workers.inline_bytes" {
        "A body or message that is parsed, inflated or searched on the reactor",
        owner: "limits", Size, Message,
        range: (8 * KIB, 8 * KIB, 8 * KIB), Platform,
        terminal: "A worker does it",
        test: "only_small_work_runs_at_once",
    }
    JOB_TIME = "workers.job" {
        "One job off the reactor, from joining the queue to its result",
        owner: "limits", Time, Message,
        range: (SECOND, 2 * MINUTE, 10 * MINUTE), Operator,
        terminal: "The caller gives up, and a job that has not begun never runs",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    PIPE_READ = "files.pipe_read" {
        "Reading a file that is a pipe, such as the shell's `<(command)`",
        owner: "files", Time, File,
        range: (MINUTE, MINUTE, MINUTE), Platform,
        terminal: "The file is refused. A pipe without a writer is refused at once",
        test: "a_pipe_is_read_until_it_ends_or_its_time_runs_out",
    }
    CONFIG_BYTES = "config.file_bytes" {
        "The operator file",
        owner: "cli", Size, File,
        range: (MIB, MIB, MIB), Platform,
        terminal: "The file is refused",
        test: "an_operator_file_is_bounded",
    }

    ADMIN_CONNECTIONS = "admin.connections" {
        "Connections to the admin listener",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 8, 64), Operator,
        terminal: "Close",
        test: "admin_connections_are_few_and_short",
    }
    ADMIN_EXCHANGE = "admin.exchange" {
        "One request to the admin listener and its answer",
        owner: "supervisor", Time, Connection,
        range: (100, 5 * SECOND, MINUTE), Operator,
        terminal: "Close",
        test: "admin_connections_are_few_and_short",
    }
}
