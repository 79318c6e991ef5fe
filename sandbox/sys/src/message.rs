//! This module sends length-prefixed JSON messages over a Unix socket, with file descriptors
//! attached (`SCM_RIGHTS`).
//!
//! weir uses it to talk to its own helper processes: a sandbox's init, and the process that watches
//! git's files during a run.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest number of descriptors that one message can carry.
const MAX_FDS: usize = 3;

/// Sends one message, with `fds` attached.
pub fn send(
    socket: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(|_| rustix::io::Errno::MSGSIZE)?;
    send_with_fds(socket, &[&length.to_ne_bytes()[..], &body].concat(), fds)
}

/// Sends all of `frame`, which must not be empty, with `fds` attached to its first byte.
pub fn send_with_fds(socket: &UnixStream, frame: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(rustix::io::Errno::MSGSIZE.into());
    }

    let mut rest = frame;
    while !rest.is_empty() {
        let sent = rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(
                socket,
                &[IoSlice::new(rest)],
                &mut control,
                SendFlags::NOSIGNAL,
            )
        })?;
        control.clear();
        rest = &rest[sent..];
    }
    Ok(())
}

/// Receives one message of at most `max_bytes`, and its descriptors. Fails with `UnexpectedEof` at
/// the end of the stream.
pub fn receive<T: DeserializeOwned>(
    mut socket: &UnixStream,
    max_bytes: u64,
) -> io::Result<(T, Vec<OwnedFd>)> {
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

/// Reads from the socket once. Returns the number of bytes that were read, and the descriptors that
/// came with them.
pub fn receive_with_fds(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            &socket,
            &mut [IoSliceMut::new(bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;

    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((received.bytes, fds))
}

/// Returns the error for a message that arrives out of order, or without its descriptor.
pub fn protocol_error() -> io::Error {
    rustix::io::Errno::PROTO.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversized_message_is_rejected_unread() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let length = serde_json::to_vec("Ready").unwrap().len() as u64;
        send(&sender, &"Ready", &[]).unwrap();
        send(&sender, &"Ready", &[]).unwrap();

        assert_eq!(receive::<String>(&receiver, length).unwrap().0, "Ready");
        let error = receive::<String>(&receiver, length - 1).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));
    }
}
