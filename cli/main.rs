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
    weir_sys::nss::use_builtin_nss();
    weir_native::enter_if_init();
    weir_git_guard::enter_if_monitor();
    weir_vm::guest::enter_if_guest(weir_daemon::backend::vm::identify);
    weir_sys::crash::survive_file_size_limit();
    commands::run()
}
