//! These tests check a sandbox's processes: their privileges, environment, number, core dumps and
//! exit status.
//!
//! In a Python script, `fails(f)` asserts that `f` raises an `OSError`, and returns the errno's
//! name.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Output, Stdio};

use rustix::process::{Pid, Signal};

use crate::user::{EXIT_WEIR_FAILED, User, assert_fails, assert_success};

#[test]
fn host_processes_and_dangerous_system_calls_are_unreachable() {
    let script = r#"
assert {int(name) for name in os.listdir("/proc") if name.isdigit()} == {1, os.getpid()}
print(fails(lambda: os.kill(int(os.environ["HOST_PID"]), 0)),
      fails(lambda: os.readlink("/proc/1/fd/3")))
lines = open("/proc/self/status").read().splitlines()
status = dict(line.split(":\t", 1) for line in lines if ":\t" in line)
assert {int(status[name], 16) for name in ["CapEff", "CapPrm", "CapBnd", "CapAmb"]} == {0}
assert status["NoNewPrivs"] == "1" and os.getuid() and os.getgid()
libc = ctypes.CDLL(None, use_errno=True)
def error(returned): return errno.errorcode[ctypes.get_errno()] if returned == -1 else returned
CLONE_NEWUSER, SYS_IO_URING_SETUP = 0x10000000, 425
print(error(libc.ptrace(0, 0, 0, 0)), error(libc.unshare(CLONE_NEWUSER)),
      error(libc.syscall(SYS_IO_URING_SETUP, 0, 0)))
print(fails(lambda: open("/proc/self/mem", "wb")))
fails(lambda: open("/proc/sys/kernel/hostname", "a"))
"#;
    for user in User::all() {
        let flags = ["--env", &format!("HOST_PID={}", std::process::id())];
        // Process 1 is weir's init, and `/proc` is read-only. io_uring fails with ENOSYS so that
        // programs fall back to older calls.
        assert_eq!(
            user.run_python(&flags, script),
            "ESRCH EACCES\nEPERM EPERM ENOSYS\nEROFS\n"
        );
    }
}

