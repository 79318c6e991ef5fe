//! Moves init from the initramfs into the image. It loads the drivers, mounts the overlay and the
//! usual file systems, and writes weir's files under `/etc`.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, chroot, symlink};
use std::path::Path;
use std::{env, io, thread};

use rustix::mount::MountFlags;
use weir_native::trust;
use weir_native::well_known::{DNS, SYSTEM_BUNDLES, TRUST_BUNDLE, hosts_file};

use super::port::DEVICE_POLL_INTERVAL;
use crate::account::{GuestAccount, Owner};
use crate::boot::{BootConfig, KERNEL_MODULES, WEIR_DIRECTORY};

/// The read-only image, which is QEMU's first drive.
const IMAGE_DEVICE: &str = "/dev/vda";
/// The guest's own disk, which is QEMU's second drive.
const DISK_DEVICE: &str = "/dev/vdb";

/// Makes an overlay of the image and the guest's disk the root file system, and prepares it for the
/// user.
pub(super) fn enter_image(config: &BootConfig) -> io::Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::empty(), c"")?;
    load_kernel_modules()?;
    switch_to_overlay(config.is_recoverable)?;
    mount_system_directories()?;
    create_user_directory(&config.account.home, config.account.owner())?;
    write_etc_files(&config.account)
}

/// Creates weir's trust bundle, and mounts it over the system's bundles. Returns the image's root
/// certificates, in PEM.
pub(super) fn install_trust_bundle() -> io::Result<Vec<u8>> {
    let system_roots = trust::system_roots();
    fs::write(TRUST_BUNDLE, &system_roots)?;
    for bundle in SYSTEM_BUNDLES
        .into_iter()
        .filter(|bundle| Path::new(bundle).is_file())
    {
        rustix::mount::mount_bind(TRUST_BUNDLE, bundle)?;
    }
    Ok(system_roots)
}

/// Creates a directory that the user owns and can reach.
pub(super) fn create_user_directory(path: &Path, owner: Owner) -> io::Result<()> {
    let create = || {
        fs::create_dir_all(path)?;
        chown(path, Some(owner.uid), Some(owner.gid))?;
        make_ancestors_searchable(path)
    };
    create().map_err(|error| error_at(path, error))
}

/// Lets everyone pass through the directories above `path`. A host's path may lead through one that
/// the image keeps private, such as `/root`.
pub(super) fn make_ancestors_searchable(path: &Path) -> io::Result<()> {
    for ancestor in path.ancestors().skip(1) {
        let mode = ancestor.metadata()?.permissions().mode();
        if mode & libc::S_IXOTH == 0 {
            fs::set_permissions(
                ancestor,
                Permissions::from_mode(mode | libc::S_IXGRP | libc::S_IXOTH),
            )?;
        }
    }
    Ok(())
}

fn load_kernel_modules() -> io::Result<()> {
    for name in KERNEL_MODULES {
        let path = format!("/{name}.ko");
        rustix::system::finit_module(File::open(&path)?, c"", 0)
            .map_err(|errno| error_at(&path, errno))?;
        // The initramfs is in memory, so this frees some.
        fs::remove_file(path)?;
    }
    Ok(())
}

fn switch_to_overlay(is_recoverable: bool) -> io::Result<()> {
    while !Path::new(DISK_DEVICE).exists() {
        thread::sleep(DEVICE_POLL_INTERVAL);
    }
    mount(IMAGE_DEVICE, "/image", "ext4", MountFlags::RDONLY, c"")?;
    // With delayed allocation, a crash can leave a new file's name on the disk without its data.
    let disk_options = if is_recoverable {
        c"noinit_itable,nodelalloc"
    } else {
        c"noinit_itable"
    };
    mount(
        DISK_DEVICE,
        "/disk",
        "ext4",
        MountFlags::NOATIME,
        disk_options,
    )?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;

    // As in a native sandbox, set-user-id bits do nothing. Root would be exempt from the limit on
    // processes.
    let layers = c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    mount(
        "overlay",
        "/new",
        "overlay",
        MountFlags::NOATIME | MountFlags::NOSUID,
        layers,
    )?;
    let weir_directory = format!("/new{WEIR_DIRECTORY}");
    fs::create_dir_all(&weir_directory)?;
    rustix::mount::mount_bind(WEIR_DIRECTORY, weir_directory)?;

    env::set_current_dir("/new")?;
    rustix::mount::mount_move(".", "/")?;
    chroot(".")
}

