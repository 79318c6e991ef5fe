//! Confining QEMU, so that a guest that breaks into it has gained little.
//!
//! It gets user, PID, network and IPC namespaces of its own and no capability. Landlock lets it read the system's
//! software and its image, and write its disk. seccomp takes away sockets, and the changes to a file's attributes
//! that Landlock does not cover.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use landlock::{ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError};
use weir_native::seccomp;
use weir_sys::process::ChildProcess;
use weir_sys::spawn::JailedCommand;

use super::qemu::KVM;

const NEWEST: ABI = ABI::V9;
const SYSTEM: [&str; 9] = [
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
/// Of the installation that QEMU belongs to.
const INSTALLED: [&str; 4] = ["bin", "lib", "lib64", "share"];

const SYS_SETXATTRAT: libc::c_long = 463;
const SYS_REMOVEXATTRAT: libc::c_long = 466;
const SYS_FILE_SETATTR: libc::c_long = 469;
const DENIED: &[libc::c_long] = &[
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
#[cfg(target_arch = "x86_64")]
const OLDER: &[libc::c_long] =
    &[libc::SYS_chmod, libc::SYS_chown, libc::SYS_lchown, libc::SYS_utime, libc::SYS_utimes, libc::SYS_futimesat];
#[cfg(not(target_arch = "x86_64"))]
const OLDER: &[libc::c_long] = &[];

/// All that the child needs, made beforehand, as it cannot allocate.
pub(super) struct Jail(JailedCommand);

impl Jail {
    pub(super) fn new(
        program: &Path,
        arguments: &[String],
        readable: &[BorrowedFd<'_>],
        writable: BorrowedFd<'_>,
        kvm: bool,
    ) -> io::Result<Jail> {
        let program = program.canonicalize()?;
        let words = [program.as_os_str().as_bytes()].into_iter().chain(arguments.iter().map(String::as_bytes));
        let rules = rules(&program, readable, writable, kvm).map_err(io::Error::other)?;
        Ok(Jail(JailedCommand {
            arguments: words.map(CString::new).collect::<Result<_, _>>()?,
            landlock_ruleset: rules
                .ok_or_else(|| io::Error::other("this kernel has no Landlock to confine it with"))?,
            seccomp_filter: seccomp::filter_with_denials(DENIED.iter().chain(OLDER).copied())?,
        }))
    }

    /// The child keeps the descriptors that are `handed`, under their numbers, and dies with this thread.
    pub(super) fn spawn(self, handed: Vec<RawFd>, output: OwnedFd) -> io::Result<ChildProcess> {
        self.0.spawn(&handed, output.as_fd())
    }
}

fn rules(
    program: &Path,
    readable: &[BorrowedFd<'_>],
    writable: BorrowedFd<'_>,
    kvm: bool,
) -> Result<Option<OwnedFd>, RulesetError> {
    let write = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;
    let installed = program.ancestors().nth(2).into_iter().flat_map(|prefix| INSTALLED.map(|part| prefix.join(part)));
    let software = SYSTEM.map(PathBuf::from).into_iter().chain(installed).chain([program.into()]);
    let devices = ["/dev/null"].into_iter().chain(kvm.then_some(KVM)).map(|device| (device.into(), write));
    let mut rules = Ruleset::default().handle_access(AccessFs::from_all(NEWEST))?.create()?;
    for (path, rights) in software.map(|path| (path, AccessFs::from_read(NEWEST))).chain(devices) {
        let rights = if path.is_dir() { rights } else { rights & AccessFs::from_file(NEWEST) };
        if let Ok(path) = PathFd::new(path) {
            rules = rules.add_rule(PathBeneath::new(path, rights))?;
        }
    }
    for file in readable {
        rules = rules.add_rule(PathBeneath::new(file, AccessFs::ReadFile))?;
    }
    Ok(rules.add_rule(PathBeneath::new(writable, write))?.into())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixListener;

    use super::*;

    /// Perl stands in for a QEMU that a guest has taken over.
    #[test]
    fn a_jailed_process_reaches_its_own_files_and_nothing_else() {
        let scratch = tempfile::tempdir().unwrap();
        let [image, disk, other] = ["image", "disk", "other"].map(|name| {
            fs::write(scratch.path().join(name), "x").unwrap();
            File::open(scratch.path().join(name)).unwrap()
        });
        let _listener = UnixListener::bind(scratch.path().join("socket")).unwrap();
        let script = r#"chdir $ARGV[0]; sub try { print $_[0], " " if $_[1] }
            for (qw(image disk other)) { try "read-$_", open(F, "<", $_); try "write-$_", open(F, ">>", $_) }
            try "create", open(F, ">", "new"); try "unlink", unlink("other"); try "chmod", chmod(0777, "other");
            try "touch", utime(1, 1, "other"); try "socket", socket(S, 1, 1, 0); try "signal", kill(0, $ARGV[1]);
            try "descriptor", open(F, "<&=", $ARGV[2]); try "variables", scalar(%ENV);"#;
        rustix::io::fcntl_setfd(&other, rustix::io::FdFlags::empty()).unwrap();
        let facts =
            [scratch.path().display().to_string(), std::process::id().to_string(), other.as_raw_fd().to_string()];
        let arguments = [&["-e".into(), script.into()], &facts[..]].concat();
        let jail = Jail::new(Path::new("/usr/bin/perl"), &arguments, &[image.as_fd()], disk.as_fd(), false).unwrap();
        let (output, theirs) = io::pipe().unwrap();
        let _child = jail.spawn(Vec::new(), theirs.into()).unwrap();
        assert_eq!(io::read_to_string(output).unwrap(), "read-image read-disk write-disk ");
    }
}
