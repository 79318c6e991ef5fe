//! The `weir` binary, the only place that joins the parts.
//!
//! `commands` stands on `supervisor`, that on `config`, and all three on the single files beside them.

mod commands;
mod config;
mod descriptors;
mod failure;
mod files;
mod output;
mod places;
mod runtime;
mod supervisor;
mod terminal;
mod trusted;

use std::process::ExitCode;

use crate::failure::CliError;
use crate::output::{note, print};

fn main() -> ExitCode {
    weir_sandbox::enter_if_init();
    weir_sandbox::GitGuard::enter_if_guard();
    weir_sandbox::vm::guest::enter_if_guest(supervisor::vm::identify);
    weir_sandbox::survive_file_size_limit();
    commands::run()
}
