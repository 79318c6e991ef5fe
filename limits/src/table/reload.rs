//! Limits on reloading the configuration, and on rotating and reading the audit log.

use super::row::rows;
use crate::unit::{KIB, MIB, MINUTE};

rows! {
    after super::process::END;

    POLL = "reload.poll" {
        "The interval between checks of the policy, the operator file and the files \
         that it names. A change applies once two checks agree",
        owner: "daemon", Time, Sandbox,
        range: (10, 200, MINUTE), Operator,
        on_exceeded: "The files are checked. SIGHUP checks them at once",
        test: "a_change_counts_once_it_is_stable_for_one_poll",
    }
    TRUSTED_BYTES = "reload.trusted_file_bytes" {
        "A file that weir trusts and that a sandbox could write. weir keeps a copy to \
         detect changes",
        owner: "daemon", Size, File,
        range: (16 * MIB, 16 * MIB, 16 * MIB), Platform,
        on_exceeded: "The file is rejected",
        test: "test_a_guarded_file_is_bounded",
    }

    AUDIT_FILE_BYTES = "audit.file_bytes" {
        "One file of the audit log",
        owner: "audit", Size, File,
        range: (64 * KIB, 256 * MIB, 64 * 1024 * MIB), Operator,
        on_exceeded: "The file is rotated to `NAME.1`, and a new file is started",
        test: "files_rotate_between_lines_and_the_oldest_is_deleted",
    }
    AUDIT_FILES = "audit.files" {
        "Files of the audit log, the current one included",
        owner: "audit", Count, Sandbox,
        range: (2, 3, 1000), Operator,
        on_exceeded: "The oldest file is deleted, except for its records of changes, \
             which move to `NAME.changes`",
        test: "files_rotate_between_lines_and_the_oldest_is_deleted",
    }
    LOG_LINE_BYTES = "logs.line_bytes" {
        "One line that `weir logs` reads",
        owner: "cli", Size, Message,
        range: (MIB, MIB, MIB), Platform,
        on_exceeded: "The line is skipped, with a warning",
        test: "a_line_that_is_not_an_event_is_skipped_and_reported",
    }
    LOG_TAIL = "logs.tail_lines" {
        "Lines that `weir logs -n` asks for",
        owner: "cli", Count, Process,
        range: (100_000, 100_000, 100_000), Platform,
        on_exceeded: "The command is rejected",
        test: "the_tail_is_bounded",
    }
}
