//! This module defines the sandbox's seccomp filter: a table of rules, and the code that compiles
//! them to classic BPF.
//!
//! The filter needs several different actions in one program, including user notification. The
//! `seccompiler` crate cannot express that.

use std::io;
use std::os::fd::OwnedFd;

use libc::{c_int, c_long, sock_filter};
use weir_sys::seccomp::{install_filter, install_filter_with_listener};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
/// x32 calls have this bit set in their number, and would slip past a list of denials.
const X32_BIT: u32 = 0x4000_0000;
/// The number of `fchmodat2`. Calls added since Linux 5.1 have the same number on every
/// architecture.
pub const SYS_FCHMODAT2: c_long = 452;
const SYS_OPEN_TREE_ATTR: c_long = 467;

/// A rule that "fails" a call with this `errno` makes it return success without running.
const PRETEND_SUCCESS: c_int = 0;

/// These calls fail with `EPERM`.
const DENIED_SYSCALLS: &[c_long] = &[
    // These reach other processes' memory and descriptors.
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    // These change the view of the file system, or bypass it.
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
    // These reach the user's keyrings, which no namespace separates.
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
    // These expose a large part of the kernel, and ordinary programs do without them.
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_syslog,
    libc::SYS_kexec_load,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
];

/// These calls fail with `ENOSYS`, because a filter cannot see their arguments. Programs then fall
/// back to older calls.
const UNIMPLEMENTED_SYSCALLS: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// The calls that set a file's mode. Each comes with the index of its mode argument, and of its
/// `open` flags if it has any.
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

/// One rule of the filter. The first rule whose call matches and whose conditions all hold gives
/// the action. A call that matches no rule is allowed.
struct Rule {
    syscall: c_long,
    /// Each condition, with the index of the argument that it tests.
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

/// Installs the sandbox's filter on the calling thread.
///
/// With `notify_connect`, the filter also reports each `connect`. The descriptor for those reports
/// is returned, if the kernel provides one.
pub(crate) fn install(writes_as_root: bool, notify_connect: bool) -> io::Result<Option<OwnedFd>> {
    let mut rules = rules(writes_as_root);
    if notify_connect {
        rules.push(Rule {
            syscall: libc::SYS_connect,
            conditions: Vec::new(),
            action: libc::SECCOMP_RET_USER_NOTIF,
        });
        if let Ok(listener) = install_filter_with_listener(&assemble(&rules)?) {
            return Ok(Some(listener));
        }
        // A process can have only one listener, and a container runtime may already have taken it.
        rules.pop();
    }
    install_filter(&assemble(&rules)?)?;
    Ok(None)
}

/// Compiles the sandbox's filter with `extra_denials` added, for a process that needs fewer calls,
/// such as QEMU.
pub fn filter_with_denials(
    extra_denials: impl Iterator<Item = c_long>,
) -> io::Result<Vec<sock_filter>> {
    let action = libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned();
    let writes_as_root = false;
    let denials = extra_denials.map(|syscall| Rule {
        syscall,
        conditions: Vec::new(),
        action,
    });
    let rules: Vec<_> = denials.chain(rules(writes_as_root)).collect();
    assemble(&rules)
}

/// Returns the rules for a sandbox. `writes_as_root` says whether the files that it creates may
/// belong to root on the host.
fn rules(writes_as_root: bool) -> Vec<Rule> {
    let fail = |syscall, conditions: &[(u32, Condition)], errno: c_int| Rule {
        syscall,
        conditions: conditions.to_vec(),
        action: libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(),
    };
    let mut rules: Vec<Rule> = DENIED_SYSCALLS
        .iter()
        .map(|&syscall| fail(syscall, &[], libc::EPERM))
        .collect();
    rules.extend(
        UNIMPLEMENTED_SYSCALLS
            .iter()
            .map(|&syscall| fail(syscall, &[], libc::ENOSYS)),
    );

    // Every other namespace needs the capabilities that a new user namespace would give.
    rules.extend([libc::SYS_clone, libc::SYS_unshare].map(|syscall| {
        fail(
            syscall,
            &[(0, Condition::HasAny(libc::CLONE_NEWUSER))],
            libc::EPERM,
        )
    }));

    // Some families, such as vsock, reach past a network namespace.
    let families = [
        libc::AF_UNIX,
        libc::AF_INET,
        libc::AF_INET6,
        libc::AF_NETLINK,
    ]
    .map(|family| (0, Condition::IsNot(family)));
    rules.extend(
        [libc::SYS_socket, libc::SYS_socketpair]
            .map(|syscall| fail(syscall, &families, libc::EAFNOSUPPORT)),
    );

    // `prctl(PR_SET_DUMPABLE, 0)` succeeds and does nothing, since weir's proxy could not tell
    // which program an undumpable process is.
    let becomes_undumpable = [
        (0, Condition::Is(libc::PR_SET_DUMPABLE)),
        (1, Condition::Is(0)),
    ];
    rules.push(fail(libc::SYS_prctl, &becomes_undumpable, PRETEND_SUCCESS));

    if writes_as_root {
        // A set-id file in a shared directory would be a root shell for any user of the host.
        let set_id = Condition::HasAny((libc::S_ISUID | libc::S_ISGID).cast_signed());
        let creates = Condition::HasAny(libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY));
        for &(syscall, mode, flags) in MODE_SETTING_SYSCALLS {
            let conditions: Vec<_> = flags
                .map(|flags| (flags, creates))
                .into_iter()
                .chain([(mode, set_id)])
                .collect();
            rules.push(fail(syscall, &conditions, libc::EPERM));
        }
        // `openat2` takes its mode in a structure, which a filter cannot read.
        rules.push(fail(libc::SYS_openat2, &[], libc::ENOSYS));
    }
    rules
}

