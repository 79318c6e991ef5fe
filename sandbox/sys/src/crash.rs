//! These functions control what happens when weir's own process gets a fatal signal. They keep
//! secrets out of core dumps.

use std::{io, mem, ptr};

use rustix::process::{DumpableBehavior, Resource, Rlimit};

/// Makes a write past `ulimit -f` fail with `EFBIG`, where it would otherwise end the process with
/// SIGXFSZ.
///
/// This installs a handler that does nothing, since the programs that weir starts would inherit an
/// ignored signal.
pub fn survive_file_size_limit() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: a `sigaction` is plain data, both pointers outlive their calls, and the handler
    // touches nothing.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGXFSZ, ptr::null(), &raw mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = do_nothing as extern "C" fn(libc::c_int) as libc::sighandler_t;
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(libc::SIGXFSZ, &raw const action, ptr::null_mut());
        }
    }
}

/// Keeps this process's memory out of core dumps, and hides it from debuggers and `/proc` for
/// everyone but root.
///
/// The programs that the process starts are not affected. The socket on which an operator controls
/// a running weir rejects such a process as a client, because it cannot see the process's
/// namespaces. Those clients therefore use [`limit_core_dumps`] instead.
pub fn protect_memory() -> io::Result<()> {
    Ok(rustix::process::set_dumpable_behavior(
        DumpableBehavior::NotDumpable,
    )?)
}

/// Turns off core dumps for this process and the programs that it starts, which may raise the limit
/// again.
pub fn limit_core_dumps() -> io::Result<()> {
    // The kernel pipes a dump to a collector even under a limit of 0. One byte stops that, and is
    // too small for a file.
    let maximum = rustix::process::getrlimit(Resource::Core).maximum;
    let current = Some(maximum.unwrap_or(u64::MAX).min(1));
    Ok(rustix::process::setrlimit(
        Resource::Core,
        Rlimit { current, maximum },
    )?)
}
