//! This is the `weir` binary. It parses the command line and prints results, and the library crates
//! do the work.
//!
//! `commands` has one module for each family of subcommands. The other modules are what those
//! commands share.

mod args;
mod commands;
mod diagnostics;
mod error;
mod help;
mod output;
mod sandboxes;
mod terminal;

use std::process::ExitCode;

fn main() -> ExitCode {
    // A statically linked glibc cannot load NSS modules. This must come before anything that could
    // look up a name.
    weir_sys::nss::use_builtin_nss();

    // weir runs its own binary as a sandbox's init process, as the git guard, and as the first
    // process in a VM. Each of these calls takes over the process, and never returns, if the
    // process was started for that role.
    weir_native::enter_if_init();
    weir_git_guard::enter_if_monitor();
    weir_vm::guest::enter_if_guest(weir_daemon::backend::vm::guest_caller_lookup);

    weir_sys::crash::survive_file_size_limit();
    commands::dispatch::run()
}
