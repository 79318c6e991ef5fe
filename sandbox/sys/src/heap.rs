//! This module makes the C library's allocator return free memory, so that the resident size
//! follows what is in use.

use std::time::Duration;

use rustix::time::ClockId;

/// If the process has used less CPU time than this since the last trim, it cannot have freed enough
/// to be worth another.
const MIN_CPU_TIME: Duration = Duration::from_millis(2);

/// Returns free heap pages to the system periodically, unless the process has been idle.
///
/// `interval` is called before each wait, so that a reloaded value takes effect.
pub async fn release_memory(interval: impl Fn() -> Duration) -> ! {
    allocator::tune();
    let mut trimmed_at = cpu_time();
    loop {
        tokio::time::sleep(interval()).await;
        if cpu_time().saturating_sub(trimmed_at) >= MIN_CPU_TIME {
            allocator::trim();
            trimmed_at = cpu_time();
        }
    }
}

/// Returns the size of a memory page, in bytes.
pub fn page_size() -> u64 {
    // SAFETY: it only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.unsigned_abs()
}

fn cpu_time() -> Duration {
    Duration::try_from(rustix::time::clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

#[cfg(target_env = "gnu")]
mod allocator {
    /// A block of this size or more gets a mapping of its own, which is returned as soon as the
    /// block is freed.
    const MMAP_THRESHOLD_BYTES: libc::c_int = 128 << 10;
    /// The heap shrinks once this much is free at its top.
    const TRIM_THRESHOLD_BYTES: libc::c_int = 1 << 20;

    /// Fixes glibc's thresholds, and limits it to one arena. By default, glibc raises both
    /// thresholds to fit the largest block that was freed. Buffers for HTTP bodies would then come
    /// from the heap, where the holes that they leave stay resident and no limit counts them.
    pub(super) fn tune() {
        for (parameter, value) in [
            (libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES),
            (libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES),
            (libc::M_ARENA_MAX, 1),
        ] {
            // SAFETY: it takes the allocator's lock, and changes only where later blocks come from.
            unsafe { libc::mallopt(parameter, value) };
        }
    }

    pub(super) fn trim() {
        // SAFETY: it takes the allocator's locks, and touches no block that is in use.
        unsafe { libc::malloc_trim(0) };
    }
}

/// musl unmaps free memory by itself.
#[cfg(not(target_env = "gnu"))]
mod allocator {
    pub(super) fn tune() {}

    pub(super) fn trim() {}
}
