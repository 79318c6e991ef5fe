//! The control socket, which only its owner can use.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::net::SendFlags;
use tokio::net::{UnixListener, UnixStream};
use weir_proto::control::{Answer, answer};

use crate::wire;

/// The socket `control` in a directory that only its owner can enter.
pub struct ControlListener(UnixListener);

impl ControlListener {
    /// Takes the place of any socket that a dead supervisor left.
    pub fn bind(directory: &Path) -> io::Result<Self> {
        let directory = File::open(directory)?;
        let path = short_path(&directory);
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(Self(listener))
    }

    /// The next connection from the owner. Any other is told why, and closed. Cancel-safe.
    pub async fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let (stream, _) = self.0.accept().await?;
            if is_owner(&stream) {
                return Ok(stream);
            }
            // Without an answer, the caller would take this for a supervisor that is starting, and wait.
            let refusal = answer::Kind::Failed("only its owner can use it, from the namespaces it was made in".into());
            let frame = wire::append(Vec::new(), &Answer { kind: Some(refusal) })?;
            let _ = rustix::net::send(&stream, &frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

/// A sandbox can have its owner's uid, but never its user namespace.
fn is_owner(stream: &UnixStream) -> bool {
    let Ok(peer) = stream.peer_cred() else { return false };
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/user")).ok();
    let theirs = peer.pid().and_then(|pid| namespace(&pid.to_string()));
    peer.uid() == rustix::process::geteuid().as_raw() && theirs.is_some() && theirs == namespace("self")
}

pub(crate) async fn connect(directory: &Path) -> io::Result<UnixStream> {
    let directory = File::open(directory)?;
    UnixStream::connect(short_path(&directory)).await
}

/// A socket's address holds 107 bytes, and the state directory's path may be longer.
fn short_path(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}/control", directory.as_raw_fd()).into()
}
