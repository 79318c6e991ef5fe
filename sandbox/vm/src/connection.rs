//! The header with which a guest announces each outbound connection to the host.
//!
//! The header is JSON, and a guest in a snapshot still sends it, so its names change only with the
//! protocol's version.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Describes a connection that a program in the guest has made. The guest reports all of it, and
/// the host cannot verify it.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestConnection {
    /// The listener in the guest that accepted the connection.
    #[serde(rename = "door")]
    pub listener: GuestListener,
    /// The address of the program's end of the connection.
    pub client: SocketAddr,
    /// The address that the program connected to.
    pub server: SocketAddr,
    /// The program that made the connection.
    pub caller: GuestCaller,
}

/// Identifies one of the listeners that the guest's init runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GuestListener {
    /// The transparent listener, which captures connections to addresses outside the guest.
    Captured,
    /// The explicit proxy at `$WEIR_PROXY`.
    Proxy,
    /// The name server. Its stream always uses the framing of DNS over TCP, even for a query that
    /// came over UDP.
    Dns,
}

/// The process behind a connection, with its ancestors.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GuestCaller {
    /// The calling process followed by its ancestors, or nothing if the caller is unknown.
    pub programs: Vec<GuestProcess>,
    /// Whether one of the executables differs from the file that was first seen at its path.
    pub changed: bool,
}

/// One process in the guest.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestProcess {
    /// The process id in the guest.
    pub pid: u32,
    /// The path of the process's executable.
    pub path: PathBuf,
    /// The SHA-256 of that executable, in hex.
    pub sha256: String,
}
