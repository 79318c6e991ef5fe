//! The proxy: listeners, the one pipeline and the relays.
//!
//! A connection is accepted in `listen`, is decided and opened in `connection`, and has its requests read by `http1`
//! or `http2`.
//! Every request, however it came, then goes through `pipeline`.

mod admin;
mod answer;
mod attempt;
mod body;
mod capture;
mod carried;
mod client_token;
mod connection;
mod dns;
mod entrance;
mod forward;
mod framing;
mod generation;
mod held;
mod hint;
mod http1;
mod http2;
mod identity;
mod lending;
mod links;
mod listen;
mod listing;
mod mailboxes;
mod metrics;
mod pipeline;
mod published;
mod push;
mod refusal;
mod report;
mod route;
mod seats;
mod stand_ins;
mod stream_admission;
#[cfg(test)]
mod tests;
mod tunnel;
mod websocket;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::sleep;
use weir_advisor::Advisor;
use weir_audit::{Log, Summary};
use weir_credentials::Tokens;
use weir_limits::lock;
use weir_limits::websocket::{ASSEMBLIES, ASSEMBLY_WAIT, ASSEMBLY_WAITERS};
use weir_limits::{Budget, Buffers, Deadline, Exceeded, Limits, Pools, egress, process};
use weir_middleware::Runner;
use weir_net::{Ca, Network};

pub use crate::admin::serve_limits;
pub use crate::carried::{Carried, Testimony, Witness};
pub use crate::generation::Generation;
pub use crate::hint::Command;
pub use crate::identity::Callers;
use crate::identity::{Identifier, Identity};
pub use crate::listen::Door;
use crate::mailboxes::Mailboxes;
use crate::metrics::Counters;
use crate::seats::{Seat, Seats};
use crate::stand_ins::StandIns;
use crate::stream_admission::StreamAdmission;

const SETTLE_POLL: Duration = Duration::from_millis(1);
const DRAIN_POLL: Duration = Duration::from_millis(10);

/// What a supervisor is made of.
pub struct Parts {
    /// The first generation.
    pub generation: Generation,
    /// The pool, and through it the bounds. The network shares it.
    pub buffers: Buffers,
    /// The way out.
    pub network: Network,
    /// Signs for the hosts whose TLS is terminated.
    pub ca: Ca,
    /// Where records go.
    pub log: Option<Log>,
    /// Where to look for the program behind a connection. `None` turns binary rules off.
    pub callers: Option<Callers>,
    /// The command that runs it, whose flags its hints may name.
    pub command: Command,
}

/// The supervisor of one sandbox. Clones are the same supervisor.
#[derive(Clone)]
pub struct Supervisor(Arc<Shared>);

struct Shared {
    generation: tokio::sync::watch::Sender<generation::Numbered>,
    limits: Limits,
    buffers: Buffers,
    pools: Pools,
    /// For WebSocket text messages.
    assemblies: Budget,
    middleware: Runner,
    network: Arc<Network>,
    tokens: Tokens,
    client_token: OnceLock<String>,
    ca: Ca,
    log: Option<Log>,
    identifier: Option<Arc<Identifier>>,
    seats: Arc<Seats>,
    streams: Arc<StreamAdmission>,
    command: Command,
    stand_ins: StandIns,
    name_server: dns::NameServer,
    mailboxes: Mailboxes,
    summary: Summary,
    advisor: Arc<Advisor>,
    counters: Counters,
    /// Whether the sandbox is suspended.
    cut_off: tokio::sync::watch::Sender<bool>,
}

/// One client connection.
struct Session {
    shared: Arc<Shared>,
    seat: Seat,
    /// The client's end and ours, as the kernel knows them.
    ends: Ends,
    identity: OnceCell<Identity>,
    /// The latest route that `--learn` opened.
    opened: route::Latest,
}

#[derive(Clone, Copy, Debug)]
struct Ends {
    client: SocketAddr,
    server: SocketAddr,
}

impl Supervisor {
    /// Serves nothing until it is given listeners.
    pub fn new(parts: Parts) -> Self {
        let Parts { generation, buffers, network, ca, log, callers, command } = parts;
        let (limits, network) = (buffers.limits().clone(), Arc::new(network));
        let pools = Pools::new(&limits);
        Self(Arc::new(Shared {
            identifier: callers.map(|callers| Arc::new(Identifier::new(callers, &limits))),
            seats: Arc::new(Seats::new(&limits)),
            streams: StreamAdmission::new(&buffers),
            command,
            stand_ins: StandIns::new(&limits),
            name_server: Default::default(),
            summary: Summary::new(&limits),
            advisor: Arc::new(Advisor::new(&limits)),
            middleware: Runner::new(&limits, &pools),
            pools,
            assemblies: Budget::with_line(&limits, ASSEMBLIES, ASSEMBLY_WAITERS, ASSEMBLY_WAIT),
            tokens: Tokens::new(Arc::clone(&network), &limits),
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
    pub async fn maintain(&self) -> ! {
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
    pub fn summary(&self) -> &Summary {
        &self.0.summary
    }
}
