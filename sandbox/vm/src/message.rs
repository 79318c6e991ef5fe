//! The calls that the host makes to the guest's init, and the framing of messages on a stream.
//!
//! Each call has its own stream, whose header is a [`HostCall`] as JSON. Any further message on the
//! stream is a four-byte little-endian length followed by JSON. A guest that is restored from a
//! snapshot runs the init that it booted with, so the names on the wire change only together with
//! [`PROTOCOL_VERSION`].
//!
//! A *tree* is a directory or file of the host's that is copied into the guest.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::vm::MESSAGE_BYTES;

/// The byte that the host sends on the serial port after each boot or resume. Raise it for any
/// change that a guest in a snapshot would not understand.
pub(crate) const PROTOCOL_VERSION: u8 = 1;

/// The purpose of a stream that the host opens. The guest answers with a [`CallOutcome`], unless a
/// variant says otherwise.
#[derive(Serialize, Deserialize)]
pub(crate) enum HostCall {
    /// Connects the stream to the agent, which is weir's process in the guest that runs commands.
    /// There is no other answer.
    Agent,
    /// Connects the stream to this port on the guest's loopback interface. There is no other
    /// answer.
    Connect(u16),
    /// Adds these PEM certificates to the guest's trust store.
    Trust(String),
    /// Does the same for certificates that do not fit in a stream's header. The PEM follows as a
    /// message.
    TrustBundle,
    /// Sets the guest's clock.
    SetClock(SystemTime),
    /// Resolves the symbolic links in this path. The answer is an `Option<PathBuf>`.
    Resolve(OsString),
    /// Lists a few git repositories in this directory that are not copies of the host's. The answer
    /// is their names.
    Repositories(OsString),
    /// Flushes the guest's file systems to its disk.
    Sync,
    /// Creates a tree at this path from the entries that follow.
    Unpack(OsString),
    /// Creates one file at this path, inside a tree, from the entry that follows.
    Substitute(OsString),
    /// Creates a directory that the user owns.
    MakeDirectory(OsString),
    /// Creates the [`GeneratedFile`] that follows.
    #[serde(rename = "Furnish")]
    CreateFile,
    /// Makes this path read-only.
    #[serde(rename = "Freeze")]
    MakeReadOnly(OsString),
    /// Records the baseline of the tree at this path, which its changes are later measured against.
    #[serde(rename = "Survey")]
    TakeBaseline(OsString),
    /// Writes the baselines to the guest's disk, because the command is about to start.
    #[serde(rename = "Begin")]
    SaveBaselines,
    /// Kills the user's processes. The outcome is followed by the entries of this tree that differ
    /// from its baseline.
    Changes(OsString),
    /// Kills the user's processes. The outcome is followed by every entry at and under one
    /// directory of a tree.
    Directory { tree: OsString, directory: OsString },
}

/// A file or link that weir generates in a sandbox, as opposed to one that it copies from the host.
#[derive(Serialize, Deserialize)]
pub(crate) enum GeneratedFile {
    /// A symbolic link. Anything that is already at `path` is kept instead.
    Link { path: OsString, target: OsString },
    /// A file that root owns, so that the user cannot change it.
    File { path: OsString, text: String },
    /// A file in the home directory, which the user owns. Without `merge`, an existing file is kept
    /// instead.
    InHome {
        path: OsString,
        text: String,
        merge: bool,
    },
    /// The well-known link to the program that the command `name` resolves to from `workdir`.
    Command { name: OsString, workdir: OsString },
}

/// The guest's answer to a call, as it is on the wire. The error is the guest's text, and is
/// untrusted.
pub(crate) type CallOutcome = Result<(), String>;

/// Writes one message.
pub(crate) fn send<T: Serialize>(writer: &mut impl Write, message: &T) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    writer.write_all(&[&length.to_le_bytes()[..], &body].concat())
}

/// Reads one message of at most `vm.message_bytes`.
pub(crate) fn receive<T: DeserializeOwned>(
    reader: &mut impl Read,
    limits: &Limits,
) -> io::Result<T> {
    let mut prefix = [0; size_of::<u32>()];
    reader.read_exact(&mut prefix)?;
    let length = u32::from_le_bytes(prefix) as usize;
    limits
        .check(MESSAGE_BYTES, length)
        .map_err(io::Error::other)?;

    let mut body = vec![0; length];
    reader.read_exact(&mut body)?;
    // serde's own error is dropped, because it would quote the peer's text.
    serde_json::from_slice(&body).map_err(|_| malformed())
}

/// Returns the error for a message that weir would never send.
pub(crate) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a message was malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_over_the_limit_is_rejected_unread() {
        let limits = Limits::default();
        let max_bytes = limits.size(MESSAGE_BYTES);
        let mut bytes = Vec::new();
        // JSON adds two quotes, so the first message is at the limit and the second is one byte
        // over it.
        send(&mut bytes, &"x".repeat(max_bytes - 2)).unwrap();
        send(&mut bytes, &"x".repeat(max_bytes - 1)).unwrap();

        let mut unread = &bytes[..];
        assert!(receive::<String>(&mut unread, &limits).is_ok());
        assert!(
            receive::<String>(&mut unread, &limits)
                .unwrap_err()
                .to_string()
                .contains("vm.message_bytes")
        );
        assert_eq!(unread.len(), max_bytes + 1);
    }
}
