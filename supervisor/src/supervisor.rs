//! This module defines [`Supervisor`], the crate's public handle. Each method delegates to the
//! stage that does the work.

pub(crate) mod components;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream, UdpSocket};
use weir_advisor::Advisor;
use weir_audit::DenialSummary;
use weir_limits::process::{DRAIN, SETTLE};
use weir_limits::{Deadline, Exceeded, Limits, Settings};
use weir_net::{AsyncTransport, NetworkConfig};
use weir_policy::Policy;

use self::components::{Components, SupervisorParts};
use crate::generation::Generation;
use crate::ingress::guest::{self, GuestConnection};
use crate::ingress::listener::ListenerKind;
use crate::ingress::published;
use crate::ingress::redirect::classify_redirected;

/// The policy proxy for one sandbox. Clones refer to the same supervisor.
///
/// It serves nothing until the futures of its `serve_` methods are polled. Dropping one of them
/// closes its listener.
#[derive(Clone)]
pub struct Supervisor {
    pub(crate) components: Arc<Components>,
}

impl Supervisor {
    /// Assembles a supervisor.
    pub fn new(parts: SupervisorParts) -> Self {
        Self {
            components: Arc::new(Components::assemble(parts)),
        }
    }

    /// Serves the explicit HTTP proxy, which takes CONNECT and absolute-form requests.
    pub async fn serve_proxy(&self, listener: TcpListener) -> ! {
        let accept = async || {
            listener
                .accept()
                .await
                .map(|(stream, _)| (stream, ListenerKind::Proxy))
        };
        self.components.acceptor.serve_tcp(accept).await
    }

    /// Serves intercepted connections. `accept` returns each one together with its original
    /// destination.
    pub async fn serve_captured(
        &self,
        mut accept: impl AsyncFnMut() -> io::Result<(TcpStream, SocketAddr)>,
    ) -> ! {
        let accept = async || {
            let (stream, original_dst) = accept().await?;
            Ok((stream, ListenerKind::Captured(original_dst)))
        };
        self.components.acceptor.serve_tcp(accept).await
    }

    /// Serves DNS to the sandbox.
    pub async fn serve_dns(&self, udp: UdpSocket, tcp: TcpListener) -> ! {
        let accept = async || {
            tcp.accept()
                .await
                .map(|(stream, _)| (stream, ListenerKind::Dns))
        };
        tokio::select! {
            never = self.serve_datagrams(&udp) => never,
            never = self.components.acceptor.serve_tcp(accept) => never,
        }
    }

    /// Serves the IPv4 connections that netfilter has redirected to `tcp`, and serves DNS on both
    /// sockets.
    pub async fn serve_redirected(&self, udp: UdpSocket, tcp: TcpListener) -> ! {
        let accept = async || {
            let (stream, _) = tcp.accept().await?;
            let listener = classify_redirected(&stream);
            Ok((stream, listener))
        };
        tokio::select! {
            never = self.serve_datagrams(&udp) => never,
            never = self.components.acceptor.serve_tcp(accept) => never,
        }
    }

    /// Serves DNS over UDP.
    pub(crate) async fn serve_datagrams(&self, socket: &UdpSocket) -> ! {
        let acceptor = &self.components.acceptor;
        acceptor
            .name_server
            .serve_datagrams(socket, &acceptor.health)
            .await
    }

    /// Serves connections that a VM's guest has accepted. `accept` returns each stream with the
    /// guest's description of it.
    pub async fn serve_guest<S: AsyncTransport>(
        &self,
        accept: impl AsyncFnMut() -> (S, GuestConnection),
    ) -> ! {
        guest::serve(&self.components.acceptor, accept).await
    }

    /// Forwards connections from the host into the sandbox.
    ///
    /// Each listener is paired with a port in the sandbox, and `connect` opens a stream to that
    /// port. If it fails, the client is reset.
    pub async fn serve_published<S: AsyncTransport, F>(
        &self,
        listeners: Vec<(TcpListener, u16)>,
        connect: impl Fn(u16) -> F,
    ) -> !
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
    {
        let Components {
            acceptor, sessions, ..
        } = &*self.components;
        published::serve(
            &acceptor.admission,
            &acceptor.health,
            &sessions.resources.buffers,
            listeners,
            connect,
        )
        .await
    }

