//! Long-lived sandboxes and their operations.

use super::{HOUR, KIB, MIB, MINUTE, SECOND};

const GIB: u64 = 1024 * MIB;

rows! {
    after super::credentials::END;

    OUTPUT_BYTES = "backend.output_bytes" {
        "Each of an operation's standard output, standard error, value and traceback",
        owner: "backend", Size, Message,
        range: (KIB, MIB, 16 * MIB), Policy,
        on_exceeded: "The rest is dropped in the sandbox, and the result says how much",
        test: "test_output_is_cut_at_its_limit",
    }
    FILE_BYTES = "backend.file_bytes" {
        "What one operation reads or writes, and the code that one runs. The supervisor does not hold it",
        owner: "backend", Size, Message,
        range: (KIB, 64 * MIB, GIB), Policy,
        on_exceeded: "A read is cut in the sandbox, and gives the file's size; anything else is refused",
        test: "test_a_file_is_bounded_for_each_operation",
    }
    LISTING_ENTRIES = "backend.listing_entries" {
        "The names in one listing",
        owner: "backend", Count, Message,
        range: (1, 1000, 100_000), Policy,
        on_exceeded: "The rest are dropped in the sandbox, and the result says how many",
        test: "listing_is_sorted_and_truncated_at_the_limit",
    }
    OPERATION_TIMEOUT = "backend.operation_timeout" {
        "One operation, with its wait for the interpreter. A caller may ask for less. `exec` has no such bound",
        owner: "backend", Time, Message,
        range: (SECOND / 10, 5 * MINUTE, 24 * HOUR), Policy,
        on_exceeded: "The code is interrupted, and the result says so",
        test: "test_a_time_out_interrupts_and_keeps_the_variables",
    }
    INTERRUPT_GRACE = "backend.interrupt_grace" {
        "The wait for interrupted code to stop",
        owner: "backend", Time, Message,
        range: (SECOND / 10, 3 * SECOND, MINUTE), Policy,
        on_exceeded: "It is killed, and the result says so",
        test: "test_code_that_ignores_the_interrupt_is_killed",
    }
    REPLY_WAIT = "backend.reply_wait" {
        "The wait for a sandbox's reply, beyond the operation's time and its grace",
        owner: "backend", Time, Message,
        range: (SECOND, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The call fails",
        test: "a_silent_agent_fails_the_call_at_the_deadline",
    }
    OPERATIONS = "backend.operations" {
        "Operations and `exec` sessions under way",
        owner: "backend", Budget, Sandbox,
        range: (1, 16, 64), Policy,
        on_exceeded: "The call waits in line",
        test: "calls_over_the_budget_wait_and_are_then_rejected",
    }
    OPERATION_WAITERS = "backend.operation_waiters" {
        "Calls that wait for `backend.operations`",
        owner: "backend", Count, Sandbox,
        range: (0, 64, 128), Policy,
        on_exceeded: "The call is refused",
        test: "calls_over_the_budget_wait_and_are_then_rejected",
    }
    OPERATION_WAIT = "backend.operation_wait" {
        "A call's wait for `backend.operations`",
        owner: "backend", Time, Message,
        range: (1, MINUTE, 10 * MINUTE), Policy,
        on_exceeded: "The call is refused",
        test: "calls_over_the_budget_wait_and_are_then_rejected",
    }
    CONTROL_CONNECTIONS = "backend.control_connections" {
        "Connections to the control socket",
        owner: "backend", Budget, Sandbox,
        range: (256, 256, 256), Platform,
        on_exceeded: "The connection is refused",
        test: "a_connection_over_the_budget_is_rejected_with_the_limits_id",
    }
    FRAME_BYTES = "backend.frame_bytes" {
        "One command on the control socket, one piece of an `exec` session, and a sandbox's record on disk",
        owner: "backend", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The connection is closed; a sandbox with a larger record is not created",
        test: "a_frame_over_the_limit_is_rejected_unread",
    }
    ANSWER_WAIT = "backend.answer_wait" {
        "The wait for a running supervisor to answer a new connection",
        owner: "backend", Time, Connection,
        range: (15 * SECOND, 15 * SECOND, 15 * SECOND), Platform,
        on_exceeded: "The sandbox is reported as unreachable",
        test: "a_silent_supervisor_is_unreachable_at_the_deadline",
    }
    LIFECYCLE_TIMEOUT = "backend.lifecycle_timeout" {
        "The wait for a supervisor to start, resume or suspend its sandbox",
        owner: "backend", Time, Sandbox,
        range: (10 * MINUTE, 10 * MINUTE, 10 * MINUTE), Platform,
        on_exceeded: "The sandbox is reported as unreachable",
        test: "a_supervisor_that_never_listens_is_unreachable_at_the_deadline",
    }
    STOP_WAIT = "backend.stop_wait" {
        "The wait for a supervisor to exit when its sandbox is removed, and then for its files to fall still",
        owner: "backend", Time, Sandbox,
        range: (5 * SECOND, 5 * SECOND, 5 * SECOND), Platform,
        on_exceeded: "The supervisor is killed; files that still cannot be removed are reported",
        test: "test_rm_kills_a_supervisor_that_does_not_answer",
    }
    MEMORY = "resources.memory" {
        "The memory of a sandbox's programs",
        owner: "sandbox", Size, Sandbox,
        range: (64 * MIB, 2 * GIB, 1024 * GIB), Policy,
        on_exceeded: "An allocation fails, or the kernel kills a process, which weir does not see or count",
        test: "test_memory_has_a_ceiling",
    }
    CPUS = "resources.cpus" {
        "The processors that a sandbox's programs can keep busy",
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
        "What a VM stores; in a native sandbox, the size of one file",
        owner: "sandbox", Size, Sandbox,
        range: (64 * MIB, 8 * GIB, 16 * 1024 * GIB), Policy,
        on_exceeded: "The write fails, which weir does not see or count",
        test: "test_the_disk_has_a_ceiling",
    }
}
