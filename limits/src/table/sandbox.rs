//! Limits on the native sandbox and on the git guard.

use super::row::rows;
use crate::unit::{KIB, MIB, MINUTE, SECOND};

rows! {
    after super::policy::END;

    SETUP_TIMEOUT = "sandbox.setup_timeout" {
        "The wait for each reply from the sandbox's init process",
        owner: "sandbox/native", Time, Sandbox,
        range: (1, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The sandbox is killed, and weir exits with 125",
        test: "unresponsive_init_is_killed_at_the_setup_timeout",
    }
    REPORT_BYTES = "sandbox.report_bytes" {
        "One message from the sandbox's init process",
        owner: "sandbox/native", Size, Message,
        range: (32 * KIB, 32 * KIB, 32 * KIB), Platform,
        on_exceeded: "The sandbox is killed, and weir exits with 125",
        test: "oversized_message_is_rejected_unread",
    }
    SCRATCH_BYTES = "sandbox.scratch_bytes" {
        "The files in one private in-memory directory, such as /tmp. They are not part \
         of the supervisor's memory",
        owner: "sandbox/native", Size, Sandbox,
        range: (MIB, 4096 * MIB, 1024 * 1024 * MIB), Policy,
        on_exceeded: "The command's write fails with ENOSPC, which weir does not see \
             or count",
        test: "a_private_directory_fills_at_its_limit",
    }
    PENDING_CONNECTIONS = "sandbox.pending_connections" {
        "Connections that seccomp has captured and that the supervisor has not yet \
         accepted, on a host without nftables",
        owner: "sandbox/native", Count, Sandbox,
        range: (16, 4096, 16384), Operator,
        on_exceeded: "The oldest connection's destination is dropped, and that \
             connection is closed when it is accepted",
        test: "full_table_evicts_the_oldest_entry",
    }
    REFUSED_PORTS = "sandbox.refused_ports" {
        "Ports on which the sandbox's loopback has refused a connection, which the \
         kernel records for the hint at exit",
        owner: "sandbox/native", Count, Sandbox,
        range: (1024, 1024, 1024), Platform,
        on_exceeded: "weir does not suggest `--allow-host-port` for further ports",
        test: "test_only_so_many_refused_ports_are_remembered",
    }
    DEFAULT_PROCESSES = "sandbox.default_processes" {
        "The processes and threads of a native `weir run` that has no \
         `resources.processes`. It is never more than half of `ulimit -u`",
        owner: "sandbox/native", Count, Sandbox,
        range: (4096, 4096, 4096), Platform,
        on_exceeded: "`fork` fails with EAGAIN, which weir does not see or count",
        test: "a_run_has_a_process_ceiling_that_leaves_the_user_some",
    }
    ESCAPE_BYTES = "sandbox.escape_bytes" {
        "The start of an escape sequence, which is withheld from the terminal until \
         its function is known",
        owner: "sandbox/native", Size, Sandbox,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "The sequence is dropped",
        test: "control_string_that_is_unclassified_at_the_limit_is_dropped",
    }
    SYSTEM_ROOTS_BYTES = "sandbox.system_roots_bytes" {
        "The system's bundle of root certificates, which a sandbox gets a copy of",
        owner: "sandbox/native", Size, File,
        range: (4 * MIB, 4 * MIB, 4 * MIB), Platform,
        on_exceeded: "The bundle is skipped, so clients in the sandbox cannot verify a \
             public server through a tunnel",
        test: "oversized_system_bundle_is_skipped",
    }
    HOME_FILE_BYTES = "sandbox.home_file_bytes" {
        "A file in the sandbox's home to which a profile adds its keys. It is not part \
         of the supervisor's memory",
        owner: "sandbox/native", Size, File,
        range: (16 * MIB, 16 * MIB, 16 * MIB), Platform,
        on_exceeded: "The file is left as it is",
        test: "json_home_file_is_merged_unless_it_is_too_large_to_read",
    }
    REVIEW_ENTRIES = "sandbox.review_entries" {
        "Entries of the project that are searched for settings such as `.envrc`, and \
         unchanged directories that are searched for repositories",
        owner: "sandbox/git-guard", Count, Sandbox,
        range: (1000, 500_000, 100_000_000), Operator,
        on_exceeded: "The deepest directories are not searched, and weir says so at \
             exit",
        test: "scan_stops_at_its_limits_and_reports_which",
    }
    REVIEW_BYTES = "sandbox.review_bytes" {
        "The names and file contents that one search of the project keeps. Contents \
         may use half, and git's configuration an eighth",
        owner: "sandbox/git-guard", Size, Sandbox,
        range: (64 * KIB, 4 * MIB, 8 * MIB), Operator,
        on_exceeded: "A change is shown without its lines. Beyond the whole limit, the \
             search ends and weir says so at exit",
        test: "scan_stops_at_its_limits_and_reports_which",
    }
    GIT_REVERSALS = "sandbox.git_reversals" {
        "Writes to git's hooks and settings that the git guard reverts in one run",
        owner: "sandbox/git-guard", Count, Sandbox,
        range: (1, 100, 10_000), Operator,
        on_exceeded: "The sandbox is killed, and weir exits with 125",
        test: "a_sandbox_that_keeps_planting_files_is_stopped",
    }
    GIT_REPEATS = "sandbox.git_repeats" {
        "Writes to a single hook or settings file that the git guard reverts in one \
         run",
        owner: "sandbox/git-guard", Count, File,
        range: (1, 10, 10_000), Operator,
        on_exceeded: "The sandbox is killed, and weir exits with 125",
        test: "a_sandbox_that_keeps_planting_files_is_stopped",
    }
    GIT_WATCHES = "sandbox.git_watches" {
        "Directories of the project that are watched with inotify. weir never takes \
         more than a quarter of the user's watches",
        owner: "sandbox/git-guard", Count, Sandbox,
        range: (1, 65_536, 1_000_000), Operator,
        on_exceeded: "The project is polled instead, and is searched once more at exit",
        test: "a_repository_is_found_however_the_project_is_padded",
    }
    GIT_DEPTH = "sandbox.git_depth" {
        "The depth to which the project is searched for repositories",
        owner: "sandbox/git-guard", Count, Sandbox,
        range: (256, 256, 256), Platform,
        on_exceeded: "A deeper directory that the command made is moved to the top of \
             the project, and searched there",
        test: "a_repository_is_found_however_the_project_is_padded",
    }
    GIT_RECHECK = "sandbox.git_recheck" {
        "The interval at which git's files are read again, to find changes that \
         inotify does not report",
        owner: "sandbox/git-guard", Time, Sandbox,
        range: (SECOND, SECOND, SECOND), Platform,
        on_exceeded: "The files are read again. A slow search is followed by a longer \
             interval",
        test: "a_write_that_raises_no_event_is_set_aside_too",
    }
    GIT_LOCK_TIMEOUT = "sandbox.git_lock_timeout" {
        "The wait for the lock on a repository's configuration",
        owner: "sandbox/git-guard", Time, Sandbox,
        range: (1, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "weir exits with 125, and the project's next run carries the \
             settings over",
        test: "settings_that_cannot_be_written_wait_for_the_next_run",
    }
    GIT_SETTINGS_FILES = "sandbox.git_settings_files" {
        "The files from which git's configuration is read, following includes",
        owner: "sandbox/git-guard", Count, Sandbox,
        range: (64, 64, 64), Platform,
        on_exceeded: "The remaining files are skipped, and weir says so at start-up",
        test: "includes_end_at_their_bound",
    }
    GIT_MOUNTED = "sandbox.git_mounted" {
        "Repositories, counting the project's own and its submodules, whose hooks and \
         configuration are protected by mounts",
        owner: "sandbox/git-guard", Count, Sandbox,
        range: (1, 64, 256), Operator,
        on_exceeded: "The rest are watched, as nested repositories are",
        test: "submodules_past_the_bound_are_watched_instead",
    }
    HOST_FILE_BYTES = "sandbox.host_file_bytes" {
        "A host file of which the sandbox gets an edited copy, such as /etc/profile or \
         ~/.gitconfig",
        owner: "sandbox/native", Size, File,
        range: (MIB, MIB, MIB), Platform,
        on_exceeded: "A file under /etc is shown unedited. A git file is skipped, and \
             weir says so at start-up",
        test: "a_settings_file_that_is_endless_or_too_large_is_named_and_left_out",
    }
    FOREGROUND_CHECK = "sandbox.foreground_check" {
        "The interval at which weir, as a background job, checks whether it may read \
         the terminal",
        owner: "sandbox/native", Time, Sandbox,
        range: (SECOND / 5, SECOND / 5, SECOND / 5), Platform,
        on_exceeded: "weir checks again, and reads the terminal if it is in the \
             foreground",
        test: "a_background_job_takes_the_keyboard_after_fg",
    }
}
