//! Confining QEMU, so that a guest that breaks into it has gained little.
//!
//! It gets user, PID, network and IPC namespaces of its own and no capability. Landlock lets it read the system's
//! software and its image, and write its disk. seccomp takes away sockets, and the changes to a file's attributes
//! that Landlock does not cover.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, ptr};

use landlock::{ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{PidfdFlags, Signal};

use super::qemu::KVM;
use crate::host::process::ChildProcess;
use crate::init::filter;
use crate::sys;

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
    filter::SYS_FCHMODAT2,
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
pub(super) struct Jail {
    words: Vec<CString>,
    rules: OwnedFd,
    filter: Vec<libc::sock_filter>,
    parent: OwnedFd,
    null: File,
}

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
        Ok(Jail {
            words: words.map(CString::new).collect::<Result<_, _>>()?,
            rules: rules.ok_or_else(|| io::Error::other("this kernel has no Landlock to confine it with"))?,
            filter: filter::filter_with_denials(DENIED.iter().chain(OLDER).copied())?,
            parent: rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?,
            null: File::open("/dev/null")?,
        })
    }

    /// The child keeps the descriptors that are `handed`, under their numbers, and dies with this thread.
    pub(super) fn spawn(self, handed: Vec<RawFd>, output: OwnedFd) -> io::Result<ChildProcess> {
        let words: Vec<_> = self.words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
        let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
        let enter = || self.enter(&words, &handed, output.as_fd()).err().and_then(|error| error.raw_os_error());
        // SAFETY: `enter` makes only system calls.
        unsafe { ChildProcess::fork(namespaces, None, || enter().unwrap_or(libc::EINVAL)) }
    }

    fn enter(&self, words: &[*const c_char], handed: &[RawFd], output: BorrowedFd<'_>) -> io::Result<()> {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // It may have died before that.
        if rustix::event::poll(&mut [PollFd::new(&self.parent, PollFlags::IN)], Some(&Timespec::default()))? > 0 {
            return Err(rustix::io::Errno::SRCH.into());
        }
        // Out of reach of the terminal, and of its Ctrl-C.
        rustix::process::setsid()?;
        rustix::stdio::dup2_stdin(&self.null)?;
        rustix::stdio::dup2_stdout(output)?;
        rustix::stdio::dup2_stderr(output)?;
        rustix::thread::set_no_new_privs(true)?;
        sys::set_signal_mask(&[])?;
        // SAFETY: flags change on descriptors that this copy of the process does not use again, and both arrays end in
        // a null pointer. No uid is mapped in the new namespace, so `exec` drops every capability.
        unsafe {
            sys::checked(libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC))?;
            for &fd in handed {
                sys::checked(libc::fcntl(fd, libc::F_SETFD, 0))?;
            }
            sys::checked(libc::syscall(libc::SYS_landlock_restrict_self, self.rules.as_raw_fd(), 0))?;
            filter::enforce(&self.filter, 0)?;
            sys::checked(libc::execve(words[0], words.as_ptr(), [ptr::null()].as_ptr()))?;
        }
        Ok(())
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
    use std::fs;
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
