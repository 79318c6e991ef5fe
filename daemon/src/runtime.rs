//! This module creates the async runtime, TCP listeners and signal handlers that long-running
//! commands need.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::DaemonError;

const LISTEN_BACKLOG: u32 = 4096;

/// Creates a single-threaded runtime whose blocking pool starts with one thread and never releases
/// it.
///
/// If a sandbox uses up the user's process quota, blocking work then waits for that thread. With an
/// empty pool, tokio would panic instead.
pub fn new_runtime() -> Result<Runtime, DaemonError> {
    // tokio also panics if it cannot start that first thread, so check here that a thread can be
    // created.
    let probe = std::thread::Builder::new().spawn(|| {});
    let _ = probe
        .map_err(DaemonError::cannot("start a thread (see `ulimit -u`)"))?
        .join();

    let runtime = Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(Duration::MAX)
        .build()
        .map_err(DaemonError::cannot("start the runtime"))?;
    runtime.spawn_blocking(|| {});
    Ok(runtime)
}

/// Binds a TCP socket without listening yet, and returns it with its actual address.
pub fn bind(address: SocketAddr) -> Result<(TcpSocket, SocketAddr), DaemonError> {
    let try_bind = || -> io::Result<_> {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()?
        } else {
            TcpSocket::new_v6()?
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let local_address = socket.local_addr()?;
        Ok((socket, local_address))
    };
    try_bind().map_err(DaemonError::cannot(format!("listen on {address}")))
}

/// Starts listening on a socket from [`bind`]. This must be called inside a runtime.
pub fn listen(socket: TcpSocket) -> Result<TcpListener, DaemonError> {
    let address = socket.local_addr().map_err(DaemonError::cannot("listen"))?;
    socket
        .listen(LISTEN_BACKLOG)
        .map_err(DaemonError::cannot(format!("listen on {address}")))
}

/// Installs a handler for a signal, and returns the stream of its deliveries.
pub fn catch_signal(kind: SignalKind) -> Result<Signal, DaemonError> {
    signal(kind).map_err(DaemonError::cannot("catch signals"))
}

/// Awaits `future` if there is one, and otherwise never completes. This makes a branch of `select!`
/// optional.
pub async fn run_if_some<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

/// Returns this machine's host name.
pub(crate) fn hostname() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}