fn mount_system_directories() -> io::Result<()> {
    let no_suid_or_devices = MountFlags::NOSUID | MountFlags::NODEV;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount(
        "devpts",
        "/dev/pts",
        "devpts",
        MountFlags::NOSUID,
        c"ptmxmode=666,mode=620",
    )?;
    mount("tmpfs", "/dev/shm", "tmpfs", no_suid_or_devices, c"")?;
    mount("proc", "/proc", "proc", no_suid_or_devices, c"")?;
    mount("sysfs", "/sys", "sysfs", no_suid_or_devices, c"")?;

    symlink("/proc/self/fd", "/dev/fd")?;
    symlink("/proc/self/fd/0", "/dev/stdin")?;
    symlink("/proc/self/fd/1", "/dev/stdout")?;
    symlink("/proc/self/fd/2", "/dev/stderr")?;
    for path in ["/tmp", "/var/tmp"] {
        fs::create_dir_all(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Points name resolution at weir, and adds the user to the image's accounts.
fn write_etc_files(account: &GuestAccount) -> io::Result<()> {
    const TEMPORARY: &str = "/etc/.weir";

    let GuestAccount {
        name,
        uid,
        gid,
        home,
        ..
    } = account;
    let shell = if Path::new("/bin/bash").exists() {
        "/bin/bash"
    } else {
        "/bin/sh"
    };
    let user_line = format!("{name}:x:{uid}:{gid}::{}:{shell}\n", home.display());
    let group_line = format!("{name}:x:{gid}:\n");
    let files = [
        ("/etc/resolv.conf", format!("nameserver {}\n", DNS.ip())),
        ("/etc/hosts", hosts_file()),
        (
            "/etc/passwd",
            other_accounts("/etc/passwd", name, *uid) + &user_line,
        ),
        (
            "/etc/group",
            other_accounts("/etc/group", name, *gid) + &group_line,
        ),
    ];

    fs::create_dir_all("/etc")?;
    for (path, text) in files {
        if fs::read(path).is_ok_and(|existing| existing == text.as_bytes()) {
            continue;
        }
        // The file is renamed into place, because the image may have a link there, and the guest
        // may be killed at any moment.
        fs::write(TEMPORARY, text)
            .and_then(|()| fs::rename(TEMPORARY, path))
            .map_err(|error| error_at(path, error))?;
    }
    Ok(())
}

/// Returns the lines of a passwd or group file, except any with this name or this id.
fn other_accounts(path: &str, name: &str, id: u32) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    let id = id.to_string();
    // A line is `NAME:PASSWORD:ID:...`.
    let is_other =
        |line: &&str| line.split(':').next() != Some(name) && line.split(':').nth(2) != Some(&id);
    text.lines()
        .filter(is_other)
        .flat_map(|line| [line, "\n"])
        .collect()
}

/// Mounts a file system, creating the mount point first.
fn mount(
    source: &str,
    target: &str,
    fs_type: &str,
    flags: MountFlags,
    options: &CStr,
) -> io::Result<()> {
    fs::create_dir_all(target).map_err(|error| error_at(target, error))?;
    rustix::mount::mount(source, target, fs_type, flags, options)
        .map_err(|errno| error_at(target, errno))
}

fn error_at(path: impl AsRef<Path>, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(
        error.kind(),
        format!("{}: {error}", path.as_ref().display()),
    )
}
