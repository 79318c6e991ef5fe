//! These tests check, from inside `weir run`, what a sandboxed command can and cannot reach.
//!
//! Most of them run twice when the tests run as root: once as root, and once as an unprivileged
//! user.

mod files;
mod kernel_features;
mod network;
mod processes;
