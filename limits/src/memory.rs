//! The supervisor's worst-case memory use, computed from the limits as a sum of terms.

use crate::settings::Settings;
use crate::table::{KIB, Limit, LimitKind, MIB, egress, http, http2, middleware, policy};

/// The resident pages of the release binary and of the C library.
const CODE_BYTES: u64 = 24 * MIB;

/// The runtime, the trusted roots, the small caches, and a policy of a few hundred endpoints with
/// its replacement.
const BASE_BYTES: u64 = 7 * MIB;

/// One host's cached certificate, and what is recorded about the host as a destination.
const CERTIFICATE_BYTES: u64 = 6 * KIB;

/// One DNS name of the greatest length, with its fake IP address.
const DNS_NAME_BYTES: u64 = 512;

/// What one side of a connection holds outside the pools: a partial TLS record, a decrypted one, a
/// small buffer each way, and half of the state of its task.
const CONNECTION_SIDE_BYTES: u64 = 64 * KIB;

/// What HTTP/2 adds to a connection: a frame each way, two header tables and a header block being
/// unpacked.
const HTTP2_CONNECTION_BYTES: u64 = 128 * KIB;

/// One HTTP/2 stream's heads, both encoded and parsed, or else one side of its HTTP/1 upstream
/// connection.
const HTTP2_STREAM_BYTES: u64 = 64 * KIB;

/// A socket's kernel state, and the one segment each way by which the kernel lets it exceed its
/// buffers.
const SOCKET_OVERHEAD_BYTES: u64 = 4 * KIB + 2 * 64 * KIB;

/// One term of the memory ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryTerm {
    /// The term's name, which is a pool's limit id or a word such as `connections`.
    pub name: &'static str,
    /// The most memory that the term can take.
    pub bytes: u64,
}

/// The kernel's default bounds on TCP buffers, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct TcpBuffers {
    /// The bound for both directions of one socket, from `tcp_rmem` and `tcp_wmem`.
    pub socket: u64,
    /// The bound for all sockets of the machine, from `tcp_mem`. It is `None` in a network
    /// namespace, which hides it.
    pub machine: Option<u64>,
}

impl Settings {
    /// Returns what the kernel holds for the supervisor when every socket and pipe is full. This
    /// memory is not part of any process's resident size.
    pub fn kernel_memory(&self, tcp: TcpBuffers) -> [MemoryTerm; 2] {
        let clients = self.get(egress::CONNECTIONS) + self.get(egress::CONNECTION_WAITERS);
        let upstreams = self.get(egress::CONNECTIONS)
            + self.get(egress::IDLE_UPSTREAMS)
            + self.get(http2::STREAMS);
        let socket = match self.get(egress::SOCKET_BUFFER) {
            0 => tcp.socket,
            cap => 2 * cap,
        };
        let sockets = ((clients + upstreams) * (socket + SOCKET_OVERHEAD_BYTES))
            .min(tcp.machine.unwrap_or(u64::MAX));
        let pipes = self.get(egress::PIPES) * self.get(egress::PIPE_BYTES);
        [
            MemoryTerm {
                name: "sockets",
                bytes: sockets,
            },
            MemoryTerm {
                name: "pipes",
                bytes: pipes,
            },
        ]
    }

    /// Returns the terms whose sum is [`Settings::worst_case_memory_bytes`].
    pub fn memory(&self) -> Vec<MemoryTerm> {
        let dns_names = self.get(egress::ALLOWED_NAMES) + self.get(egress::DENIED_NAMES);
        let caches =
            self.get(egress::CERTIFICATE_CACHE) * CERTIFICATE_BYTES + dns_names * DNS_NAME_BYTES;
        // A proxied connection has a client side and an upstream side. The others have only one.
        let connection_sides = 2 * self.get(egress::CONNECTIONS)
            + self.get(egress::IDLE_UPSTREAMS)
            + self.get(http::OVERFLOW_CONNECTIONS);

        let mut terms = vec![
            MemoryTerm {
                name: "code",
                bytes: CODE_BYTES,
            },
            MemoryTerm {
                name: "base",
                bytes: BASE_BYTES,
            },
            MemoryTerm {
                name: "caches",
                bytes: caches,
            },
            MemoryTerm {
                name: "connections",
                bytes: connection_sides * CONNECTION_SIDE_BYTES,
            },
            MemoryTerm {
                name: "http2",
                bytes: self.http2_bytes(),
            },
            MemoryTerm {
                name: "middleware",
                bytes: self.middleware_bytes(),
            },
        ];
        for pool in Limit::all().filter(|limit| limit.row().kind == LimitKind::Pool) {
            terms.push(MemoryTerm {
                name: pool.id(),
                bytes: self.get(pool),
            });
        }
        terms
    }

    /// Returns what HTTP/2 connections and their streams can hold.
    fn http2_bytes(&self) -> u64 {
        let windows = self.get(http2::CLIENT_WINDOW) + self.get(http2::UPSTREAM_WINDOW);
        let per_stream = HTTP2_STREAM_BYTES + windows + 2 * self.get(http2::SEND_BUFFER);
        self.get(http2::CONNECTIONS) * HTTP2_CONNECTION_BYTES
            + self.get(http2::STREAMS) * per_stream
    }

    /// Returns what gRPC calls to middleware services can hold.
    fn middleware_bytes(&self) -> u64 {
        let sessions = self.get(middleware::SESSIONS) * self.get(policy::MIDDLEWARE_CONFIGS);
        let calls = self.get(middleware::WORK) + self.get(middleware::CLOSING_STREAMS) + sessions;
        // Every call has a receive window, but only a call that holds a work permit sends more than
        // a few bytes.
        calls * self.get(middleware::WINDOW_BYTES)
            + self.get(middleware::WORK) * self.get(middleware::SEND_BUFFER_BYTES)
    }

    /// Returns what the supervisor holds when every budget is full, not counting
    /// [`Settings::kernel_memory`].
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
        let sockets = |settings: &Settings, machine| {
            settings.kernel_memory(TcpBuffers {
                socket: MIB,
                machine,
            })[0]
                .bytes
        };
        let count = 2 * 2048 + 16 + 64 + 200;
        assert_eq!(
            (sockets(&settings, None), sockets(&settings, Some(9))),
            (count * (MIB + 132 * KIB), 9)
        );
        settings
            .set(Layer::Operator, "egress.socket_buffer_bytes", "64KiB")
            .unwrap();
        assert_eq!(sockets(&settings, None), count * 260 * KIB);
    }

    #[test]
    fn the_ceiling_follows_the_settings() {
        let mut settings = Settings::default();
        let before = settings.worst_case_memory_bytes();
        assert!(before <= 768 * MIB);
        settings
            .set(Layer::Policy, "egress.connections", "1024")
            .unwrap();
        settings
            .set(Layer::Policy, "memory.streams", "34MiB")
            .unwrap();
        assert_eq!(
            before - settings.worst_case_memory_bytes(),
            128 * MIB + 6 * MIB
        );
    }
}
