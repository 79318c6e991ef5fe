//! The memory ceiling, as a sum of pools.

use crate::settings::Settings;
use crate::table::{KIB, Limit, LimitKind, MIB, egress, http, http2, middleware, policy};

/// The pages of the release binary and of the C library that a supervisor uses.
const CODE_BYTES: u64 = 24 * MIB;

/// The runtime, the trusted roots, the small caches, and a policy of a few hundred endpoints with its replacement.
const BASE_BYTES: u64 = 7 * MIB;

/// A host's certificate, and what is recorded about it as a destination.
const CERTIFICATE_BYTES: u64 = 6 * KIB;

/// A name of the greatest length, with its stand-in address.
const DNS_NAME_BYTES: u64 = 512;

/// What one side of a connection holds without borrowing: a partial TLS record, an opened one, a small buffer each
/// way, and half of the state of its task.
const CONNECTION_SIDE_BYTES: u64 = 64 * KIB;

/// What HTTP/2 adds to a connection: a frame each way, two header tables and a header block being unpacked.
const HTTP2_CONNECTION_BYTES: u64 = 128 * KIB;

/// A stream's heads, each in both of its forms, or else the side of an HTTP/1 upstream.
const HTTP2_STREAM_BYTES: u64 = 64 * KIB;

/// A socket's own state, and the one segment each way by which the kernel lets it pass its buffers.
const SOCKET_OVERHEAD_BYTES: u64 = 4 * KIB + 2 * 64 * KIB;

/// One term of the memory ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryTerm {
    /// A pool's id, or a word such as `connections`.
    pub name: &'static str,
    /// The most that it holds.
    pub bytes: u64,
}

/// What the kernel lets TCP hold when nothing else is asked for.
#[derive(Clone, Copy, Debug)]
pub struct TcpBuffers {
    /// For both directions of one socket, from `tcp_rmem` and `tcp_wmem`.
    pub socket: u64,
    /// For all sockets of the machine, from `tcp_mem`, which a network namespace does not show.
    pub machine: Option<u64>,
}

impl Settings {
    /// What the kernel holds for the supervisor with every socket and pipe full. No process counts it as resident.
    pub fn kernel_memory(&self, tcp: TcpBuffers) -> [MemoryTerm; 2] {
        let clients = self.get(egress::CONNECTIONS) + self.get(egress::CONNECTION_WAITERS);
        let upstreams = self.get(egress::CONNECTIONS) + self.get(egress::IDLE_UPSTREAMS) + self.get(http2::STREAMS);
        let socket = match self.get(egress::SOCKET_BUFFER) {
            0 => tcp.socket,
            cap => 2 * cap,
        };
        let sockets = ((clients + upstreams) * (socket + SOCKET_OVERHEAD_BYTES)).min(tcp.machine.unwrap_or(u64::MAX));
        let pipes = self.get(egress::PIPES) * self.get(egress::PIPE_BYTES);
        [MemoryTerm { name: "sockets", bytes: sockets }, MemoryTerm { name: "pipes", bytes: pipes }]
    }

    /// The terms whose sum is [`Settings::worst_case_memory_bytes`].
    pub fn memory(&self) -> Vec<MemoryTerm> {
        let sides =
            2 * self.get(egress::CONNECTIONS) + self.get(egress::IDLE_UPSTREAMS) + self.get(http::OVERFLOW_CONNECTIONS);
        let pools = Limit::all().filter(|limit| limit.row().kind == LimitKind::Pool);
        let windows = self.get(http2::CLIENT_WINDOW) + self.get(http2::UPSTREAM_WINDOW);
        let stream = HTTP2_STREAM_BYTES + windows + 2 * self.get(http2::SEND_BUFFER);
        let multiplexed = self.get(http2::CONNECTIONS) * HTTP2_CONNECTION_BYTES + self.get(http2::STREAMS) * stream;
        let sessions = self.get(middleware::SESSIONS) * self.get(policy::MIDDLEWARE_CONFIGS);
        let calls = self.get(middleware::WORK) + self.get(middleware::CLOSING_STREAMS) + sessions;
        // Only work sends more than a few bytes.
        let services = calls * self.get(middleware::WINDOW_BYTES)
            + self.get(middleware::WORK) * self.get(middleware::SEND_BUFFER_BYTES);
        let names = self.get(egress::ALLOWED_NAMES) + self.get(egress::DENIED_NAMES);
        let caches = self.get(egress::CERTIFICATE_CACHE) * CERTIFICATE_BYTES + names * DNS_NAME_BYTES;
        [("code", CODE_BYTES), ("base", BASE_BYTES), ("caches", caches)]
            .into_iter()
            .chain([("connections", sides * CONNECTION_SIDE_BYTES), ("http2", multiplexed), ("middleware", services)])
            .map(|(name, bytes)| MemoryTerm { name, bytes })
            .chain(pools.map(|pool| MemoryTerm { name: pool.id(), bytes: self.get(pool) }))
            .collect()
    }

    /// What the supervisor holds with every budget full. [`Settings::kernel_memory`] comes on top.
    pub fn worst_case_memory_bytes(&self) -> u64 {
        self.memory().iter().map(|term| term.bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layer;

    #[test]
    fn the_kernels_term_follows_the_cap_or_else_the_kernel() {
        let mut settings = Settings::default();
        let sockets =
            |settings: &Settings, machine| settings.kernel_memory(TcpBuffers { socket: MIB, machine })[0].bytes;
        let count = 2 * 2048 + 16 + 64 + 200;
        assert_eq!((sockets(&settings, None), sockets(&settings, Some(9))), (count * (MIB + 132 * KIB), 9));
        settings.set(Layer::Operator, "egress.socket_buffer_bytes", "64KiB").unwrap();
        assert_eq!(sockets(&settings, None), count * 260 * KIB);
    }

    #[test]
    fn the_ceiling_follows_the_settings() {
        let mut settings = Settings::default();
        let before = settings.worst_case_memory_bytes();
        assert!(before <= 768 * MIB);
        settings.set(Layer::Policy, "egress.connections", "1024").unwrap();
        settings.set(Layer::Policy, "memory.streams", "34MiB").unwrap();
        assert_eq!(before - settings.worst_case_memory_bytes(), 128 * MIB + 6 * MIB);
    }
}
