//! This module keeps a statically linked glibc from loading the host's Name Service Switch (NSS)
//! modules.
//!
//! A static glibc still follows `/etc/nsswitch.conf`, and would `dlopen` modules that were built
//! for another version of glibc. weir's own code makes no such lookups, but its PostgreSQL client
//! calls `getpwuid_r` and `getaddrinfo`.

/// Limits the lookup of users, groups and host names to the services that are built into glibc:
/// files and DNS.
///
/// Call it at the start of `main`, before any thread starts. It does nothing in a dynamically
/// linked binary.
pub fn use_builtin_nss() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        for (database, services) in [
            (c"hosts", c"files dns"),
            (c"passwd", c"files"),
            (c"group", c"files"),
        ] {
            // SAFETY: both arguments are C strings, which glibc only reads.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
