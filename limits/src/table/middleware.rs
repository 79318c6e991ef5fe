//! Limits on middleware: the budgets that all stages share, their timeouts, and each part of their
//! requests and results.

use super::row::rows;
use crate::unit::{KIB, MIB, MINUTE, SECOND};

rows! {
    after super::http2::END;

    WORK = "middleware.concurrent_work" {
        "Requests, WebSocket messages and preflights that middleware is handling, from \
         before they are read until they are sent",
        owner: "middleware", Budget, Sandbox,
        range: (1, 32, 32), Policy,
        on_exceeded: "The work waits unread for up to `middleware.admission_wait`",
        test: "old_and_new_registries_share_32_units_of_work",
    }
    WAITERS = "middleware.waiters" {
        "Work that is queued for `middleware.concurrent_work`. Permits go to each \
         destination in turn",
        owner: "middleware", Budget, Sandbox,
        range: (0, 64, 64), Policy,
        on_exceeded: "503 or close 1013, before the body is read, whatever `on_error` \
             says",
        test: "old_and_new_registries_share_32_units_of_work",
    }
    ADMISSION_WAIT = "middleware.admission_wait" {
        "The wait for `middleware.concurrent_work`",
        owner: "middleware", Time, Message,
        range: (10, 2 * MINUTE, 2 * MINUTE), Policy,
        on_exceeded: "503 or close 1013, whatever `on_error` says",
        test: "requests_messages_and_preflights_share_one_wait_queue",
    }
    SESSIONS = "middleware.sessions" {
        "WebSocket sessions that a stage still inspects",
        owner: "middleware", Budget, Sandbox,
        range: (0, 32, 32), Policy,
        on_exceeded: "Each stage fails at once, before its stream opens",
        test: "sessions_are_admitted_without_waiting",
    }
    BODIES = "memory.middleware_bodies" {
        "The part of `memory.bodies` for requests that pass through middleware. Each \
         reserves its largest stage's payload limit",
        owner: "limits", Share, Sandbox,
        range: (4 * MIB, 128 * MIB, 2048 * MIB), Policy,
        on_exceeded: "The request waits unread for up to `memory.body_wait`",
        test: "a_lack_of_memory_is_not_a_stage_failure",
    }
    PAYLOAD_BYTES = "middleware.payload_bytes" {
        "A body or text message that a stage receives or returns. A stage's own limit \
         may be lower: that of `openshell/regex` is 256 KiB",
        owner: "middleware", Size, Message,
        range: (KIB, 4 * MIB, 4 * MIB), Policy,
        on_exceeded: "The stage fails",
        test: "a_payload_is_bounded_in_and_out",
    }
    STAGE_TIMEOUT = "middleware.stage_timeout" {
        "One call to a service whose registration has no `timeout`. A value that a \
         policy sets also caps the services that have one",
        owner: "middleware", Time, Message,
        range: (10, 500, 30 * SECOND), Policy,
        on_exceeded: "The stage fails",
        test: "a_stage_gets_the_shortest_of_its_timeouts",
    }
    CHAIN_TIMEOUT = "middleware.chain_timeout" {
        "The time for all stages of one request or message, from when it has been \
         admitted and read",
        owner: "middleware", Time, Message,
        range: (10, 30 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "The running stage fails, and so does each later stage. If the \
             running stage is a built-in, 503 or close 1013",
        test: "a_chain_has_30_seconds_from_its_admission",
    }
    PREFLIGHT_TIMEOUT = "middleware.preflight_timeout" {
        "The time to ask all stages whether they will inspect a WebSocket session",
        owner: "middleware", Time, Connection,
        range: (10, SECOND, SECOND), Policy,
        on_exceeded: "Each stage that has not answered fails",
        test: "a_preflight_takes_a_second_at_most",
    }
    CONNECT_TIMEOUT = "middleware.connect_timeout" {
        "The time to connect to a service: DNS, TCP, TLS and a first ping",
        owner: "middleware", Time, Connection,
        range: (10, 5 * SECOND, 5 * SECOND), Operator,
        on_exceeded: "The stages that wait for the connection fail, and the next stage \
             reconnects",
        test: "connecting_times_out_after_5_seconds",
    }
    PING_TIMEOUT = "middleware.ping_timeout" {
        "The wait for a service's reply to the ping that it is sent every 10 s",
        owner: "middleware", Time, Connection,
        range: (20 * SECOND, 20 * SECOND, 20 * SECOND), Platform,
        on_exceeded: "The connection is closed, with its calls",
        test: "a_frozen_service_is_detected_by_pings",
    }
    CLOSING_STREAMS = "middleware.closing_streams" {
        "Streams that have been sent `session_end`, and that their service has yet to \
         close",
        owner: "middleware", Budget, Sandbox,
        range: (1, 64, 64), Operator,
        on_exceeded: "The stream is cancelled at once",
        test: "a_service_cannot_keep_ended_streams",
    }
    CLOSE_TIMEOUT = "middleware.close_timeout" {
        "The wait for a service to close a stream after `session_end`",
        owner: "middleware", Time, Connection,
        range: (SECOND, SECOND, SECOND), Platform,
        on_exceeded: "The stream is cancelled",
        test: "a_service_cannot_keep_ended_streams",
    }
    WINDOW_BYTES = "middleware.window_bytes" {
        "The flow-control window of one stream from a service. A distant service needs \
         more for large replacements",
        owner: "middleware", Size, Message,
        range: (64 * KIB, 64 * KIB, 4 * MIB), Operator,
        on_exceeded: "Back-pressure",
        test: "an_unread_stream_blocks_no_other",
    }
    SEND_BUFFER_BYTES = "middleware.send_buffer_bytes" {
        "The send buffer of one stream to a service",
        owner: "middleware", Size, Message,
        range: (16 * KIB, 16 * KIB, 16 * KIB), Platform,
        on_exceeded: "Back-pressure, until the stage's timeout",
        test: "a_payload_is_bounded_in_and_out",
    }
    KEY_FILE_BYTES = "middleware.key_file_bytes" {
        "The file of the key that signs caller tokens",
        owner: "middleware", Size, File,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The key is not used, and weir names the file",
        test: "the_key_file_is_bounded",
    }
    CONTEXT_BYTES = "middleware.context_bytes" {
        "The `context` that a service is sent, encoded",
        owner: "middleware", Size, Message,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_request_is_bounded",
    }
    TARGET_BYTES = "middleware.target_bytes" {
        "The `target` that a service is sent, encoded",
        owner: "middleware", Size, Message,
        range: (32 * KIB, 32 * KIB, 32 * KIB), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_request_is_bounded",
    }
    HEADERS = "middleware.headers" {
        "Header fields that a service is sent",
        owner: "middleware", Count, Message,
        range: (128, 128, 128), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_request_is_bounded",
    }
    HEADER_BYTES = "middleware.header_bytes" {
        "All the header fields that a service is sent, encoded",
        owner: "middleware", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_request_is_bounded",
    }
    SUBPROTOCOLS = "middleware.subprotocols" {
        "Subprotocols that a WebSocket client offers",
        owner: "middleware", Count, Connection,
        range: (32, 32, 32), Platform,
        on_exceeded: "502, whatever `on_error` says",
        test: "subprotocols_are_bounded_whatever_on_error_says",
    }
    SUBPROTOCOL_BYTES = "middleware.subprotocol_bytes" {
        "The names of all the subprotocols that a WebSocket client offers",
        owner: "middleware", Size, Connection,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "502, whatever `on_error` says",
        test: "subprotocols_are_bounded_whatever_on_error_says",
    }
    SELECTED_SUBPROTOCOL_BYTES = "middleware.selected_subprotocol_bytes" {
        "The name of the WebSocket subprotocol that the upstream selects",
        owner: "middleware", Size, Connection,
        range: (256, 256, 256), Platform,
        on_exceeded: "Close 1008, whatever `on_error` says",
        test: "subprotocols_are_bounded_whatever_on_error_says",
    }
    CALL_ID_BYTES = "middleware.call_id_bytes" {
        "The ids in an MCP or JSON-RPC body, which are kept while the stages run so \
         that a denial can answer each call",
        owner: "supervisor", Size, Message,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "A denial is sent as a 403, not as a JSON-RPC error",
        test: "a_denied_call_is_answered_with_its_own_id",
    }
    MANIFEST_BYTES = "middleware.manifest_bytes" {
        "A service's reply to Describe or ValidateConfig",
        owner: "middleware", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The stage fails, and the reply is not read",
        test: "a_manifest_must_fit_the_contract_and_the_registration",
    }
    RESULT_BYTES = "middleware.result_bytes" {
        "A service's reply to any call but Describe and ValidateConfig, as one gRPC \
         message. It is buffered in `memory.scratch`",
        owner: "middleware", Size, Message,
        range: (4_493_376, 4_493_376, 4_493_376), Platform,
        on_exceeded: "The stage fails, and the reply is not read",
        test: "each_part_of_a_result_is_bounded",
    }
    REASON_BYTES = "middleware.reason_bytes" {
        "A result's `reason`",
        owner: "middleware", Size, Message,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_result_is_bounded",
    }
    REASON_CODE_BYTES = "middleware.reason_code_bytes" {
        "A result's `reason_code`",
        owner: "middleware", Size, Message,
        range: (64, 64, 64), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_result_is_bounded",
    }
    MUTATIONS = "middleware.header_mutations" {
        "Header mutations in a result",
        owner: "middleware", Count, Message,
        range: (64, 64, 64), Platform,
        on_exceeded: "The stage fails, unless it denies",
        test: "each_part_of_a_result_is_bounded",
    }
    MUTATION_BYTES = "middleware.header_mutation_bytes" {
        "The names and values of all the header mutations in a result",
        owner: "middleware", Size, Message,
        range: (32 * KIB, 32 * KIB, 32 * KIB), Platform,
        on_exceeded: "The stage fails, unless it denies",
        test: "each_part_of_a_result_is_bounded",
    }
    MUTATION_ENCODED_BYTES = "middleware.header_mutation_encoded_bytes" {
        "All the header mutations in a result, encoded",
        owner: "middleware", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The stage fails, unless it denies",
        test: "padding_counts_towards_the_encoded_limits",
    }
    FINDINGS = "middleware.findings" {
        "Findings in a result",
        owner: "middleware", Count, Message,
        range: (32, 32, 32), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_result_is_bounded",
    }
    FINDING_BYTES = "middleware.finding_bytes" {
        "One finding in a result, encoded",
        owner: "middleware", Size, Message,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_result_is_bounded",
    }
    METADATA_ENTRIES = "middleware.metadata_entries" {
        "Entries in a result's `metadata`",
        owner: "middleware", Count, Message,
        range: (64, 64, 64), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_result_is_bounded",
    }
    METADATA_BYTES = "middleware.metadata_bytes" {
        "All the keys and values in a result's `metadata`",
        owner: "middleware", Size, Message,
        range: (32 * KIB, 32 * KIB, 32 * KIB), Platform,
        on_exceeded: "The stage fails",
        test: "each_part_of_a_result_is_bounded",
    }
    DECODED_BYTES = "middleware.decoded_bytes" {
        "A gzip or zstd body once `weir/secrets` has decompressed it",
        owner: "middleware", Size, Message,
        range: (KIB, 4 * MIB, 16 * MIB), Policy,
        on_exceeded: "The stage fails at the first byte beyond the limit",
        test: "decompression_stops_at_its_limit",
    }
    ZSTD_WINDOW_BYTES = "middleware.zstd_window_bytes" {
        "The window that a zstd body asks for",
        owner: "middleware", Size, Message,
        range: (128 * KIB, 8 * MIB, 8 * MIB), Policy,
        on_exceeded: "The stage fails",
        test: "decompression_stops_at_its_limit",
    }
    SECRET_PATTERNS = "middleware.secret_patterns" {
        "`patterns` in the config of `weir/secrets`",
        owner: "middleware", Count, Sandbox,
        range: (0, 32, 32), Policy,
        on_exceeded: "The policy does not load",
        test: "custom_patterns_are_validated_and_limited",
    }
    SECRET_PATTERN_BYTES = "middleware.secret_pattern_bytes" {
        "One of the `patterns` of `weir/secrets`, compiled",
        owner: "middleware", Size, Sandbox,
        range: (KIB, 32 * KIB, MIB), Operator,
        on_exceeded: "The policy does not load",
        test: "custom_patterns_are_validated_and_limited",
    }
}
