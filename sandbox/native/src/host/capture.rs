//! This module accepts the sandbox's outgoing TCP connections, and recovers the original
//! destination of each.
//!
//! Every such connection is captured: nftables rules, or else a seccomp filter, redirect it to
//! listeners that weir's proxy has inside the sandbox's network namespace.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Poll;

use rustix::net::SocketFlags;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use weir_limits::Limits;
use weir_sys::async_fd::register_readable;

use super::connect_redirect::{RedirectTable, spawn_redirector};
use crate::well_known::is_sandbox_address;

/// Accepts every TCP connection that the sandbox makes to an address other than its own.
pub struct CaptureListener {
    /// Listeners wait here until the first `accept`, as there may be no runtime before it.
    unregistered: Vec<OwnedFd>,
    listeners: Vec<AsyncFd<OwnedFd>>,
    /// The original ports under seccomp redirection. This is `None` when each connection arrives on
    /// its original port, as it does with nftables.
    redirects: Option<Arc<Mutex<RedirectTable>>>,
    /// The loopback ports that lead to the same ports on the host.
    host_ports: Vec<u16>,
}

/// One outgoing connection from the sandbox.
#[derive(Debug)]
pub struct CapturedConnection {
    /// The accepted connection. Its addresses are those that the kernel knows, by which the
    /// caller's socket can be found.
    pub stream: TcpStream,
    /// The address that the program asked to connect to.
    pub destination: SocketAddr,
}

impl CaptureListener {
    /// Wraps the listeners that the sandbox's first process has bound. With a seccomp `notifier`,
    /// this also starts the thread that redirects `connect` calls.
    pub(super) fn new(
        listeners: Vec<OwnedFd>,
        notifier: Option<OwnedFd>,
        host_ports: Vec<u16>,
        limits: &Limits,
    ) -> io::Result<CaptureListener> {
        let redirects = notifier
            .map(|notifier| spawn_redirector(notifier, limits))
            .transpose()?;
        Ok(CaptureListener {
            unregistered: listeners,
            listeners: Vec::new(),
            redirects,
            host_ports,
        })
    }

    /// Waits for the next connection. This is cancel-safe, and may be called again after an error.
    pub async fn accept(&mut self) -> io::Result<CapturedConnection> {
        while let Some(listener) = self.unregistered.last() {
            self.listeners
                .push(register_readable(listener.try_clone()?)?);
            self.unregistered.pop();
        }

        loop {
            // Rotating keeps a busy listener from starving the others, and yielding keeps the
            // sandbox from starving other tasks.
            self.listeners.rotate_left(1);
            tokio::task::coop::consume_budget().await;
            let mut ready = poll_fn(|context| {
                let mut polls = self
                    .listeners
                    .iter()
                    .map(|listener| listener.poll_read_ready(context));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            })
            .await?;

            // The table is locked before the accept, because a connection arrives before its
            // redirect is recorded.
            let mut redirects = match &self.redirects {
                Some(redirects) => Some(redirects.lock().await),
                None => None,
            };
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let accepted =
                ready.try_io(|listener| Ok(rustix::net::acceptfrom_with(listener, flags)?));
            // If the readiness was stale, the loop waits again.
            let Ok(accepted) = accepted else { continue };
            let (stream, Some(peer)) = accepted? else {
                continue;
            };
            let stream = std::net::TcpStream::from(stream);
            let peer = SocketAddr::try_from(peer)?;

            let local = stream.local_addr()?;
            if is_sandbox_address(local.ip()) && self.host_ports.contains(&local.port()) {
                let destination = (Ipv4Addr::LOCALHOST, local.port()).into();
                return Ok(CapturedConnection {
                    stream: TcpStream::from_std(stream)?,
                    destination,
                });
            }
            let port = match &mut redirects {
                Some(redirects) => redirects.take(peer, local.ip()),
                None if is_sandbox_address(local.ip()) => None,
                None => Some(local.port()),
            };
            // Without a port, the program connected to our listener directly, so the connection has
            // no destination and is dropped.
            if let Some(port) = port {
                return Ok(CapturedConnection {
                    stream: TcpStream::from_std(stream)?,
                    destination: (local.ip(), port).into(),
                });
            }
        }
    }
}
