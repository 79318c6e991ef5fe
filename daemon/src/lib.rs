//! This crate turns configuration files into a running supervisor, and keeps that supervisor up to
//! date.
//!
//! A caller describes what to load with [`ConfigInputs`], optionally joins a [`fleet`], and loads a
//! [`LoadedConfig`]. A [`Daemon`] then assembles the supervisor and runs it beside the caller's own
//! work, usually a sandbox that [`backend`] has started. While it runs, the daemon reloads the
//! configuration when a file changes, serves the [`operator`] socket that `weir top` uses, and
//! exchanges policy revisions and audit records with a gateway.
//!
//! The crate prints nothing. Errors are returned as [`DaemonError`], and messages for the user go
//! to a [`Reporter`].

pub mod backend;
pub mod config;
mod context;
mod daemon;
pub mod descriptors;
pub mod environment;
mod error;
mod file_watch;
pub mod files;
pub mod fleet;
pub mod operator;
pub mod paths;
mod reload;
mod report;
pub mod runtime;
#[cfg(test)]
mod tests;
pub mod trusted;

pub use crate::config::inputs::{ConfigInputs, InputOptions, LoadedConfig, PolicySource};
pub use crate::config::operator::OperatorConfig;
pub use crate::context::{PathResolver, StartupContext};
pub use crate::daemon::{Daemon, DaemonOptions};
pub use crate::error::{BoxError, DaemonError, PolicyLineError};
pub use crate::report::{Report, Reporter};
