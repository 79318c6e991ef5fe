//! The seccomp filter: a table of rules, and the few lines that turn it into BPF.
//!
//! One program gives several answers, one of them user notification, which seccompiler cannot express.

use std::io;
use std::os::fd::OwnedFd;

use libc::{c_int, c_long, sock_filter};

use crate::channel::InitConfig;
use crate::sys;

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
/// x32 calls have this bit set in their number, and would slip past a list of denials.
const X32_BIT: u32 = 0x4000_0000;
/// Calls added since Linux 5.1 have one number on every architecture.
pub(crate) const SYS_FCHMODAT2: c_long = 452;
const SYS_OPEN_TREE_ATTR: c_long = 467;

const DENIED_SYSCALLS: &[c_long] = &[
    // Other processes' memory and descriptors.
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    // Changing the view of the file system, or getting round it.
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
    libc::SYS_move_mount,
    libc::SYS_mount_setattr,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_open_by_handle_at,
    // The caller's keyrings, which no namespace separates.
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
    // Wide doors into the kernel that ordinary programs do without.
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_syslog,
    libc::SYS_kexec_load,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
];

/// Calls whose arguments a filter cannot see. Told that they are absent, programs use the older ones.
const UNIMPLEMENTED_SYSCALLS: &[c_long] =
    &[libc::SYS_clone3, libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

/// Calls that set a file's mode: the argument that holds it, and the one with `open`'s flags, if any.
const MODE_SETTING_SYSCALLS: &[(c_long, u32, Option<u32>)] = &[
    (libc::SYS_fchmod, 1, None),
    (libc::SYS_fchmodat, 2, None),
    (SYS_FCHMODAT2, 2, None),
    (libc::SYS_mknodat, 2, None),
    (libc::SYS_openat, 3, Some(2)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2, Some(1)),
];

/// The first rule whose call matches and whose tests all pass gives the answer. With none, the call is allowed.
struct Rule {
    syscall: c_long,
    conditions: Vec<(u32, Condition)>,
    action: u32,
}

/// A test of the low 32 bits of one argument.
#[derive(Clone, Copy)]
enum Condition {
    Is(c_int),
    IsNot(c_int),
    HasAny(c_int),
}

/// Installs the filter. With `announce_connect`, returns the descriptor for that, if the kernel gives one.
pub(super) fn install(config: &InitConfig, notify_connect: bool) -> io::Result<Option<OwnedFd>> {
    let mut rules = rules(config.writes_as_root);
    if notify_connect {
        rules.push(Rule { syscall: libc::SYS_connect, conditions: Vec::new(), action: libc::SECCOMP_RET_USER_NOTIF });
        // Once the supervisor has taken a call, only a fatal signal interrupts it.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        if let Ok(notifier) = load(&rules, flags) {
            // SAFETY: with `NEW_LISTENER`, the call returns a new descriptor.
            return unsafe { sys::new_fd(notifier) }.map(Some);
        }
        // A process can have one listener only, and a container runtime may hold it.
        rules.pop();
    }
    load(&rules, 0).map(|_| None)
}

fn rules(writes_as_root: bool) -> Vec<Rule> {
    let fail = |syscall, conditions: &[(u32, Condition)], errno: c_int| Rule {
        syscall,
        conditions: conditions.to_vec(),
        action: libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(),
    };
    let mut rules: Vec<Rule> = DENIED_SYSCALLS.iter().map(|&syscall| fail(syscall, &[], libc::EPERM)).collect();
    rules.extend(UNIMPLEMENTED_SYSCALLS.iter().map(|&syscall| fail(syscall, &[], libc::ENOSYS)));
    // Every other namespace needs the capabilities that a new user namespace would give.
    rules.extend(
        [libc::SYS_clone, libc::SYS_unshare]
            .map(|syscall| fail(syscall, &[(0, Condition::HasAny(libc::CLONE_NEWUSER))], libc::EPERM)),
    );
    // Some families, such as vsock, reach past a network namespace.
    let families =
        [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| (0, Condition::IsNot(family)));
    rules.extend([libc::SYS_socket, libc::SYS_socketpair].map(|syscall| fail(syscall, &families, libc::EAFNOSUPPORT)));
    // Succeeds and does nothing. The supervisor could not tell which program an undumpable process is.
    rules.push(fail(libc::SYS_prctl, &[(0, Condition::Is(libc::PR_SET_DUMPABLE)), (1, Condition::Is(0))], 0));
    if writes_as_root {
        // A set-id file in a shared directory would be a root shell for any user of the host.
        let set_id = Condition::HasAny((libc::S_ISUID | libc::S_ISGID).cast_signed());
        let creates = Condition::HasAny(libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY));
        for &(syscall, mode, flags) in MODE_SETTING_SYSCALLS {
            let conditions: Vec<_> = flags.map(|flags| (flags, creates)).into_iter().chain([(mode, set_id)]).collect();
            rules.push(fail(syscall, &conditions, libc::EPERM));
        }
        rules.push(fail(libc::SYS_openat2, &[], libc::ENOSYS));
    }
    rules
}

