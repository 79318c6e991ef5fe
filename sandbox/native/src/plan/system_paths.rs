//! This module lists the system paths that every sandbox has, and those that need special
//! treatment.

use std::path::Path;

use weir_sys::path::ResolvedPath;

use crate::mount_table::{Access, MountSource, MountTable};

/// These paths are readable in every sandbox, since no program runs without them.
const SYSTEM: [&str; 8] = [
    "/usr",
    "/etc",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/sys/devices/system/cpu",
];
/// These paths are readable unless a policy lists paths of its own.
const SOFTWARE: [&str; 4] = [
    "/opt",
    "/nix/store",
    "/gnu/store",
    "/home/linuxbrew/.linuxbrew",
];
const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];
/// System paths belong to root, so a sandbox never gets their owner's rights.
const AS_OWNER: bool = false;

/// Returns the mounts that every sandbox has, whatever its policy.
pub(super) fn base_mounts(home: &Path) -> MountTable {
    let mut layout = MountTable::new(home);
    for path in SYSTEM.iter().chain(&DEVICES) {
        let access = if path.starts_with("/dev/") {
            Access::Write
        } else {
            Access::Read
        };
        layout.share(&ResolvedPath::new(Path::new(path)), access, AS_OWNER);
    }
    for path in ["/tmp", "/var/tmp", "/dev/shm"] {
        layout.insert(Path::new(path), MountSource::Tmpfs { writable: true });
    }
    layout.insert(Path::new("/proc"), MountSource::Proc);
    layout.insert(Path::new("/dev/pts"), MountSource::Devpts);
    for (link, target) in [
        ("/dev/ptmx", "pts/ptmx"),
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        layout.insert(Path::new(link), MountSource::Symlink(target.into()));
    }
    layout
}

/// Shares `/opt` and the stores of package managers, read-only.
pub(super) fn share_software(layout: &mut MountTable) {
    for path in SOFTWARE {
        layout.share(&ResolvedPath::new(Path::new(path)), Access::Read, AS_OWNER);
    }
}

/// Returns whether `path` in a policy means the sandbox's own directory or device, and not the
/// host's.
///
/// Policies are written for containers, where these paths are the container's own.
pub(super) fn is_private(path: &Path, home: &Path) -> bool {
    let exactly = [
        "/tmp",
        "/var/tmp",
        "/dev",
        "/dev/ptmx",
        "/dev/stdin",
        "/dev/stdout",
        "/dev/stderr",
    ];
    path == home
        || exactly
            .iter()
            .chain(&DEVICES)
            .any(|private| path == Path::new(private))
        || ["/proc", "/dev/pts", "/dev/shm", "/dev/fd"]
            .iter()
            .any(|private| path.starts_with(private))
}

/// Returns whether root's own files are at `path`, so that a sandbox must not get the owner's
/// rights there.
pub(super) fn is_system_path(path: &Path) -> bool {
    let is_at_or_above = ["/usr", "/var/lib", "/run"]
        .iter()
        .any(|system| Path::new(system).starts_with(path));
    let is_inside = ["/etc", "/boot", "/dev", "/proc", "/sys", "/var/log"]
        .iter()
        .any(|system| path.starts_with(system));
    is_at_or_above || is_inside
}
