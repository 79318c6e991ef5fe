//! Accepting connections, each under a place in the connection budget.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::OnceCell;
use weir_limits::Exceeded;
use weir_net::{BufferedStream, limit_socket_buffers};

use crate::attempt::AuditContext;
use crate::caller::CallerIdentity;
use crate::metrics::Counters;
use crate::refusal::ErrorKind;
use crate::seats::Seat;
use crate::{ClientSession, Shared, SocketAddrs, Supervisor, connection, dns, http1};

/// How long to leave the listener alone after a failed accept, which would otherwise fail again at once.
pub(crate) const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Which listener a connection came through.
#[derive(Clone, Copy)]
pub enum ListenerKind {
    /// The explicit proxy.
    Proxy,
    /// It was meant for this address.
    Captured(SocketAddr),
    /// DNS over TCP.
    Dns,
}

impl Supervisor {
    /// Serves CONNECT and absolute-form requests.
    pub async fn serve_proxy(&self, listener: TcpListener) -> ! {
        self.accept_from(async || Ok((listener.accept().await?.0, ListenerKind::Proxy))).await
    }

    /// Serves connections that were meant for another address, which `accept` gives with each.
    pub async fn serve_captured(&self, mut accept: impl AsyncFnMut() -> io::Result<(TcpStream, SocketAddr)>) -> ! {
        self.accept_from(async || accept().await.map(|(stream, meant)| (stream, ListenerKind::Captured(meant)))).await
    }

    /// While the sandbox is cut off, every connection of its is closed, and so is each new one.
    pub fn set_suspended(&self, set_suspended: bool) {
        self.0.cut_off.send_replace(set_suspended);
    }

    pub(crate) async fn accept_from(
        &self,
        mut accept: impl AsyncFnMut() -> io::Result<(TcpStream, ListenerKind)>,
    ) -> ! {
        loop {
            let (stream, door) = self.0.accepted(&mut accept).await;
            let (Ok(client), Ok(server)) = (stream.peer_addr(), stream.local_addr()) else { continue };
            let _ = (stream.set_nodelay(true), limit_socket_buffers(&stream, &self.0.limits));
            spawn(&self.0, BufferedStream::new(stream, &self.0.buffers), (SocketAddrs { client, server }, None), door);
            // Lets the new task take its place or be shed, so that a flood holds no descriptors outside the budget.
            tokio::task::yield_now().await;
        }
    }
}

impl Shared {
    /// Outlasts errors such as a full descriptor table, and shows them in `/readyz` meanwhile.
    pub(crate) async fn accepted<T>(&self, mut accept: impl AsyncFnMut() -> io::Result<T>) -> T {
        loop {
            match accept().await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) => {
                    self.counters.accept_errors.fetch_add(1, Relaxed);
                    let _failing = Failing::count(&self.counters);
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

/// Counts a listener as failing until it is dropped, which also happens if the wait for a retry is cancelled.
struct Failing<'a>(&'a Counters);

impl<'a> Failing<'a> {
    fn count(counters: &'a Counters) -> Self {
        counters.failing_listeners.fetch_add(1, Relaxed);
        Self(counters)
    }
}

impl Drop for Failing<'_> {
    fn drop(&mut self) {
        self.0.failing_listeners.fetch_sub(1, Relaxed);
    }
}

/// Serves a connection in a task of its own. Without an identity, the caller is looked for when it is first needed.
// Out of line, so that the whole pipeline is compiled in this crate, and for speed.
#[inline(never)]
pub(crate) fn spawn(
    shared: &Arc<Shared>,
    wire: BufferedStream,
    caller: (SocketAddrs, Option<CallerIdentity>),
    door: ListenerKind,
) {
    let (shared, mut cut_off) = (Arc::clone(shared), shared.cut_off.subscribe());
    tokio::spawn(async move {
        tokio::select! {
            biased;
            _ = cut_off.wait_for(|cut_off| *cut_off) => {}
            () = serve(shared, wire, caller, door) => {}
        }
    });
}

async fn serve(
    shared: Arc<Shared>,
    wire: BufferedStream,
    (ends, identity): (SocketAddrs, Option<CallerIdentity>),
    door: ListenerKind,
) {
    let admitted = shared.seats.admit().await;
    let new_session = |seat| {
        let (shared, identity) = (Arc::clone(&shared), OnceCell::new_with(identity));
        Arc::new(ClientSession { shared, seat, addrs: ends, opened: Default::default(), identity })
    };
    let session = match admitted {
        Ok(seat) => new_session(seat),
        Err(exceeded) => return Box::pin(shed(&shared, wire, ends, door, exceeded, new_session)).await,
    };
    match door {
        ListenerKind::Proxy => connection::proxy(&session, wire).await,
        ListenerKind::Captured(meant) => connection::captured(&session, wire, meant).await,
        ListenerKind::Dns => Box::pin(dns::serve_stream(&session, wire)).await.unwrap_or(()),
    }
}

/// Refuses a connection that has no place in the budget, in a form that its client can read, or else by a reset.
async fn shed(
    shared: &Shared,
    wire: BufferedStream,
    ends: SocketAddrs,
    door: ListenerKind,
    exceeded: Exceeded,
    new_session: impl FnOnce(Seat) -> Arc<ClientSession>,
) {
    let refusal = ErrorKind::Overloaded(exceeded).into();
    let to = match door {
        ListenerKind::Captured(meant) => Some(shared.captured_destination(meant).authority),
        ListenerKind::Proxy | ListenerKind::Dns => None,
    };
    let attempt = AuditContext { to: to.as_ref(), ..AuditContext::by(ends.client) };
    shared.refused(&attempt, &refusal);
    if matches!(door, ListenerKind::Proxy) {
        return http1::shed(wire, &attempt, &refusal).await;
    }
    // A captured client may be speaking TLS, so it can be answered only after a handshake.
    match to.map(|to| (to, shared.seats.overflow())) {
        Some((to, Ok(seat))) => connection::explain(&new_session(seat), wire, to, refusal).await,
        _ => wire.abort(),
    }
}
