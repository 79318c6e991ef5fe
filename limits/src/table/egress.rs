//! Limits on client and upstream connections, TLS handshakes and DNS.

use super::row::rows;
use crate::unit::{HOUR, KIB, MIB, MINUTE, SECOND};

rows! {
    after 0;

    CONNECTIONS = "egress.connections" {
        "Open client connections. The limit is lowered at start-up to fit the file \
         descriptor limit",
        owner: "supervisor", Budget, Sandbox,
        range: (2, 2048, 65_536), Policy,
        on_exceeded: "The longest-idle keep-alive connection is closed. If there is \
             none, the new connection waits",
        test: "connections_are_capped_and_the_longest_idle_is_evicted",
    }
    CONNECTION_WAITERS = "egress.connection_waiters" {
        "Accepted connections that are queued for `egress.connections`",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 16, 1024), Policy,
        on_exceeded: "503, and the connection is closed",
        test: "connections_past_the_cap_wait_and_then_are_shed",
    }
    ADMISSION = "egress.admission_wait" {
        "A new connection's wait for `egress.connections`",
        owner: "supervisor", Time, Connection,
        range: (10, SECOND, 30 * SECOND), Policy,
        on_exceeded: "503, and the connection is closed",
        test: "connections_past_the_cap_wait_and_then_are_shed",
    }
    DESTINATION_SHARE = "egress.destination_percent" {
        "The percentage of `egress.connections`, and of `http2.streams`, that one host \
         may use across all its ports",
        owner: "supervisor", Count, Destination,
        range: (1, 50, 100), Policy,
        on_exceeded: "The host's longest-idle keep-alive connection is closed. If \
             there is none, the new connection gets 503",
        test: "one_destination_may_use_half_of_the_connections",
    }
    OPENING = "egress.first_bytes" {
        "The wait for the first bytes of a new connection on which the client must \
         speak first",
        owner: "supervisor", Time, Connection,
        range: (100, 30 * SECOND, MINUTE), Policy,
        on_exceeded: "The connection is closed",
        test: "a_silent_connection_is_closed",
    }
    REFUSAL = "egress.refusal" {
        "The wait for a rejected client's request, so that the response can give the \
         reason",
        owner: "supervisor", Time, Connection,
        range: (100, 5 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "The connection is closed",
        test: "a_denied_captured_connection_that_stays_silent_times_out",
    }
    CONNECT = "egress.connect" {
        "The time to open a TCP connection to a destination, divided among its \
         addresses",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, MINUTE), Policy,
        on_exceeded: "504",
        test: "addresses_share_the_connect_deadline",
    }
    STALL = "egress.stall" {
        "The idle time in a streamed body, and the wait for a peer that is not reading",
        owner: "net", Time, Connection,
        range: (SECOND, 30 * MINUTE, 24 * HOUR), Policy,
        on_exceeded: "Both connections are aborted, so that the body does not look \
             complete",
        test: "a_stream_may_be_silent_until_the_stall_timeout",
    }
    TUNNEL_IDLE = "egress.tunnel_idle" {
        "How long a tunnel may be idle in both directions",
        owner: "supervisor", Time, Connection,
        range: (SECOND, 24 * HOUR, 720 * HOUR), Policy,
        on_exceeded: "The connection is reset",
        test: "an_idle_tunnel_times_out",
    }
    SOCKET_BUFFER = "egress.socket_buffer_bytes" {
        "The kernel's buffer for each direction of a client or upstream socket. With \
         0, the kernel sizes it",
        owner: "net", Size, Connection,
        range: (0, 0, 64 * 1024 * KIB), Operator,
        on_exceeded: "Back-pressure. A connection carries about half of the buffer in \
             each round trip",
        test: "test_the_small_ceiling_holds",
    }
    PIPES = "egress.pipes" {
        "Pipes through which busy tunnels splice bytes inside the kernel",
        owner: "net", Budget, Sandbox,
        range: (1, 8, 8), Operator,
        on_exceeded: "The tunnel uses a relay buffer instead",
        test: "an_idle_splice_releases_its_pipe_and_nothing_is_spliced_without_one",
    }
    PIPE_BYTES = "egress.pipe_bytes" {
        "The capacity of one tunnel's splice pipe",
        owner: "net", Size, Connection,
        range: (64 * KIB, 256 * KIB, 1024 * KIB), Operator,
        on_exceeded: "Back-pressure: the source is not read until the pipe is empty",
        test: "a_transfer_larger_than_its_pipe_arrives_whole",
    }
    PIPE_GATHER = "egress.pipe_gather" {
        "How long a tunnel waits for half a pipe of data to accumulate, once it has \
         moved 1 MiB since this wait last expired",
        owner: "net", Time, Connection,
        range: (1, 1, 100), Operator,
        on_exceeded: "The data that has arrived is sent, and later data is sent \
             without waiting",
        test: "what_follows_a_bulk_transfer_is_not_kept_waiting_for_more",
    }
    PIPE_IDLE = "egress.pipe_idle" {
        "How long an idle tunnel keeps its splice pipe",
        owner: "net", Time, Connection,
        range: (10, 250, 10 * SECOND), Operator,
        on_exceeded: "The pipe is closed, and the tunnel stays open",
        test: "an_idle_splice_releases_its_pipe_and_nothing_is_spliced_without_one",
    }
    CLOSE = "egress.close" {
        "The time to close a connection whose peer does not read or keeps sending",
        owner: "net", Time, Connection,
        range: (100, 2 * SECOND, 30 * SECOND), Policy,
        on_exceeded: "The socket is dropped",
        test: "closing_times_out_if_the_peer_does_not_respond",
    }
    IDLE_UPSTREAMS = "egress.idle_upstreams" {
        "Idle upstream connections in the pool",
        owner: "net", Budget, Sandbox,
        range: (0, 64, 1024), Policy,
        on_exceeded: "The oldest idle connection is closed. If that one is for the \
             same destination, the new one stays with its client instead",
        test: "the_oldest_idle_upstream_is_evicted",
    }
    UPSTREAM_IDLE = "egress.upstream_idle" {
        "How long an idle upstream connection stays in the pool",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, 10 * MINUTE), Policy,
        on_exceeded: "The connection is closed",
        test: "an_idle_upstream_expires",
    }
    UPSTREAM_AGE = "egress.upstream_age" {
        "How long an upstream connection accepts new requests, unless NTLM or \
         Negotiate has authenticated it",
        owner: "net", Time, Connection,
        range: (100, 10 * MINUTE, 24 * HOUR), Policy,
        on_exceeded: "The connection is closed when its requests have ended, and a new \
             one is dialled and verified",
        test: "a_busy_upstream_is_retired_at_its_maximum_age",
    }
    ALPN_PROBE = "egress.alpn_probe" {
        "The time to probe for HTTP/2 on an upstream that chose no protocol through \
         ALPN, before a request that cannot be retried",
        owner: "supervisor", Time, Destination,
        range: (10, SECOND, 30 * SECOND), Policy,
        on_exceeded: "The request is sent over HTTP/1.1, if the upstream has kept that \
             connection open",
        test: "test_a_post_reaches_an_origin_without_alpn_that_serves_one_connection_at_a_time",
    }
    ORIGIN_PROTOCOLS = "egress.origin_protocols" {
        "Cached HTTP versions of upstreams that chose no protocol through ALPN",
        owner: "net", Budget, Sandbox,
        range: (1, 256, 256), Policy,
        on_exceeded: "The least recently used entry is evicted, and that upstream is \
             probed again",
        test: "the_origin_protocol_cache_is_bounded",
    }

    HANDSHAKE_IDLE = "tls.handshake_idle" {
        "The idle time during a TLS handshake with a client or an upstream, and before \
         an upstream's first HTTP/2 frames",
        owner: "net", Time, Connection,
        range: (100, 15 * SECOND, MINUTE), Policy,
        on_exceeded: "A client's connection is closed. An idle upstream causes a 504",
        test: "a_stalled_handshake_times_out",
    }
    HANDSHAKE_TOTAL = "tls.handshake_total" {
        "The total time of a TLS handshake",
        owner: "net", Time, Connection,
        range: (100, 30 * SECOND, 2 * MINUTE), Policy,
        on_exceeded: "A client's connection is closed. A slow upstream causes a 504",
        test: "a_slow_handshake_times_out",
    }
    HANDSHAKE_BYTES = "tls.client_handshake_bytes" {
        "The bytes that a client may send before its TLS handshake is complete",
        owner: "net", Size, Connection,
        range: (4 * KIB, 16 * KIB, 16 * KIB), Policy,
        on_exceeded: "The connection is closed",
        test: "an_oversized_client_hello_is_rejected",
    }
    CERTIFICATE_CACHE = "tls.certificate_cache" {
        "Hosts whose generated certificate is cached",
        owner: "net", Budget, Sandbox,
        range: (1, 256, 256), Policy,
        on_exceeded: "The cache is cleared before another host is added",
        test: "the_certificate_cache_is_cleared_when_full",
    }
    ROOTS_BYTES = "tls.roots_file_bytes" {
        "A file of trusted certificates",
        owner: "net", Size, File,
        range: (4 * MIB, 4 * MIB, 4 * MIB), Platform,
        on_exceeded: "A file that the operator file names is rejected. The system's \
             file, or `SSL_CERT_FILE`, adds no roots",
        test: "a_file_of_roots_is_read_within_its_bound",
    }

    LOOKUP = "dns.lookup" {
        "The time to resolve a name upstream, including the wait in the queue",
        owner: "net", Time, Connection,
        range: (100, 10 * SECOND, MINUTE), Policy,
        on_exceeded: "502",
        test: "a_lookup_times_out",
    }
    LOOKUPS = "dns.concurrent_lookups" {
        "Concurrent upstream DNS lookups",
        owner: "net", Budget, Sandbox,
        range: (1, 8, 256), Policy,
        on_exceeded: "The lookup is queued for up to `dns.lookup`",
        test: "concurrent_lookups_are_bounded",
    }
    LOOKUP_WAITERS = "dns.lookup_waiters" {
        "Lookups that are queued for `dns.concurrent_lookups`",
        owner: "net", Budget, Sandbox,
        range: (0, 2048, 65_536), Policy,
        on_exceeded: "502",
        test: "concurrent_lookups_are_bounded",
    }
    ADDRESSES = "dns.addresses" {
        "Addresses that are kept from one DNS answer. All of its addresses are checked \
         first",
        owner: "net", Count, Destination,
        range: (1, 16, 64), Policy,
        on_exceeded: "The rest are not dialled",
        test: "the_address_list_is_truncated_after_all_are_checked",
    }
    DNS_CACHE = "dns.cache_entries" {
        "Upstream DNS answers that are cached until their TTL expires",
        owner: "net", Budget, Sandbox,
        range: (1, 256, 4096), Policy,
        on_exceeded: "The least recently used answer is evicted",
        test: "the_least_recently_used_answer_is_evicted",
    }
    RESOLVER_FILE_BYTES = "dns.file_bytes" {
        "Each of /etc/hosts and /etc/resolv.conf",
        owner: "net", Size, File,
        range: (16 * MIB, 16 * MIB, 16 * MIB), Platform,
        on_exceeded: "Lookups fail with a 502 that names the file",
        test: "a_resolver_file_is_read_within_its_bound",
    }
    RESOLVER_FILE_CHECK = "dns.file_check" {
        "The shortest interval between checks of /etc/hosts and /etc/resolv.conf for \
         changes, and the longest that a lookup waits for a check",
        owner: "net", Time, Sandbox,
        range: (10, 100, MINUTE), Operator,
        on_exceeded: "The lookup uses the files as they were last read",
        test: "a_changed_hosts_file_is_reloaded",
    }
    QUERY_QUEUE = "dns.queued_queries" {
        "DNS datagrams from the sandbox that wait for an answer. Sockets are served in \
         turn, and one may use a quarter of the queue",
        owner: "net", Budget, Sandbox,
        range: (4, 1024, 1024), Policy,
        on_exceeded: "A socket with a backlog is throttled: the kernel passes one in \
             256 of its queries. Any other socket's query displaces a queued one",
        test: "a_flooding_socket_is_throttled_and_a_quiet_one_is_served",
    }
    FLOOD_PAUSE = "dns.flood_pause" {
        "How long a throttled DNS socket must be idle before it is served in full \
         again",
        owner: "net", Time, Sandbox,
        range: (10, 500, 10 * SECOND), Operator,
        on_exceeded: "Until then, most of the socket's queries are dropped",
        test: "a_flooding_socket_is_throttled_and_a_quiet_one_is_served",
    }
    THROTTLED_SOCKETS = "dns.throttled_sockets" {
        "DNS sockets that are throttled at once. A jump in the kernel's socket filter \
         cannot span many more",
        owner: "net", Budget, Sandbox,
        range: (1, 250, 250), Operator,
        on_exceeded: "A further flooding socket is not throttled, but is still served \
             only in its turn",
        test: "the_number_of_throttled_sockets_is_bounded",
    }
    GUEST_QUERIES = "dns.guest_queries" {
        "A VM's DNS datagrams that the supervisor handles at once. Each uses one of \
         `vm.streams`",
        owner: "sandbox/vm", Count, Sandbox,
        range: (32, 32, 32), Platform,
        on_exceeded: "The next datagram waits in `dns.queued_queries`",
        test: "test_a_guests_queries_are_queued_and_its_flood_does_not_block_connections",
    }
    RECORD_LOOKUPS = "dns.record_lookups" {
        "The part of `dns.concurrent_lookups` that SRV and TXT lookups may use",
        owner: "net", Budget, Sandbox,
        range: (1, 2, 64), Policy,
        on_exceeded: "The lookup is queued for up to `dns.lookup`",
        test: "record_lookups_leave_permits_for_address_lookups",
    }
    SLOW_QUERIES = "dns.pending_answers" {
        "DNS datagrams whose answer waits for an upstream server or for a sidecar's \
         journal. SRV and TXT queries may use half",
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
        "Distinct SRV and TXT queries, over a sandbox's lifetime, for names that only \
         a wildcard allows or for an unusual service",
        owner: "supervisor", Budget, Sandbox,
        range: (0, 16, 1024), Policy,
        on_exceeded: "The answer is empty, and the summary at exit reports it",
        test: "record_queries_under_a_wildcard_are_bounded",
    }
    QUERY_BYTES = "dns.query_bytes" {
        "One DNS query from the sandbox",
        owner: "supervisor", Size, Message,
        range: (1232, 1232, 1232), Platform,
        on_exceeded: "FORMERR over UDP. A TCP connection is closed",
        test: "an_oversize_query_is_rejected",
    }
    ALLOWED_NAMES = "dns.allowed_names" {
        "Allowed names that have a fake IP. Such an address is never given to another \
         name",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 8192, 65_000), Policy,
        on_exceeded: "The pattern with the most names loses its least recently used \
             name, and connections to that fake IP are then rejected",
        test: "a_full_table_evicts_from_the_largest_pattern",
    }
    DENIED_NAMES = "dns.denied_names" {
        "Denied names that have a fake IP, from the upper half of the range",
        owner: "supervisor", Budget, Sandbox,
        range: (1, 1024, 65_000), Policy,
        on_exceeded: "The least recently used name loses its fake IP",
        test: "a_denied_names_address_never_leads_to_another_host",
    }
}
