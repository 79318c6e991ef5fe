//! The `--allow` flag.

use std::str::FromStr;

use weir_l7::{Authority, HostError};

use crate::matcher::host_pattern::{HostPattern, HostPatternError};

/// `HOST[:PORT]`: opens that port, or 443 and 80, to every program and method. The host may be a pattern.
#[derive(Clone, Debug)]
pub struct AllowFlag {
    pub(crate) host: HostPattern,
    pub(crate) ports: Vec<u16>,
    /// It is `--allow-host-port`.
    pub(crate) is_host_port: bool,
}

/// What a decision names as its entry when the flag made it.
pub(crate) const ALLOW_FLAG: &str = "--allow";
pub(crate) const HOST_PORT_FLAG: &str = "--allow-host-port";

impl AllowFlag {
    /// Opens a tunnel to one port of this machine's loopback, as 127.0.0.1 or `localhost`.
    pub fn host_port(port: u16) -> Option<Self> {
        Some(Self { host: HostPattern::endpoint("127.0.0.1").ok()?, ports: vec![port], is_host_port: true })
    }

    /// Whether this is `--allow-host-port` for the destination.
    pub(crate) fn is_host_port_for(&self, to: &Authority) -> bool {
        self.is_host_port && self.ports == [to.port] && (self.host.matches(&to.host) || to.host.as_str() == "localhost")
    }
}

/// Why the value of `--allow` is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllowFlagError {
    /// It has a scheme or a path.
    #[error("give a host and perhaps a port, such as example.com:8443, not a URL; only a policy can restrict paths")]
    Url,
    /// It would open nothing.
    #[error(
        "inside a sandbox, that is the sandbox's own loopback; to reach a service on this machine, use \
         --allow-host-port PORT, or pin a name to 127.0.0.1 under [network.hosts] in the operator file and allow that"
    )]
    Loopback,
    /// The host or the port.
    #[error(transparent)]
    Host(#[from] HostPatternError),
}

impl FromStr for AllowFlag {
    type Err = AllowFlagError;

    fn from_str(text: &str) -> Result<Self, AllowFlagError> {
        if text.contains('/') {
            return Err(AllowFlagError::Url);
        }
        // A bare IPv6 address is refused: `::1:80` could end in a port or not.
        let (host, ports) = match Authority::parse(&text.replace('*', "z"), None) {
            Ok(authority) => (text.rsplit_once(':').map_or(text, |(host, _)| host), vec![authority.port]),
            Err(HostError::MissingPort) => (text, vec![443, 80]),
            Err(error) => return Err(HostPatternError::from(error).into()),
        };
        let host = HostPattern::endpoint(host)?;
        if host.exact().is_some_and(|host| host.as_str() == "localhost" || host.ip().is_some_and(|ip| ip.is_loopback()))
        {
            return Err(AllowFlagError::Loopback);
        }
        Ok(Self { host, ports, is_host_port: false })
    }
}
