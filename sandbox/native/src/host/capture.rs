//! Accepting the sandbox's outgoing connections, each with the destination that its program asked for.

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

use super::redirect::{self, RedirectTable};
use crate::sys;

/// Every TCP connection that the sandbox makes to an address other than its own.
pub struct CaptureListener {
    /// Listeners wait here until the first `accept`, as there may be no runtime before it.
    unregistered: Vec<OwnedFd>,
    listeners: Vec<AsyncFd<OwnedFd>>,
    /// `None` when each connection arrives on the port that was asked for, as it does through nftables.
    redirects: Option<Arc<Mutex<RedirectTable>>>,
    host_ports: Vec<u16>,
}

/// One connection from the sandbox.
#[derive(Debug)]
pub struct CapturedConnection {
    /// Its addresses are the kernel's, by which the caller's socket can be found.
    pub stream: TcpStream,
    /// What the program asked to connect to.
    pub destination: SocketAddr,
}

impl CaptureListener {
    pub(super) fn new(
        listeners: Vec<OwnedFd>,
        notifier: Option<OwnedFd>,
        host_ports: Vec<u16>,
        limits: &Limits,
    ) -> io::Result<CaptureListener> {
        let redirects = notifier.map(|notifier| redirect::spawn_redirector(notifier, limits)).transpose()?;
        Ok(CaptureListener { unregistered: listeners, listeners: Vec::new(), redirects, host_ports })
    }

    /// Waits for the next connection. Cancel-safe, and may be called again after an error.
    pub async fn accept(&mut self) -> io::Result<CapturedConnection> {
        while let Some(listener) = self.unregistered.last() {
            self.listeners.push(sys::register_readable(listener.try_clone()?)?);
            self.unregistered.pop();
        }
        loop {
            // So that a busy listener does not starve the others, nor the sandbox this task's neighbours.
            self.listeners.rotate_left(1);
            tokio::task::coop::consume_budget().await;
            let mut ready = poll_fn(|context| {
                let mut polls = self.listeners.iter().map(|listener| listener.poll_read_ready(context));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            })
            .await?;
            // Locked before the accept: a connection arrives before its redirect is written down.
            let mut redirects = match &self.redirects {
                Some(redirects) => Some(redirects.lock().await),
                None => None,
            };
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let accepted = ready.try_io(|listener| Ok(rustix::net::acceptfrom_with(listener, flags)?));
            let Ok(accepted) = accepted else { continue };
            let (stream, Some(peer)) = accepted? else { continue };
            let (stream, peer) = (std::net::TcpStream::from(stream), SocketAddr::try_from(peer)?);
            let local = stream.local_addr()?;
            if redirect::is_sandbox_address(local.ip()) && self.host_ports.contains(&local.port()) {
                let destination = (Ipv4Addr::LOCALHOST, local.port()).into();
                return Ok(CapturedConnection { stream: TcpStream::from_std(stream)?, destination });
            }
            let port = match &mut redirects {
                Some(redirects) => redirects.take(peer, local.ip()),
                None => Some(local.port()).filter(|_| !redirect::is_sandbox_address(local.ip())),
            };
            // Without one, the program dialled our listener itself, and there is nowhere that it meant to go.
            if let Some(port) = port {
                return Ok(CapturedConnection {
                    stream: TcpStream::from_std(stream)?,
                    destination: (local.ip(), port).into(),
                });
            }
        }
    }
}
