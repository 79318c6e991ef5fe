//! The flags `--publish` and `--allow-host-port`, which connect single ports between the host's
//! loopback interface and the sandbox's.

use std::num::NonZeroU16;
use std::str::FromStr;

use weir_daemon::Daemon;
use weir_daemon::backend::PublishedPorts;
use weir_native::RESERVED_PORTS;
use weir_policy::AllowFlag;

use crate::error::CliError;

/// The port flags of `weir run`.
#[derive(Default, clap::Args)]
pub(crate) struct PortArgs {
    /// Let this machine reach a server in the sandbox, at 127.0.0.1. A HOST_PORT of 0 picks a free
    /// port
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<PortMapping>,
    /// Let the command reach one service on this machine's loopback, at the same localhost:PORT
    #[arg(long, value_name = "PORT", value_parser = parse_sandbox_port)]
    pub(crate) allow_host_port: Vec<u16>,
}

/// The value of one `--publish` flag.
#[derive(Clone, Copy)]
struct PortMapping {
    host_port: u16,
    sandbox_port: u16,
}

/// The reason that the value of a port flag is invalid.
#[derive(Debug, thiserror::Error)]
enum PortError {
    #[error("a port is a number from 1 to 65535")]
    NotAPort,
    #[error("weir itself listens on port {0} in the sandbox")]
    Reserved(u16),
    #[error("give ports alone: they are published on 127.0.0.1 and nowhere else")]
    InvalidHostPort,
}

impl FromStr for PortMapping {
    type Err = PortError;

    fn from_str(text: &str) -> Result<Self, PortError> {
        let (host_port, sandbox_port) = text.rsplit_once(':').unwrap_or((text, text));
        let sandbox_port = parse_sandbox_port(sandbox_port)?;
        let host_port = host_port.parse().map_err(|_| PortError::InvalidHostPort)?;
        Ok(Self {
            host_port,
            sandbox_port,
        })
    }
}

fn parse_sandbox_port(text: &str) -> Result<u16, PortError> {
    let port = text
        .parse::<NonZeroU16>()
        .map_err(|_| PortError::NotAPort)?
        .get();
    if RESERVED_PORTS.contains(&port) {
        return Err(PortError::Reserved(port));
    }
    Ok(port)
}

impl PortArgs {
    pub(crate) fn publishes_any(&self) -> bool {
        !self.publish.is_empty()
    }

    /// Returns the policy rules that `--allow-host-port` implies.
    pub(crate) fn allow_flags(&self) -> impl Iterator<Item = AllowFlag> {
        self.allow_host_port
            .iter()
            .filter_map(|&port| AllowFlag::host_port(port))
    }

    /// Binds the host's side of each `--publish`.
    pub(crate) fn bind(&self, daemon: &mut Daemon) -> Result<PublishedPorts, CliError> {
        let mut published = PublishedPorts::default();
        for &PortMapping {
            host_port,
            sandbox_port,
        } in &self.publish
        {
            if let Some(port) = self
                .allow_host_port
                .iter()
                .find(|port| [host_port, sandbox_port].contains(port))
            {
                return Err(CliError::new(format!(
                    "port {port} is given to both --publish and --allow-host-port"
                )));
            }
            published.bind(daemon, host_port, sandbox_port)?;
        }
        Ok(published)
    }
}
