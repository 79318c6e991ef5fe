//! The async runtime, and the listeners and signals of a command that stays.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};
use weir_limits::Limits;

use crate::{Failure, note};

pub(crate) fn runtime() -> Result<tokio::runtime::Runtime, Failure> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Failure::to("start the runtime"))
}

/// Takes a port without listening yet, and says which it got.
pub(crate) fn bind(address: SocketAddr) -> Result<(TcpSocket, SocketAddr), Failure> {
    let bound = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.local_addr().map(|address| (socket, address))
    };
    bound().map_err(Failure::to(format!("listen on {address}")))
}

pub(crate) fn listen(socket: TcpSocket) -> Result<TcpListener, Failure> {
    let address = socket.local_addr().map_err(Failure::to("listen"))?;
    socket.listen(4096).map_err(Failure::to(format!("listen on {address}")))
}

pub(crate) fn catch(kind: SignalKind) -> Result<Signal, Failure> {
    signal(kind).map_err(Failure::to("catch signals"))
}

/// Never ready, unless there is work and that ends.
pub(crate) async fn if_any<T>(work: Option<impl Future<Output = T>>) -> T {
    match work {
        Some(work) => work.await,
        None => std::future::pending().await,
    }
}

/// `--admin`, for a command that has limits and no supervisor.
#[derive(clap::Args)]
pub(crate) struct Admin {
    /// Serve /healthz, /readyz and its limits' /metrics on this address, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,
}

impl Admin {
    /// Takes the port. It listens once the work that this gives is begun, which ends only if it can't.
    pub(crate) fn bind(&self, limits: &Limits) -> Result<impl Future<Output = Failure> + use<>, Failure> {
        let (bound, limits) = (self.admin.map(bind).transpose()?, limits.clone());
        Ok(if_any(bound.map(|(socket, address)| async move {
            match listen(socket) {
                Ok(listener) => {
                    note(format_args!("admin on {address}"));
                    weir_supervisor::serve_limits(&limits, listener).await
                }
                Err(failure) => failure,
            }
        })))
    }
}
