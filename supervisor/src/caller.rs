//! This module identifies the caller of a connection, which is the program that opened it, so that
//! the policy's `binaries` rules can be applied. It uses only what the kernel reports, and nothing
//! that a process says of itself.
//!
//! Identification has three steps, and [`CallerIdentifier`] runs them on worker threads:
//!
//! 1. `socket` asks the kernel for the inode of the client's socket.
//! 2. `scan` searches /proc for the process that has that socket open. `lookups` lets connections
//!    share one scan.
//! 3. `hashes` hashes the executables of that process and of its ancestors.

mod addrs;
mod hashes;
mod identifier;
mod lookups;
mod processes;
mod scan;
mod socket;
mod source;

pub(crate) use self::addrs::SocketAddrs;
pub(crate) use self::identifier::{CallerIdentifier, CallerIdentity};
pub use self::source::CallerSource;
