//! Credentials, tokens, signing, the corporate proxy and inference.local.

use super::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::middleware::END;

    SECRET_BYTES = "credentials.secret_bytes" {
        "One secret or token, and so what scrubbing can hold back of a reply",
        owner: "credentials", Size, File,
        range: (64, 8 * KIB, 16 * KIB), Operator,
        on_exceeded: "Start-up fails, or a reload withholds the secret; for a token, 502",
        test: "a_secret_is_one_line_of_bounded_size",
    }
    COMMAND_WAIT = "credentials.command_wait" {
        "A command that prints a secret",
        owner: "credentials", Time, Sandbox,
        range: (100, MINUTE, 10 * MINUTE), Operator,
        on_exceeded: "The command is killed. Start-up fails, or the secret is withheld",
        test: "a_command_that_fails_or_hangs_is_named",
    }
    HELD = "memory.credential_bodies" {
        "The part of `memory.bodies` for bodies that are rewritten or signed, and for requests to inference.local",
        owner: "limits", Share, Sandbox,
        range: (10 * MIB, 128 * MIB, 2048 * MIB), Policy,
        on_exceeded: "The request waits, unread, within `memory.body_wait`",
        test: "signed_bodies_draw_on_the_byte_budget",
    }
    BODY_BYTES = "credentials.body_bytes" {
        "A request body in which placeholders are swapped",
        owner: "credentials", Size, Message,
        range: (KIB, 256 * KIB, 256 * KIB), Policy,
        on_exceeded: "413",
        test: "a_rewritten_body_is_bounded",
    }
    GROWTH_BYTES = "credentials.growth_bytes" {
        "What secrets add to one head, body or WebSocket message",
        owner: "credentials", Size, Message,
        range: (KIB, 32 * KIB, 32 * KIB), Policy,
        on_exceeded: "413, or close 1009",
        test: "the_growth_of_a_message_from_injection_is_limited",
    }
    DECODED_BYTES = "credentials.decoded_bytes" {
        "A reply that came compressed, once it is decoded for scrubbing. It is never held whole",
        owner: "credentials", Size, Message,
        range: (KIB, 256 * MIB, 4096 * MIB), Policy,
        on_exceeded: "The reply is cut off",
        test: "a_compressed_response_is_decoded_within_a_limit",
    }
    SIGNED_BYTES = "sigv4.body_bytes" {
        "A request body that weir hashes for its signature. At most half of `memory.bodies`",
        owner: "credentials", Size, Message,
        range: (KIB, 10 * MIB, 10 * MIB), Policy,
        on_exceeded: "413",
        test: "signed_bodies_draw_on_the_byte_budget",
    }
    TOKEN_REQUEST = "tokens.request" {
        "Fetching one token: the Workload API, the lock on a refresh token, connecting and the reply",
        owner: "credentials", Time, Message,
        range: (100, 30 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "502 for every request that waits for it",
        test: "one_fetch_serves_many_waiters_within_its_deadline",
    }
    TOKEN_REPLY_BYTES = "tokens.reply_bytes" {
        "The reply of a token endpoint, or of the Workload API",
        owner: "credentials", Size, Message,
        range: (KIB, 64 * KIB, 64 * KIB), Policy,
        on_exceeded: "502",
        test: "an_invalid_token_response_gives_a_typed_error",
    }
    TOKEN_CACHE = "tokens.cache_entries" {
        "Tokens that are kept or being fetched",
        owner: "credentials", Count, Sandbox,
        range: (1, 32, 64), Operator,
        on_exceeded: "The least recently used is dropped, and fetched again when it is needed",
        test: "the_least_recently_used_token_is_evicted",
    }
    TOKEN_DEFAULT_LIFE = "tokens.default_life" {
        "The life of a token whose reply gives none",
        owner: "credentials", Time, Sandbox,
        range: (SECOND, 5 * MINUTE, 5 * MINUTE), Policy,
        on_exceeded: "The next request fetches another",
        test: "a_token_is_cached_no_longer_than_any_of_its_limits",
    }
    TOKEN_LIFE = "tokens.longest_life" {
        "The life of any token. A profile can only shorten it",
        owner: "credentials", Time, Sandbox,
        range: (SECOND, HOUR, HOUR), Policy,
        on_exceeded: "The next request fetches another",
        test: "a_token_is_cached_no_longer_than_any_of_its_limits",
    }
    TOKEN_MARGIN = "tokens.expiry_margin" {
        "How long before the end of its life a token is given up",
        owner: "credentials", Time, Sandbox,
        range: (30 * SECOND, 30 * SECOND, 30 * SECOND), Platform,
        on_exceeded: "The next request fetches another",
        test: "a_token_is_cached_no_longer_than_any_of_its_limits",
    }
    PROXY_HEAD_BYTES = "upstream_proxy.response_head_bytes" {
        "The corporate proxy's answer to CONNECT",
        owner: "net", Size, Connection,
        range: (KIB, 8 * KIB, 8 * KIB), Policy,
        on_exceeded: "502",
        test: "the_proxy_response_head_is_bounded_and_later_bytes_belong_to_the_tunnel",
    }
    PROXY_LOGIN_BYTES = "upstream_proxy.auth_file_bytes" {
        "The file that holds the corporate proxy's login",
        owner: "cli", Size, File,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "Start-up fails",
        test: "a_bad_proxy_setting_stops_start_up_and_shows_no_password",
    }
    PROXY_HANDSHAKE = "upstream_proxy.handshake" {
        "Opening a tunnel through the corporate proxy, shared between the destination's addresses",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "504. Nothing is dialled directly instead",
        test: "addresses_share_the_proxys_deadline_and_none_is_dialled",
    }
    INFERENCE_REQUEST_BYTES = "inference.request_bytes" {
        "A request to inference.local. At most half of `memory.bodies`",
        owner: "credentials", Size, Message,
        range: (KIB, 10 * MIB, 10 * MIB), Policy,
        on_exceeded: "413",
        test: "inference_bounds_the_request_and_the_reply",
    }
    INFERENCE_CHUNKS = "inference.request_chunks" {
        "The HTTP/1 chunks of a request to inference.local",
        owner: "supervisor", Count, Message,
        range: (1, 4096, 4096), Policy,
        on_exceeded: "400",
        test: "inference_bounds_the_request_and_the_reply",
    }
    INFERENCE_REPLY_BYTES = "inference.reply_bytes" {
        "A model's reply. It is never held whole",
        owner: "supervisor", Size, Message,
        range: (KIB, 32 * MIB, 1024 * MIB), Policy,
        on_exceeded: "502, or an error event and then a cut once it has begun",
        test: "inference_bounds_the_request_and_the_reply",
    }
    INFERENCE_CALL = "inference.call" {
        "A whole call that is not a generation: embeddings, the list of models, a Bedrock invocation",
        owner: "supervisor", Time, Message,
        range: (100, MINUTE, HOUR), Policy,
        on_exceeded: "503, or a cut once the reply has begun",
        test: "inference_times_out_on_a_silent_model",
    }
    INFERENCE_IDLE = "inference.stream_idle" {
        "Silence in a model's streamed reply, after its head",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, HOUR), Policy,
        on_exceeded: "An error event, and then a cut",
        test: "inference_times_out_on_a_silent_model",
    }
}
