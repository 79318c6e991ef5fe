//! Limits on the gateway, on the workloads that it admits, and on a supervisor's link to it.

use super::row::rows;
use crate::unit::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::advisor::END;

    CONNECTIONS = "gateway.connections" {
        "Connections to one gateway, of which each supervisor has one. The limit is \
         lowered to fit the file descriptor limit",
        owner: "control/gateway", Budget, Process,
        range: (1, 16_384, 1_000_000), Operator,
        on_exceeded: "The connection is closed",
        test: "a_connection_past_the_budget_is_closed",
    }
    GREETING = "gateway.greeting" {
        "The time from the start of a connection to its first call with a valid token. \
         For a client, the time to connect to one address",
        owner: "control/gateway", Time, Connection,
        range: (100, 10 * SECOND, MINUTE), Operator,
        on_exceeded: "The connection is closed",
        test: "an_unauthenticated_connection_is_closed_at_the_deadline",
    }
    PING = "gateway.ping" {
        "The idle time before either end sends a ping, and then the wait for the reply",
        owner: "control/gateway", Time, Connection,
        range: (100, 45 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The connection is closed. A supervisor reconnects",
        test: "a_peer_that_answers_no_ping_is_closed",
    }
    STREAMS = "gateway.streams" {
        "Calls on one connection, each with a window of 64 KiB",
        owner: "control/gateway", Count, Connection,
        range: (4, 8, 256), Operator,
        on_exceeded: "The client waits, or its stream is rejected",
        test: "streams_and_heads_are_bounded",
    }
    HEAD_BYTES = "gateway.head_bytes" {
        "The header fields of a call",
        owner: "control/gateway", Size, Message,
        range: (8 * KIB, 8 * KIB, 8 * KIB), Platform,
        on_exceeded: "431",
        test: "streams_and_heads_are_bounded",
    }
    CALLS = "gateway.calls" {
        "Calls being authenticated, read or answered. A stream of revisions counts \
         only while it opens",
        owner: "control/gateway", Budget, Process,
        range: (1, 256, 4096), Operator,
        on_exceeded: "The call is queued, unread",
        test: "calls_wait_in_a_bounded_queue_for_a_bounded_time",
    }
    CALL_WAITERS = "gateway.call_waiters" {
        "Calls that wait for `gateway.calls`",
        owner: "control/gateway", Budget, Process,
        range: (0, 4096, 1_000_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED. A supervisor retries",
        test: "calls_wait_in_a_bounded_queue_for_a_bounded_time",
    }
    CALL_TIMEOUT = "gateway.call_timeout" {
        "A call's wait in the queue, and then its work. For a client, the whole call",
        owner: "control/gateway", Time, Message,
        range: (100, 30 * SECOND, 10 * MINUTE), Operator,
        on_exceeded: "The call fails. A supervisor retries",
        test: "calls_wait_in_a_bounded_queue_for_a_bounded_time",
    }
    WATCHES = "gateway.watches" {
        "Streams of revisions for one sandbox, on one gateway. Those of a dead \
         connection count until it is closed",
        owner: "control/gateway", Count, Sandbox,
        range: (1, 4, 64), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "watches_per_sandbox_are_bounded",
    }
    MESSAGE_BYTES = "gateway.message_bytes" {
        "One request to the gateway, and the size at which a page of logs ends",
        owner: "control/gateway", Size, Message,
        range: (MIB, MIB, MIB), Platform,
        on_exceeded: "OUT_OF_RANGE, before the request is read",
        test: "requests_and_replies_are_bounded",
    }
    REPLY_BYTES = "gateway.reply_bytes" {
        "One reply from the gateway, as a client reads it",
        owner: "control/gateway", Size, Message,
        range: (4 * MIB, 4 * MIB, 4 * MIB), Platform,
        on_exceeded: "The call fails",
        test: "requests_and_replies_are_bounded",
    }
    PAGE = "gateway.page" {
        "Entries in one page of a list",
        owner: "control/gateway", Count, Message,
        range: (1000, 1000, 1000), Platform,
        on_exceeded: "The rest come on the next page",
        test: "lists_are_paginated",
    }
    NAME_BYTES = "gateway.name_bytes" {
        "The name of a workspace, a template or a sandbox",
        owner: "control/gateway", Size, Message,
        range: (19, 19, 19), Platform,
        on_exceeded: "INVALID_ARGUMENT",
        test: "names_are_short_and_dns_style",
    }
    TEXT_BYTES = "gateway.text_bytes" {
        "A note, a label, a host name, or the reason that a revision did not load",
        owner: "control/gateway", Size, Message,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "INVALID_ARGUMENT. A supervisor truncates the text that it sends",
        test: "a_bad_policy_or_note_is_not_stored",
    }
    WORKSPACES = "gateway.workspaces" {
        "Workspaces in a store",
        owner: "control/store", Count, Process,
        range: (1, 10_000, 1_000_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "workspaces_tokens_and_sandboxes_are_counted",
    }
    TEMPLATES = "gateway.templates" {
        "Templates in a workspace",
        owner: "control/store", Count, Workspace,
        range: (1, 1000, 1000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "only_one_concurrent_insert_gets_the_last_template_slot",
    }
    TOKENS = "gateway.tokens" {
        "Tokens in a workspace, not counting each sandbox's own token",
        owner: "control/store", Count, Workspace,
        range: (1, 1000, 100_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED",
        test: "workspaces_tokens_and_sandboxes_are_counted",
    }
    STARTUP_TOKENS = "gateway.startup_tokens" {
        "Admin tokens that gateways have created for themselves. A gateway creates one \
         when it starts without one",
        owner: "control/store", Count, Workspace,
        range: (1, 32, 1000), Operator,
        on_exceeded: "The oldest token is revoked",
        test: "only_the_newest_startup_tokens_are_kept",
    }
    SANDBOXES = "gateway.sandboxes" {
        "Sandbox records in a workspace",
        owner: "control/store", Count, Workspace,
        range: (1, 10_000, 1_000_000), Operator,
        on_exceeded: "RESOURCE_EXHAUSTED, and the sandbox does not start",
        test: "workspaces_tokens_and_sandboxes_are_counted",
    }
    SANDBOX_RETENTION = "gateway.sandbox_retention" {
        "How long a sandbox's record is kept after it has ended, or after its last \
         report if it has no name or policy of its own",
        owner: "control/store", Time, Sandbox,
        range: (10 * MINUTE, 7 * 24 * HOUR, 3650 * 24 * HOUR), Operator,
        on_exceeded: "The record is deleted, with its logs and token, when other \
             sandboxes enrol",
        test: "only_ended_and_transient_sandboxes_expire",
    }
    POLICY_BYTES = "gateway.policy_bytes" {
        "One revision of a policy",
        owner: "control/gateway", Size, Message,
        range: (KIB, 256 * KIB, 256 * KIB), Operator,
        on_exceeded: "INVALID_ARGUMENT",
        test: "a_bad_policy_or_note_is_not_stored",
    }
    REVISIONS = "gateway.revisions" {
        "Revisions kept for a workspace, and for each sandbox",
        owner: "control/store", Count, Workspace,
        range: (2, 1000, 100_000), Operator,
        on_exceeded: "The oldest revision is deleted",
        test: "concurrent_pushes_are_numbered_without_gaps_and_the_oldest_are_deleted",
    }
    CHANGES = "gateway.changes" {
        "Changes kept for other gateways to read",
        owner: "control/store", Count, Process,
        range: (1, 10_000, 1_000_000), Operator,
        on_exceeded: "A gateway that has missed changes reads each of its sandboxes' \
             policies again",
        test: "a_replica_that_missed_changes_catches_up",
    }
    OUTCOMES = "gateway.outcomes" {
        "Records of whether a sandbox loaded a revision",
        owner: "control/store", Count, Sandbox,
        range: (1, 100, 1000), Operator,
        on_exceeded: "The oldest record is deleted",
        test: "a_report_counts_once_and_never_undoes_a_later_one",
    }
    LOG_LINES = "gateway.log_lines" {
        "Log lines that the gateway keeps for one sandbox",
        owner: "control/store", Count, Sandbox,
        range: (100, 2000, 1_000_000), Operator,
        on_exceeded: "The oldest batch is deleted",
        test: "each_sandbox_keeps_its_newest_lines",
    }
    LOG_BATCH = "gateway.log_batch" {
        "Log lines in one call",
        owner: "control/gateway", Count, Message,
        range: (100, 100, 100), Platform,
        on_exceeded: "INVALID_ARGUMENT",
        test: "a_log_batch_is_bounded_and_filed_under_its_token",
    }
    LOG_LINE_BYTES = "gateway.log_line_bytes" {
        "One log line that is sent to the gateway",
        owner: "control/gateway", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "INVALID_ARGUMENT. A supervisor drops and counts the line",
        test: "a_log_batch_is_bounded_and_filed_under_its_token",
    }
    PROPOSALS = "gateway.proposals" {
        "Proposals that one sandbox offers for review at the gateway",
        owner: "control/store", Count, Sandbox,
        range: (16, 16, 16), Platform,
        on_exceeded: "The offer is rejected. A supervisor offers the rest as earlier \
             proposals are decided",
        test: "a_proposal_is_decided_once_against_the_policy_that_was_read",
    }
    PROPOSAL_BYTES = "gateway.proposal_bytes" {
        "One proposal, with its review",
        owner: "control/gateway", Size, Message,
        range: (48 * KIB, 48 * KIB, 48 * KIB), Platform,
        on_exceeded: "INVALID_ARGUMENT. A supervisor rejects the proposal, and tells \
             the agent why",
        test: "a_proposal_is_bounded_and_its_own_review_is_not_trusted",
    }

    STATUS_OUTBOX = "link.status_outbox" {
        "Outcomes of revisions that the gateway has yet to acknowledge",
        owner: "control/gateway", Budget, Sandbox,
        range: (1, 64, 256), Operator,
        on_exceeded: "The oldest outcome is dropped and counted. The rest keep their \
             order, and the current state is always sent",
        test: "the_outbox_keeps_the_newest_in_order_through_an_outage",
    }
    STATUS_BACKOFF = "link.status_backoff" {
        "The longest backoff between attempts to report status. The backoff doubles \
         from 1 s",
        owner: "control/gateway", Time, Sandbox,
        range: (100, 32 * SECOND, 32 * SECOND), Operator,
        on_exceeded: "The backoff stops growing",
        test: "the_outbox_keeps_the_newest_in_order_through_an_outage",
    }
    LOG_QUEUE = "link.log_queue" {
        "Log records that are queued for a reachable gateway",
        owner: "control/gateway", Budget, Sandbox,
        range: (1, 1024, 1024), Operator,
        on_exceeded: "New records are dropped and counted, and the gateway learns how \
             many",
        test: "the_log_queue_is_bounded_in_records_and_bytes",
    }
    LOG_QUEUE_BYTES = "link.log_queue_bytes" {
        "The total size of the log records that are queued for the gateway",
        owner: "control/gateway", Pool, Sandbox,
        range: (64 * KIB, MIB, 64 * MIB), Operator,
        on_exceeded: "New records are dropped and counted, and the gateway learns how \
             many",
        test: "the_log_queue_is_bounded_in_records_and_bytes",
    }
    LOG_BUFFER = "link.log_reconnect_buffer" {
        "Log records that are queued for an unreachable gateway",
        owner: "control/gateway", Budget, Sandbox,
        range: (1, 200, 200), Operator,
        on_exceeded: "Newer records are dropped and counted, and the gateway is told \
             how many",
        test: "an_outage_keeps_the_oldest_records_and_counts_the_rest",
    }
    RECONNECT_BACKOFF = "link.reconnect_backoff" {
        "The longest backoff between attempts to push logs or watch for revisions. The \
         backoff doubles from 1 s, and jitter takes up to half off it",
        owner: "control/gateway", Time, Sandbox,
        range: (100, 30 * SECOND, 30 * SECOND), Operator,
        on_exceeded: "The backoff stops growing",
        test: "an_outage_keeps_the_oldest_records_and_counts_the_rest",
    }
    FINAL_FLUSH = "link.final_flush" {
        "The time to send the last records and status to the gateway at exit",
        owner: "control/gateway", Time, Sandbox,
        range: (10, 2 * SECOND, MINUTE), Operator,
        on_exceeded: "weir exits, and says that the gateway missed them",
        test: "an_unresponsive_gateway_does_not_delay_exit",
    }

    ENV_ENTRIES = "workload.env_entries" {
        "Environment variables of a template or a long-lived sandbox",
        owner: "sandbox/api", Count, Sandbox,
        range: (128, 128, 128), Platform,
        on_exceeded: "The template or sandbox is not created",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    ENV_NAME_BYTES = "workload.env_name_bytes" {
        "The name of one environment variable of a template or a long-lived sandbox",
        owner: "sandbox/api", Size, Sandbox,
        range: (256, 256, 256), Platform,
        on_exceeded: "The template or sandbox is not created",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    ENV_VALUE_BYTES = "workload.env_value_bytes" {
        "The value of one environment variable of a template or a long-lived sandbox",
        owner: "sandbox/api", Size, Sandbox,
        range: (8 * KIB, 8 * KIB, 8 * KIB), Platform,
        on_exceeded: "The template or sandbox is not created",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    ENV_BYTES = "workload.env_bytes" {
        "The names and values of all environment variables of a template or a \
         long-lived sandbox",
        owner: "sandbox/api", Size, Sandbox,
        range: (256 * KIB, 256 * KIB, 256 * KIB), Platform,
        on_exceeded: "The template or sandbox is not created",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    IMAGE_BYTES = "workload.image_bytes" {
        "The name of a workload's image",
        owner: "sandbox/api", Size, Sandbox,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "The template or sandbox is not created",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    RESOURCES_BYTES = "workload.resources_bytes" {
        "A workload's CPU and memory quantities, as written",
        owner: "sandbox/api", Size, Sandbox,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The template or sandbox is not created",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
    DRIVER_CONFIG_BYTES = "workload.driver_config_bytes" {
        "A workload's driver config, as JSON",
        owner: "sandbox/api", Size, Sandbox,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The template or sandbox is not created",
        test: "a_workload_is_accepted_at_each_limit_and_rejected_over_it",
    }
}
