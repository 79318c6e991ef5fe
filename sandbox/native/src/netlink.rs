//! This module builds and exchanges netlink messages, so that the sandbox's network can be
//! configured without `ip` or `nft`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
const ATTRIBUTE_HEADER_BYTES: usize = size_of::<libc::nlattr>();
const ALIGNMENT: usize = 4;
/// This bit in an attribute's type says that its value is more attributes.
const NESTED: u16 = 1 << 15;
/// The kernel sends no datagram that is larger than this.
const DATAGRAM_BYTES: usize = 32 << 10;

/// Opens a netlink socket in the current network namespace. `None` selects the routing protocol.
pub(crate) fn socket(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        protocol,
    )?)
}

/// Encodes one request. `flags` are the `NLM_F_*` flags other than `NLM_F_REQUEST`.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "flags have 16 bits, and bodies are small"
)]
pub(crate) fn message(kind: u16, flags: libc::c_int, body: &[u8]) -> Vec<u8> {
    let length = (HEADER_BYTES + body.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    let sequence_and_port = [0; 8];
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_port,
        body,
    ]
    .concat()
}

/// Encodes one attribute, with its padding.
#[expect(
    clippy::cast_possible_truncation,
    reason = "every value is built from constants, and is small"
)]
pub(crate) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = ATTRIBUTE_HEADER_BYTES + value.len();
    let mut bytes = [
        &(length as u16).to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(length.next_multiple_of(ALIGNMENT), 0);
    bytes
}

/// Encodes an attribute whose value is other attributes.
pub(crate) fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &attributes.concat())
}

/// Returns the values of the attributes in `bytes` that have the type `wanted`.
pub(crate) fn values(mut bytes: &[u8], wanted: u16) -> Vec<&[u8]> {
    let mut matches = Vec::new();
    // An attribute begins with its 16-bit length and its 16-bit type.
    while let Some(&[a, b, c, d]) = bytes.first_chunk() {
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let Some(value) = bytes.get(ATTRIBUTE_HEADER_BYTES..length) else {
            break;
        };
        if u16::from_ne_bytes([c, d]) & !NESTED == wanted {
            matches.push(value);
        }
        bytes = bytes
            .get(length.next_multiple_of(ALIGNMENT)..)
            .unwrap_or_default();
    }
    matches
}

/// Sends `request`, and returns the bodies of the replies that come before the first
/// acknowledgement or end of a dump.
///
/// The kernel answers within the calls themselves, so this never waits.
pub(crate) fn exchange(socket: impl AsFd, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    rustix::net::send(&socket, request, SendFlags::empty())?;

    let mut replies = Vec::new();
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let (received, _) = rustix::net::recv(&socket, &mut datagram[..], RecvFlags::DONTWAIT)?;
        let mut rest = &datagram[..received];
        // A message begins with its 32-bit length and its 16-bit type.
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest
                .get(HEADER_BYTES..length)
                .ok_or(rustix::io::Errno::PROTO)?;
            if [libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&u16::from_ne_bytes([e, f]).into()) {
                return match body
                    .first_chunk()
                    .map_or(0, |code| i32::from_ne_bytes(*code))
                {
                    0 => Ok(replies),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            replies.push(body.to_vec());
            rest = rest
                .get(length.next_multiple_of(ALIGNMENT)..)
                .unwrap_or_default();
        }
    }
}
