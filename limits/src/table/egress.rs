//! Connections, names and TLS.

use super::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after 0;

    CONNECTIONS = "egress.connections" {
        "Open client connections. Lowered at start to fit the descriptor limit",
        owner: "supervisor", Budget, Sandbox,
        range: (2, 2048, 65_536), Policy,
        on_exceeded: "The longest-idle keep-alive connection is closed to make room; with none, the new one waits",
        test: "connections_are_capped_and_the_longest_idle_is_evicted",
    }
    CONNECTION_WAITERS = "egress.connection_waiters" {
        "Accepted connections that wait for a place",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 16, 1024), Policy,
        on_exceeded: "503, then close",
        test: "connections_past_the_cap_wait_and_then_are_shed",
    }
    ADMISSION = "egress.admission_wait" {
        "The wait for a place among the connections",
        owner: "supervisor", Time, Connection,
        range: (10, SECOND, 30 * SECOND), Policy,
        on_exceeded: "503, then close",
        test: "connections_past_the_cap_wait_and_then_are_shed",
    }
    DESTINATION_SHARE = "egress.destination_percent" {
        "The share of `egress.connections`, and of `http2.streams`, that one host may hold, on all its ports",
        owner: "supervisor", Count, Destination,
        range: (1, 50, 100), Policy,
        on_exceeded: "Its longest-idle keep-alive connection is closed to make room; with none, 503",
        test: "one_destination_may_use_half_of_the_connections",
    }
    OPENING = "egress.first_bytes" {
        "Silence on a new connection, where the client has to speak first",
        owner: "supervisor", Time, Connection,
        range: (100, 30 * SECOND, MINUTE), Policy,
        on_exceeded: "Close",
        test: "a_silent_connection_is_closed",
    }
    REFUSAL = "egress.refusal" {
        "The wait for a refused client's request, so that it can be told why",
        owner: "supervisor", Time, Connection,
        range: (100, 5 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "Close",
        test: "a_denied_captured_connection_that_stays_silent_times_out",
    }
    CONNECT = "egress.connect" {
        "Opening a TCP connection to a destination, shared between its addresses",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, MINUTE), Policy,
        on_exceeded: "504",
        test: "addresses_share_the_connect_deadline",
    }
    STALL = "egress.stall" {
        "Silence in a streamed body, and a peer that takes no bytes",
        owner: "net", Time, Connection,
        range: (SECOND, 30 * MINUTE, 24 * HOUR), Policy,
        on_exceeded: "Both sides are cut off, so that the body does not look complete",
        test: "a_stream_may_be_silent_until_the_stall_timeout",
    }
    TUNNEL_IDLE = "egress.tunnel_idle" {
        "Silence in both directions of a tunnel",
        owner: "supervisor", Time, Connection,
        range: (SECOND, 24 * HOUR, 720 * HOUR), Policy,
        on_exceeded: "Reset",
        test: "an_idle_tunnel_times_out",
    }
    SOCKET_BUFFER = "egress.socket_buffer_bytes" {
        "The kernel's buffer for each direction of a client's or an upstream's socket. With 0, the kernel sizes it",
        owner: "net", Size, Connection,
        range: (0, 0, 64 * 1024 * KIB), Operator,
        on_exceeded: "Back-pressure. A connection carries about half of it in each round trip",
        test: "test_the_small_ceiling_holds",
    }
    PIPES = "egress.pipes" {
        "Pipes through which busy tunnels move bytes inside the kernel",
        owner: "net", Budget, Sandbox,
        range: (1, 8, 8), Operator,
        on_exceeded: "The tunnel goes on through a relay buffer",
        test: "an_idle_splice_releases_its_pipe_and_nothing_is_spliced_without_one",
    }
    PIPE_BYTES = "egress.pipe_bytes" {
        "One such pipe",
        owner: "net", Size, Connection,
        range: (64 * KIB, 256 * KIB, 1024 * KIB), Operator,
        on_exceeded: "Back-pressure: the source is not read until the pipe is empty",
        test: "a_transfer_larger_than_its_pipe_arrives_whole",
    }
    PIPE_GATHER = "egress.pipe_gather" {
        "How long a tunnel waits for half a pipe to gather, once it has moved 1 MiB since this last ran out",
        owner: "net", Time, Connection,
        range: (1, 1, 100), Operator,
        on_exceeded: "What has come is sent, and so is each later piece at once",
        test: "what_follows_a_bulk_transfer_is_not_kept_waiting_for_more",
    }
    PIPE_IDLE = "egress.pipe_idle" {
        "Silence during which a tunnel keeps its pipe",
        owner: "net", Time, Connection,
        range: (10, 250, 10 * SECOND), Operator,
        on_exceeded: "The pipe is closed, and the tunnel goes on",
        test: "an_idle_splice_releases_its_pipe_and_nothing_is_spliced_without_one",
    }
    CLOSE = "egress.close" {
        "Closing a connection whose peer does not read or keeps sending",
        owner: "net", Time, Connection,
        range: (100, 2 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "The socket is dropped",
        test: "closing_times_out_if_the_peer_does_not_respond",
    }
    IDLE_UPSTREAMS = "egress.idle_upstreams" {
        "Upstream connections kept for the next request",
        owner: "net", Budget, Sandbox,
        range: (0, 64, 1024), Policy,
        on_exceeded: "The oldest is closed; if that is for the same destination, the new one stays with its client instead",
        test: "the_oldest_idle_upstream_is_evicted",
    }
    UPSTREAM_IDLE = "egress.upstream_idle" {
        "How long an unused upstream connection is kept",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, 10 * MINUTE), Policy,
        on_exceeded: "Close",
        test: "an_idle_upstream_expires",
    }
    UPSTREAM_AGE = "egress.upstream_age" {
        "How long an upstream connection takes new requests, unless NTLM or Negotiate has authenticated it",
        owner: "net", Time, Connection,
        range: (100, 10 * MINUTE, 24 * HOUR), Policy,
        on_exceeded: "It is closed when its requests have ended, and the next one is dialled and verified afresh",
        test: "a_busy_upstream_is_retired_at_its_maximum_age",
    }
    ALPN_PROBE = "egress.alpn_probe" {
        "Asking an origin that chose no protocol whether it wants HTTP/2, before a request that can't be sent twice",
        owner: "supervisor", Time, Destination,
        range: (10, SECOND, 30 * SECOND), Policy,
        on_exceeded: "The request goes over HTTP/1.1, if the origin has kept that connection open",
        test: "test_a_post_reaches_an_origin_without_alpn_that_serves_one_connection_at_a_time",
    }
    ORIGIN_PROTOCOLS = "egress.origin_protocols" {
        "Origins that chose no protocol through ALPN, whose version of HTTP is remembered",
        owner: "net", Budget, Sandbox,
        range: (1, 256, 256), Policy,
        on_exceeded: "The least recently used is forgotten, and is asked again",
        test: "the_origin_protocol_cache_is_bounded",
    }

    HANDSHAKE_IDLE = "tls.handshake_idle" {
        "Silence during a TLS handshake, with a client or an upstream, and before an upstream's first HTTP/2 frames",
        owner: "net", Time, Connection,
        range: (100, 15 * SECOND, MINUTE), Policy,
        on_exceeded: "A client is closed; an upstream's silence is a 504",
        test: "a_stalled_handshake_times_out",
    }
    HANDSHAKE_TOTAL = "tls.handshake_total" {
        "A whole TLS handshake",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, 2 * MINUTE), Policy,
        on_exceeded: "A client is closed; an upstream's slowness is a 504",
        test: "a_slow_handshake_times_out",
    }
    HANDSHAKE_BYTES = "tls.client_handshake_bytes" {
        "What a client may have sent while its handshake is still unfinished",
        owner: "net", Size, Connection,
        range: (4 * KIB, 16 * KIB, 16 * KIB), Policy,
        on_exceeded: "Close",
        test: "an_oversized_client_hello_is_rejected",
    }
    CERTIFICATE_CACHE = "tls.certificate_cache" {
        "Hosts whose certificate is kept",
        owner: "net", Budget, Sandbox,
        range: (1, 256, 256), Policy,
        on_exceeded: "The cache is cleared before another host is added",
        test: "the_certificate_cache_is_cleared_when_full",
    }
    ROOTS_BYTES = "tls.roots_file_bytes" {
        "A file of trusted certificates",
        owner: "net", Size, File,
        range: (4 * MIB, 4 * MIB, 4 * MIB), Platform,
        on_exceeded: "One that the operator file names is refused. The system's, or `SSL_CERT_FILE`, adds no roots",
        test: "a_file_of_roots_is_read_within_its_bound",
    }

    LOOKUP = "dns.lookup" {
        "Resolving a name upstream, its wait for a turn included",
        owner: "net", Time, Connection,
        range: (100, 10 * SECOND, MINUTE), Policy,
        on_exceeded: "502",
        test: "a_lookup_times_out",
    }
    LOOKUPS = "dns.concurrent_lookups" {
        "Upstream look-ups under way",
        owner: "net", Budget, Sandbox,
        range: (1, 8, 256), Policy,
        on_exceeded: "The look-up waits its turn, within `dns.lookup`",
        test: "concurrent_lookups_are_bounded",
    }
    LOOKUP_WAITERS = "dns.lookup_waiters" {
        "Look-ups that wait for a turn",
        owner: "net", Budget, Sandbox,
        range: (0, 2048, 65_536), Policy,
        on_exceeded: "502",
        test: "concurrent_lookups_are_bounded",
    }
    ADDRESSES = "dns.addresses" {
        "Addresses kept from one answer. All are checked first",
        owner: "net", Count, Destination,
        range: (1, 16, 64), Policy,
        on_exceeded: "The rest are not dialled",
        test: "the_address_list_is_truncated_after_all_are_checked",
    }
    DNS_CACHE = "dns.cache_entries" {
        "Upstream answers kept until their TTL ends",
        owner: "net", Budget, Sandbox,
        range: (1, 256, 4096), Policy,
        on_exceeded: "The least recently used is dropped",
        test: "the_least_recently_used_answer_is_evicted",
    }
    RESOLVER_FILE_BYTES = "dns.file_bytes" {
        "/etc/hosts, and /etc/resolv.conf",
        owner: "net", Size, File,
        range: (16 * MIB, 16 * MIB, 16 * MIB), Platform,
        on_exceeded: "Look-ups fail with 502, which names the file",
        test: "a_resolver_file_is_read_within_its_bound",
    }
    RESOLVER_FILE_CHECK = "dns.file_check" {
        "The least time between two checks of those files for a change, and the longest that a look-up waits for one",
        owner: "net", Time, Sandbox,
        range: (10, 100, MINUTE), Operator,
        on_exceeded: "The look-up uses the files as they were last read",
        test: "a_changed_hosts_file_is_reloaded",
    }
    QUERY_QUEUE = "dns.queued_queries" {
        "Datagrams from the sandbox that wait for an answer. Sockets take turns, and one may have a quarter",
        owner: "net", Budget, Sandbox,
        range: (4, 1024, 1024), Policy,
        on_exceeded: "A socket with a backlog is throttled: the kernel passes one in 256 of its queries. Any other displaces a query",
        test: "a_flooding_socket_is_throttled_and_a_quiet_one_is_served",
    }
    FLOOD_PAUSE = "dns.flood_pause" {
        "The silence after which a throttled socket is served in full again",
        owner: "net", Time, Sandbox,
        range: (10, 500, 10 * SECOND), Operator,
        on_exceeded: "Until then, most of its queries are dropped",
        test: "a_flooding_socket_is_throttled_and_a_quiet_one_is_served",
    }
    THROTTLED_SOCKETS = "dns.throttled_sockets" {
        "Sockets that are throttled at once. A jump in the kernel's filter can't span many more",
        owner: "net", Budget, Sandbox,
        range: (1, 250, 250), Operator,
        on_exceeded: "Another that floods is not throttled, and still only takes its turn",
        test: "the_number_of_throttled_sockets_is_bounded",
    }
    GUEST_QUERIES = "dns.guest_queries" {
        "A VM's datagrams that are with the supervisor at once, each on one of `vm.streams`",
        owner: "sandbox", Count, Sandbox,
        range: (32, 32, 32), Platform,
        on_exceeded: "The next waits among `dns.queued_queries`",
        test: "test_a_guests_queries_wait_their_turn_and_its_flood_spares_connections",
    }
    RECORD_LOOKUPS = "dns.record_lookups" {
        "Those of `dns.concurrent_lookups` that may be for SRV or TXT records",
        owner: "net", Budget, Sandbox,
        range: (1, 2, 64), Policy,
        on_exceeded: "The look-up waits its turn, within `dns.lookup`",
        test: "record_lookups_leave_permits_for_address_lookups",
    }
    SLOW_QUERIES = "dns.pending_answers" {
        "Datagrams whose answer waits for an upstream server or for a sidecar's journal. SRV and TXT may take half",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 512, 512), Policy,
        on_exceeded: "SERVFAIL",
        test: "pending_answers_are_bounded_and_block_no_others",
    }
    RECORD_BYTES = "dns.record_bytes" {
        "The SRV or TXT records of one name",
        owner: "net", Size, Message,
        range: (512, 8 * KIB, 8 * KIB), Policy,
        on_exceeded: "SERVFAIL",
        test: "forwarded_records_are_bounded_in_size",
    }
    WILDCARD_QUERIES = "dns.wildcard_queries" {
        "Different SRV and TXT questions, in a sandbox's life, about names that only a wildcard allows, or about an unusual service",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 16, 1024), Policy,
        on_exceeded: "An empty answer, and a line in the summary",
        test: "record_queries_under_a_wildcard_are_bounded",
    }
    QUERY_BYTES = "dns.query_bytes" {
        "A query from the sandbox",
        owner: "supervisor", Size, Message,
        range: (1232, 1232, 1232), Platform,
        on_exceeded: "FORMERR over UDP; close over TCP",
        test: "an_oversize_query_is_rejected",
    }
    ALLOWED_NAMES = "dns.allowed_names" {
        "Allowed names that have a fake address, which is never given to another name",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 8192, 65_000), Policy,
        on_exceeded: "The pattern with the most names loses its least recently used, whose address is then refused",
        test: "a_full_table_evicts_from_the_largest_pattern",
    }
    DENIED_NAMES = "dns.denied_names" {
        "Denied names that have a fake address, from the upper half of the range",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 1024, 65_000), Policy,
        on_exceeded: "The least recently used name loses its address",
        test: "a_denied_names_address_never_leads_to_another_host",
    }
}
