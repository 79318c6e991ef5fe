//! Delegation and its store.

use super::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::vm::END;

    DELEGATION_TIME = "delegate.time" {
        "One delegation, once its sandbox is open; and the wait for attached steps at the end of a turn",
        owner: "delegate", Time, Delegation,
        range: (SECOND, 2 * MINUTE, 4 * HOUR), Operator,
        on_exceeded: "It stops, and gives its receipts and a digest. The sandbox survives",
        test: "a_delegation_that_times_out_gives_its_receipts_and_work",
    }
    DELEGATION_TOKENS = "delegate.tokens" {
        "Tokens sent to the model and received. From three quarters it is told to wrap up",
        owner: "delegate", Count, Delegation,
        range: (1000, 400_000, 100_000_000), Operator,
        on_exceeded: "It stops, and gives its receipts and a digest",
        test: "the_budget_note_appears_late_is_current_and_comes_last",
    }
    MODEL_CALLS = "delegate.model_calls" {
        "Replies from the model. From three quarters it is told to wrap up",
        owner: "delegate", Count, Delegation,
        range: (1, 60, 1000), Operator,
        on_exceeded: "It stops, and gives its receipts and a digest",
        test: "a_model_that_never_answers_is_stopped",
    }
    HISTORY_TOKENS = "delegate.history_tokens" {
        "Earlier calls and results that are sent to the model again. The newest are always sent whole",
        owner: "delegate", Count, Delegation,
        range: (500, 24_000, 10_000_000), Operator,
        on_exceeded: "The oldest become a digest",
        test: "trimming_keeps_to_the_budget_and_leaves_the_history_alone",
    }
    TASK_BYTES = "delegate.task_bytes" {
        "A task with its context and the names of its tools",
        owner: "delegate", Size, Delegation,
        range: (KIB, 256 * KIB, 4 * MIB), Operator,
        on_exceeded: "It is refused",
        test: "a_task_and_its_answer_are_bounded",
    }
    CALLS_PER_REPLY = "delegate.calls_per_reply" {
        "Tool calls in one reply from the model",
        owner: "delegate", Count, Message,
        range: (1, 128, 1024), Operator,
        on_exceeded: "The rest are answered with an error",
        test: "calls_run_concurrently_and_are_bounded",
    }
    CALLS_AT_ONCE = "delegate.calls_at_once" {
        "Tool calls that run side by side",
        owner: "delegate", Count, Delegation,
        range: (1, 8, 64), Operator,
        on_exceeded: "The rest wait their turn",
        test: "calls_run_concurrently_and_are_bounded",
    }
    MALFORMED_REPLIES = "delegate.malformed_replies" {
        "Replies in a row whose every call is malformed",
        owner: "delegate", Count, Delegation,
        range: (0, 3, 100), Operator,
        on_exceeded: "It stops, and gives its receipts and a digest",
        test: "malformed_calls_are_reported_to_the_model_and_then_end_the_delegation",
    }
    SETTLED_REPEATS = "delegate.settled_repeats" {
        "Repeats in a row of calls that cannot come out differently",
        owner: "delegate", Count, Delegation,
        range: (1, 3, 100), Operator,
        on_exceeded: "At this one the model is told to stop and report",
        test: "a_repeated_failed_call_is_answered_from_the_cache",
    }
    DISCOVERY_HITS = "delegate.discovery_hits" {
        "Tools or skills that one search shows",
        owner: "delegate", Count, Message,
        range: (1, 12, 100), Operator,
        on_exceeded: "The best are shown, with the number of matches",
        test: "without_progressive_disclosure_every_permitted_tool_can_be_found",
    }
    DISCOVERY_CHARS = "delegate.discovery_chars" {
        "Characters of each description that a search shows",
        owner: "delegate", Count, Message,
        range: (20, 200, 2000), Operator,
        on_exceeded: "It is cut",
        test: "without_progressive_disclosure_every_permitted_tool_can_be_found",
    }
    EXCERPT_CHARS = "delegate.excerpt_chars" {
        "Characters of a peer's words in an error or a line of a digest",
        owner: "delegate", Count, Message,
        range: (200, 200, 200), Platform,
        on_exceeded: "They are cut",
        test: "a_client_error_is_quoted_briefly_without_the_key_and_not_retried",
    }
    SECRET_BYTES = "delegate.secret_bytes" {
        "The key of a model, or a secret of a tool server",
        owner: "delegate", Size, File,
        range: (16 * KIB, 16 * KIB, 16 * KIB), Platform,
        on_exceeded: "The model or tool server is not used",
        test: "a_key_comes_from_a_file_or_a_command_and_is_bounded",
    }
    SESSION_TIME = "delegate.session" {
        "A sandbox left running without a call, as when its turn's process was killed; and the age at which one can be an orphan",
        owner: "delegate", Time, Sandbox,
        range: (SECOND, 30 * MINUTE, 24 * HOUR), Operator,
        on_exceeded: "It suspends itself",
        test: "test_a_sandbox_whose_turn_was_killed_suspends_itself",
    }
    TURN_IDLE = "delegate.turn_idle" {
        "A turn of `weir mcp` without a call",
        owner: "delegate", Time, Conversation,
        range: (SECOND / 10, MINUTE, 24 * HOUR), Operator,
        on_exceeded: "The turn ends, and the sandbox is suspended",
        test: "an_idle_turn_ends_and_the_next_call_starts_another",
    }
    ATTACH_WAIT = "delegate.attach_wait" {
        "The wait while another process opens or suspends the same conversation's sandbox",
        owner: "delegate", Time, Conversation,
        range: (SECOND / 10, MINUTE, 10 * MINUTE), Operator,
        on_exceeded: "The call fails",
        test: "waiting_for_the_owner_times_out",
    }
    HOST_CALLS = "delegate.host_calls" {
        "Calls from the MCP host that are under way",
        owner: "delegate", Count, Process,
        range: (1, 16, 256), Operator,
        on_exceeded: "The call fails",
        test: "calls_from_the_host_are_bounded_and_can_be_cancelled",
    }
    MESSAGE_BYTES = "delegate.message_bytes" {
        "One MCP message from the host or from a tool server",
        owner: "delegate", Size, Message,
        range: (64 * KIB, 64 * MIB, 256 * MIB), Operator,
        on_exceeded: "It is dropped, and its call fails",
        test: "a_message_from_a_tool_server_is_bounded",
    }
    MODEL_REPLY_BYTES = "model.reply_bytes" {
        "One reply from the model",
        owner: "delegate", Size, Message,
        range: (KIB, 2 * MIB, 16 * MIB), Operator,
        on_exceeded: "The delegation stops",
        test: "a_reply_from_the_model_is_bounded",
    }
    MODEL_REPLY_TOKENS = "model.reply_tokens" {
        "Tokens that the model is asked to keep one reply within",
        owner: "delegate", Count, Message,
        range: (16, 4096, 128_000), Operator,
        on_exceeded: "The answer says that it is cut",
        test: "a_task_and_its_answer_are_bounded",
    }
    MODEL_RETRIES = "model.retries" {
        "Further tries after a failure that may pass. Each waits as `Retry-After` says, or from half a second, doubling",
        owner: "delegate", Count, Message,
        range: (0, 3, 10), Operator,
        on_exceeded: "The delegation stops",
        test: "a_busy_model_is_retried_as_retry_after_says",
    }
    SERVER_START = "tool_server.start" {
        "Starting or reaching a tool server, and listing its tools",
        owner: "delegate", Time, Connection,
        range: (SECOND / 10, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "It counts as down",
        test: "a_tool_server_that_never_answers_counts_as_down",
    }
    SERVER_CALL = "tool_server.call" {
        "One call to a tool",
        owner: "delegate", Time, Message,
        range: (SECOND / 10, MINUTE, 4 * HOUR), Operator,
        on_exceeded: "The call is cancelled, and the model is told",
        test: "a_slow_tool_times_out_and_may_be_called_again",
    }
    SERVER_STOP = "tool_server.stop" {
        "A tool server's time to exit once its input is closed",
        owner: "delegate", Time, Connection,
        range: (SECOND, SECOND, SECOND), Platform,
        on_exceeded: "It is killed",
        test: "a_tool_server_that_will_not_exit_is_killed",
    }
    SERVER_TOOLS = "tool_server.tools" {
        "Tools that one server lists",
        owner: "delegate", Count, Connection,
        range: (1, 1000, 10_000), Operator,
        on_exceeded: "It counts as down",
        test: "a_servers_list_of_tools_is_bounded",
    }
    LISTING_WAIT = "tool_server.listing_wait" {
        "The wait for the servers' tools when the MCP host asks for weir's own",
        owner: "delegate", Time, Message,
        range: (0, 5 * SECOND, MINUTE), Operator,
        on_exceeded: "Only the servers' names are shown",
        test: "a_slow_tool_server_does_not_delay_the_tool_list",
    }
    INLINE_BYTES = "result.inline_bytes" {
        "One result that a model is shown, and the final answer",
        owner: "delegate", Size, Message,
        range: (256, 50_000, 16 * MIB), Operator,
        on_exceeded: "A tool server's result goes to a file; anything else is cut",
        test: "a_result_goes_to_a_file_one_past_either_bound",
    }
    INLINE_ROWS = "result.inline_rows" {
        "Rows in one result that a model is shown",
        owner: "delegate", Count, Message,
        range: (1, 100, 1_000_000), Operator,
        on_exceeded: "It goes to a file",
        test: "a_result_goes_to_a_file_one_past_either_bound",
    }
    INLINE_TOKENS = "result.inline_tokens" {
        "All the results that one delegation is shown; 0 turns this off",
        owner: "delegate", Count, Delegation,
        range: (0, 60_000, 10_000_000), Operator,
        on_exceeded: "Every later result from a tool server goes to a file",
        test: "small_results_go_to_files_once_the_budget_is_spent",
    }
    FILE_ROWS = "result.file_rows" {
        "Rows in a result that goes to a file",
        owner: "delegate", Count, File,
        range: (1, 50_000, 10_000_000), Operator,
        on_exceeded: "The first are saved, and the receipt says so",
        test: "a_file_is_bounded_and_stays_whole_json",
    }
    FILE_BYTES = "result.file_bytes" {
        "A result that goes to a file",
        owner: "delegate", Size, File,
        range: (KIB, 10_000_000, 64 * MIB), Operator,
        on_exceeded: "The start is saved, and the receipt says so",
        test: "a_file_is_bounded_and_stays_whole_json",
    }
    PREVIEW_BYTES = "result.preview_bytes" {
        "`preview_file`, and the head in a document's receipt; 0 gives the sub-agent `read_file` instead",
        owner: "delegate", Size, Message,
        range: (0, 2000, 50_000), Operator,
        on_exceeded: "It is cut",
        test: "a_preview_cannot_pull_a_file_back_into_context",
    }
    RECEIPT_PROFILE_ROWS = "result.profile_rows" {
        "Rows from which a receipt describes the columns",
        owner: "delegate", Count, Message,
        range: (1, 20, 1000), Operator,
        on_exceeded: "The rest are only counted",
        test: "a_receipt_is_bounded_however_wide_the_rows",
    }
    RECEIPT_COLUMNS = "result.columns" {
        "Columns that a receipt describes",
        owner: "delegate", Count, Message,
        range: (1, 64, 1000), Operator,
        on_exceeded: "The rest are only counted",
        test: "a_receipt_is_bounded_however_wide_the_rows",
    }
    RECEIPT_EXAMPLE_CHARS = "result.example_chars" {
        "Characters of a column's name, its example, or a sample row",
        owner: "delegate", Count, Message,
        range: (10, 60, 1000), Operator,
        on_exceeded: "It is cut",
        test: "a_receipt_is_bounded_however_wide_the_rows",
    }
    RECEIPT_SAMPLE = "result.sample_rows" {
        "Rows that a receipt shows when they are not objects",
        owner: "delegate", Count, Message,
        range: (0, 2, 20), Operator,
        on_exceeded: "The rest are only counted",
        test: "rows_that_are_not_objects_get_a_sample",
    }
    RECALL_EPISODES = "ledger.recall_episodes" {
        "Earlier delegations that a model is told of",
        owner: "delegate", Count, Delegation,
        range: (0, 20, 1000), Operator,
        on_exceeded: "The newest are shown",
        test: "memory_keeps_the_newest_within_its_bounds",
    }
    RECALL_CHARS = "ledger.recall_chars" {
        "Characters of memory that a sub-agent gets; also each of a stopped delegation's two lists, and the tool names that the host is shown",
        owner: "delegate", Count, Delegation,
        range: (1000, 4000, 100_000), Operator,
        on_exceeded: "The newest lines are shown",
        test: "memory_keeps_the_newest_within_its_bounds",
    }
    DIGEST_CHARS = "ledger.digest_chars" {
        "Characters of memory that the delegating agent gets",
        owner: "delegate", Count, Conversation,
        range: (1000, 2000, 100_000), Operator,
        on_exceeded: "The newest lines are shown",
        test: "memory_keeps_the_newest_within_its_bounds",
    }
    SKILL_FILES = "skills.files" {
        "Files and folders in all skills",
        owner: "delegate", Count, Process,
        range: (1, 4096, 100_000), Operator,
        on_exceeded: "The command does not start",
        test: "skills_are_bounded_and_hold_no_links",
    }
    SKILL_BYTES = "skills.bytes" {
        "All skills, which are held in memory",
        owner: "delegate", Size, Process,
        range: (KIB, 32 * MIB, 256 * MIB), Operator,
        on_exceeded: "The command does not start",
        test: "skills_are_bounded_and_hold_no_links",
    }
    FRONT_MATTER_BYTES = "skills.front_matter_bytes" {
        "The YAML at the top of one `SKILL.md`",
        owner: "delegate", Size, File,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The command does not start",
        test: "front_matter_is_bounded",
    }
    REAPER_IDLE = "reaper.idle" {
        "A conversation without activity, once the reaper is enabled; 0 turns the reaper off",
        owner: "delegate", Time, Conversation,
        range: (0, 30 * 24 * HOUR, 3650 * 24 * HOUR), Operator,
        on_exceeded: "It is deleted, with its sandbox",
        test: "idleness_counts_from_the_last_activity_and_not_from_creation",
    }
    STORE_WAIT = "store.wait" {
        "Opening the store, or one query, with its wait for a connection and for locks",
        owner: "store", Time, Process,
        range: (SECOND, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The operation fails",
        test: "waiting_for_a_connection_times_out",
    }
    STORE_CONNECTIONS = "store.connections" {
        "Connections to the database",
        owner: "store", Count, Process,
        range: (1, 4, 256), Operator,
        on_exceeded: "A query waits, for at most `store.wait`",
        test: "waiting_for_a_connection_times_out",
    }
    STORE_NAME_BYTES = "store.name_bytes" {
        "The name of a thread, an owner or a deployment",
        owner: "store", Size, Conversation,
        range: (128, 128, 128), Platform,
        on_exceeded: "The name is refused",
        test: "conversation_names_are_bounded_and_have_no_control_characters",
    }
    STORE_PAGE = "store.page" {
        "Records that a listing reads at once",
        owner: "store", Count, Process,
        range: (1, 500, 10_000), Operator,
        on_exceeded: "The rest come on the next page",
        test: "conversations_are_paginated",
    }
    LEDGER_EPISODES = "ledger.episodes" {
        "Delegations that a conversation remembers",
        owner: "store", Count, Conversation,
        range: (1, 30, 1000), Operator,
        on_exceeded: "The oldest is forgotten",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_RECEIPTS = "ledger.receipts" {
        "Files that a conversation remembers",
        owner: "store", Count, Conversation,
        range: (1, 40, 1000), Operator,
        on_exceeded: "The oldest is forgotten, and its file stays",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_TOOLS = "ledger.tools" {
        "Tools that skills have disclosed to a conversation",
        owner: "store", Count, Conversation,
        range: (1, 128, 1000), Operator,
        on_exceeded: "The oldest is forgotten",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_ENTRY_BYTES = "ledger.entry_bytes" {
        "The subject of a ledger's entry, and what is said about it",
        owner: "store", Size, Conversation,
        range: (256, KIB, 16 * KIB), Operator,
        on_exceeded: "It is cut",
        test: "a_ledger_entry_is_truncated_at_a_character_boundary",
    }
    REAPER_BATCH = "reaper.batch" {
        "Idle threads, and then orphaned sandboxes, in one pass",
        owner: "store", Count, Process,
        range: (1, 500, 10_000), Operator,
        on_exceeded: "The rest wait for the next pass, oldest first",
        test: "idle_conversations_are_listed_oldest_first_in_a_bounded_batch",
    }
    REAPER_INTERVAL = "reaper.interval" {
        "Between the sweeps that Temporal starts",
        owner: "temporal", Time, Process,
        range: (SECOND, HOUR, 30 * 24 * HOUR), Operator,
        on_exceeded: "A sweep starts, unless the last is still running",
        test: "test_sweeps_never_overlap_and_go_on_when_a_replica_is_killed",
    }
    REAPER_SWEEP = "reaper.sweep" {
        "One whole sweep",
        owner: "temporal", Time, Process,
        range: (SECOND, 30 * MINUTE, 24 * HOUR), Operator,
        on_exceeded: "Temporal ends it, and the next finishes its work",
        test: "test_a_sweep_that_nobody_runs_times_out",
    }
    REAPER_PICKUP = "reaper.pickup" {
        "A sweep's wait for a host's worker",
        owner: "temporal", Time, Process,
        range: (SECOND, MINUTE, HOUR), Operator,
        on_exceeded: "The sweep goes on without that host, whose claims stay",
        test: "test_each_host_kills_its_own_and_one_that_is_away_keeps_its_records",
    }
    REAPER_STEP = "reaper.step" {
        "A sweep's claiming, or one host's part of it",
        owner: "temporal", Time, Process,
        range: (SECOND, 10 * MINUTE, 12 * HOUR), Operator,
        on_exceeded: "It is stopped, and the next sweep finishes it",
        test: "test_a_step_that_is_stuck_is_stopped",
    }
    REAPER_HOSTS = "reaper.hosts" {
        "Hosts in one sweep",
        owner: "temporal", Count, Process,
        range: (1, 500, 1000), Operator,
        on_exceeded: "The rest wait for another sweep; those with claims go first",
        test: "hosts_with_claims_come_first_in_a_bounded_sweep",
    }
    TEMPORAL_CALL = "temporal.call" {
        "One call to Temporal, or one poll",
        owner: "temporal", Time, Process,
        range: (5 * SECOND, 70 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "It is tried again on a new connection",
        test: "a_call_to_an_unresponsive_server_times_out",
    }
    TEMPORAL_BACKOFF = "temporal.backoff" {
        "The longest pause after a failed call to Temporal",
        owner: "temporal", Time, Process,
        range: (SECOND, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "It is tried again",
        test: "a_failed_call_is_retried_with_exponential_backoff",
    }
    TEMPORAL_REPLY_BYTES = "temporal.reply_bytes" {
        "One reply from Temporal",
        owner: "temporal", Size, Process,
        range: (KIB, 4 * MIB, 64 * MIB), Operator,
        on_exceeded: "The call fails, and is tried again",
        test: "test_tls_carries_the_key_and_a_reply_is_bounded",
    }
}
