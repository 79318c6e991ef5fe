//! git: the commands that open a push, and the configuration file.

pub mod config;
mod push;

pub use push::{PushRequest, PushScanner, RefUpdate};