#[test]
fn variables_pass_only_by_name_and_no_descriptor_leaks() {
    for user in User::all() {
        let mut weir = user.sandbox_command(
            &["--env", "ASKED", "--env", "SET=a=b", "--env", "UNSET"],
            "env",
        );
        let variables = assert_success(weir.envs([
            ("ASKED", "yes"),
            ("TOKEN", "secret"),
            ("HTTPS_PROXY", "x"),
            ("LC_X", "c"),
        ]));
        let has = |prefix: &str| variables.lines().any(|line| line.starts_with(prefix));
        // `LC_*` is among the few variables that are inherited unasked. weir itself sets the last
        // two.
        assert!(
            [
                "ASKED=yes",
                "SET=a=b",
                "LC_X=c",
                "WEIR_PROXY=http://",
                "SSL_CERT_FILE="
            ]
            .into_iter()
            .all(has)
        );
        assert!(
            !["TOKEN", "HTTPS_PROXY", "UNSET", "WEIR_STATE_DIR"]
                .into_iter()
                .any(has),
            "{variables}"
        );
        // The extra descriptors 3 and 7 do not reach the command. A directory as standard input
        // would lead out of the sandbox.
        assert_eq!(
            user.run_on_host(r#""$WEIR" run -- sh -c 'ls /proc/$$/fd' 3</ 7<"$HOME/.ssh/key""#),
            "0\n1\n2\n"
        );
        assert_fails(
            user.command("sh")
                .args(["-c", r#""$WEIR" run -- echo ran </"#]),
            EXIT_WEIR_FAILED,
            "put a pipe in between",
        );
    }
}

#[test]
fn killing_weir_leaves_no_process_mount_or_file() {
    const STATUS: &str =
        "git status --porcelain --ignored; find . -path ./.git -prune -o -print | sort";
    for user in User::all() {
        let before = user.run_on_host(STATUS);
        assert_eq!(user.run_in_sandbox(&[], STATUS), before);
        user.run_in_sandbox(&[], "echo change >>src/main.txt; git stash -qu");

        let mut weir = user.start("trap '' TERM HUP; setsid sleep 1000 & echo started; sleep 1000");
        assert_eq!(user.run_on_host(STATUS), before);
        assert!(
            !fs::read_to_string("/proc/self/mountinfo")
                .unwrap()
                .contains(user.root.to_str().unwrap())
        );
        weir.kill().unwrap();
        weir.wait().unwrap();
        // Every process in the sandbox has this pipe open, so it reaches end of file only when the
        // last one has exited.
        assert_eq!(weir.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
        assert_eq!(user.run_on_host(STATUS), before);
    }
}

#[test]
fn a_run_has_a_process_ceiling_that_leaves_the_user_some() {
    let fork_all = "
import os, signal
count = 1
try:
    while os.fork(): count += 1
    signal.pause()
except OSError: print(count)
";
    let user = User::least_privileged();
    // In a user namespace of its own, the limit counts no other test's processes.
    let limited = |limit: &str, command: &[&str]| {
        let mut unshare = user.command("unshare");
        unshare
            .args(["-Uc", "prlimit", limit])
            .arg(user.path("weir"))
            .args(["run", "--"])
            .args(command);
        assert_success(&mut unshare)
    };
    // Half of this would be 4097, so the default ceiling of 4096 applies.
    assert_eq!(
        limited("--nproc=8194", &["bash", "-c", "ulimit -Hu"]),
        "4096\n"
    );
    // The sandbox gets half of the user's 100 processes, and its init process is one of those 50.
    assert_eq!(limited("--nproc=100", &["python3", "-c", fork_all]), "49\n");
}

#[test]
fn a_command_that_uses_up_the_users_processes_is_still_served_and_recorded() {
    let script = r#"
import os, signal, socket
try:
    while os.fork(): pass
    signal.pause()
except OSError: pass
s = socket.create_connection(("late.example.test", 80))
s.sendall(b"GET / HTTP/1.1\r\nHost: late.example.test\r\n\r\n")
print(s.makefile().readline().split()[1])
"#;
    let user = User::least_privileged();
    // This limit replaces the default of half, so the command can take all of the user's 60
    // processes. An empty `WEIR_CGROUP` makes weir use no cgroup.
    user.write(
        "policy.yaml",
        "version: 1\nlimits:\n  resources.processes: 1000\n",
    );
    let mut weir = user.command("unshare");
    weir.args(["-Uc", "prlimit", "--nproc=60"])
        .arg(user.path("weir"))
        .env("WEIR_CGROUP", "");
    weir.args([
        "run",
        "--policy",
        "../../policy.yaml",
        "--audit-log",
        "../../audit.log",
        "--",
        "python3",
        "-c",
        script,
    ]);
    let Output {
        status,
        stdout,
        stderr,
    } = weir.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(
        status.success() && stdout == b"403\n" && !stderr.contains("panicked"),
        "{status}\n{stderr}"
    );
    assert!(stderr.contains("late.example.test"), "{stderr}");
    assert!(
        fs::read_to_string(user.path("audit.log"))
            .unwrap()
            .contains("python"),
        "the caller was not identified"
    );
}

/// What became of a process that was sent `SIGABRT`.
struct Aborted {
    dumped_core: bool,
    first_line: String,
}

#[test]
fn a_process_that_holds_keys_dumps_no_core_and_the_command_may() {
    let user = User::least_privileged();
    user.write("policy.yaml", "version: 1\n");
    user.write(
        "config.toml",
        "[delegate.model]\napi = 'openai'\nbase_url = 'http://127.0.0.1:9/v1'\n\
         name = 'none'\n",
    );
    // This sends the command an MCP request, and aborts it once it has printed a line.
    let abort = |command: &str| {
        let script = format!("ulimit -c unlimited; exec {command}");
        let mut shell = user.command("sh");
        let mut child = shell
            .args(["-ec", &script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        writeln!(
            child.stdin.as_ref().unwrap(),
            r#"{{"jsonrpc":"2.0","id":1,"method":"ping"}}"#
        )
        .unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        rustix::process::kill_process(Pid::from_child(&child), Signal::ABORT).unwrap();
        let status = child.wait().unwrap();
        assert_eq!(
            status.signal(),
            Some(Signal::ABORT.as_raw()),
            "{command}: {line}"
        );
        Aborted {
            dumped_core: status.core_dumped(),
            first_line: line,
        }
    };
    assert!(
        abort("cat").dumped_core,
        "this machine dumps no core at all"
    );
    let run = abort("$WEIR run -- sh -c 'ulimit -c; exec sleep 1000'");
    assert!(!run.dumped_core);
    assert_eq!(
        run.first_line, "unlimited\n",
        "the command keeps the user's core limit"
    );
    assert!(!abort("$WEIR proxy --policy $TOP/policy.yaml --listen 127.0.0.1:0 2>&1").dumped_core);
    assert!(!abort("$WEIR mcp --thread test --config $TOP/config.toml").dumped_core);
}

#[test]
fn the_exit_status_follows_shell_conventions() {
    let user = User::current();
    // The run ends with the command, and does not wait for its background process.
    assert_fails(&mut user.sandbox_command(&[], "sleep 1000 & exit 7"), 7, "");
    assert_fails(
        &mut user.sandbox_command(&[], "kill -KILL $$"),
        128 + Signal::KILL.as_raw(),
        "",
    );
    assert_fails(
        user.command(user.path("weir"))
            .args(["run", "--", "no-such-program"]),
        127,
        "no-such-program",
    );
    assert_fails(
        user.command(user.path("weir"))
            .args(["run", "--", "src/main.txt"]),
        126,
        "Permission denied",
    );
}
