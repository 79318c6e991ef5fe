//! This module registers file descriptors with the Tokio reactor.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Registers `fd` with the current runtime, for read readiness.
pub fn register_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    register(fd, Interest::READABLE)
}

/// Registers `fd` with the current runtime, for the given kinds of readiness.
pub fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, under one number, for as long as the `AsyncFd` holds
    // it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
