//! Learning, questions, policy.local, and the operator's service.

use super::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::delegate::END;

    LEARNT_DESTINATIONS = "advisor.learnt_destinations" {
        "Pairs of a program and a destination that `--learn` keeps rules for",
        owner: "advisor", Count, Sandbox,
        range: (1, 256, 1024), Operator,
        on_exceeded: "The traffic goes on and gets no rule, and weir says so when it writes the policy",
        test: "learning_is_bounded_and_warns_of_skipped_requests",
    }
    LEARNT_RULES = "advisor.learnt_rules" {
        "Path patterns, tools, methods and GraphQL fields that `--learn` keeps",
        owner: "advisor", Count, Sandbox,
        range: (1, 2048, 8192), Operator,
        on_exceeded: "The traffic goes on and gets no rule, and weir says so when it writes the policy",
        test: "learning_is_bounded_and_warns_of_skipped_requests",
    }
    NAMES = "advisor.names_per_request" {
        "Calls or GraphQL root fields of one request that are learnt or asked about by name",
        owner: "advisor", Count, Message,
        range: (64, 64, 64), Platform,
        on_exceeded: "It is known by its method and path alone",
        test: "an_oversized_batch_gets_a_rule_on_method_and_path",
    }
    BODIES = "advisor.body_bytes" {
        "Bodies that are read for `--learn`, `--ask` or policy.local",
        owner: "supervisor", Share, Sandbox,
        range: (4 * MIB, 16 * MIB, 64 * MIB), Policy,
        on_exceeded: "The request waits unread, within `memory.body_wait`, and then gets 503",
        test: "advisor_bodies_have_their_own_memory_share",
    }
    FIRST_BYTES = "advisor.first_bytes" {
        "Under `--learn` or `--ask`, the wait for a client that no rule allows to speak",
        owner: "supervisor", Time, Connection,
        range: (100, SECOND, MINUTE), Operator,
        on_exceeded: "Its server is taken to speak first, so the whole connection is learnt or asked about",
        test: "a_silent_client_is_asked_about_as_a_connection",
    }
    HELD_REQUESTS = "advisor.held_requests" {
        "Requests that `--ask` holds at once",
        owner: "advisor", Budget, Sandbox,
        range: (1, 16, 64), Policy,
        on_exceeded: "403, and nobody is asked",
        test: "waiting_requests_have_a_budget_and_a_timeout",
    }
    ANSWER_WAIT = "advisor.answer_wait" {
        "The wait for a person's answer",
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
        "Reading that body, and writing the answer",
        owner: "supervisor", Time, Message,
        range: (15 * SECOND, 15 * SECOND, 15 * SECOND), Platform,
        on_exceeded: "408, and the connection is closed",
        test: "a_policy_local_body_is_bounded_in_size_and_time",
    }
    LOCAL_REQUESTS = "advisor.local_requests" {
        "Requests to policy.local at once, apart from long-polls",
        owner: "advisor", Budget, Sandbox,
        range: (1, 8, 8), Policy,
        on_exceeded: "503",
        test: "pollers_and_local_requests_have_budgets_of_their_own",
    }
    POLLERS = "advisor.pollers" {
        "Long-polls for a proposal's decision at once",
        owner: "advisor", Budget, Sandbox,
        range: (1, 16, 256), Policy,
        on_exceeded: "503",
        test: "pollers_and_local_requests_have_budgets_of_their_own",
    }
    LONG_POLL = "advisor.long_poll" {
        "A long-poll that gives no `timeout`",
        owner: "advisor", Time, Message,
        range: (MINUTE, MINUTE, MINUTE), Platform,
        on_exceeded: "200 with `timed_out`, and the client may poll again",
        test: "a_long_poll_is_clamped",
    }
    LONG_POLL_MOST = "advisor.longest_poll" {
        "The `timeout` of a long-poll, which is also at least 1 s",
        owner: "advisor", Time, Message,
        range: (5 * MINUTE, 5 * MINUTE, 5 * MINUTE), Platform,
        on_exceeded: "It is clamped",
        test: "a_long_poll_is_clamped",
    }
    DENIALS = "advisor.denials" {
        "The latest denials, kept for policy.local and `weir top`",
        owner: "advisor", Count, Sandbox,
        range: (100, 100, 100), Platform,
        on_exceeded: "The oldest is forgotten",
        test: "denials_are_bounded_in_count_and_length",
    }
    DENIAL_BYTES = "advisor.denial_bytes" {
        "The line of one denial",
        owner: "advisor", Size, Message,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "It is cut, and ends in `...[truncated]`",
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
        "Proposals that wait for a person. 0 turns policy.local off",
        owner: "advisor", Count, Sandbox,
        range: (0, 16, 32), Policy,
        on_exceeded: "The proposal is among `rejected_chunks`",
        test: "proposals_are_bounded",
    }
    DECIDED_PROPOSALS = "advisor.decided_proposals" {
        "Proposals that are remembered once they are decided",
        owner: "advisor", Count, Sandbox,
        range: (32, 32, 32), Platform,
        on_exceeded: "The oldest is forgotten, and is then `chunk_not_found`",
        test: "proposals_are_bounded",
    }
    PROPOSAL_PARTS = "advisor.proposal_parts" {
        "Programs, endpoints, ports, ranges and rules in one proposal, which a person has to read",
        owner: "advisor", Count, Message,
        range: (64, 64, 64), Platform,
        on_exceeded: "The proposal is among `rejected_chunks`",
        test: "proposals_are_bounded",
    }

    WATCHED_DESTINATIONS = "advisor.watched_destinations" {
        "Destinations that `weir top` has counts for",
        owner: "advisor", Count, Sandbox,
        range: (1, 256, 1024), Operator,
        on_exceeded: "The one that has been quiet longest is forgotten",
        test: "the_number_of_tracked_destinations_is_bounded",
    }
    OPERATOR_CONNECTIONS = "advisor.operator_connections" {
        "Connections from `weir top`, `weir answer` and `weir proposals` at once",
        owner: "cli", Budget, Sandbox,
        range: (1, 8, 64), Operator,
        on_exceeded: "The command fails, and names this limit",
        test: "the_operator_socket_is_bounded",
    }
    OPERATOR_CALL_BYTES = "advisor.operator_call_bytes" {
        "One call from those commands, with its reason",
        owner: "cli", Size, Message,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The command fails, and names this limit",
        test: "the_operator_socket_is_bounded",
    }
    OPERATOR_WAIT = "advisor.operator_wait" {
        "Reading that call, and writing its outcome",
        owner: "cli", Time, Connection,
        range: (10 * SECOND, 10 * SECOND, 10 * SECOND), Platform,
        on_exceeded: "The connection is closed",
        test: "the_operator_socket_is_bounded",
    }
}
