//! These tests take kernel features away from weir, and check that it falls back or explains the
//! fix.
//!
//! One such feature is *capture*, the redirection of the sandbox's outgoing connections to weir's
//! proxy. weir captures with nftables if it can, or else by intercepting `connect` with seccomp, or
//! else only on a few well-known ports.

use crate::user::{EXIT_WEIR_FAILED, User, assert_fails, assert_success};

/// A Python script that takes `CALL[,CALL...] ERRNO ARGUMENTS...`, and runs weir with those
/// arguments under a seccomp filter that makes those system calls fail. The name `nftables` stands
/// for opening a netlink socket to netfilter.
const RUN_UNDER_SECCOMP: &str = r#"
import ctypes, os, platform, struct, sys

# Each system call has one number on x86-64 and another on AArch64. For nftables it is socket().
NUMBERS = {"unshare": (272, 97), "sethostname": (170, 161), "landlock": (444, 444),
           "pidfd_getfd": (438, 438), "nftables": (41, 198)}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
NUMBER_OFFSET, THIRD_ARGUMENT_OFFSET = 0, 32
RET_ERRNO, RET_ALLOW = 0x50000, 0x7fff0000
NETLINK_NETFILTER = 12
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 38, 22, 2

program = []
for name in sys.argv[1].split(","):
    number = NUMBERS[name][platform.machine() == "aarch64"]
    check_protocol = []
    if name == "nftables":
        check_protocol = [(LOAD, 0, 0, THIRD_ARGUMENT_OFFSET),
                          (JUMP_IF_EQUAL, 0, 1, NETLINK_NETFILTER)]
    program += [(LOAD, 0, 0, NUMBER_OFFSET), (JUMP_IF_EQUAL, 0, len(check_protocol) + 1, number),
                *check_protocol, (RETURN, 0, 0, RET_ERRNO | int(sys.argv[2]))]
program.append((RETURN, 0, 0, RET_ALLOW))

code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))
libc = ctypes.CDLL(None)
assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, sock_fprog) == 0
os.execv(os.environ["WEIR"], ["weir", *sys.argv[3:]])
"#;

/// These are errno values, as arguments for [`RUN_UNDER_SECCOMP`].
const EPERM: &str = "1";
const ENOSYS: &str = "38";
const EPROTONOSUPPORT: &str = "93";

#[test]
fn a_missing_kernel_feature_exits_125_and_prints_the_fix() {
    for user in User::all() {
        assert!(user.run_on_host(r#""$WEIR" doctor"#).starts_with("ok"));
        // These imitate a container, AppArmor (under which a user namespace has no capabilities),
        // and a kernel without Landlock.
        for (call, errno, fix) in [
            ("unshare", EPERM, "namespaces."),
            ("sethostname", EPERM, "namespaces."),
            ("landlock", ENOSYS, "lsm="),
        ] {
            let weir = |arguments: &[&str]| {
                let mut python = user.command("python3");
                python
                    .args(["-c", RUN_UNDER_SECCOMP, call, errno])
                    .args(arguments);
                python
            };
            assert_fails(
                &mut weir(&["run", "--", "echo", "ran"]),
                EXIT_WEIR_FAILED,
                fix,
            );
            let doctor = weir(&["doctor"]).output().unwrap();
            assert!(
                !doctor.status.success() && String::from_utf8_lossy(&doctor.stdout).contains(fix)
            );
        }
        // This sysctl belongs to the temporary user namespace, so the host's setting does not
        // change.
        let none_left =
            r#"echo 0 >/proc/sys/user/max_user_namespaces; exec "$WEIR" run -- echo ran"#;
        assert_fails(
            user.command("unshare")
                .args(["-Ur", "sh", "-ec", none_left]),
            EXIT_WEIR_FAILED,
            "user.max_user_namespaces",
        );
    }
}

#[test]
fn a_container_with_a_read_only_proc_gets_the_cause_and_a_fix() {
    let script = r#"mount --bind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys
        exec "$WEIR" run -- echo ran"#;
    let user = User::current();
    let in_container = || {
        let mut unshare = user.command("unshare");
        unshare.args(["-Urm", "sh", "-ec", script]);
        unshare
    };
    assert_fails(
        &mut in_container(),
        EXIT_WEIR_FAILED,
        "masks parts of /proc or makes them read-only",
    );
    assert_fails(
        &mut in_container(),
        EXIT_WEIR_FAILED,
        "systempaths=unconfined",
    );
    assert_fails(
        in_container().env("KUBERNETES_SERVICE_HOST", "192.0.2.1"),
        EXIT_WEIR_FAILED,
        "privileged: true",
    );
}

#[test]
fn without_nftables_seccomp_captures_every_port() {
    let curl = [
        "run",
        "--",
        "curl",
        "-so/dev/null",
        "-w%{http_code}",
        "http://a.example.test:4711/",
    ];
    for user in User::all() {
        let without_nftables = |arguments| {
            assert_success(
                user.command("python3")
                    .args(["-c", RUN_UNDER_SECCOMP, "nftables", EPROTONOSUPPORT])
                    .args(arguments),
            )
        };
        // Only the proxy can have sent this denial, so the connection to an unusual port reached
        // it.
        assert_eq!(without_nftables(&curl[..]), "403");

        // `weir doctor` prints each check as a status, padded to eight columns, and then the
        // check's name.
        let capture_line = |status: &str| format!("{status:<8}capture: ");
        assert!(without_nftables(&["doctor"]).contains(&capture_line("limited")));
        assert!(
            user.run_on_host(r#""$WEIR" doctor"#)
                .contains(&capture_line("ok"))
        );
    }
}

#[test]
fn without_redirection_the_usual_ports_are_captured_with_a_warning() {
    let curl = [
        "run",
        "--",
        "curl",
        "-so/dev/null",
        "-w%{http_code}",
        "https://a.example.test/",
    ];
    let user = User::current();
    // Capture with seccomp needs `pidfd_getfd`, so this leaves only the well-known ports.
    let output = user
        .command("python3")
        .args(["-c", RUN_UNDER_SECCOMP, "nftables,pidfd_getfd", EPERM])
        .args(curl)
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"403");
    assert!(String::from_utf8_lossy(&output.stderr).contains("only ports 80, 443"));
}
