//! This module reports which version of Landlock the kernel supports. The `landlock` crate builds
//! the rulesets.

use std::ptr;

/// The first Landlock ABI that restricts connecting to Unix sockets by path.
pub const UNIX_SOCKET_ABI: i64 = 9;

/// Returns the Landlock ABI version of the running kernel, or 0 if Landlock is unavailable.
pub fn abi() -> i64 {
    const CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag, the kernel reads no memory and creates no descriptor.
    let version = unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            ptr::null::<u8>(),
            0usize,
            CREATE_RULESET_VERSION,
        )
    };
    version.max(0)
}
