//! The gateway, the workloads that it admits, and a supervisor's link to it.

use super::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::advisor::END;

    CONNECTIONS = "gateway.connections" {
        "Connections to one gateway. Each supervisor has one. Fewer if the descriptor limit is lower",
        owner: "gateway", Budget, Process,
        range: (1, 16_384, 1_000_000), Operator,
        on_exceeded: "Close",
        test: "a_connection_past_the_budget_is_closed",
    }
    GREETING = "gateway.greeting" {
        "From the start of a connection to its first call with a valid token; for a client, connecting to one address",
        owner: "gateway", Time, Connection,
        range: (100, 10 * SECOND, MINUTE), Operator,
        on_exceeded: "Close",
        test: "an_unauthenticated_connection_is_closed_at_the_deadline",
    }
    PING = "gateway.ping" {
        "Silence before a ping is sent, and then the wait for its answer, at either end",
        owner: "gateway", Time, Connection,
        range: (100, 45 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "Close. A supervisor connects again",
        test: "a_peer_that_answers_no_ping_is_closed",
    }
    STREAMS = "gateway.streams" {
        "Calls on one connection, each with a window of 64 KiB",
        owner: "gateway", Count, Connection,
        range: (4, 8, 256), Operator,
        on_exceeded: "The client waits, or its stream is refused",
        test: "streams_and_heads_are_bounded",
    }
    HEAD_BYTES = "gateway.head_bytes" {
        "The header fields of a call",
        owner: "gateway", Size, Message,
        range: (8 * KIB, 8 * KIB, 8 * KIB), Platform,
        on_exceeded: "431",
        test: "streams_and_heads_are_bounded",
    }
    CALLS = "gateway.calls" {
        "Calls being authenticated, read or answered. A stream of revisions counts only while it opens",
        owner: "gateway", Budget, Process,
        range: (1, 256, 4096), Operator,
        on_exceeded: "The call waits in line, unread",
        test: "calls_wait_in_a_bounded_queue_for_a_bounded_time",
    }
    CALL_WAITERS = "gateway.call_waiters" {
        "Calls that wait for `gateway.calls`",
        owner: "gateway", Budget, Process,
        range: (0, 4096, 1_000_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED. A supervisor tries again",
        test: "calls_wait_in_a_bounded_queue_for_a_bounded_time",
    }
    CALL_TIMEOUT = "gateway.call_timeout" {
        "A call's wait in line, and then its work; for a client, the whole call",
        owner: "gateway", Time, Message,
        range: (100, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The call fails. A supervisor tries again",
        test: "calls_wait_in_a_bounded_queue_for_a_bounded_time",
    }
    WATCHES = "gateway.watches" {
        "Streams of revisions for one sandbox, on one gateway. Those of a dead connection count until it is closed",
        owner: "gateway", Count, Sandbox,
        range: (1, 4, 64), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "watches_per_sandbox_are_bounded",
    }
    MESSAGE_BYTES = "gateway.message_bytes" {
        "A request, and the point at which a page of logs is cut",
        owner: "gateway", Size, Message,
        range: (MIB, MIB, MIB), Platform,
        on_exceeded: "OUT_OF_RANGE, before it is read",
        test: "requests_and_replies_are_bounded",
    }
    REPLY_BYTES = "gateway.reply_bytes" {
        "A reply, as a client reads it",
        owner: "gateway", Size, Message,
        range: (4 * MIB, 4 * MIB, 4 * MIB), Platform,
        on_exceeded: "The call fails",
        test: "requests_and_replies_are_bounded",
    }
    PAGE = "gateway.page" {
        "Entries in one page of a list",
        owner: "gateway", Count, Message,
        range: (1000, 1000, 1000), Platform,
        on_exceeded: "The rest come on the next page",
        test: "lists_are_paginated",
    }
    NAME_BYTES = "gateway.name_bytes" {
        "The name of a workspace, a template or a sandbox",
        owner: "gateway", Size, Message,
        range: (19, 19, 19), Platform,
        on_exceeded: "INVALID_ARGUMENT",
        test: "names_are_short_and_dns_style",
    }
    TEXT_BYTES = "gateway.text_bytes" {
        "A note, a label, a host's name, or why a revision did not load",
        owner: "gateway", Size, Message,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "INVALID_ARGUMENT. A supervisor cuts its own",
        test: "a_bad_policy_or_note_is_not_stored",
    }
    WORKSPACES = "gateway.workspaces" {
        "Workspaces in a store",
        owner: "store", Count, Process,
        range: (1, 10_000, 1_000_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "workspaces_tokens_and_sandboxes_are_counted",
    }
    TEMPLATES = "gateway.templates" {
        "Templates",
        owner: "store", Count, Workspace,
        range: (1, 1000, 1000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "only_one_concurrent_insert_gets_the_last_template_slot",
    }
    TOKENS = "gateway.tokens" {
        "Tokens, besides each sandbox's one",
        owner: "store", Count, Workspace,
        range: (1, 1000, 100_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "workspaces_tokens_and_sandboxes_are_counted",
    }
    STARTUP_TOKENS = "gateway.startup_tokens" {
        "Admins' tokens that gateways have made for themselves, as each does that starts without one",
        owner: "store", Count, Workspace,
        range: (1, 32, 1000), Operator,
        on_exceeded: "The oldest is revoked",
        test: "only_the_newest_startup_tokens_are_kept",
    }
    SANDBOXES = "gateway.sandboxes" {
        "Sandboxes on record",
        owner: "store", Count, Workspace,
        range: (1, 10_000, 1_000_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED, and the sandbox does not start",
        test: "workspaces_tokens_and_sandboxes_are_counted",
    }
    SANDBOX_RETENTION = "gateway.sandbox_retention" {
        "How long a sandbox stays on record after it has ended, or after its last report if it has no name or policy of its own",
        owner: "store", Time, Sandbox,
        range: (10 * MINUTE, 7 * 24 * HOUR, 3650 * 24 * HOUR), Operator,
        on_exceeded: "It is forgotten, with its logs and token, as others enrol",
        test: "only_ended_and_transient_sandboxes_expire",
    }
    POLICY_BYTES = "gateway.policy_bytes" {
        "One revision",
        owner: "gateway", Size, Message,
        range: (KIB, 256 * KIB, 256 * KIB), Operator,
        on_exceeded: "INVALID_ARGUMENT",
        test: "a_bad_policy_or_note_is_not_stored",
    }
    REVISIONS = "gateway.revisions" {
        "Revisions kept for a workspace, and for each sandbox",
        owner: "store", Count, Workspace,
        range: (2, 1000, 100_000), Operator,
        on_exceeded: "The oldest is forgotten",
        test: "concurrent_pushes_are_numbered_without_gaps_and_the_oldest_are_deleted",
    }
    CHANGES = "gateway.changes" {
        "Changes kept for other gateways to read",
        owner: "store", Count, Process,
        range: (1, 10_000, 1_000_000), Operator,
        on_exceeded: "A gateway that has missed some reads each of its sandboxes' policies afresh",
        test: "a_replica_that_missed_changes_catches_up",
    }
    OUTCOMES = "gateway.outcomes" {
        "Revisions for which it is kept whether a sandbox loaded them",
        owner: "store", Count, Sandbox,
        range: (1, 100, 1000), Operator,
        on_exceeded: "The oldest is forgotten",
        test: "a_report_counts_once_and_never_undoes_a_later_one",
    }
    LOG_LINES = "gateway.log_lines" {
        "Log lines kept",
        owner: "store", Count, Sandbox,
        range: (100, 2000, 1_000_000), Operator,
        on_exceeded: "The oldest batch is forgotten",
        test: "each_sandbox_keeps_its_newest_lines",
    }
    LOG_BATCH = "gateway.log_batch" {
        "Log lines in one call",
        owner: "gateway", Count, Message,
        range: (100, 100, 100), Platform,
        on_exceeded: "INVALID_ARGUMENT",
        test: "a_log_batch_is_bounded_and_filed_under_its_token",
    }
    LOG_LINE_BYTES = "gateway.log_line_bytes" {
        "One log line",
        owner: "gateway", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "INVALID_ARGUMENT. A supervisor drops and counts it",
        test: "a_log_batch_is_bounded_and_filed_under_its_token",
    }
    PROPOSALS = "gateway.proposals" {
        "Proposals that are offered for review",
        owner: "store", Count, Sandbox,
        range: (16, 16, 16), Platform,
        on_exceeded: "The offer is refused. A supervisor offers the rest as these are decided",
        test: "a_proposal_is_decided_once_against_the_policy_that_was_read",
    }
    PROPOSAL_BYTES = "gateway.proposal_bytes" {
        "One proposal, with its review",
        owner: "gateway", Size, Message,
        range: (48 * KIB, 48 * KIB, 48 * KIB), Platform,
        on_exceeded: "INVALID_ARGUMENT. A supervisor rejects it, and tells the agent why",
        test: "a_proposal_is_bounded_and_its_own_review_is_not_trusted",
    }

    STATUS_OUTBOX = "link.status_outbox" {
        "Outcomes of revisions that the gateway has yet to acknowledge",
        owner: "gateway", Budget, Sandbox,
        range: (1, 64, 256), Operator,
        on_exceeded: "The oldest is dropped and counted. The rest keep their order, and the present state is always sent",
        test: "the_outbox_keeps_the_newest_in_order_through_an_outage",
    }
    STATUS_BACKOFF = "link.status_backoff" {
        "The pause between tries at reporting status, which doubles from 1 s",
        owner: "gateway", Time, Sandbox,
        range: (100, 32 * SECOND, 32 * SECOND), Operator,
        on_exceeded: "It grows no further",
        test: "the_outbox_keeps_the_newest_in_order_through_an_outage",
    }
    LOG_QUEUE = "link.log_queue" {
        "Log records that wait for a gateway that answers",
        owner: "gateway", Budget, Sandbox,
        range: (1, 1024, 1024), Operator,
        on_exceeded: "New records are dropped and counted, and the gateway is told how many",
        test: "the_log_queue_is_bounded_in_records_and_bytes",
    }
    LOG_QUEUE_BYTES = "link.log_queue_bytes" {
        "The same records",
        owner: "gateway", Pool, Sandbox,
        range: (64 * KIB, MIB, 64 * MIB), Operator,
        on_exceeded: "New records are dropped and counted, and the gateway is told how many",
        test: "the_log_queue_is_bounded_in_records_and_bytes",
    }
    LOG_BUFFER = "link.log_reconnect_buffer" {
        "Log records that wait for a gateway that does not answer",
        owner: "gateway", Budget, Sandbox,
        range: (1, 200, 200), Operator,
        on_exceeded: "Newer records are dropped and counted, and the gateway is told how many",
        test: "an_outage_keeps_the_oldest_records_and_counts_the_rest",
    }
    RECONNECT_BACKOFF = "link.reconnect_backoff" {
        "The pause between tries at pushing logs or watching for revisions. It doubles from 1 s, less up to half at random",
        owner: "gateway", Time, Sandbox,
        range: (100, 30 * SECOND, 30 * SECOND), Operator,
        on_exceeded: "It grows no further",
        test: "an_outage_keeps_the_oldest_records_and_counts_the_rest",
    }
    FINAL_FLUSH = "link.final_flush" {
        "Sending the last records and status at exit",
        owner: "gateway", Time, Sandbox,
        range: (10, 2 * SECOND, MINUTE), Operator,
        on_exceeded: "weir exits, and says that the gateway missed them",
        test: "an_unresponsive_gateway_does_not_delay_exit",
    }

    ENV_ENTRIES = "workload.env_entries" {
        "Variables of a template or a long-lived sandbox",
        owner: "backend", Count, Sandbox,
        range: (128, 128, 128), Platform,
        on_exceeded: "It is not made",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    ENV_NAME_BYTES = "workload.env_name_bytes" {
        "The name of one of them",
        owner: "backend", Size, Sandbox,
        range: (256, 256, 256), Platform,
        on_exceeded: "It is not made",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    ENV_VALUE_BYTES = "workload.env_value_bytes" {
        "The value of one of them",
        owner: "backend", Size, Sandbox,
        range: (8 * KIB, 8 * KIB, 8 * KIB), Platform,
        on_exceeded: "It is not made",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    ENV_BYTES = "workload.env_bytes" {
        "All of their names and values",
        owner: "backend", Size, Sandbox,
        range: (256 * KIB, 256 * KIB, 256 * KIB), Platform,
        on_exceeded: "It is not made",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    IMAGE_BYTES = "workload.image_bytes" {
        "The name of its image",
        owner: "backend", Size, Sandbox,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "It is not made",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    RESOURCES_BYTES = "workload.resources_bytes" {
        "Its quantities of CPU and memory, as written",
        owner: "backend", Size, Sandbox,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "It is not made",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    DRIVER_CONFIG_BYTES = "workload.driver_config_bytes" {
        "Its driver config, as JSON",
        owner: "backend", Size, Sandbox,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "It is not made",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
}
