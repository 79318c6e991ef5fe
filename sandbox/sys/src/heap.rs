//! Making the C library's heap give memory back, so that what is resident follows what is in use.

use std::time::Duration;

use weir_limits::Limits;
use weir_limits::process::RELEASE;

/// With less work than this since the last release, too little can have been freed to look for it.
const LEAST_WORK: Duration = Duration::from_millis(2);

/// Returns free pages to the system every `memory.release`, unless the process has been idle.
pub async fn release_memory(limits: &Limits) -> ! {
    allocator::tune();
    let mut released_at = cpu_time();
    loop {
        tokio::time::sleep(limits.time(RELEASE)).await;
        if cpu_time().saturating_sub(released_at) >= LEAST_WORK {
            allocator::trim();
            released_at = cpu_time();
        }
    }
}

/// The size of one page.
pub fn page_size() -> u64 {
    // SAFETY: it only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.unsigned_abs()
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable, and outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::from_secs(time.tv_sec.unsigned_abs()) + Duration::from_nanos(time.tv_nsec.unsigned_abs())
}

#[cfg(target_env = "gnu")]
mod allocator {
    /// Left alone, glibc raises both thresholds to fit the largest block that was freed. Bodies then come from the
    /// heap, where the holes that they leave stay resident and are counted by no pool.
    pub(super) fn tune() {
        for (parameter, value) in
            [(libc::M_MMAP_THRESHOLD, 128 << 10), (libc::M_TRIM_THRESHOLD, 1 << 20), (libc::M_ARENA_MAX, 1)]
        {
            // SAFETY: it takes the allocator's lock, and changes only where later blocks come from.
            unsafe { libc::mallopt(parameter, value) };
        }
    }

    pub(super) fn trim() {
        // SAFETY: it takes the allocator's locks, and touches no block that is in use.
        unsafe { libc::malloc_trim(0) };
    }
}

/// musl unmaps what is free by itself.
#[cfg(not(target_env = "gnu"))]
mod allocator {
    pub(super) fn tune() {}

    pub(super) fn trim() {}
}
