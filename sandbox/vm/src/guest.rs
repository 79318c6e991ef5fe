//! The code that runs inside a guest, where the `weir` binary has two roles.
//!
//! As `init`, it mounts the root file system (`root`), answers the host's `calls`, and forwards the
//! guest's connections to the host (`egress`). It also runs itself a second time, as the
//! unprivileged user, to be the `agent` that executes commands.

mod agent;
mod calls;
mod capture;
mod egress;
mod exit;
mod generated;
mod init;
mod port;
mod relay;
mod root;
mod trees;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::{env, process};

use weir_limits::Limits;

pub use self::egress::CallerLookup;
use crate::boot::{BOOT_CONFIG_FILE, INIT_ARGUMENT};

/// Runs as a guest's init or agent and never returns, if this process was started as one of those.
/// Otherwise it does nothing.
///
/// Call it at the start of `main`. Init calls `make_lookup` with a `NETLINK_SOCK_DIAG` socket and a
/// descriptor of `/proc`, to get the function that finds the process behind a connection.
pub fn enter_if_guest(make_lookup: impl FnOnce(OwnedFd, OwnedFd, &Limits) -> CallerLookup) {
    let is_in_guest = || Path::new(BOOT_CONFIG_FILE).exists();
    let Err(error) = match env::args_os().nth(1) {
        Some(role) if role == INIT_ARGUMENT && process::id() == 1 && is_in_guest() => {
            init::run(make_lookup)
        }
        Some(role) if role == agent::AGENT_ARGUMENT && is_in_guest() => agent::run(),
        _ => return,
    };
    exit::exit_with_error(&error)
}
