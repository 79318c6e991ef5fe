//! Safe wrappers for the Linux and libc calls that the standard library and rustix do not cover.
//!
//! This is the only crate in weir that may contain `unsafe` code. It depends on no other weir crate
//! and makes no policy decisions. It also holds the primitives that the sandbox crates share:
//! passing messages with file descriptors ([`message`]), resolving symbolic links ([`path`]), and
//! serializing paths ([`serde_path`]).
#![allow(unsafe_code)]

pub mod async_fd;
pub mod bpf;
pub mod command;
pub mod crash;
pub mod file;
pub mod heap;
pub mod landlock;
pub mod loader;
pub mod message;
pub mod mount;
pub mod nss;
pub mod path;
pub mod process;
pub mod seccomp;
pub mod serde_path;
pub mod signal;
pub mod socket;
pub mod spawn;
mod syscall;
