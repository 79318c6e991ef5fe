//! Limits on the supervisor's own resources: relay buffers, caller lookups, the audit queue, worker
//! threads and the admin listener.

use super::row::rows;
use crate::unit::{KIB, MIB, MINUTE, SECOND};

rows! {
    after super::http::END;

    STREAMS = "memory.streams" {
        "Relay buffers, which are borrowed before a read and returned when the source \
         has no more data, and heads of more than 4 KiB",
        owner: "limits", Pool, Sandbox,
        range: (MIB, 40 * MIB, 4096 * MIB), Policy,
        on_exceeded: "Above three quarters, bodies use the connection's own 4 KiB \
             buffer. When the pool is full, a larger head gets 503, or its connection \
             is aborted if the reader is not ready for a response",
        test: "an_empty_pool_slows_a_stream_and_sheds_a_large_head",
    }
    RELAY_BUFFER = "memory.relay_buffer_bytes" {
        "One relay buffer, through which a body or chunk of any size passes. It \
         replaces OpenShell's 8 KiB chunk buffer, and is borrowed only while bytes \
         move",
        owner: "limits", Size, Connection,
        range: (40 * KIB, 64 * KIB, 256 * KIB), Operator,
        on_exceeded: "Back-pressure: the source is not read until the buffer has been \
             written",
        test: "a_slow_reader_applies_backpressure_to_the_upstream",
    }
    RELEASE = "memory.release" {
        "How long freed memory may stay resident",
        owner: "daemon", Time, Process,
        range: (10, 250, MINUTE), Operator,
        on_exceeded: "The freed pages are returned to the system",
        test: "test_the_small_ceiling_holds",
    }

    IDENTIFY = "identity.lookup" {
        "The time to find and hash the program behind a connection, including the wait \
         in the queue",
        owner: "supervisor", Time, Connection,
        range: (100, 20 * SECOND, MINUTE), Operator,
        on_exceeded: "The caller is unknown, and only the binary pattern `/**` matches \
             it",
        test: "a_lookup_that_gets_no_permit_leaves_the_caller_unknown",
    }
    IDENTIFIERS = "identity.concurrent_lookups" {
        "Quick searches of /proc for a caller that are queued or running",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 4, 64), Operator,
        on_exceeded: "The connection is queued for up to `identity.lookup`",
        test: "a_lookup_that_gets_no_permit_leaves_the_caller_unknown",
    }
    IDENTITY_WAITERS = "identity.lookup_waiters" {
        "Connections that are queued for `identity.concurrent_lookups`",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 2048, 65_536), Operator,
        on_exceeded: "The caller is unknown",
        test: "a_lookup_that_gets_no_permit_leaves_the_caller_unknown",
    }
    QUICK_DESCRIPTORS = "identity.quick_descriptors" {
        "File descriptors that a quick search for a caller reads, starting with the \
         processes that have fewest",
        owner: "supervisor", Count, Connection,
        range: (0, 512, 1 << 30), Operator,
        on_exceeded: "A caller that is not found waits for a full search, on another \
             thread",
        test: "a_quick_search_skips_a_process_with_many_descriptors",
    }
    HASHING = "identity.hashing" {
        "Programs that are being hashed, each of which is kept open",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 32, 32), Operator,
        on_exceeded: "A caller that is, or descends from, a further new program is \
             unknown",
        test: "the_number_of_concurrent_hashes_is_bounded",
    }
    ANCESTORS = "identity.ancestors" {
        "Ancestors of a caller that binary rules are matched against",
        owner: "supervisor", Count, Connection,
        range: (0, 64, 64), Policy,
        on_exceeded: "More distant ancestors grant no rights",
        test: "the_number_of_ancestors_is_bounded",
    }
    HASHES = "identity.programs" {
        "Programs whose hash is cached",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 1024, 16_384), Operator,
        on_exceeded: "The least recently seen program is evicted, and is trusted again \
             on its next use",
        test: "the_least_recently_used_program_is_evicted",
    }

    AUDIT_QUEUE = "audit.queue_bytes" {
        "Audit records that wait to be written",
        owner: "audit", Pool, Sandbox,
        range: (16 * KIB, 4 * MIB, 64 * MIB), Operator,
        on_exceeded: "New records are dropped and counted, and the log says how many. \
             The last quarter of the queue is reserved for records of changes",
        test: "a_full_queue_drops_and_counts",
    }
    AUDIT_IN_PROGRESS = "audit.in_progress" {
        "How long a request that may change something can run without an audit record",
        owner: "supervisor", Time, Connection,
        range: (1, 250, MINUTE), Operator,
        on_exceeded: "The request is recorded as In Progress, and again when it ends",
        test: "a_slow_change_is_recorded_before_it_ends",
    }
    AUDIT_FOLD_WINDOW = "audit.fold_window" {
        "How long the repeats of a denial are counted before they are written",
        owner: "audit", Time, Sandbox,
        range: (10, 5 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "One record gives the number of repeats",
        test: "a_count_is_written_without_waiting_for_the_exit",
    }
    AUDIT_FOLDS = "audit.folded_denials" {
        "Distinct denials whose repeats are being counted",
        owner: "audit", Count, Sandbox,
        range: (0, 256, 4096), Operator,
        on_exceeded: "Each repeat of a further denial gets its own record",
        test: "the_number_of_folded_denials_is_bounded",
    }
    AUDIT_LOCK = "audit.lock_wait" {
        "The wait for another process that has locked the audit log",
        owner: "audit", Time, Sandbox,
        range: (1, 100, 10 * SECOND), Operator,
        on_exceeded: "Records are appended without the lock, and the file is rotated \
             at twice `audit.file_bytes`",
        test: "a_lock_that_is_never_released_loses_nothing",
    }
    AUDIT_PIPE_READER = "audit.pipe_reader" {
        "The wait at start-up for a reader, if the audit log is a named pipe",
        owner: "audit", Time, Sandbox,
        range: (1, 5 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "weir does not start",
        test: "a_pipe_without_a_reader_is_rejected",
    }
    AUDIT_FLUSH = "audit.final_flush" {
        "The time to write the last audit records at exit",
        owner: "audit", Time, Sandbox,
        range: (10, 2 * SECOND, MINUTE), Operator,
        on_exceeded: "weir exits, and says that records were lost",
        test: "a_stalled_sink_does_not_block_the_exit",
    }
    SETTLE = "audit.settle" {
        "The wait at exit for decisions on connections that the command had just \
         opened",
        owner: "supervisor", Time, Sandbox,
        range: (1, 250, 10 * SECOND), Operator,
        on_exceeded: "Those connections are missing from the summary and the log",
        test: "the_exit_waits_briefly_for_open_connections",
    }
    DRAIN = "egress.drain" {
        "How long `weir proxy` waits after SIGTERM for open requests, tunnels and \
         WebSockets",
        owner: "supervisor", Time, Sandbox,
        range: (0, 8 * SECOND, 3600 * SECOND), Operator,
        on_exceeded: "The remaining connections are closed and recorded, and weir \
             exits",
        test: "a_drain_closes_idle_connections_and_waits_for_busy_ones",
    }
    DENIALS = "audit.summary_entries" {
        "Distinct denials kept for the summary at exit",
        owner: "audit", Budget, Sandbox,
        range: (1, 64, 1024), Operator,
        on_exceeded: "Further denials are only counted",
        test: "the_summary_is_bounded_and_counts_the_rest",
    }

    WORKER_THREADS = "workers.threads" {
        "Worker threads for computation. File I/O and caller lookups each have as many \
         again. One destination uses one thread at a time",
        owner: "limits", Count, Sandbox,
        range: (2, 2, 2), Platform,
        on_exceeded: "Jobs are queued, and destinations are served in turn",
        test: "a_stalled_key_leaves_a_thread_for_the_others",
    }
    COMPUTE_JOBS = "workers.compute_jobs" {
        "Jobs that are queued for a compute thread. One destination may use half of \
         the queue",
        owner: "limits", Budget, Sandbox,
        range: (2, 4096, 65536), Operator,
        on_exceeded: "The job is rejected, and its request gets 503",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    FILE_JOBS = "workers.file_jobs" {
        "Jobs that are queued for a file I/O thread. One file may use half of the \
         queue",
        owner: "limits", Budget, Sandbox,
        range: (2, 1024, 65536), Operator,
        on_exceeded: "The job is rejected, as if the file could not be used",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    LOOKUP_JOBS = "workers.lookup_jobs" {
        "Jobs that are queued for a caller lookup thread. Quick and full searches may \
         each use half of the queue",
        owner: "limits", Budget, Sandbox,
        range: (2, 4096, 65536), Operator,
        on_exceeded: "The caller is unknown",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    INLINE_BYTES = "workers.inline_bytes" {
        "A body or message that is parsed, inflated or searched on the reactor thread",
        owner: "limits", Size, Message,
        range: (8 * KIB, 8 * KIB, 8 * KIB), Platform,
        on_exceeded: "The work moves to a worker thread",
        test: "only_small_work_runs_at_once",
    }
    JOB_TIME = "workers.job" {
        "The time for one job on a worker thread, from joining the queue to its result",
        owner: "limits", Time, Message,
        range: (SECOND, 2 * MINUTE, 10 * MINUTE), Operator,
        on_exceeded: "The wait for the job fails, and a job that has not begun never \
             runs",
        test: "the_queue_of_jobs_is_bounded_in_length_and_time",
    }
    PIPE_READ = "files.pipe_read" {
        "The time to read a file that is a pipe, such as the shell's `<(command)`",
        owner: "files", Time, File,
        range: (MINUTE, MINUTE, MINUTE), Platform,
        on_exceeded: "The file is rejected. A pipe without a writer is rejected at \
             once",
        test: "a_pipe_is_read_until_eof_or_timeout",
    }
    CONFIG_BYTES = "config.file_bytes" {
        "The operator file",
        owner: "daemon", Size, File,
        range: (MIB, MIB, MIB), Platform,
        on_exceeded: "The file is rejected",
        test: "an_operator_file_is_bounded",
    }

    ADMIN_CONNECTIONS = "admin.connections" {
        "Connections to the admin listener",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 8, 64), Operator,
        on_exceeded: "The connection is closed",
        test: "admin_connections_are_bounded_in_number_and_time",
    }
    ADMIN_EXCHANGE = "admin.exchange" {
        "The time for one request to the admin listener and its response",
        owner: "supervisor", Time, Connection,
        range: (100, 5 * SECOND, MINUTE), Operator,
        on_exceeded: "The connection is closed",
        test: "admin_connections_are_bounded_in_number_and_time",
    }
}
