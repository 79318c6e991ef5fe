//! The `weir` binary, the only place that joins the parts.
//!
//! `commands` stands on `supervisor`, that on `config`, and all three on the single files beside them.

mod args;
mod commands;
mod error;
mod output;
mod sandboxes;
mod terminal;

use std::process::ExitCode;

fn main() -> ExitCode {
    weir_sandbox::enter_if_init();
    weir_sandbox::GitGuard::enter_if_guard();
    weir_sandbox::vm::guest::enter_if_guest(weir_daemon::backend::vm::identify);
    weir_sandbox::survive_file_size_limit();
    commands::run()
}
