//! The native sandbox.

use super::{KIB, MIB, MINUTE, SECOND};

rows! {
    after super::policy::END;

    SETUP_TIMEOUT = "sandbox.setup_timeout" {
        "The wait for each answer from the sandbox's first process",
        owner: "sandbox", Time, Sandbox,
        range: (1, 30 * SECOND, 10 * MINUTE), Operator,
        terminal: "The sandbox is killed, and weir exits with 125",
        test: "a_silent_init_is_killed_at_the_deadline",
    }
    REPORT_BYTES = "sandbox.report_bytes" {
        "One message from the sandbox's first process",
        owner: "sandbox", Size, Message,
        range: (32 * KIB, 32 * KIB, 32 * KIB), Platform,
        terminal: "The sandbox is killed, and weir exits with 125",
        test: "a_report_past_the_bound_is_refused_unread",
    }
    SCRATCH_BYTES = "sandbox.scratch_bytes" {
        "The files in one private directory that is kept in memory, such as /tmp. The supervisor does not hold them",
        owner: "sandbox", Size, Sandbox,
        range: (MIB, 4096 * MIB, 1024 * 1024 * MIB), Policy,
        terminal: "The command's write fails with ENOSPC, which weir does not see or count",
        test: "a_private_directory_fills_at_its_limit",
    }
    PENDING_CONNECTIONS = "sandbox.pending_connections" {
        "Connections that seccomp has captured, where there is no nftables, and the supervisor has not accepted yet",
        owner: "sandbox", Count, Sandbox,
        range: (16, 4096, 16384), Operator,
        terminal: "The oldest is forgotten, and closed when its turn comes",
        test: "a_full_table_forgets_the_oldest",
    }
    REFUSED_PORTS = "sandbox.refused_ports" {
        "Ports on which the sandbox's loopback has refused a connection, which the kernel notes for the advice at exit",
        owner: "sandbox", Count, Sandbox,
        range: (1024, 1024, 1024), Platform,
        terminal: "weir does not suggest `--allow-host-port` for further ports",
        test: "test_only_so_many_refused_ports_are_remembered",
    }
    DEFAULT_PROCESSES = "sandbox.default_processes" {
        "The processes and threads of a native `weir run` that has no `resources.processes`. It is never more than half of `ulimit -u`",
        owner: "sandbox", Count, Sandbox,
        range: (4096, 4096, 4096), Platform,
        terminal: "`fork` fails with EAGAIN, which weir does not see or count",
        test: "a_run_has_a_process_ceiling_that_leaves_the_user_some",
    }
    ESCAPE_BYTES = "sandbox.escape_bytes" {
        "The start of an escape sequence, which is kept from the terminal until it shows what it asks for",
        owner: "sandbox", Size, Sandbox,
        range: (KIB, KIB, KIB), Platform,
        terminal: "The sequence is dropped",
        test: "a_control_string_that_stays_undecided_past_the_bound_is_dropped",
    }
    SYSTEM_ROOTS_BYTES = "sandbox.system_roots_bytes" {
        "The system's bundle of root certificates, which a sandbox gets a copy of",
        owner: "sandbox", Size, File,
        range: (4 * MIB, 4 * MIB, 4 * MIB), Platform,
        terminal: "The bundle is passed over, so clients inside verify no public origin through a tunnel",
        test: "a_system_bundle_past_the_bound_is_passed_over",
    }
    HOME_FILE_BYTES = "sandbox.home_file_bytes" {
        "A file in the sandbox's home that a profile adds its keys to. The supervisor does not hold it",
        owner: "sandbox", Size, File,
        range: (16 * MIB, 16 * MIB, 16 * MIB), Platform,
        terminal: "The file is left as it is",
        test: "a_home_file_keeps_its_other_keys_unless_it_is_too_large_to_read",
    }
    REVIEW_ENTRIES = "sandbox.review_entries" {
        "Files and directories of the project that are searched for hooks and settings, before a run and after it",
        owner: "sandbox", Count, Sandbox,
        range: (1000, 500_000, 100_000_000), Operator,
        terminal: "The deepest directories are not searched, and weir says so at exit",
        test: "a_survey_stops_at_its_bounds_and_says_which",
    }
    REVIEW_BYTES = "sandbox.review_bytes" {
        "The names and texts that one such search keeps. Texts get half, and git's configuration an eighth",
        owner: "sandbox", Size, Sandbox,
        range: (64 * KIB, 4 * MIB, 8 * MIB), Operator,
        terminal: "A change is shown without its lines; past the whole, the search ends and weir says so at exit",
        test: "a_survey_stops_at_its_bounds_and_says_which",
    }
    FOREGROUND_CHECK = "sandbox.foreground_check" {
        "The wait before weir, as a background job, looks again whether it may use the keyboard",
        owner: "sandbox", Time, Sandbox,
        range: (SECOND / 5, SECOND / 5, SECOND / 5), Platform,
        terminal: "weir looks, and takes the keyboard if it is in the foreground",
        test: "a_background_job_takes_the_keyboard_after_fg",
    }
}
