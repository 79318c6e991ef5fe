//! This module parses the `--allow` and `--allow-host-port` flags, which open a destination without
//! a policy file.

use std::str::FromStr;

use weir_l7::{Authority, Host, HostError};

use super::host_pattern::{HostPattern, HostPatternError};

/// `--allow HOST` opens these ports when it names none.
const DEFAULT_PORTS: [u16; 2] = [443, 80];

/// A destination that a command-line flag opens to every program and method.
///
/// It is parsed from `HOST[:PORT]`, where the host may be a pattern.
#[derive(Clone, Debug)]
pub struct AllowFlag {
    pub(crate) host: HostPattern,
    pub(crate) ports: Vec<u16>,
    /// Is set for `--allow-host-port`, and not for `--allow`.
    is_host_port: bool,
}

impl AllowFlag {
    /// Creates the flag `--allow-host-port`, which opens a tunnel to one port of this machine's
    /// loopback.
    pub fn host_port(port: u16) -> Option<Self> {
        let host = HostPattern::parse_endpoint("127.0.0.1").ok()?;
        Some(Self {
            host,
            ports: vec![port],
            is_host_port: true,
        })
    }

    /// Creates an `--allow` for exactly this destination.
    pub(crate) fn for_destination(destination: &Authority) -> Self {
        Self {
            host: destination.host.clone().into(),
            ports: vec![destination.port],
            is_host_port: false,
        }
    }

    /// Returns whether this is an `--allow-host-port` for the destination, as either 127.0.0.1 or
    /// `localhost`.
    pub(crate) fn is_host_port_for(&self, destination: &Authority) -> bool {
        self.is_host_port
            && self.ports == [destination.port]
            && (self.host.matches(&destination.host) || destination.host.as_str() == "localhost")
    }
}

/// Explains why the value of `--allow` is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllowFlagError {
    /// The value has a scheme or a path.
    #[error(
        "give a host and perhaps a port, such as example.com:8443, not a URL; \
         only a policy can restrict paths"
    )]
    Url,
    /// The value names a loopback address, so it would open nothing.
    #[error(
        "inside a sandbox, that is the sandbox's own loopback; to reach a service \
         on this machine, use --allow-host-port PORT, or pin a name to 127.0.0.1 \
         under [network.hosts] in the operator file and allow that"
    )]
    Loopback,
    /// The host or the port is malformed.
    #[error(transparent)]
    Host(#[from] HostPatternError),
}

impl FromStr for AllowFlag {
    type Err = AllowFlagError;

    fn from_str(text: &str) -> Result<Self, AllowFlagError> {
        if text.contains('/') {
            return Err(AllowFlagError::Url);
        }

        // With a letter for each `*`, a pattern parses as an ordinary authority. That also rejects
        // an IPv6 address without brackets, since `::1:80` may or may not end in a port.
        let (host, ports) = match Authority::parse(&text.replace('*', "z"), None) {
            Ok(authority) => (
                text.rsplit_once(':').map_or(text, |(host, _)| host),
                vec![authority.port],
            ),
            Err(HostError::MissingPort) => (text, DEFAULT_PORTS.into()),
            Err(error) => return Err(HostPatternError::from(error).into()),
        };

        let host = HostPattern::parse_endpoint(host)?;
        if host.exact().is_some_and(is_loopback) {
            return Err(AllowFlagError::Loopback);
        }
        Ok(Self {
            host,
            ports,
            is_host_port: false,
        })
    }
}

fn is_loopback(host: &Host) -> bool {
    host.as_str() == "localhost" || host.ip().is_some_and(|address| address.is_loopback())
}
