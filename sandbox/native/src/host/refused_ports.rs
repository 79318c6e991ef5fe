//! This module finds the host's services that a command tried to reach on the sandbox's own
//! loopback, so that weir can suggest `--allow-host-port`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;

use crate::nftables;
use crate::well_known::RESERVED_PORTS;

/// The state of a listening socket in `/proc/net/tcp`.
const LISTENING: &str = "0A";
/// A listener at one of these addresses in `/proc/net/tcp` accepts connections for 127.0.0.1. They
/// are 127.0.0.1, 0.0.0.0, `::` and `::ffff:127.0.0.1`.
const LOOPBACK_LISTENERS: [&str; 4] = [
    "0100007F",
    "00000000",
    "00000000000000000000000000000000",
    "0000000000000000FFFF00000100007F",
];

/// The ports on which the sandbox's loopback has refused a connection. Only a kernel with nftables
/// tracks them.
pub struct RefusedPorts {
    /// The netlink socket through which the nftables set is read.
    pub(super) nftables: Option<OwnedFd>,
}

impl RefusedPorts {
    /// Returns whether the sandbox has its nftables rules, which also redirect its connections to
    /// weir's proxy.
    pub(crate) fn has_nftables(&self) -> bool {
        self.nftables.is_some()
    }

    /// Returns the ports that nothing in the sandbox listened on when the command tried them, and
    /// that the host listens on now.
    ///
    /// The result is only for a hint, so anything that cannot be read counts as empty. No
    /// connection is made.
    pub fn open_on_host(&self) -> Vec<u16> {
        let refused = self
            .nftables
            .as_ref()
            .and_then(|socket| nftables::refused_ports(socket).ok());
        let Some(refused) = refused.filter(|ports| !ports.is_empty()) else {
            return Vec::new();
        };

        let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
            .into_iter()
            .flat_map(File::open);
        let lines = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
        let listening = lines.filter_map(|line| loopback_listener(&line));
        let mut ports: Vec<u16> = listening
            .filter(|port| refused.contains(port) && !RESERVED_PORTS.contains(port))
            .collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }
}

/// Returns the port in one line of `/proc/net/tcp`, if the line is a listener that can be reached
/// at 127.0.0.1.
fn loopback_listener(line: &str) -> Option<u16> {
    let [_, local, _, state, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let (address, port) = local.split_once(':')?;
    if state != LISTENING || !LOOPBACK_LISTENERS.contains(&address) {
        return None;
    }
    u16::from_str_radix(port, 16).ok()
}
