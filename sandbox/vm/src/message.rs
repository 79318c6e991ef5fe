//! What the host and the guest's init say to each other, as JSON: in the note that opens a stream, and on it.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::vm::MESSAGE_BYTES;

/// The byte with which the host begins each channel. It changes with anything that a saved guest would not know.
pub(super) const VERSION: u8 = 1;

/// Who runs in a guest, with which variables, and which ports of its loopback lead to the host. It is fixed at boot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuestAccount {
    pub(super) name: String,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) home: PathBuf,
    pub(super) env: Vec<(OsString, OsString)>,
    pub(super) host_ports: Vec<u16>,
}

/// What a guest finds in its initramfs.
#[derive(Serialize, Deserialize)]
pub(super) struct Boot {
    pub(super) account: GuestAccount,
    pub(super) processes: u64,
    /// Whether the host will want the guest's files even if it is killed.
    pub(super) is_recoverable: bool,
    /// The words that run this binary there, before its own arguments.
    pub(super) program: Vec<String>,
}

/// Why the host opens a stream.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// The stream is the agent's.
    Agent,
    /// The stream is joined to this port of the guest's loopback.
    Connect(u16),
    /// The CA's certificate. Answered with a [`Done`], as are the others unless they say otherwise.
    Trust(String),
    /// Likewise, for more certificates than fit in a call. Their PEM follows.
    TrustBundle,
    SetClock(SystemTime),
    /// Answered with the path without its links, or with nothing.
    Resolve(OsString),
    /// Answered with the names of the first few repositories in this directory that are not copies of the host's.
    Repositories(OsString),
    /// Write everything out to the disk.
    Sync,
    /// Entries follow, for a tree at this path.
    Unpack(OsString),
    /// The entry of one file follows, which is to be the user's at this path in a tree.
    Substitute(OsString),
    /// Make a directory that the user owns.
    MakeDirectory(OsString),
    /// A [`Fixture`] follows.
    Furnish,
    /// Make a path read-only.
    Freeze(OsString),
    /// Note how the tree at this path stands.
    Survey(OsString),
    /// Save the surveys on the disk, as the command is about to start.
    Begin,
    /// End the user's processes. Answered with a [`Done`], and then the entries that have changed since the survey.
    Changes(OsString),
    /// Likewise, but with every entry at and under one directory of the tree.
    Directory {
        tree: OsString,
        directory: OsString,
    },
}

/// What a native sandbox has that is no copy of a host's file.
#[derive(Serialize, Deserialize)]
pub(super) enum Fixture {
    Link {
        path: OsString,
        target: OsString,
    },
    /// Read-only.
    File {
        path: OsString,
        text: String,
    },
    /// The user's. Without `merge`, one that is there already is kept.
    InHome {
        path: OsString,
        text: String,
        merge: bool,
    },
    /// The link to the command's program.
    Command {
        name: OsString,
        workdir: OsString,
    },
}

/// The guest's own words on a failure.
pub(super) type Done = Result<(), String>;

/// Why a guest opens a stream. All of it is the guest's word.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestConnection {
    /// What the program wanted of it.
    pub door: GuestListener,
    /// The program's end of its connection.
    pub client: SocketAddr,
    /// What it connected to.
    pub server: SocketAddr,
    /// Who it is.
    pub caller: GuestCaller,
}

/// Which of the guest's listeners a connection came through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GuestListener {
    /// It was meant for an address outside.
    Captured,
    /// `$WEIR_PROXY`.
    Proxy,
    /// DNS as over TCP, however the program asked.
    Dns,
}

/// The program behind a connection.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GuestCaller {
    /// The caller, then its ancestors. Empty when it is unknown.
    pub programs: Vec<GuestProcess>,
    /// One of them is no longer the file that was first seen at its path.
    pub changed: bool,
}

/// A process of the guest.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestProcess {
    /// Its id there.
    pub pid: u32,
    /// Its executable.
    pub path: PathBuf,
    /// That file's SHA-256, in hex.
    pub sha256: String,
}

pub(super) fn send<T: Serialize>(to: &mut impl Write, message: &T) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    to.write_all(&[&u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes()[..], &body].concat())
}

pub(super) fn receive<T: DeserializeOwned>(from: &mut impl Read, limits: &Limits) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    limits.check(MESSAGE_BYTES, length).map_err(io::Error::other)?;
    let mut body = vec![0; length];
    from.read_exact(&mut body)?;
    // serde's own error would quote the peer.
    serde_json::from_slice(&body).map_err(|_| malformed())
}

pub(super) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a message was malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_over_the_limit_is_rejected_unread() {
        let limits = Limits::default();
        let mut bytes = Vec::new();
        for quoted in [2, 1] {
            send(&mut bytes, &"x".repeat(limits.size(MESSAGE_BYTES) - quoted)).unwrap();
        }
        let mut rest = &bytes[..];
        assert!(receive::<String>(&mut rest, &limits).is_ok());
        assert!(receive::<String>(&mut rest, &limits).unwrap_err().to_string().contains("vm.message_bytes"));
        assert_eq!(rest.len(), limits.size(MESSAGE_BYTES) + 1);
    }
}
