//! The proxy: listeners, the one pipeline and the relays.
//!
//! A connection is accepted in `listen`, is decided and opened in `connection`, and has its requests read by `http1`
//! or `http2`.
//! Every request, however it came, then goes through `pipeline`.

#[path = "ingress/admin.rs"]
mod admin;
#[path = "report/error_response.rs"]
mod answer;
#[path = "report/context.rs"]
mod attempt;
#[path = "body/stream.rs"]
mod body;
mod caller;
#[path = "ingress/redirect.rs"]
mod capture;
#[path = "ingress/guest.rs"]
mod carried;
#[path = "ingress/client_token.rs"]
mod client_token;
#[path = "ingress/connection.rs"]
mod connection;
mod dns;
#[path = "routing/mode.rs"]
mod entrance;
mod fake_ip;
#[path = "upstream/forward.rs"]
mod forward;
#[path = "codec.rs"]
mod framing;
mod generation;
#[path = "body/buffered.rs"]
mod held;
#[path = "report/hint.rs"]
mod hint;
#[path = "ingress/http1.rs"]
mod http1;
#[path = "ingress/http2.rs"]
mod http2;
#[path = "pipeline/inject.rs"]
mod lending;
#[path = "upstream/connections.rs"]
mod links;
#[path = "ingress/listener.rs"]
mod listen;
#[path = "response/tool_list.rs"]
mod listing;
#[path = "response/sse_sessions.rs"]
mod mailboxes;
#[path = "report/metrics.rs"]
mod metrics;
mod pipeline;
#[path = "ingress/published.rs"]
mod published;
#[path = "body/prefixed.rs"]
mod push;
#[path = "error/kind.rs"]
mod refusal;
#[path = "report/reporter.rs"]
mod report;
#[path = "routing/router.rs"]
mod route;
#[path = "admission/connections.rs"]
mod seats;
#[path = "admission/streams.rs"]
mod stream_admission;
#[cfg(test)]
mod tests;
#[path = "relay/tunnel.rs"]
mod tunnel;
#[path = "relay/websocket.rs"]
mod websocket;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::sleep;
use weir_advisor::Advisor;
use weir_audit::{AuditLog, DenialSummary};
use weir_credentials::TokenCache;
use weir_limits::lock;
use weir_limits::websocket::{ASSEMBLIES, ASSEMBLY_WAIT, ASSEMBLY_WAITERS};
use weir_limits::{BodyPools, Budget, BufferPool, Deadline, Exceeded, Limits, egress, process};
use weir_middleware::MiddlewareRunner;
use weir_net::{CertificateAuthority, Network};

pub use crate::admin::serve_standalone_admin;
pub use crate::caller::CallerSource;
use crate::caller::SocketAddrs;
use crate::caller::{CallerIdentifier, CallerIdentity};
pub use crate::carried::{CallerResolver, GuestConnection, ReportedCaller};
use crate::fake_ip::FakeIpTable;
pub use crate::generation::Generation;
pub use crate::hint::CliCommand;
pub use crate::listen::ListenerKind;
use crate::mailboxes::Mailboxes;
use crate::metrics::Counters;
use crate::seats::{Seat, Seats};
use crate::stream_admission::StreamAdmission;

const SETTLE_POLL: Duration = Duration::from_millis(1);
const DRAIN_POLL: Duration = Duration::from_millis(10);

/// What a supervisor is made of.
pub struct SupervisorParts {
    /// The first generation.
    pub generation: Generation,
    /// The pool, and through it the bounds. The network shares it.
    pub buffers: BufferPool,
    /// The way out.
    pub network: Network,
    /// Signs for the hosts whose TLS is terminated.
    pub ca: CertificateAuthority,
    /// Where records go.
    pub log: Option<AuditLog>,
    /// Where to look for the program behind a connection. `None` turns binary rules off.
    pub callers: Option<CallerSource>,
    /// The command that runs it, whose flags its hints may name.
    pub command: CliCommand,
}

/// The supervisor of one sandbox. Clones are the same supervisor.
#[derive(Clone)]
pub struct Supervisor(Arc<Shared>);

