//! What the supervisor and the sandbox's init say to each other: length-prefixed JSON, with descriptors attached.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::SetupStep;
use crate::plan::layout::Mount;
use crate::resources::ResourceLimits;

/// The most descriptors that any message below carries.
const MAX_FDS: usize = 3;

/// From the supervisor, in this order.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToInit {
    /// Carries the standard streams that are not terminals.
    Configure(Box<InitConfig>),
    /// Carries the tree for the next mount marked `handed_over`.
    Tree,
    TrustCa(String),
    Start,
    Signal(i32),
    /// For every process but init. Answered with `Ready`.
    SignalAll(i32),
}

/// From init, in this order.
#[derive(Serialize, Deserialize)]
pub(crate) enum FromInit {
    /// Carries one descriptor.
    Fd(FdKind),
    Ready,
    Stopped,
    Exited(u8),
    NotStarted(i32),
    Failed {
        step: SetupStep,
        path: Option<PathBuf>,
        errno: i32,
    },
}

/// What a descriptor from inside the sandbox is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum FdKind {
    DnsUdp,
    DnsTcp,
    Proxy,
    SockDiag,
    Capture,
    SeccompNotifier,
    Nftables,
    PortForward,
    Root,
    Proc,
    Terminal,
}

/// Everything that init needs to build the sandbox.
#[derive(Serialize, Deserialize)]
pub(crate) struct InitConfig {
    pub(crate) command: Vec<OsString>,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) workdir: PathBuf,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) git_settings: Option<crate::init::home::HomeGitConfig>,
    pub(crate) home_files: Vec<(PathBuf, String)>,
    /// Where Chromium's trust goes.
    pub(crate) nss_directory: Option<PathBuf>,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// The sandbox has a host uid of its own, which init must change to.
    pub(crate) has_own_host_uid: bool,
    /// What the command writes may belong to root on the host.
    pub(crate) writes_as_root: bool,
    /// Whether the supervisor can redirect `connect`, should the kernel have no nftables.
    pub(crate) can_redirect_connect: bool,
    /// The ports to listen on when it cannot.
    pub(crate) fallback_ports: Vec<u16>,
    /// The ports of loopback that lead to the host's.
    pub(crate) host_ports: Vec<u16>,
    /// Whether the supervisor will ask for sockets to reach the command's servers with.
    pub(crate) publishes_ports: bool,
    /// Which of the standard streams are terminals.
    pub(crate) terminals: [bool; 3],
    pub(crate) scratch_bytes: u64,
    /// Init starts the agent in place of a command, and the one stream is where that gets its calls.
    pub(crate) has_agent: bool,
    /// The ceilings that no control group holds.
    pub(crate) resources: ResourceLimits,
}

pub(crate) fn send(socket: &UnixStream, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(|_| rustix::io::Errno::MSGSIZE)?;
    send_with_fds(socket, &[&length.to_ne_bytes()[..], &body].concat(), fds)
}

/// Sends all of `frame`, which is not empty, with `fds` attached to its start.
pub(crate) fn send_with_fds(socket: &UnixStream, frame: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(rustix::io::Errno::MSGSIZE.into());
    }
    let mut rest = frame;
    while !rest.is_empty() {
        let sent = rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(socket, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL)
        })?;
        control.clear();
        rest = &rest[sent..];
    }
    Ok(())
}

/// Reads one message of at most `max_bytes`. The end of the stream is `UnexpectedEof`.
pub(crate) fn receive<T: DeserializeOwned>(mut socket: &UnixStream, max_bytes: u64) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut header = [0; 4];
    let (received, fds) = receive_with_fds(socket, &mut header)?;
    socket.read_exact(&mut header[received..])?;
    let length = u32::from_ne_bytes(header);
    if u64::from(length) > max_bytes {
        return Err(rustix::io::Errno::MSGSIZE.into());
    }
    let mut body = vec![0; length as usize];
    socket.read_exact(&mut body)?;
    Ok((serde_json::from_slice(&body)?, fds))
}

/// One read: how many bytes came, and the descriptors that came with them.
pub(crate) fn receive_with_fds(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((received.bytes, fds))
}

/// The error for a message that arrives out of turn, or without its descriptor.
pub(crate) fn protocol_error() -> io::Error {
    rustix::io::Errno::PROTO.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversized_message_is_rejected_unread() {
        let (init, supervisor) = UnixStream::pair().unwrap();
        let length = serde_json::to_vec(&FromInit::Ready).unwrap().len() as u64;
        send(&init, &FromInit::Ready, &[]).unwrap();
        send(&init, &FromInit::Ready, &[]).unwrap();
        assert!(matches!(receive(&supervisor, length), Ok((FromInit::Ready, _))));
        let refused = receive::<FromInit>(&supervisor, length - 1).err().unwrap();
        assert_eq!(refused.raw_os_error(), Some(libc::EMSGSIZE));
    }
}
