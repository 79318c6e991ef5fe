//! Limits on secrets, credential injection and redaction, tokens, SigV4 signing, the corporate
//! proxy and inference.local.

use super::row::rows;
use crate::unit::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after super::middleware::END;

    SECRET_BYTES = "credentials.secret_bytes" {
        "One secret or token. This also bounds how much of a response redaction can \
         delay",
        owner: "credentials", Size, File,
        range: (64, 8 * KIB, 16 * KIB), Operator,
        on_exceeded: "Start-up fails, or a reload withholds the secret. An oversized \
             token causes a 502",
        test: "a_secret_is_one_line_of_bounded_size",
    }
    COMMAND_WAIT = "credentials.command_wait" {
        "The run time of a command that prints a secret",
        owner: "secrets", Time, Sandbox,
        range: (100, MINUTE, 10 * MINUTE), Operator,
        on_exceeded: "The command is killed. Start-up fails, or the secret is withheld",
        test: "a_command_that_fails_or_hangs_is_named",
    }
    HELD = "memory.credential_bodies" {
        "The part of `memory.bodies` for bodies that are rewritten or signed, and for \
         requests to inference.local",
        owner: "limits", Share, Sandbox,
        range: (10 * MIB, 128 * MIB, 2048 * MIB), Policy,
        on_exceeded: "The request waits unread for up to `memory.body_wait`",
        test: "signed_bodies_draw_on_the_byte_budget",
    }
    BODY_BYTES = "credentials.body_bytes" {
        "A request body into which secrets are injected",
        owner: "credentials", Size, Message,
        range: (KIB, 256 * KIB, 256 * KIB), Policy,
        on_exceeded: "413",
        test: "a_rewritten_body_is_bounded",
    }
    GROWTH_BYTES = "credentials.growth_bytes" {
        "The bytes that injection adds to one head, body or WebSocket message",
        owner: "credentials", Size, Message,
        range: (KIB, 32 * KIB, 32 * KIB), Policy,
        on_exceeded: "413, or close 1009",
        test: "the_growth_of_a_message_from_injection_is_limited",
    }
    DECODED_BYTES = "credentials.decoded_bytes" {
        "A compressed response, once it is decompressed for redaction. It is streamed, \
         not buffered",
        owner: "credentials", Size, Message,
        range: (KIB, 256 * MIB, 4096 * MIB), Policy,
        on_exceeded: "The response is aborted",
        test: "a_compressed_response_is_decoded_within_a_limit",
    }
    SIGNED_BYTES = "sigv4.body_bytes" {
        "A request body that weir hashes for a SigV4 signature. The limit is at most \
         half of `memory.bodies`",
        owner: "credentials", Size, Message,
        range: (KIB, 10 * MIB, 10 * MIB), Policy,
        on_exceeded: "413",
        test: "signed_bodies_draw_on_the_byte_budget",
    }
    TOKEN_REQUEST = "tokens.request" {
        "The time to fetch one token, including the Workload API, the lock on a \
         refresh token, connecting and the response",
        owner: "credentials", Time, Message,
        range: (100, 30 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "502 for every request that waits for the token",
        test: "one_fetch_serves_many_waiters_within_its_deadline",
    }
    TOKEN_REPLY_BYTES = "tokens.reply_bytes" {
        "A response from a token endpoint or from the Workload API",
        owner: "credentials", Size, Message,
        range: (KIB, 64 * KIB, 64 * KIB), Policy,
        on_exceeded: "502",
        test: "an_invalid_token_response_gives_a_typed_error",
    }
    TOKEN_CACHE = "tokens.cache_entries" {
        "Tokens that are cached or being fetched",
        owner: "credentials", Count, Sandbox,
        range: (1, 32, 64), Operator,
        on_exceeded: "The least recently used token is evicted, and is fetched again \
             when it is needed",
        test: "the_least_recently_used_token_is_evicted",
    }
    TOKEN_DEFAULT_LIFE = "tokens.default_life" {
        "The lifetime of a token whose response gives none",
        owner: "credentials", Time, Sandbox,
        range: (SECOND, 5 * MINUTE, 5 * MINUTE), Policy,
        on_exceeded: "The next request fetches a new token",
        test: "a_token_is_cached_no_longer_than_any_of_its_limits",
    }
    TOKEN_LIFE = "tokens.longest_life" {
        "The lifetime of any token. A profile can only shorten it",
        owner: "credentials", Time, Sandbox,
        range: (SECOND, HOUR, HOUR), Policy,
        on_exceeded: "The next request fetches a new token",
        test: "a_token_is_cached_no_longer_than_any_of_its_limits",
    }
    TOKEN_MARGIN = "tokens.expiry_margin" {
        "How long before its expiry a token stops being used",
        owner: "credentials", Time, Sandbox,
        range: (30 * SECOND, 30 * SECOND, 30 * SECOND), Platform,
        on_exceeded: "The next request fetches a new token",
        test: "a_token_is_cached_no_longer_than_any_of_its_limits",
    }
    PROXY_HEAD_BYTES = "upstream_proxy.response_head_bytes" {
        "The head of the corporate proxy's response to CONNECT",
        owner: "net", Size, Connection,
        range: (KIB, 8 * KIB, 8 * KIB), Policy,
        on_exceeded: "502",
        test: "the_proxy_response_head_is_bounded_and_later_bytes_belong_to_the_tunnel",
    }
    PROXY_LOGIN_BYTES = "upstream_proxy.auth_file_bytes" {
        "The file that holds the corporate proxy's login",
        owner: "daemon", Size, File,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "Start-up fails",
        test: "a_bad_proxy_setting_stops_start_up_and_shows_no_password",
    }
    PROXY_HANDSHAKE = "upstream_proxy.handshake" {
        "The time to open a tunnel through the corporate proxy, divided among the \
         destination's addresses",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "504. weir does not fall back to a direct connection",
        test: "addresses_share_the_proxys_deadline_and_none_is_dialled",
    }
    INFERENCE_REQUEST_BYTES = "inference.request_bytes" {
        "A request to inference.local. The limit is at most half of `memory.bodies`",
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
        "A model's response through inference.local. It is streamed, not buffered",
        owner: "supervisor", Size, Message,
        range: (KIB, 32 * MIB, 1024 * MIB), Policy,
        on_exceeded: "502. If the response has begun, it gets an error event and is \
             aborted",
        test: "inference_bounds_the_request_and_the_reply",
    }
    INFERENCE_CALL = "inference.call" {
        "The total time of a call that does not generate text: embeddings, the list of \
         models or a Bedrock invocation",
        owner: "supervisor", Time, Message,
        range: (100, MINUTE, HOUR), Policy,
        on_exceeded: "503. If the response has begun, it is aborted",
        test: "inference_times_out_on_a_silent_model",
    }
    INFERENCE_IDLE = "inference.stream_idle" {
        "The idle time in a model's streamed response, after its head",
        owner: "supervisor", Time, Message,
        range: (100, 2 * MINUTE, HOUR), Policy,
        on_exceeded: "The response gets an error event and is aborted",
        test: "inference_times_out_on_a_silent_model",
    }
}
