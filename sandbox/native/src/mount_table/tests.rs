//! These tests check the mount table's operations against real temporary directories.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use weir_sys::path::ResolvedPath;

use super::*;

/// The tests share paths as the system's own are shared, without their owner's rights.
const AS_OWNER: bool = false;

/// Returns a temporary directory, its real path, and a table that shares it with `access`.
fn table_sharing(access: Access) -> (tempfile::TempDir, PathBuf, MountTable) {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().canonicalize().unwrap();
    let mut layout = MountTable::new(Path::new("/home/someone"));
    layout.share(&ResolvedPath::new(&dir), access, AS_OWNER);
    (scratch, dir, layout)
}

#[test]
fn read_only_file_pins_its_parent_directories() {
    let (_scratch, dir, mut layout) = table_sharing(Access::Write);
    layout.make_read_only(&dir.join("a/b/policy.yaml"));
    // Each directory above the file is pinned: it becomes a mount point, which cannot be renamed.
    for (path, access) in [
        ("a", Access::Write),
        ("a/b", Access::Write),
        ("a/b/policy.yaml", Access::Read),
    ] {
        assert_eq!(
            layout.entries[&dir.join(path)],
            MountSource::host(&dir.join(path), access, AS_OWNER)
        );
    }
    // Only the first mount, the shared directory itself, needs its mount point created.
    assert!(layout.mounts().iter().skip(1).all(|mount| !mount.create));
}

#[test]
fn missing_path_is_never_created_in_a_writable_host_tree() {
    let (_scratch, dir, mut layout) = table_sharing(Access::Write);
    // The mount would need a mount point, and creating `new` would write to the host's directory.
    assert!(!layout.try_insert(&dir.join("new"), MountSource::Tmpfs { writable: true }));
    assert!(!layout.has_entry(&dir.join("new")));
}

#[test]
fn listed_host_sockets_are_masked() {
    let (_scratch, dir, mut layout) = table_sharing(Access::Read);
    // The path is the last field of a line in `/proc/net/unix`, and the space must not split it.
    let _listener = UnixListener::bind(dir.join("a b.sock")).unwrap();
    layout.mask_sockets(&fs::read("/proc/net/unix").unwrap());
    assert_eq!(
        layout.entries[&dir.join("a b.sock")],
        MountSource::Mask { directory: false }
    );
}