struct Shared {
    generation: tokio::sync::watch::Sender<generation::Numbered>,
    limits: Limits,
    buffers: BufferPool,
    pools: BodyPools,
    /// For WebSocket text messages.
    assemblies: Budget,
    middleware: MiddlewareRunner,
    network: Arc<Network>,
    tokens: TokenCache,
    client_token: OnceLock<String>,
    ca: CertificateAuthority,
    log: Option<AuditLog>,
    identifier: Option<Arc<CallerIdentifier>>,
    seats: Arc<Seats>,
    streams: Arc<StreamAdmission>,
    command: CliCommand,
    fake_ips: FakeIpTable,
    name_server: dns::NameServer,
    mailboxes: Mailboxes,
    summary: DenialSummary,
    advisor: Arc<Advisor>,
    counters: Counters,
    /// Whether the sandbox is suspended.
    cut_off: tokio::sync::watch::Sender<bool>,
}

/// One client connection.
struct ClientSession {
    shared: Arc<Shared>,
    seat: Seat,
    /// The client's end and ours, as the kernel knows them.
    addrs: SocketAddrs,
    identity: OnceCell<CallerIdentity>,
    /// The latest route that `--learn` opened.
    opened: route::Latest,
}

impl Supervisor {
    /// Serves nothing until it is given listeners.
    pub fn new(parts: SupervisorParts) -> Self {
        let SupervisorParts { generation, buffers, network, ca, log, callers, command } = parts;
        let (limits, network) = (buffers.limits().clone(), Arc::new(network));
        let pools = BodyPools::new(&limits);
        Self(Arc::new(Shared {
            identifier: callers.map(|callers| Arc::new(CallerIdentifier::new(callers, &limits))),
            seats: Arc::new(Seats::new(&limits)),
            streams: StreamAdmission::new(&buffers),
            command,
            fake_ips: FakeIpTable::new(&limits),
            name_server: Default::default(),
            summary: DenialSummary::new(&limits),
            advisor: Arc::new(Advisor::new(&limits)),
            middleware: MiddlewareRunner::new(&limits, &pools),
            pools,
            assemblies: Budget::with_wait_queue(&limits, ASSEMBLIES, ASSEMBLY_WAITERS, ASSEMBLY_WAIT),
            tokens: TokenCache::new(Arc::clone(&network), &limits),
            client_token: OnceLock::new(),
            counters: Counters::default(),
            cut_off: Default::default(),
            mailboxes: Mailboxes::default(),
            generation: tokio::sync::watch::Sender::new((1, Arc::new(generation))),
            limits,
            buffers,
            network,
            ca,
            log,
        }))
    }

    /// Housekeeping, to be run beside the listeners.
    pub async fn run_maintenance(&self) -> ! {
        self.0.network.maintain().await
    }

    /// Once the clients have gone, lets their last connections be decided and recorded.
    pub async fn settle(&self) {
        let limits = &self.0.limits;
        let deadline = Deadline::total(limits, process::SETTLE);
        // A connection that was accepted a moment ago has yet to take its place.
        tokio::task::yield_now().await;
        while limits.reading(egress::CONNECTIONS).in_use > 0 && deadline.run(sleep(SETTLE_POLL)).await.is_ok() {}
    }

    /// Once the listeners have closed, ends idle connections and waits for the others, for at most `egress.drain`.
    pub async fn drain(&self) -> Result<(), Exceeded> {
        let limits = &self.0.limits;
        let deadline = Deadline::total(limits, process::DRAIN);
        self.0.seats.close();
        tokio::task::yield_now().await;
        while limits.reading(egress::CONNECTIONS).in_use > 0 {
            deadline.run(sleep(DRAIN_POLL)).await?;
        }
        Ok(())
    }

    /// Its questions, proposals and recent traffic.
    pub fn advisor(&self) -> &Arc<Advisor> {
        &self.0.advisor
    }

    /// What has been denied so far, and what would allow it.
    pub fn summary(&self) -> &DenialSummary {
        &self.0.summary
    }
}
