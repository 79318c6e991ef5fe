//! Limits on `--learn`, `--ask`, policy.local and the operator's socket.

use super::row::rows;
use crate::unit::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::delegate::END;

    LEARNT_DESTINATIONS = "advisor.learnt_destinations" {
        "Program and destination pairs for which `--learn` keeps rules",
        owner: "advisor", Count, Sandbox,
        range: (1, 256, 1024), Operator,
        on_exceeded: "The traffic passes but gets no rule, and weir warns when it \
             writes the policy",
        test: "learning_is_bounded_and_warns_of_skipped_requests",
    }
    LEARNT_RULES = "advisor.learnt_rules" {
        "Path patterns, tools, methods and GraphQL fields that `--learn` keeps",
        owner: "advisor", Count, Sandbox,
        range: (1, 2048, 8192), Operator,
        on_exceeded: "The traffic passes but gets no rule, and weir warns when it \
             writes the policy",
        test: "learning_is_bounded_and_warns_of_skipped_requests",
    }
    NAMES = "advisor.names_per_request" {
        "Calls or GraphQL root fields in one request that `--learn` and `--ask` handle \
         by name",
        owner: "advisor", Count, Message,
        range: (64, 64, 64), Platform,
        on_exceeded: "The request is identified by its method and path alone",
        test: "an_oversized_batch_gets_a_rule_on_method_and_path",
    }
    BODIES = "advisor.body_bytes" {
        "Bodies that are buffered for `--learn`, `--ask` or policy.local",
        owner: "supervisor", Share, Sandbox,
        range: (4 * MIB, 16 * MIB, 64 * MIB), Policy,
        on_exceeded: "The request waits unread for up to `memory.body_wait`, and then \
             gets 503",
        test: "advisor_bodies_have_their_own_memory_share",
    }
    FIRST_BYTES = "advisor.first_bytes" {
        "The wait for a client's first bytes under `--learn` or `--ask`, when no rule \
         allows the connection",
        owner: "supervisor", Time, Connection,
        range: (100, SECOND, MINUTE), Operator,
        on_exceeded: "The server is assumed to speak first, so the whole connection is \
             learnt or asked about",
        test: "a_silent_client_is_asked_about_as_a_connection",
    }
    HELD_REQUESTS = "advisor.held_requests" {
        "Requests that wait for an answer under `--ask`",
        owner: "advisor", Budget, Sandbox,
        range: (1, 16, 64), Policy,
        on_exceeded: "403, and the operator is not asked",
        test: "waiting_requests_have_a_budget_and_a_timeout",
    }
    ANSWER_WAIT = "advisor.answer_wait" {
        "The wait for the operator's answer under `--ask`",
        owner: "advisor", Time, Message,
        range: (SECOND, 2 * MINUTE, HOUR), Policy,
        on_exceeded: "403",
        test: "waiting_requests_have_a_budget_and_a_timeout",
    }

    LOCAL_BODY_BYTES = "advisor.local_body_bytes" {
        "The body of a request to policy.local",
        owner: "supervisor", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "413, and the connection is closed",
        test: "a_policy_local_body_is_bounded_in_size_and_time",
    }
    LOCAL_READ = "advisor.local_read" {
        "The time to read a request body for policy.local, and to write the response",
        owner: "supervisor", Time, Message,
        range: (15 * SECOND, 15 * SECOND, 15 * SECOND), Platform,
        on_exceeded: "408, and the connection is closed",
        test: "a_policy_local_body_is_bounded_in_size_and_time",
    }
    LOCAL_REQUESTS = "advisor.local_requests" {
        "Concurrent requests to policy.local, not counting long polls",
        owner: "advisor", Budget, Sandbox,
        range: (1, 8, 8), Policy,
        on_exceeded: "503",
        test: "pollers_and_local_requests_have_budgets_of_their_own",
    }
    POLLERS = "advisor.pollers" {
        "Concurrent long polls for the decision on a proposal",
        owner: "advisor", Budget, Sandbox,
        range: (1, 16, 256), Policy,
        on_exceeded: "503",
        test: "pollers_and_local_requests_have_budgets_of_their_own",
    }
    LONG_POLL = "advisor.long_poll" {
        "The duration of a long poll that gives no `timeout`",
        owner: "advisor", Time, Message,
        range: (MINUTE, MINUTE, MINUTE), Platform,
        on_exceeded: "200 with `timed_out`, and the client may poll again",
        test: "a_long_poll_is_clamped",
    }
    LONG_POLL_MOST = "advisor.longest_poll" {
        "The `timeout` that a long poll may ask for. The minimum is 1 s",
        owner: "advisor", Time, Message,
        range: (5 * MINUTE, 5 * MINUTE, 5 * MINUTE), Platform,
        on_exceeded: "The timeout is clamped",
        test: "a_long_poll_is_clamped",
    }
    DENIALS = "advisor.denials" {
        "The latest denials, kept for policy.local and `weir top`",
        owner: "advisor", Count, Sandbox,
        range: (100, 100, 100), Platform,
        on_exceeded: "The oldest denial is dropped",
        test: "denials_are_bounded_in_count_and_length",
    }
    DENIAL_BYTES = "advisor.denial_bytes" {
        "The line that describes one denial",
        owner: "advisor", Size, Message,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The line is truncated, and ends in `...[truncated]`",
        test: "denials_are_bounded_in_count_and_length",
    }
    OPERATIONS = "advisor.proposal_operations" {
        "Operations in one request to policy.local, each of which becomes a proposal",
        owner: "advisor", Count, Message,
        range: (16, 16, 16), Platform,
        on_exceeded: "400",
        test: "proposals_are_bounded",
    }
    PENDING_PROPOSALS = "advisor.pending_proposals" {
        "Proposals that wait for the operator's decision. 0 turns policy.local off",
        owner: "advisor", Count, Sandbox,
        range: (0, 16, 32), Policy,
        on_exceeded: "The proposal is listed in `rejected_chunks`",
        test: "proposals_are_bounded",
    }
    DECIDED_PROPOSALS = "advisor.decided_proposals" {
        "Proposals that are kept after they have been decided",
        owner: "advisor", Count, Sandbox,
        range: (32, 32, 32), Platform,
        on_exceeded: "The oldest proposal is dropped, and a request for it gets \
             `chunk_not_found`",
        test: "proposals_are_bounded",
    }
    PROPOSAL_PARTS = "advisor.proposal_parts" {
        "Programs, endpoints, ports, ranges and rules in one proposal, which the \
         operator has to read",
        owner: "advisor", Count, Message,
        range: (64, 64, 64), Platform,
        on_exceeded: "The proposal is listed in `rejected_chunks`",
        test: "proposals_are_bounded",
    }

    WATCHED_DESTINATIONS = "advisor.watched_destinations" {
        "Destinations for which `weir top` keeps counters",
        owner: "advisor", Count, Sandbox,
        range: (1, 256, 1024), Operator,
        on_exceeded: "The destination that has been idle longest is dropped",
        test: "the_number_of_tracked_destinations_is_bounded",
    }
    OPERATOR_CONNECTIONS = "advisor.operator_connections" {
        "Concurrent connections from `weir top`, `weir answer` and `weir proposals`",
        owner: "daemon", Budget, Sandbox,
        range: (1, 8, 64), Operator,
        on_exceeded: "The command fails, and names this limit",
        test: "the_operator_socket_is_bounded",
    }
    OPERATOR_CALL_BYTES = "advisor.operator_call_bytes" {
        "One call from `weir top`, `weir answer` or `weir proposals`, including its \
         reason",
        owner: "daemon", Size, Message,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The command fails, and names this limit",
        test: "the_operator_socket_is_bounded",
    }
    OPERATOR_WAIT = "advisor.operator_wait" {
        "The time to read a call on the operator's socket, and to write its result",
        owner: "daemon", Time, Connection,
        range: (10 * SECOND, 10 * SECOND, 10 * SECOND), Platform,
        on_exceeded: "The connection is closed",
        test: "the_operator_socket_is_bounded",
    }
}
