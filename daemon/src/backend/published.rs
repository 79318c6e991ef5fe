//! Forwards connections from ports on the host's loopback interface to servers inside a sandbox,
//! for `--publish`.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;
use weir_net::AsyncTransport;
use weir_supervisor::Supervisor;

use crate::daemon::Daemon;
use crate::error::DaemonError;
use crate::report::Reporter;
use crate::runtime::listen;

/// The host ports that are published. They are bound, but do not listen until the sandbox runs.
#[derive(Default)]
pub struct PublishedPorts(Vec<PublishedPort>);

struct PublishedPort {
    socket: TcpSocket,
    sandbox_port: u16,
}

impl PublishedPorts {
    /// Binds `host_port` on 127.0.0.1 for `sandbox_port`. Binding early means that a port in use
    /// stops the run before the sandbox starts.
    pub fn bind(
        &mut self,
        daemon: &mut Daemon,
        host_port: u16,
        sandbox_port: u16,
    ) -> Result<(), DaemonError> {
        let socket = daemon.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, host_port)))?;
        self.0.push(PublishedPort {
            socket,
            sandbox_port,
        });
        Ok(())
    }

    /// Tells the user each port's address, and forwards connections until `work` completes.
    /// `connect` opens a connection to a port in the sandbox.
    pub async fn serve_during<T, S, F>(
        self,
        work: impl Future<Output = Result<T, DaemonError>>,
        supervisor: &Supervisor,
        reporter: &Reporter,
        connect: impl Fn(u16) -> F,
    ) -> Result<T, DaemonError>
    where
        S: AsyncTransport,
        F: Future<Output = io::Result<S>> + Send + 'static,
    {
        if self.0.is_empty() {
            return work.await;
        }

        let mut listeners = Vec::new();
        for PublishedPort {
            socket,
            sandbox_port,
        } in self.0
        {
            let address = socket
                .local_addr()
                .map_err(DaemonError::cannot("publish a port"))?;
            listeners.push((listen(socket)?, sandbox_port));
            reporter.note(format_args!(
                "the sandbox's port {sandbox_port} is at http://{address}"
            ));
        }
        tokio::select! {
            outcome = work => outcome,
            never = supervisor.serve_published(listeners, connect) => never,
        }
    }
}
