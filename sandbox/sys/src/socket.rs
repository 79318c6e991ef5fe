//! This module sets socket options that rustix does not wrap.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::syscall::checked;

/// Sets `IP_TRANSPARENT`, which lets a listener accept connections from an nftables `tproxy` rule.
/// It works for IPv6 sockets too.
pub fn set_ip_transparent(socket: BorrowedFd<'_>) -> io::Result<()> {
    let enabled: libc::c_int = 1;
    let length: libc::socklen_t = 4;
    // SAFETY: `enabled` is `length` readable bytes, and outlives the call.
    checked(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_IP,
            libc::IP_TRANSPARENT,
            (&raw const enabled).cast(),
            length,
        )
    })?;
    Ok(())
}
