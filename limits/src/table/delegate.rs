//! Limits on delegation to a sub-agent: its model, tool servers, results, ledger, skills, store and
//! reaper.

use super::row::rows;
use crate::unit::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::vm::END;

    DELEGATION_TIME = "delegate.time" {
        "The duration of one delegation once its sandbox is open, and the wait for \
         attached steps at the end of a turn",
        owner: "control/delegate", Time, Delegation,
        range: (SECOND, 2 * MINUTE, 4 * HOUR), Operator,
        on_exceeded: "The delegation stops, and returns its receipts and a digest. The \
             sandbox survives",
        test: "a_delegation_that_times_out_gives_its_receipts_and_work",
    }
    DELEGATION_TOKENS = "delegate.tokens" {
        "Tokens sent to and received from the model in one delegation. At three \
         quarters of the limit, the model is asked to finish",
        owner: "control/delegate", Count, Delegation,
        range: (1000, 400_000, 100_000_000), Operator,
        on_exceeded: "The delegation stops, and returns its receipts and a digest",
        test: "the_budget_note_appears_late_is_current_and_comes_last",
    }
    MODEL_CALLS = "delegate.model_calls" {
        "Model calls in one delegation. At three quarters of the limit, the model is \
         asked to finish",
        owner: "control/delegate", Count, Delegation,
        range: (1, 60, 1000), Operator,
        on_exceeded: "The delegation stops, and returns its receipts and a digest",
        test: "a_model_that_never_answers_is_stopped",
    }
    HISTORY_TOKENS = "delegate.history_tokens" {
        "Tokens of earlier calls and results that are sent to the model again. The \
         newest are always sent in full",
        owner: "control/delegate", Count, Delegation,
        range: (500, 24_000, 10_000_000), Operator,
        on_exceeded: "The oldest calls and results are replaced by a digest",
        test: "trimming_keeps_to_the_budget_and_leaves_the_history_alone",
    }
    TASK_BYTES = "delegate.task_bytes" {
        "A task with its context and the names of its tools",
        owner: "control/delegate", Size, Delegation,
        range: (KIB, 256 * KIB, 4 * MIB), Operator,
        on_exceeded: "The task is rejected",
        test: "a_task_and_its_answer_are_bounded",
    }
    CALLS_PER_REPLY = "delegate.calls_per_reply" {
        "Tool calls in one reply from the model",
        owner: "control/delegate", Count, Message,
        range: (1, 128, 1024), Operator,
        on_exceeded: "The remaining calls are answered with an error",
        test: "calls_run_concurrently_and_are_bounded",
    }
    CALLS_AT_ONCE = "delegate.calls_at_once" {
        "Tool calls that run concurrently",
        owner: "control/delegate", Count, Delegation,
        range: (1, 8, 64), Operator,
        on_exceeded: "The remaining calls are queued",
        test: "calls_run_concurrently_and_are_bounded",
    }
    MALFORMED_REPLIES = "delegate.malformed_replies" {
        "Consecutive replies from the model in which every tool call is malformed",
        owner: "control/delegate", Count, Delegation,
        range: (0, 3, 100), Operator,
        on_exceeded: "The delegation stops, and returns its receipts and a digest",
        test: "malformed_calls_are_reported_to_the_model_and_then_end_the_delegation",
    }
    SETTLED_REPEATS = "delegate.settled_repeats" {
        "Consecutive repeats of tool calls whose result cannot change",
        owner: "control/delegate", Count, Delegation,
        range: (1, 3, 100), Operator,
        on_exceeded: "When the limit is reached, the model is asked to stop and report",
        test: "a_repeated_failed_call_is_answered_from_the_cache",
    }
    DISCOVERY_HITS = "delegate.discovery_hits" {
        "Tools or skills that one search shows",
        owner: "control/delegate", Count, Message,
        range: (1, 12, 100), Operator,
        on_exceeded: "The best matches are shown, with the total number of matches",
        test: "without_progressive_disclosure_every_permitted_tool_can_be_found",
    }
    DISCOVERY_CHARS = "delegate.discovery_chars" {
        "Characters of each description that a search shows",
        owner: "control/delegate", Count, Message,
        range: (20, 200, 2000), Operator,
        on_exceeded: "The description is truncated",
        test: "without_progressive_disclosure_every_permitted_tool_can_be_found",
    }
    EXCERPT_CHARS = "delegate.excerpt_chars" {
        "Characters of a peer's text that are quoted in an error or in a line of a \
         digest",
        owner: "control/delegate", Count, Message,
        range: (200, 200, 200), Platform,
        on_exceeded: "The text is truncated",
        test: "a_client_error_is_quoted_briefly_without_the_key_and_not_retried",
    }
    SECRET_BYTES = "delegate.secret_bytes" {
        "A model's API key, or a tool server's secret",
        owner: "control/delegate", Size, File,
        range: (16 * KIB, 16 * KIB, 16 * KIB), Platform,
        on_exceeded: "The model or tool server is not used",
        test: "a_key_comes_from_a_file_or_a_command_and_is_bounded",
    }
    SESSION_TIME = "delegate.session" {
        "How long a sandbox keeps running without a call, as when its turn's process \
         was killed. It is also the age from which a sandbox can be an orphan",
        owner: "control/delegate", Time, Sandbox,
        range: (SECOND, 30 * MINUTE, 24 * HOUR), Operator,
        on_exceeded: "The sandbox suspends itself",
        test: "test_a_sandbox_whose_turn_was_killed_suspends_itself",
    }
    TURN_IDLE = "delegate.turn_idle" {
        "How long a turn of `weir mcp` lasts without a call",
        owner: "control/delegate", Time, Conversation,
        range: (SECOND / 10, MINUTE, 24 * HOUR), Operator,
        on_exceeded: "The turn ends, and the sandbox is suspended",
        test: "an_idle_turn_ends_and_the_next_call_starts_another",
    }
    ATTACH_WAIT = "delegate.attach_wait" {
        "The wait while another process opens or suspends the same conversation's \
         sandbox",
        owner: "control/delegate", Time, Conversation,
        range: (SECOND / 10, MINUTE, 10 * MINUTE), Operator,
        on_exceeded: "The call fails",
        test: "waiting_for_the_owner_times_out",
    }
    HOST_CALLS = "delegate.host_calls" {
        "Concurrent calls from the MCP host",
        owner: "control/delegate", Count, Process,
        range: (1, 16, 256), Operator,
        on_exceeded: "The call fails",
        test: "calls_from_the_host_are_bounded_and_can_be_cancelled",
    }
    MESSAGE_BYTES = "delegate.message_bytes" {
        "One MCP message from the host or from a tool server",
        owner: "control/delegate", Size, Message,
        range: (64 * KIB, 64 * MIB, 256 * MIB), Operator,
        on_exceeded: "The message is dropped, and its call fails",
        test: "a_message_from_a_tool_server_is_bounded",
    }
    MODEL_REPLY_BYTES = "model.reply_bytes" {
        "One reply from the model",
        owner: "control/delegate", Size, Message,
        range: (KIB, 2 * MIB, 16 * MIB), Operator,
        on_exceeded: "The delegation stops",
        test: "a_reply_from_the_model_is_bounded",
    }
    MODEL_REPLY_TOKENS = "model.reply_tokens" {
        "The maximum number of tokens that is requested for one reply from the model",
        owner: "control/delegate", Count, Message,
        range: (16, 4096, 128_000), Operator,
        on_exceeded: "The answer says that it was truncated",
        test: "a_task_and_its_answer_are_bounded",
    }
    MODEL_RETRIES = "model.retries" {
        "Retries of a model call after a transient failure. Each waits as \
         `Retry-After` says, or else backs off exponentially from half a second",
        owner: "control/delegate", Count, Message,
        range: (0, 3, 10), Operator,
        on_exceeded: "The delegation stops",
        test: "a_busy_model_is_retried_as_retry_after_says",
    }
    SERVER_START = "tool_server.start" {
        "The time to start or connect to a tool server, and to list its tools",
        owner: "control/delegate", Time, Connection,
        range: (SECOND / 10, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The server is treated as down",
        test: "a_tool_server_that_never_answers_counts_as_down",
    }
    SERVER_CALL = "tool_server.call" {
        "The duration of one tool call",
        owner: "control/delegate", Time, Message,
        range: (SECOND / 10, MINUTE, 4 * HOUR), Operator,
        on_exceeded: "The call is cancelled, and the model gets an error",
        test: "a_slow_tool_times_out_and_may_be_called_again",
    }
    SERVER_STOP = "tool_server.stop" {
        "A tool server's time to exit once its input is closed",
        owner: "control/delegate", Time, Connection,
        range: (SECOND, SECOND, SECOND), Platform,
        on_exceeded: "The server is killed",
        test: "a_tool_server_that_will_not_exit_is_killed",
    }
    SERVER_TOOLS = "tool_server.tools" {
        "Tools that one server lists",
        owner: "control/delegate", Count, Connection,
        range: (1, 1000, 10_000), Operator,
        on_exceeded: "The server is treated as down",
        test: "a_servers_list_of_tools_is_bounded",
    }
    LISTING_WAIT = "tool_server.listing_wait" {
        "The wait for the tool servers' lists when the MCP host lists weir's tools",
        owner: "control/delegate", Time, Message,
        range: (0, 5 * SECOND, MINUTE), Operator,
        on_exceeded: "Only the servers' names are shown",
        test: "a_slow_tool_server_does_not_delay_the_tool_list",
    }
    INLINE_BYTES = "result.inline_bytes" {
        "One result that a model is shown, and the final answer",
        owner: "control/delegate", Size, Message,
        range: (256, 50_000, 16 * MIB), Operator,
        on_exceeded: "A tool server's result is saved to a file. Anything else is \
             truncated",
        test: "a_result_goes_to_a_file_one_past_either_bound",
    }
    INLINE_ROWS = "result.inline_rows" {
        "Rows in one result that a model is shown",
        owner: "control/delegate", Count, Message,
        range: (1, 100, 1_000_000), Operator,
        on_exceeded: "The result is saved to a file",
        test: "a_result_goes_to_a_file_one_past_either_bound",
    }
    INLINE_TOKENS = "result.inline_tokens" {
        "Tokens of all the results that the model is shown in one delegation. 0 turns \
         this limit off",
        owner: "control/delegate", Count, Delegation,
        range: (0, 60_000, 10_000_000), Operator,
        on_exceeded: "Every later result from a tool server is saved to a file",
        test: "small_results_go_to_files_once_the_budget_is_spent",
    }
    FILE_ROWS = "result.file_rows" {
        "Rows in a result that is saved to a file",
        owner: "control/delegate", Count, File,
        range: (1, 50_000, 10_000_000), Operator,
        on_exceeded: "The first rows are saved, and the receipt says so",
        test: "a_file_is_bounded_and_stays_whole_json",
    }
    FILE_BYTES = "result.file_bytes" {
        "A result that is saved to a file",
        owner: "control/delegate", Size, File,
        range: (KIB, 10_000_000, 64 * MIB), Operator,
        on_exceeded: "The start of the result is saved, and the receipt says so",
        test: "a_file_is_bounded_and_stays_whole_json",
    }
    PREVIEW_BYTES = "result.preview_bytes" {
        "The output of `preview_file`, and the excerpt in a document's receipt. 0 \
         gives the sub-agent `read_file` instead",
        owner: "control/delegate", Size, Message,
        range: (0, 2000, 50_000), Operator,
        on_exceeded: "The preview is truncated",
        test: "a_preview_cannot_pull_a_file_back_into_context",
    }
    RECEIPT_PROFILE_ROWS = "result.profile_rows" {
        "Rows from which a receipt describes the columns",
        owner: "control/delegate", Count, Message,
        range: (1, 20, 1000), Operator,
        on_exceeded: "The rest are only counted",
        test: "a_receipt_is_bounded_however_wide_the_rows",
    }
    RECEIPT_COLUMNS = "result.columns" {
        "Columns that a receipt describes",
        owner: "control/delegate", Count, Message,
        range: (1, 64, 1000), Operator,
        on_exceeded: "The rest are only counted",
        test: "a_receipt_is_bounded_however_wide_the_rows",
    }
    RECEIPT_EXAMPLE_CHARS = "result.example_chars" {
        "Characters of a column's name, a column's example or a sample row in a \
         receipt",
        owner: "control/delegate", Count, Message,
        range: (10, 60, 1000), Operator,
        on_exceeded: "The text is truncated",
        test: "a_receipt_is_bounded_however_wide_the_rows",
    }
    RECEIPT_SAMPLE = "result.sample_rows" {
        "Rows that a receipt shows when they are not objects",
        owner: "control/delegate", Count, Message,
        range: (0, 2, 20), Operator,
        on_exceeded: "The rest are only counted",
        test: "rows_that_are_not_objects_get_a_sample",
    }
    RECALL_EPISODES = "ledger.recall_episodes" {
        "Earlier delegations that are summarised for a model",
        owner: "control/delegate", Count, Delegation,
        range: (0, 20, 1000), Operator,
        on_exceeded: "The newest delegations are shown",
        test: "memory_keeps_the_newest_within_its_bounds",
    }
    RECALL_CHARS = "ledger.recall_chars" {
        "Characters of the ledger that a sub-agent is shown. It also bounds each of a \
         stopped delegation's two lists, and the tool names that the host is shown",
        owner: "control/delegate", Count, Delegation,
        range: (1000, 4000, 100_000), Operator,
        on_exceeded: "The newest lines are shown",
        test: "memory_keeps_the_newest_within_its_bounds",
    }
    DIGEST_CHARS = "ledger.digest_chars" {
        "Characters of the ledger that the delegating agent is shown",
        owner: "control/delegate", Count, Conversation,
        range: (1000, 2000, 100_000), Operator,
        on_exceeded: "The newest lines are shown",
        test: "memory_keeps_the_newest_within_its_bounds",
    }
    SKILL_FILES = "skills.files" {
        "Files and folders in all skills",
        owner: "control/delegate", Count, Process,
        range: (1, 4096, 100_000), Operator,
        on_exceeded: "The command does not start",
        test: "skills_are_bounded_and_hold_no_links",
    }
    SKILL_BYTES = "skills.bytes" {
        "The total size of all skills, which are kept in memory",
        owner: "control/delegate", Size, Process,
        range: (KIB, 32 * MIB, 256 * MIB), Operator,
        on_exceeded: "The command does not start",
        test: "skills_are_bounded_and_hold_no_links",
    }
    FRONT_MATTER_BYTES = "skills.front_matter_bytes" {
        "The YAML at the top of one `SKILL.md`",
        owner: "control/delegate", Size, File,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The command does not start",
        test: "front_matter_is_bounded",
    }
    REAPER_IDLE = "reaper.idle" {
        "How long a conversation may be inactive once the reaper is enabled. 0 turns \
         the reaper off",
        owner: "control/delegate", Time, Conversation,
        range: (0, 30 * 24 * HOUR, 3650 * 24 * HOUR), Operator,
        on_exceeded: "The conversation is deleted, with its sandbox",
        test: "idleness_counts_from_the_last_activity_and_not_from_creation",
    }
    STORE_WAIT = "store.wait" {
        "The time to open the store or to run one query, including waits for a \
         connection and for locks",
        owner: "control/store", Time, Process,
        range: (SECOND, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The operation fails",
        test: "waiting_for_a_connection_times_out",
    }
    STORE_CONNECTIONS = "store.connections" {
        "Connections to the database",
        owner: "control/store", Count, Process,
        range: (1, 4, 256), Operator,
        on_exceeded: "A query waits, for at most `store.wait`",
        test: "waiting_for_a_connection_times_out",
    }
    STORE_NAME_BYTES = "store.name_bytes" {
        "The name of a conversation, an owner or a deployment",
        owner: "control/store", Size, Conversation,
        range: (128, 128, 128), Platform,
        on_exceeded: "The name is rejected",
        test: "conversation_names_are_bounded_and_have_no_control_characters",
    }
    STORE_PAGE = "store.page" {
        "Records that a listing reads at once",
        owner: "control/store", Count, Process,
        range: (1, 500, 10_000), Operator,
        on_exceeded: "The rest come on the next page",
        test: "conversations_are_paginated",
    }
    LEDGER_EPISODES = "ledger.episodes" {
        "Delegations in one conversation's ledger",
        owner: "control/store", Count, Conversation,
        range: (1, 30, 1000), Operator,
        on_exceeded: "The oldest entry is dropped",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_RECEIPTS = "ledger.receipts" {
        "File receipts in one conversation's ledger",
        owner: "control/store", Count, Conversation,
        range: (1, 40, 1000), Operator,
        on_exceeded: "The oldest receipt is dropped, and its file stays",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_TOOLS = "ledger.tools" {
        "Tools that skills have disclosed to a conversation",
        owner: "control/store", Count, Conversation,
        range: (1, 128, 1000), Operator,
        on_exceeded: "The oldest entry is dropped",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_ENTRY_BYTES = "ledger.entry_bytes" {
        "The subject of a ledger entry, and its text",
        owner: "control/store", Size, Conversation,
        range: (256, KIB, 16 * KIB), Operator,
        on_exceeded: "The text is truncated",
        test: "a_ledger_entry_is_truncated_at_a_character_boundary",
    }
    REAPER_BATCH = "reaper.batch" {
        "Idle conversations, and then orphaned sandboxes, that the reaper handles in \
         one pass",
        owner: "control/store", Count, Process,
        range: (1, 500, 10_000), Operator,
        on_exceeded: "The rest wait for the next pass, oldest first",
        test: "idle_conversations_are_listed_oldest_first_in_a_bounded_batch",
    }
    REAPER_INTERVAL = "reaper.interval" {
        "The interval between the sweeps that Temporal starts",
        owner: "control/temporal", Time, Process,
        range: (SECOND, HOUR, 30 * 24 * HOUR), Operator,
        on_exceeded: "A sweep starts, unless the last is still running",
        test: "test_sweeps_never_overlap_and_go_on_when_a_replica_is_killed",
    }
    REAPER_SWEEP = "reaper.sweep" {
        "The total time of one of the reaper's sweeps",
        owner: "control/temporal", Time, Process,
        range: (SECOND, 30 * MINUTE, 24 * HOUR), Operator,
        on_exceeded: "Temporal ends the sweep, and the next sweep finishes its work",
        test: "test_a_sweep_that_nobody_runs_times_out",
    }
    REAPER_PICKUP = "reaper.pickup" {
        "A sweep's wait for a host's worker",
        owner: "control/temporal", Time, Process,
        range: (SECOND, MINUTE, HOUR), Operator,
        on_exceeded: "The sweep continues without that host, whose claims stay",
        test: "test_each_host_removes_its_own_sandboxes_and_an_offline_host_keeps_its_records",
    }
    REAPER_STEP = "reaper.step" {
        "The time for a sweep to claim conversations, or for one host's part of the \
         sweep",
        owner: "control/temporal", Time, Process,
        range: (SECOND, 10 * MINUTE, 12 * HOUR), Operator,
        on_exceeded: "The step is stopped, and the next sweep finishes it",
        test: "test_a_step_that_is_stuck_is_stopped",
    }
    REAPER_HOSTS = "reaper.hosts" {
        "Hosts in one sweep",
        owner: "control/temporal", Count, Process,
        range: (1, 500, 1000), Operator,
        on_exceeded: "The remaining hosts wait for another sweep. Hosts with claims go \
             first",
        test: "hosts_with_claims_come_first_in_a_bounded_sweep",
    }
    TEMPORAL_CALL = "temporal.call" {
        "The duration of one call or poll to Temporal",
        owner: "control/temporal", Time, Process,
        range: (5 * SECOND, 70 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The call is retried on a new connection",
        test: "a_call_to_an_unresponsive_server_times_out",
    }
    TEMPORAL_BACKOFF = "temporal.backoff" {
        "The longest backoff after a failed call to Temporal",
        owner: "control/temporal", Time, Process,
        range: (SECOND, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The call is retried",
        test: "a_failed_call_is_retried_with_exponential_backoff",
    }
    TEMPORAL_REPLY_BYTES = "temporal.reply_bytes" {
        "One reply from Temporal",
        owner: "control/temporal", Size, Process,
        range: (KIB, 4 * MIB, 64 * MIB), Operator,
        on_exceeded: "The call fails, and is retried",
        test: "test_tls_carries_the_key_and_a_reply_is_bounded",
    }
}
