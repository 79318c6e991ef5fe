//! Confines QEMU, so that a guest that breaks into it gains little.
//!
//! QEMU gets its own user, PID, network and IPC namespaces, and no capabilities. Landlock lets it
//! read only the system's software and its image, and write only its disk. A seccomp filter denies
//! it sockets, and the changes to file attributes that Landlock does not cover.

use std::ffi::CString;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError,
};
use weir_native::seccomp;
use weir_sys::spawn::JailedCommand;

use super::hardware::KVM_DEVICE;

/// The newest Landlock ABI that the rules know of. An older kernel enforces the part that it
/// supports.
const LANDLOCK_ABI: ABI = ABI::V9;

/// The paths that QEMU may read, if they exist.
const READABLE_SYSTEM_PATHS: [&str; 9] = [
    "/usr",
    "/lib",
    "/lib64",
    "/nix/store",
    "/gnu/store",
    "/etc/ld.so.cache",
    "/dev/urandom",
    "/sys/devices/system/cpu",
    "/sys/kernel/mm/transparent_hugepage",
];
/// The directories that QEMU may read under its own installation prefix.
const READABLE_PREFIX_DIRECTORIES: [&str; 4] = ["bin", "lib", "lib64", "share"];

// The libc crate does not define these system calls yet.
const SYS_SETXATTRAT: libc::c_long = 463;
const SYS_REMOVEXATTRAT: libc::c_long = 466;
const SYS_FILE_SETATTR: libc::c_long = 469;

/// The system calls that QEMU is denied in addition to those that every sandbox is denied.
const DENIED_SYSCALLS: &[libc::c_long] = &[
    libc::SYS_socket,
    libc::SYS_connect,
    libc::SYS_socketpair,
    libc::SYS_truncate,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    seccomp::SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    SYS_SETXATTRAT,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    SYS_REMOVEXATTRAT,
    SYS_FILE_SETATTR,
];
/// The older forms of those system calls, which newer architectures do not have.
#[cfg(target_arch = "x86_64")]
const DENIED_LEGACY_SYSCALLS: &[libc::c_long] = &[
    libc::SYS_chmod,
    libc::SYS_chown,
    libc::SYS_lchown,
    libc::SYS_utime,
    libc::SYS_utimes,
    libc::SYS_futimesat,
];
#[cfg(not(target_arch = "x86_64"))]
const DENIED_LEGACY_SYSCALLS: &[libc::c_long] = &[];

/// The files that a jailed program may open, in addition to the system's software.
pub(super) struct JailAccess<'a> {
    pub(super) readable: &'a [BorrowedFd<'a>],
    pub(super) writable: BorrowedFd<'a>,
    /// Whether the program may use `/dev/kvm`.
    pub(super) kvm: bool,
}

/// Prepares a command that runs `program` in the jail.
pub(super) fn jailed_command(
    program: &Path,
    arguments: &[String],
    access: &JailAccess<'_>,
) -> io::Result<JailedCommand> {
    let program = program.canonicalize()?;
    let Some(landlock_ruleset) = landlock_ruleset(&program, access).map_err(io::Error::other)?
    else {
        return Err(io::Error::other(
            "this kernel has no Landlock to confine it with",
        ));
    };
    let argv = [program.as_os_str().as_bytes()]
        .into_iter()
        .chain(arguments.iter().map(String::as_bytes));
    let denied_syscalls = DENIED_SYSCALLS
        .iter()
        .chain(DENIED_LEGACY_SYSCALLS)
        .copied();
    Ok(JailedCommand {
        arguments: argv.map(CString::new).collect::<Result<_, _>>()?,
        landlock_ruleset,
        seccomp_filter: seccomp::filter_with_denials(denied_syscalls)?,
    })
}

/// Builds the Landlock ruleset, or returns `None` if the kernel has no Landlock.
fn landlock_ruleset(
    program: &Path,
    access: &JailAccess<'_>,
) -> Result<Option<OwnedFd>, RulesetError> {
    let read = AccessFs::from_read(LANDLOCK_ABI);
    let read_write = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;

    let mut path_rights: Vec<(PathBuf, BitFlags<AccessFs>)> =
        vec![(program.into(), read), ("/dev/null".into(), read_write)];
    path_rights.extend(READABLE_SYSTEM_PATHS.map(|path| (path.into(), read)));
    // The program is PREFIX/bin/NAME.
    if let Some(prefix) = program.ancestors().nth(2) {
        path_rights
            .extend(READABLE_PREFIX_DIRECTORIES.map(|directory| (prefix.join(directory), read)));
    }
    if access.kvm {
        path_rights.push((KVM_DEVICE.into(), read_write));
    }

    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
        .create()?;
    for (path, rights) in path_rights {
        // Most machines have only some of these paths.
        let Ok(handle) = PathFd::new(&path) else {
            continue;
        };
        // Landlock rejects a rule that gives a file the rights of a directory.
        let rights = if path.is_dir() {
            rights
        } else {
            rights & AccessFs::from_file(LANDLOCK_ABI)
        };
        ruleset = ruleset.add_rule(PathBeneath::new(handle, rights))?;
    }
    for file in access.readable {
        ruleset = ruleset.add_rule(PathBeneath::new(file, AccessFs::ReadFile))?;
    }
    ruleset = ruleset.add_rule(PathBeneath::new(access.writable, read_write))?;
    Ok(ruleset.into())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::fd::{AsFd, AsRawFd};
    use std::os::unix::net::UnixListener;

    use super::*;

    /// A Perl script that takes the place of a compromised QEMU. It prints the name of each
    /// operation that succeeds.
    const PROBE: &str = r#"
        chdir $ARGV[0];
        sub try { print $_[0], " " if $_[1] }
        for (qw(image disk other)) {
            try "read-$_", open(F, "<", $_);
            try "write-$_", open(F, ">>", $_);
        }
        try "create", open(F, ">", "new");
        try "unlink", unlink("other");
        try "chmod", chmod(0777, "other");
        try "touch", utime(1, 1, "other");
        try "socket", socket(S, 1, 1, 0);
        try "signal", kill(0, $ARGV[1]);
        try "descriptor", open(F, "<&=", $ARGV[2]);
        try "variables", scalar(%ENV);
    "#;

    #[test]
    fn a_jailed_process_reaches_its_own_files_and_nothing_else() {
        let scratch = tempfile::tempdir().unwrap();
        let [image, disk, other] = ["image", "disk", "other"].map(|name| {
            fs::write(scratch.path().join(name), "x").unwrap();
            File::open(scratch.path().join(name)).unwrap()
        });
        let _listener = UnixListener::bind(scratch.path().join("socket")).unwrap();
        // Without close-on-exec, only the jail keeps this descriptor from the child.
        rustix::io::fcntl_setfd(&other, rustix::io::FdFlags::empty()).unwrap();

        let arguments = [
            "-e".into(),
            PROBE.into(),
            scratch.path().display().to_string(),
            std::process::id().to_string(),
            other.as_raw_fd().to_string(),
        ];
        let access = JailAccess {
            readable: &[image.as_fd()],
            writable: disk.as_fd(),
            kvm: false,
        };
        let command = jailed_command(Path::new("/usr/bin/perl"), &arguments, &access).unwrap();
        let (output_reader, output_writer) = io::pipe().unwrap();
        let _child = command.spawn(&[], output_writer.as_fd()).unwrap();
        drop(output_writer);
        assert_eq!(
            io::read_to_string(output_reader).unwrap(),
            "read-image read-disk write-disk "
        );
    }
}
