//! Finding the services of the host that a command looked for on its own loopback.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;

use crate::inside::RESERVED_PORTS;
use crate::nftables;

/// The state of a listening socket in `/proc/net/tcp`.
const LISTENING: &str = "0A";
/// The addresses there at which a listener takes connections for 127.0.0.1: itself, 0.0.0.0, `::` and its mapped form.
const LOOPBACK_LISTENERS: [&str; 4] =
    ["0100007F", "00000000", "00000000000000000000000000000000", "0000000000000000FFFF00000100007F"];

/// The connections that the sandbox's loopback has refused. Only a kernel with nftables keeps track of them.
pub struct RefusedPorts {
    pub(super) nftables: Option<OwnedFd>,
}

impl RefusedPorts {
    /// Whether the sandbox has its nftables rules, which also capture its connections.
    pub(crate) fn has_nftables(&self) -> bool {
        self.nftables.is_some()
    }

    /// The ports that nothing listened on inside when the command tried them, and that the host listens on now.
    ///
    /// This is only for advice, so what cannot be read counts as none. No connection is made.
    pub fn open_on_host(&self) -> Vec<u16> {
        let refused = self.nftables.as_ref().and_then(|socket| nftables::refused_ports(socket).ok());
        let Some(refused) = refused.filter(|ports| !ports.is_empty()) else { return Vec::new() };
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
        let lines = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
        let listening = lines.filter_map(|line| loopback_listener(&line));
        let mut ports: Vec<u16> =
            listening.filter(|port| refused.contains(port) && !RESERVED_PORTS.contains(port)).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }
}

/// The port in one line of `/proc/net/tcp`, if that is a listener which can be reached at 127.0.0.1.
fn loopback_listener(line: &str) -> Option<u16> {
    let [_, local, _, state, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (address, port) = local.split_once(':')?;
    if state != LISTENING || !LOOPBACK_LISTENERS.contains(&address) {
        return None;
    }
    u16::from_str_radix(port, 16).ok()
}
