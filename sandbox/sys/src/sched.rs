//! This module changes how the kernel schedules the calling thread.

use std::io;

pub use rustix::thread::sched_yield;

use crate::syscall::checked;

/// Puts the calling thread under `SCHED_IDLE`, so that any ordinary thread that wakes up preempts it.
///
/// This needs no privilege, but an unprivileged thread may be unable to go back. Threads and processes that the calling thread starts inherit the policy.
pub fn set_idle_policy() -> io::Result<()> {
    // The kernel's `sched_param` holds only the priority, which must be 0 for this policy.
    let priority: libc::c_int = 0;
    // SAFETY: the kernel reads one integer, which outlives the call. Thread id 0 means the calling thread.
    checked(unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_IDLE, &raw const priority) })?;
    Ok(())
}
