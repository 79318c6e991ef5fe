//! `--publish` and `--allow-host-port`: single ports between the host's loopback and the sandbox's.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;

use tokio::net::TcpSocket;
use weir_daemon::Daemon;
use weir_daemon::runtime::listen;
use weir_native::{NativeSandbox, RESERVED_PORTS};
use weir_net::AsyncTransport;
use weir_policy::AllowFlag;
use weir_supervisor::Supervisor;

use crate::error::CliError;
use crate::output::note;

#[derive(Default, clap::Args)]
pub(crate) struct Ports {
    /// Let this machine reach a server in the sandbox, at 127.0.0.1. A HOST_PORT of 0 picks a free one
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<Mapping>,
    /// Let the command reach one service on this machine's loopback, at the same localhost:PORT
    #[arg(long, value_name = "PORT", value_parser = port_inside)]
    pub(crate) allow_host_port: Vec<u16>,
}

#[derive(Clone, Copy)]
struct Mapping {
    host: u16,
    inside: u16,
}

/// The host's sockets, each with its port inside.
pub(crate) struct Published(Vec<(TcpSocket, u16)>);

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, inside) = text.rsplit_once(':').unwrap_or((text, text));
        let inside = port_inside(inside)?;
        let host = host.parse().map_err(|_| "give ports alone: they are published on 127.0.0.1 and nowhere else")?;
        Ok(Self { host, inside })
    }
}

fn port_inside(text: &str) -> Result<u16, String> {
    match text.parse().map(NonZeroU16::get) {
        Ok(port) if RESERVED_PORTS.contains(&port) => Err(format!("weir itself listens on port {port} in the sandbox")),
        Ok(port) => Ok(port),
        Err(_) => Err("a port is a number from 1 to 65535".into()),
    }
}

impl Ports {
    pub(crate) fn publishes(&self) -> bool {
        !self.publish.is_empty()
    }

    /// What the policy must allow.
    pub(crate) fn allows(&self) -> impl Iterator<Item = AllowFlag> {
        self.allow_host_port.iter().filter_map(|&port| AllowFlag::host_port(port))
    }

    /// Takes the host's ports, so that one which is in use stops the run before it starts.
    pub(crate) fn bind(&self, assembly: &mut Daemon) -> Result<Published, CliError> {
        let bind = |&Mapping { host, inside }: &Mapping| {
            if let Some(both) = self.allow_host_port.iter().find(|port| [host, inside].contains(port)) {
                return Err(CliError::new(format!("port {both} is given to both --publish and --allow-host-port")));
            }
            Ok((assembly.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, host)))?, inside))
        };
        self.publish.iter().map(bind).collect::<Result<_, _>>().map(Published)
    }
}

impl Published {
    /// Runs the command, and serves them meanwhile.
    pub(crate) async fn run(self, supervisor: &Supervisor, mut sandbox: NativeSandbox) -> Result<u8, CliError> {
        let Some(inward) = sandbox.take_port_forward() else { return sandbox.run().await.map_err(CliError::new) };
        let inward = Arc::new(inward.map_err(CliError::cannot::<io::Error>("publish a port"))?);
        let connect = |port| {
            let inward = Arc::clone(&inward);
            async move { inward.connect(port).await.inspect(|server| drop(server.set_nodelay(true))) }
        };
        self.beside(supervisor, connect, async { sandbox.run().await.map_err(CliError::new) }).await
    }

    /// Serves them through `connect` for as long as `command` takes.
    pub(crate) async fn beside<S: AsyncTransport, F: Future<Output = io::Result<S>> + Send + 'static>(
        self,
        supervisor: &Supervisor,
        connect: impl Fn(u16) -> F,
        command: impl Future<Output = Result<u8, CliError>>,
    ) -> Result<u8, CliError> {
        let mut listeners = Vec::new();
        for (socket, port) in self.0 {
            let address = socket.local_addr().map_err(CliError::cannot("publish a port"))?;
            listeners.push((listen(socket)?, port));
            note(format_args!("the sandbox's port {port} is at http://{address}"));
        }
        tokio::select! {
            status = command => status,
            never = supervisor.serve_published(listeners, connect) => never,
        }
    }
}
