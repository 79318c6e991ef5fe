//! The `weir` binary, driven as its users drive it. One test binary, since linking is slow.
#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

mod config;
mod confinement;
mod demo;
mod limits;
mod logs;
mod policy;
mod terminal;