/// The usual filter, which also denies `more`.
pub(crate) fn filter_with_denials(extra_denials: impl Iterator<Item = c_long>) -> io::Result<Vec<sock_filter>> {
    let action = libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned();
    let rules: Vec<_> =
        extra_denials.map(|syscall| Rule { syscall, conditions: Vec::new(), action }).chain(rules(false)).collect();
    assemble(&rules).map_err(io::Error::other)
}

fn load(rules: &[Rule], flags: libc::c_ulong) -> io::Result<i64> {
    enforce(&assemble(rules).map_err(io::Error::other)?, flags)
}

/// Safe to call between `fork` and `exec`.
pub(crate) fn enforce(code: &[sock_filter], flags: libc::c_ulong) -> io::Result<i64> {
    let len = code.len().try_into().map_err(|_| rustix::io::Errno::TOOBIG)?;
    let program = libc::sock_fprog { len, filter: code.as_ptr().cast_mut() };
    // SAFETY: `program` points to `len` instructions, which outlive the call; the kernel copies them.
    sys::checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) })
}

fn assemble(rules: &[Rule]) -> Result<Vec<sock_filter>, std::num::TryFromIntError> {
    const LOAD: u16 = 0x20;
    const IF_EQUAL: u16 = 0x15;
    const IF_AT_LEAST: u16 = 0x35;
    const IF_ANY: u16 = 0x45;
    const RETURN: u16 = 0x06;
    // Offsets in `seccomp_data`, on a little-endian machine.
    const NUMBER: u32 = 0;
    const ARCH: u32 = 4;
    const ARGUMENTS: u32 = 16;
    let jump = |code, k, jt, jf| sock_filter { code, jt, jf, k };
    let plain = |code, k| jump(code, k, 0, 0);

    let mut code = vec![
        plain(LOAD, ARCH),
        jump(IF_EQUAL, AUDIT_ARCH, 1, 0),
        plain(RETURN, libc::SECCOMP_RET_KILL_PROCESS),
        plain(LOAD, NUMBER),
        jump(IF_AT_LEAST, X32_BIT, 0, 1),
        plain(RETURN, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned()),
    ];
    for Rule { syscall, conditions, action } in rules {
        let mut to_end = u8::try_from(2 * conditions.len() + 1)?;
        code.push(jump(IF_EQUAL, u32::try_from(*syscall)?, 0, to_end + u8::from(!conditions.is_empty())));
        for &(argument, condition) in conditions {
            to_end -= 2;
            code.push(plain(LOAD, ARGUMENTS + 8 * argument));
            code.push(match condition {
                Condition::Is(value) => jump(IF_EQUAL, value.cast_unsigned(), 0, to_end),
                Condition::IsNot(value) => jump(IF_EQUAL, value.cast_unsigned(), to_end, 0),
                Condition::HasAny(bits) => jump(IF_ANY, bits.cast_unsigned(), 0, to_end),
            });
        }
        code.push(plain(RETURN, *action));
        if !conditions.is_empty() {
            code.push(plain(LOAD, NUMBER));
        }
    }
    code.push(plain(RETURN, libc::SECCOMP_RET_ALLOW));
    Ok(code)
}
