//! This module converts the return values of raw system calls into Rust results.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Turns the C convention of returning -1 and setting `errno` into a result.
pub(crate) fn checked(returned: impl Into<i64>) -> io::Result<i64> {
    match returned.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Takes ownership of the file descriptor that a system call returned.
///
/// # Safety
///
/// `returned` must be -1, or a new descriptor that nothing else owns.
pub(crate) unsafe fn new_fd(returned: impl Into<i64>) -> io::Result<OwnedFd> {
    let fd = RawFd::try_from(checked(returned)?).map_err(io::Error::other)?;
    // SAFETY: the caller promises that the descriptor is open and has no owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
