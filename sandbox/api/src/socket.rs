//! The control socket: a Unix socket that only the user who owns the sandbox can use.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::SendFlags;
use tokio::net::{UnixListener, UnixStream};
use weir_proto::control::{Answer, answer};

use crate::wire;

/// The socket's file name within its directory.
pub(crate) const SOCKET_NAME: &str = "control";

/// The delay before retrying something that has no event to wait for, such as connecting to a
/// supervisor that is still starting.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(5);

const NOT_OWNER: &str = "only its owner can use it, from the namespaces it was made in";

/// Listens on the socket `control` in a directory that only its owner can enter.
pub struct ControlListener(UnixListener);

impl ControlListener {
    /// Binds the socket in `directory`, replacing any socket that a dead supervisor left there.
    /// The caller must have made `directory` private to its owner.
    pub fn bind(directory: &Path) -> io::Result<Self> {
        let directory = File::open(directory)?;
        let path = short_socket_path(&directory);
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(Self(listener))
    }

    /// Returns the next connection from the owner. Any other peer is sent an error and
    /// disconnected. This is cancel-safe.
    pub async fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let (stream, _) = self.0.accept().await?;
            if is_from_owner(&stream) {
                return Ok(stream);
            }
            // Without an answer, the client would assume that the supervisor is still starting, and
            // wait.
            let rejection = Answer {
                kind: Some(answer::Kind::Failed(NOT_OWNER.into())),
            };
            let frame = wire::append(Vec::new(), &rejection)?;
            let _ = rustix::net::send(&stream, &frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

/// Returns whether the peer has this process's uid and user namespace. The uid is not enough,
/// because a sandbox can have its owner's uid.
fn is_from_owner(stream: &UnixStream) -> bool {
    let Ok(peer) = stream.peer_cred() else {
        return false;
    };
    let user_namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/user")).ok();
    let Some(peer_namespace) = peer.pid().and_then(|pid| user_namespace(&pid.to_string())) else {
        return false;
    };
    peer.uid() == rustix::process::geteuid().as_raw()
        && Some(peer_namespace) == user_namespace("self")
}

/// Connects to the control socket in `directory`.
pub(crate) async fn connect(directory: &Path) -> io::Result<UnixStream> {
    let directory = File::open(directory)?;
    UnixStream::connect(short_socket_path(&directory)).await
}

/// Names the socket through the directory's descriptor. A socket address holds only 107 bytes, and
/// the real path may be longer.
fn short_socket_path(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET_NAME}", directory.as_raw_fd()).into()
}