    /// Serves `/healthz`, `/readyz` and `/metrics`.
    pub async fn serve_admin(&self, listener: TcpListener) -> ! {
        self.components.admin.serve(listener).await
    }

    /// Runs the network's housekeeping, such as closing idle upstream connections. Run it alongside
    /// the listeners.
    pub async fn run_maintenance(&self) -> ! {
        self.components.network.maintain().await
    }

    /// Makes the explicit proxy reject requests that do not present `token`, as a Bearer token or
    /// as a Basic password.
    ///
    /// Only the first call has an effect.
    pub fn require_client_token(&self, token: String) {
        self.components.acceptor.http.client_token.require(token);
    }

    /// Marks the sandbox as suspended or resumed. While it is suspended, all its connections are
    /// closed, new ones too.
    pub fn set_suspended(&self, suspended: bool) {
        self.components.acceptor.suspended.send_replace(suspended);
    }

    /// Returns the current generation, which is the configuration that was loaded last.
    pub fn generation(&self) -> Arc<Generation> {
        self.components.generations.current()
    }

    /// Returns the current policy.
    pub fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.generation().policy)
    }

    /// Applies a new generation, new limits and a new network configuration together.
    ///
    /// Open connections and requests are evaluated again, and outstanding permits count against the
    /// new limits.
    pub fn reload(&self, generation: Generation, settings: &Settings, network: NetworkConfig) {
        let components = &*self.components;
        self.limits().apply(settings);
        components.acceptor.http.streams.limits_changed();
        components.network.reconfigure(network);
        components.generations.replace(generation);
        components
            .sessions
            .reporter
            .record_reload(components.generations.number(), None);
    }

    /// Records that a reload could not be applied in full, and why.
    pub fn record_failed_reload(&self, cause: &str) {
        self.components
            .sessions
            .reporter
            .record_reload(self.components.generations.number(), Some(cause));
    }

    /// Restores the fake IPs, which the name server hands out in place of real addresses, from
    /// `file`, and records every new one there.
    ///
    /// An address that a client has cached then still maps to its name after a restart. Call this
    /// before any DNS query.
    pub fn persist_fake_ips(&self, file: &Path) -> io::Result<()> {
        self.components.acceptor.name_server.persist_fake_ips(file)
    }

    /// Returns the table of fake IPs as lines of text. A suspended guest's memory may contain any
    /// of those addresses.
    pub fn fake_ip_snapshot(&self) -> Vec<String> {
        self.components.acceptor.name_server.fake_ip_snapshot()
    }

    /// Restores the table from [`Supervisor::fake_ip_snapshot`]. Call this before any DNS query.
    pub fn restore_fake_ips(&self, lines: &[String]) {
        self.components.acceptor.name_server.restore_fake_ips(lines);
    }

    /// Waits, for at most `audit.settle`, until the last connections of an exited command are
    /// decided and recorded.
    pub async fn settle(&self) {
        let all_closed = self.components.acceptor.admission.tracker.all_closed();
        if let Err(timeout) = Deadline::total(self.limits(), SETTLE).run(all_closed).await {
            tracing::debug!(%timeout, "connections are still open at exit");
        }
    }

    /// Closes idle connections, and waits for the others for at most `egress.drain`. Close the
    /// listeners first.
    pub async fn drain(&self) -> Result<(), Exceeded> {
        let admission = &self.components.acceptor.admission;
        admission.start_draining();
        Deadline::total(self.limits(), DRAIN)
            .run(admission.tracker.all_closed())
            .await
    }

    /// Waits for any OAuth refresh that is in progress, because it may be about to save the only
    /// valid refresh token.
    pub async fn save_tokens(&self) {
        self.components.tokens.wait_for_rotations().await;
    }

    /// Returns the text that `/metrics` serves.
    pub fn metrics(&self) -> String {
        self.components.admin.metrics()
    }

    /// Returns the advisor, which has the pending questions, the proposals and the view of recent
    /// traffic.
    pub fn advisor(&self) -> &Arc<Advisor> {
        &self.components.sessions.router.advisor
    }

    /// Returns the summary of what has been denied so far, and of what would allow it.
    pub fn summary(&self) -> &DenialSummary {
        &self.components.sessions.reporter.summary
    }

    fn limits(&self) -> &Limits {
        &self.components.sessions.resources.limits
    }
}
