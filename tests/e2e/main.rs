//! These end-to-end tests run the `weir` binary as its users do. They form one test binary, because
//! linking is slow.
#![allow(
    clippy::unwrap_used,
    reason = "a fixture that fails should fail its test"
)]

mod config;
mod confinement;
mod credentials;
mod demo;
mod diagnostics;
mod limits;
mod logs;
mod output;
mod policy;
mod repository;
mod terminal;
mod user;
