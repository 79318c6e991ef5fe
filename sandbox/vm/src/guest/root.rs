//! From the initramfs to the image: drivers, the overlay, the usual mounts, and the files under /etc that are ours.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, chroot, symlink};
use std::path::Path;
use std::{env, io, thread};

use rustix::mount::MountFlags;

use super::{DEVICE_POLL, OWN_FILES};
use crate::message::{Boot, GuestAccount};
use weir_native::trust;
use weir_native::well_known::TRUST_BUNDLE;
use weir_native::well_known::{DNS, SYSTEM_BUNDLES, hosts_file};

/// What Debian's cloud kernel does not have built in, in the order of loading.
pub(crate) const MODULE_NAMES: [&str; 10] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "virtio_blk",
    "virtio_console",
    "overlay",
    "inet_diag",
    "tcp_diag",
];

/// Moves into the image, and returns the roots that it trusts.
pub(super) fn enter(Boot { account, is_recoverable, .. }: &Boot) -> io::Result<Vec<u8>> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::empty(), c"")?;
    for name in MODULE_NAMES {
        let path = format!("/{name}.ko");
        rustix::system::finit_module(File::open(&path)?, c"", 0).map_err(|errno| about(&path, errno))?;
        fs::remove_file(path)?;
    }
    while !Path::new("/dev/vdb").exists() {
        thread::sleep(DEVICE_POLL);
    }
    mount("/dev/vda", "/image", "ext4", MountFlags::RDONLY, c"")?;
    // With delayed allocation, a crash can leave a new file's name on the disk without its data.
    let options = if *is_recoverable { c"noinit_itable,nodelalloc" } else { c"noinit_itable" };
    mount("/dev/vdb", "/disk", "ext4", MountFlags::NOATIME, options)?;
    ["/disk/upper", "/disk/work"].into_iter().try_for_each(fs::create_dir_all)?;
    let layers = c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    // As natively, nothing gains rights. Root would be above the ceiling on processes.
    mount("overlay", "/new", "overlay", MountFlags::NOATIME | MountFlags::NOSUID, layers)?;
    let own = format!("/new{OWN_FILES}");
    fs::create_dir_all(&own)?;
    rustix::mount::mount_bind(OWN_FILES, own)?;
    env::set_current_dir("/new")?;
    rustix::mount::mount_move(".", "/")?;
    chroot(".")?;

    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"ptmxmode=666,mode=620")?;
    mount("tmpfs", "/dev/shm", "tmpfs", plain, c"")?;
    mount("proc", "/proc", "proc", plain, c"")?;
    mount("sysfs", "/sys", "sysfs", plain, c"")?;
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), Path::new("/dev").join(link))?;
    }
    for path in ["/tmp", "/var/tmp"] {
        fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o1777)))?;
    }
    make_directory(&account.home, account)?;
    write_etc(account)?;

    let roots = trust::system_roots();
    fs::write(TRUST_BUNDLE, &roots)?;
    for bundle in SYSTEM_BUNDLES.into_iter().filter(|bundle| Path::new(bundle).is_file()) {
        rustix::mount::mount_bind(TRUST_BUNDLE, bundle)?;
    }
    Ok(roots)
}

/// Makes a directory that the user owns and can reach.
pub(super) fn make_directory(path: &Path, account: &GuestAccount) -> io::Result<()> {
    let made = fs::create_dir_all(path).and_then(|()| chown(path, Some(account.uid), Some(account.gid)));
    made.and_then(|()| open_the_way(path)).map_err(|error| about(path, error))
}

/// A host's path may lead through a directory that the image keeps private, such as /root.
pub(super) fn open_the_way(path: &Path) -> io::Result<()> {
    for parent in path.ancestors().skip(1) {
        let mode = parent.metadata()?.permissions().mode();
        if mode & 0o001 == 0 {
            fs::set_permissions(parent, Permissions::from_mode(mode | 0o011))?;
        }
    }
    Ok(())
}

/// The image's accounts stay, except one with the user's name or id.
fn write_etc(GuestAccount { name, uid, gid, home, .. }: &GuestAccount) -> io::Result<()> {
    let others = |path: &str, id: &u32| -> String {
        let (text, id) = (fs::read_to_string(path).unwrap_or_default(), id.to_string());
        let is_other = |line: &&str| line.split(':').next() != Some(name) && line.split(':').nth(2) != Some(&id);
        text.lines().filter(is_other).flat_map(|line| [line, "\n"]).collect()
    };
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let files = [
        ("/etc/resolv.conf", format!("nameserver {}\n", DNS.ip())),
        ("/etc/hosts", hosts_file()),
        ("/etc/passwd", format!("{}{name}:x:{uid}:{gid}::{}:{shell}\n", others("/etc/passwd", uid), home.display())),
        ("/etc/group", format!("{}{name}:x:{gid}:\n", others("/etc/group", gid))),
    ];
    fs::create_dir_all("/etc")?;
    for (path, text) in files.into_iter().filter(|(path, text)| fs::read(path).ok().as_deref() != Some(text.as_bytes()))
    {
        // Renamed into place, as the image may have a link there, and the guest may be killed at any moment.
        fs::write("/etc/.weir", text)
            .and_then(|()| fs::rename("/etc/.weir", path))
            .map_err(|error| about(path, error))?;
    }
    Ok(())
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(target).map_err(|error| about(target, error))?;
    rustix::mount::mount(source, target, kind, flags, options).map_err(|errno| about(target, errno))
}

fn about(path: impl AsRef<Path>, error: impl Into<io::Error>) -> io::Error {
    io::Error::other(format!("{}: {}", path.as_ref().display(), error.into()))
}
