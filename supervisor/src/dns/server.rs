//! This module holds the name server's state, and maps the fake IP that a client connects to back
//! to its name.
//!
//! A fake IP is the address that this server hands out for a name, in place of the name's real
//! address.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;
use weir_advisor::Advisor;
use weir_l7::dns::RecordType;
use weir_l7::{Authority, Host};
use weir_limits::Limits;
use weir_net::{DestinationError, Network};
use weir_policy::DenyReason;

use crate::error::ErrorKind;
use crate::fake_ip::{FakeIpLookup, FakeIpTable};
use crate::generation::GenerationStore;
use crate::report::reporter::Reporter;

/// Answers the sandbox's DNS queries, and maps fake IPs back to their names.
pub(crate) struct NameServer {
    pub(super) limits: Limits,
    pub(super) network: Arc<Network>,
    pub(super) generations: Arc<GenerationStore>,
    pub(super) advisor: Arc<Advisor>,
    pub(super) reporter: Arc<Reporter>,
    pub(super) fake_ips: FakeIpTable,
    /// This is set once the host's search domains have been read, which the first query waits for.
    pub(super) search_domains_loaded: OnceCell<()>,
    /// The distinct SRV and TXT questions that have counted towards `dns.wildcard_queries`.
    pub(super) wildcard_questions: Mutex<HashSet<(Host, RecordType)>>,
}

/// The destination of a captured connection, which is one that the client made without knowing of
/// the proxy.
pub(crate) struct CapturedDestination {
    /// The name behind the address that the client connected to, or else that address itself.
    pub(crate) authority: Authority,
    /// The error to reject the connection with, if its address cannot be trusted to mean
    /// `authority`.
    pub(crate) error: Option<ErrorKind>,
}

impl NameServer {
    /// Creates a name server whose table of fake IPs is empty.
    pub(crate) fn new(
        limits: &Limits,
        network: Arc<Network>,
        generations: Arc<GenerationStore>,
        advisor: Arc<Advisor>,
        reporter: Arc<Reporter>,
    ) -> Self {
        Self {
            limits: limits.clone(),
            network,
            generations,
            advisor,
            reporter,
            fake_ips: FakeIpTable::new(limits),
            search_domains_loaded: OnceCell::new(),
            wildcard_questions: Mutex::default(),
        }
    }

    /// Returns the table of fake IPs as lines of text.
    pub(crate) fn fake_ip_snapshot(&self) -> Vec<String> {
        self.fake_ips.snapshot()
    }

    /// Restores the table of fake IPs from the lines of a snapshot.
    pub(crate) fn restore_fake_ips(&self, lines: &[String]) {
        // The names after a damaged line lose their addresses, and connections to those are
        // rejected.
        if let Err(error) = self.fake_ips.restore(lines.iter().map(String::as_str)) {
            tracing::warn!(%error, "cannot restore all fake IPs from the snapshot");
        }
    }

    /// Loads the table of fake IPs from `file`, and saves every new name there, so that the
    /// addresses that clients have cached survive a restart. Call this before the first query is
    /// answered.
    pub(crate) fn persist_fake_ips(&self, file: &Path) -> io::Result<()> {
        self.fake_ips.persist_to(file, self.network.fake_ip_range())
    }

    /// Turns the `address` that a captured connection was made to back into a name.
    pub(crate) fn captured_destination(&self, address: SocketAddr) -> CapturedDestination {
        let destination = |host, error| CapturedDestination {
            authority: Authority {
                host,
                port: address.port(),
            },
            error,
        };
        match self
            .fake_ips
            .lookup(address.ip(), self.network.fake_ip_range())
        {
            FakeIpLookup::Name(name) => destination(name, None),
            FakeIpLookup::Literal => destination(address.ip().into(), None),
            // The name is probably the one that the client means, which is good enough to explain a
            // denial.
            FakeIpLookup::Ambiguous(name)
                if !self.generations.current().policy.lists_host(&name) =>
            {
                destination(name, Some(ErrorKind::Policy(DenyReason::HostNotListed)))
            }
            FakeIpLookup::Ambiguous(_) | FakeIpLookup::Stale => destination(
                address.ip().into(),
                Some(ErrorKind::Address(DestinationError::StaleFakeIp)),
            ),
        }
    }
}
