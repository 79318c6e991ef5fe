//! Limits on long-lived sandboxes, on their operations, and on the resources that a sandbox's
//! programs may use.

use super::row::rows;
use crate::unit::{GIB, HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::credentials::END;

    OUTPUT_BYTES = "backend.output_bytes" {
        "Each of an operation's standard output, standard error, value and traceback",
        owner: "sandbox/api", Size, Message,
        range: (KIB, MIB, 16 * MIB), Policy,
        on_exceeded: "The rest is dropped inside the sandbox, and the result says how \
             much was dropped",
        test: "test_output_is_truncated_at_its_limit",
    }
    FILE_BYTES = "backend.file_bytes" {
        "The data that one operation reads or writes, or the code that it runs. The \
         supervisor does not buffer it",
        owner: "sandbox/api", Size, Message,
        range: (KIB, 64 * MIB, GIB), Policy,
        on_exceeded: "A read is truncated inside the sandbox, and reports the file's \
             size. Any other operation is rejected",
        test: "test_a_file_is_bounded_for_each_operation",
    }
    LISTING_ENTRIES = "backend.listing_entries" {
        "Entries in one directory listing",
        owner: "sandbox/api", Count, Message,
        range: (1, 1000, 100_000), Policy,
        on_exceeded: "The rest are dropped inside the sandbox, and the result says how \
             many were dropped",
        test: "listing_is_sorted_and_truncated_at_the_limit",
    }
    OPERATION_TIMEOUT = "backend.operation_timeout" {
        "The duration of one operation, including its wait for the interpreter. A \
         client may ask for less. It does not apply to `exec`",
        owner: "sandbox/api", Time, Message,
        range: (SECOND / 10, 5 * MINUTE, 24 * HOUR), Policy,
        on_exceeded: "The code is interrupted, and the result says so",
        test: "test_a_timeout_interrupts_and_keeps_the_variables",
    }
    INTERRUPT_GRACE = "backend.interrupt_grace" {
        "The wait for interrupted code to stop",
        owner: "sandbox/api", Time, Message,
        range: (SECOND / 10, 3 * SECOND, MINUTE), Policy,
        on_exceeded: "The code is killed, and the result says so",
        test: "test_code_that_ignores_the_interrupt_is_killed",
    }
    REPLY_WAIT = "backend.reply_wait" {
        "The wait for a sandbox's reply, beyond the operation's timeout and grace \
         period",
        owner: "sandbox/api", Time, Message,
        range: (SECOND, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The call fails",
        test: "a_silent_agent_fails_the_call_at_the_deadline",
    }
    OPERATIONS = "backend.operations" {
        "Concurrent operations and `exec` sessions",
        owner: "sandbox/api", Budget, Sandbox,
        range: (1, 16, 64), Policy,
        on_exceeded: "The call is queued",
        test: "calls_over_the_budget_wait_and_are_then_rejected",
    }
    OPERATION_WAITERS = "backend.operation_waiters" {
        "Calls that wait for `backend.operations`",
        owner: "sandbox/api", Count, Sandbox,
        range: (0, 64, 128), Policy,
        on_exceeded: "The call is rejected",
        test: "calls_over_the_budget_wait_and_are_then_rejected",
    }
    OPERATION_WAIT = "backend.operation_wait" {
        "A call's wait for `backend.operations`",
        owner: "sandbox/api", Time, Message,
        range: (1, MINUTE, 10 * MINUTE), Policy,
        on_exceeded: "The call is rejected",
        test: "calls_over_the_budget_wait_and_are_then_rejected",
    }
    CONTROL_CONNECTIONS = "backend.control_connections" {
        "Connections to the control socket",
        owner: "sandbox/api", Budget, Sandbox,
        range: (256, 256, 256), Platform,
        on_exceeded: "The connection is rejected",
        test: "a_connection_over_the_budget_is_rejected_with_the_limits_id",
    }
    FRAME_BYTES = "backend.frame_bytes" {
        "One command on the control socket, one frame of an `exec` session, or a \
         sandbox's record on disk",
        owner: "sandbox/api", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The connection is closed. A sandbox with a larger record is not \
             created",
        test: "a_frame_over_the_limit_is_rejected_unread",
    }
    ANSWER_WAIT = "backend.answer_wait" {
        "The wait for a running supervisor to answer a new connection",
        owner: "sandbox/api", Time, Connection,
        range: (15 * SECOND, 15 * SECOND, 15 * SECOND), Platform,
        on_exceeded: "The sandbox is reported as unreachable",
        test: "a_silent_supervisor_is_unreachable_at_the_deadline",
    }
    LIFECYCLE_TIMEOUT = "backend.lifecycle_timeout" {
        "The wait for a supervisor to start, resume or suspend its sandbox",
        owner: "sandbox/api", Time, Sandbox,
        range: (10 * MINUTE, 10 * MINUTE, 10 * MINUTE), Platform,
        on_exceeded: "The sandbox is reported as unreachable",
        test: "a_supervisor_that_never_listens_is_unreachable_at_the_deadline",
    }
    STOP_WAIT = "backend.stop_wait" {
        "The wait for a supervisor to exit when its sandbox is removed, and then for \
         its files to stop changing",
        owner: "sandbox/api", Time, Sandbox,
        range: (5 * SECOND, 5 * SECOND, 5 * SECOND), Platform,
        on_exceeded: "The supervisor is killed. Files that still cannot be removed are \
             reported",
        test: "test_rm_kills_a_supervisor_that_does_not_answer",
    }
    MEMORY = "resources.memory" {
        "The memory of a sandbox's programs",
        owner: "sandbox", Size, Sandbox,
        range: (64 * MIB, 2 * GIB, 1024 * GIB), Policy,
        on_exceeded: "An allocation fails, or the kernel kills a process, which weir \
             does not see or count",
        test: "test_memory_has_a_ceiling",
    }
    CPUS = "resources.cpus" {
        "The CPUs that a sandbox's programs can keep busy",
        owner: "sandbox", Count, Sandbox,
        range: (1, 2, 255), Policy,
        on_exceeded: "The programs run more slowly",
        test: "test_processors_have_a_ceiling",
    }
    PROCESSES = "resources.processes" {
        "The processes and threads in a sandbox",
        owner: "sandbox", Count, Sandbox,
        range: (32, 1024, 1_000_000), Policy,
        on_exceeded: "`fork` fails with EAGAIN, which weir does not see or count",
        test: "test_processes_have_a_ceiling",
    }
    DISK = "resources.disk" {
        "The size of a VM's disk, or of one file in a native sandbox",
        owner: "sandbox", Size, Sandbox,
        range: (64 * MIB, 8 * GIB, 16 * 1024 * GIB), Policy,
        on_exceeded: "The write fails, which weir does not see or count",
        test: "test_the_disk_has_a_ceiling",
    }
}
