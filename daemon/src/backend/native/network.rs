//! Serves the sockets that a native sandbox's init has bound inside the sandbox's network
//! namespace.

use std::convert::Infallible;
use std::net::{self, SocketAddr};

use tokio::net::{TcpListener, UdpSocket};
use weir_backend::async_trait;
use weir_native::{CaptureListener, RefusedPorts};
use weir_supervisor::Supervisor;

use crate::backend::interface::SandboxNetwork;
use crate::error::DaemonError;
use crate::report::Reporter;

/// The listeners through which all traffic leaves a native sandbox.
pub(super) struct NativeNetwork {
    pub(super) dns_udp: net::UdpSocket,
    pub(super) dns_tcp: net::TcpListener,
    /// The explicit HTTP proxy.
    pub(super) proxy: net::TcpListener,
    /// The transparent listener, which receives the connections that programs make directly to
    /// outside addresses.
    pub(super) capture: CaptureListener,
}

#[async_trait(?Send)]
impl SandboxNetwork for NativeNetwork {
    async fn serve(self: Box<Self>, supervisor: &Supervisor) -> Result<Infallible, DaemonError> {
        let Self {
            dns_udp,
            dns_tcp,
            proxy,
            mut capture,
        } = *self;
        let dns_udp =
            UdpSocket::from_std(dns_udp).map_err(DaemonError::cannot("serve the sandbox"))?;
        let dns_tcp =
            TcpListener::from_std(dns_tcp).map_err(DaemonError::cannot("serve the sandbox"))?;
        let proxy =
            TcpListener::from_std(proxy).map_err(DaemonError::cannot("serve the sandbox"))?;

        let accept_captured = async || {
            capture
                .accept()
                .await
                .map(|captured| (captured.stream, captured.destination))
        };
        tokio::select! {
            never = supervisor.serve_captured(accept_captured) => never,
            never = supervisor.serve_proxy(proxy) => never,
            never = supervisor.serve_dns(dns_udp, dns_tcp) => never,
        }
    }
}

/// Suggests `--allow-host-port` for each service on the host that the command looked for on the
/// sandbox's own loopback interface.
pub(super) fn suggest_host_ports(
    refused: &RefusedPorts,
    own_listeners: &[SocketAddr],
    reporter: &Reporter,
) {
    for port in refused.open_on_host() {
        let is_weirs_own = own_listeners.iter().any(|listener| listener.port() == port);
        if !is_weirs_own {
            reporter.note(format_args!(
                "a connection to localhost:{port} was refused, since the sandbox has a \
                 localhost of its own; to reach this machine's, add \
                 --allow-host-port {port}"
            ));
        }
    }
}
