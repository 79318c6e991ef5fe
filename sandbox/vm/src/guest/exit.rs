//! Ends one of weir's two processes in a guest (init, or the agent that runs commands) after a
//! fatal error.

use std::{io, process};

/// Prints `error` on the console, which the host shows to the user, and exits.
///
/// Init reboots instead of exiting, which ends QEMU. If it exited, the kernel's panic message would
/// bury the cause.
pub(super) fn exit_with_error(error: &io::Error) -> ! {
    eprintln!("weir: in the guest: {error}");
    if process::id() == 1 {
        let _ = rustix::termios::tcdrain(io::stderr());
        let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    }
    process::exit(1)
}