/// Compiles `rules` to classic BPF.
fn assemble(rules: &[Rule]) -> io::Result<Vec<sock_filter>> {
    const LOAD: u16 = 0x20;
    const IF_EQUAL: u16 = 0x15;
    const IF_AT_LEAST: u16 = 0x35;
    const IF_ANY: u16 = 0x45;
    const RETURN: u16 = 0x06;
    // Offsets in `seccomp_data`, on a little-endian machine.
    const NUMBER: u32 = 0;
    const ARCH: u32 = 4;
    const ARGUMENTS: u32 = 16;
    const ARGUMENT_BYTES: u32 = 8;
    // A jump skips `jt` instructions if its test against `k` holds, and `jf` if not.
    let jump = |code, k, jt, jf| sock_filter { code, jt, jf, k };
    let plain = |code, k| jump(code, k, 0, 0);

    // Kill a process of another architecture, and reject x32 calls.
    let mut code = vec![
        plain(LOAD, ARCH),
        jump(IF_EQUAL, AUDIT_ARCH, 1, 0),
        plain(RETURN, libc::SECCOMP_RET_KILL_PROCESS),
        plain(LOAD, NUMBER),
        jump(IF_AT_LEAST, X32_BIT, 0, 1),
        plain(
            RETURN,
            libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned(),
        ),
    ];
    for Rule {
        syscall,
        conditions,
        action,
    } in rules
    {
        // Each condition takes two instructions, and a failed one jumps past the rule's `RETURN`.
        let mut to_end = u8::try_from(2 * conditions.len() + 1).map_err(io::Error::other)?;
        let number = u32::try_from(*syscall).map_err(io::Error::other)?;
        code.push(jump(
            IF_EQUAL,
            number,
            0,
            to_end + u8::from(!conditions.is_empty()),
        ));
        for &(argument, condition) in conditions {
            to_end -= 2;
            code.push(plain(LOAD, ARGUMENTS + ARGUMENT_BYTES * argument));
            code.push(match condition {
                Condition::Is(value) => jump(IF_EQUAL, value.cast_unsigned(), 0, to_end),
                Condition::IsNot(value) => jump(IF_EQUAL, value.cast_unsigned(), to_end, 0),
                Condition::HasAny(bits) => jump(IF_ANY, bits.cast_unsigned(), 0, to_end),
            });
        }
        code.push(plain(RETURN, *action));
        if !conditions.is_empty() {
            // The conditions have overwritten the call's number, which the next rule needs.
            code.push(plain(LOAD, NUMBER));
        }
    }
    code.push(plain(RETURN, libc::SECCOMP_RET_ALLOW));
    Ok(code)
}
