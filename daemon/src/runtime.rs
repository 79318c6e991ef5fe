//! The async runtime, and the listeners and signals of a command that stays.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};
use weir_limits::Limits;

use crate::{CliError, note};

/// A runtime whose blocking pool has a thread from the start, and keeps it. When a sandbox has used up the user's
/// processes, blocking work then waits for that thread, where tokio would panic if it had none.
pub(crate) fn new_runtime() -> Result<tokio::runtime::Runtime, CliError> {
    // tokio panics too if it cannot start that first thread, so find out here whether a thread can be had.
    let probe =
        std::thread::Builder::new().spawn(|| {}).map_err(CliError::cannot("start a thread (see `ulimit -u`)"))?;
    let _ = probe.join();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_keep_alive(Duration::MAX).build();
    let runtime = runtime.map_err(CliError::cannot("start the runtime"))?;
    runtime.spawn_blocking(|| {});
    Ok(runtime)
}

/// Takes a port without listening yet, and says which it got.
pub(crate) fn bind(address: SocketAddr) -> Result<(TcpSocket, SocketAddr), CliError> {
    let bound = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.local_addr().map(|address| (socket, address))
    };
    bound().map_err(CliError::cannot(format!("listen on {address}")))
}

pub(crate) fn listen(socket: TcpSocket) -> Result<TcpListener, CliError> {
    let address = socket.local_addr().map_err(CliError::cannot("listen"))?;
    socket.listen(4096).map_err(CliError::cannot(format!("listen on {address}")))
}

pub(crate) fn catch_signal(kind: SignalKind) -> Result<Signal, CliError> {
    signal(kind).map_err(CliError::cannot("catch signals"))
}

/// Never ready, unless there is work and that ends.
pub(crate) async fn run_if_some<T>(work: Option<impl Future<Output = T>>) -> T {
    match work {
        Some(work) => work.await,
        None => std::future::pending().await,
    }
}

/// `--admin`, for a command that has limits and no supervisor.
#[derive(clap::Args)]
pub(crate) struct AdminArgs {
    /// Serve /healthz, /readyz and its limits' /metrics on this address, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,
}

impl AdminArgs {
    /// Takes the port. It listens once the work that this gives is begun, which ends only if it can't.
    pub(crate) fn bind(&self, limits: &Limits) -> Result<impl Future<Output = CliError> + use<>, CliError> {
        let (bound, limits) = (self.admin.map(bind).transpose()?, limits.clone());
        Ok(run_if_some(bound.map(|(socket, address)| async move {
            match listen(socket) {
                Ok(listener) => {
                    note(format_args!("admin on {address}"));
                    weir_supervisor::serve_standalone_admin(&limits, listener).await
                }
                Err(failure) => failure,
            }
        })))
    }
}
