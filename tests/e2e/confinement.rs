//! What a command in `weir run` can reach, tried from inside, for an ordinary user and for root.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal};

/// Stands in for an ordinary user when the tests run as root.
const ORDINARY_ID: u32 = 4321;

/// `fails(f)` runs `f`, and returns the name of the error that it must raise.
const PRELUDE: &str = r#"
import ctypes, errno, os, socket, sys
def fails(f):
    try: f()
    except OSError as e: return errno.errorcode.get(e.errno, repr(e))
    sys.exit(f"line {sys._getframe(1).f_lineno - 6} succeeded")
"#;

/// Someone who starts weir, with a home, a repository in it, and a state directory beside it.
pub(crate) struct User {
    _scratch: tempfile::TempDir,
    root: PathBuf,
    uid: u32,
    gid: u32,
}

impl User {
    /// Whoever runs the tests, and an ordinary user too if that is root.
    pub(crate) fn all() -> Vec<User> {
        let me = User::current();
        if me.uid == 0 { vec![me, User::new(ORDINARY_ID, ORDINARY_ID)] } else { vec![me] }
    }

    pub(crate) fn current() -> User {
        User::new(rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())
    }

    fn new(uid: u32, gid: u32) -> User {
        let scratch = tempfile::tempdir().unwrap();
        let user = User { root: scratch.path().canonicalize().unwrap(), _scratch: scratch, uid, gid };
        lchown(&user.root, Some(uid), Some(gid)).unwrap();
        user.write("home/.gitconfig", "[user]\nname = A\nemail = a@example.test\n[http]\nextraHeader = token\n");
        user.write("home/.ssh/key", "secret");
        user.write("home/repo/src/main.txt", "text\n");
        // The build directory may be out of an ordinary user's reach.
        if fs::hard_link(env!("CARGO_BIN_EXE_weir"), user.path("weir")).is_err() {
            assert_success(Command::new("cp").arg(env!("CARGO_BIN_EXE_weir")).arg(user.path("weir")));
        }
        user.run_on_host("git init -q && mkdir -p .git/hooks && git add . && git commit -qm first");
        user
    }

    pub(crate) fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    fn write(&self, relative: &str, text: &str) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        for made in path.ancestors().take_while(|made| *made != self.root) {
            lchown(made, Some(self.uid), Some(self.gid)).unwrap();
        }
        path
    }

    /// Runs `program` on the host as this user, in the repository. `$WEIR` is the binary and `$TOP` the scratch.
    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("setpriv");
        if self.uid != rustix::process::geteuid().as_raw() {
            command.args([format!("--reuid={}", self.uid), format!("--regid={}", self.gid), "--clear-groups".into()]);
        }
        command.arg(program.as_ref()).current_dir(self.path("home/repo")).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("/usr/local/bin:/usr/bin:/bin:{}", std::env::var("PATH").unwrap()));
        command.env("HOME", self.path("home")).env("WEIR_STATE_DIR", self.path("state"));
        command.env("WEIR", self.path("weir")).env("TOP", &self.root);
        command
    }

    /// `weir run FLAGS -- sh -ec SCRIPT`.
    pub(crate) fn sandbox_command(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.command(self.path("weir"));
        command.args(["run", "--env", "TOP"]).args(flags).args(["--", "sh", "-ec", script]);
        command
    }

    fn run_in_sandbox(&self, flags: &[&str], script: &str) -> String {
        assert_success(&mut self.sandbox_command(flags, script))
    }

    fn run_python(&self, flags: &[&str], script: &str) -> String {
        let flags = [flags, &["--env", "SCRIPT"]].concat();
        assert_success(
            self.sandbox_command(&flags, r#"exec python3 -c "$SCRIPT""#).env("SCRIPT", format!("{PRELUDE}{script}")),
        )
    }

    pub(crate) fn run_on_host(&self, script: &str) -> String {
        assert_success(self.command("sh").args(["-ec", script]))
    }

    /// Starts a script, and returns once it has printed a line.
    pub(crate) fn start(&self, script: &str) -> (Child, String) {
        let mut weir = self.sandbox_command(&[], script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(weir.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "{:?}", weir.wait());
        (weir, line)
    }
}

#[track_caller]
pub(crate) fn assert_success(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success(), "{command:?}\n{status}\n{stdout}{stderr}");
    stdout.into_owned()
}

/// Asserts that weir exits with `code`, says `words`, and runs nothing that prints.
#[track_caller]
pub(crate) fn assert_fails(command: &mut Command, code: i32, expected: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(code) && stderr.contains(expected) && stdout.is_empty(), "{status}\n{stderr}");
}

#[test]
fn no_packet_reaches_the_host() {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let (tcp_port, udp_port) = (tcp.local_addr().unwrap().port(), udp.local_addr().unwrap().port());
    let script = format!(
        r#"
print(fails(lambda: socket.create_connection(("127.0.0.1", {tcp_port}))))
for to in [("127.0.0.1", {udp_port}), ("192.0.2.1", 53), ("192.0.2.1", 443)]:
    s = socket.socket(type=socket.SOCK_DGRAM); s.settimeout(20); s.connect(to); s.send(b"x")
    print(fails(lambda: s.recv(1)))
print(socket.gethostbyname("unlisted.example.test").split(".")[0])
print(fails(lambda: socket.socket(socket.AF_VSOCK)), fails(lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW)))
print(os.readlink("/proc/self/ns/net") == {:?})
"#,
        fs::read_link("/proc/self/ns/net").unwrap()
    );
    for user in User::all() {
        let expected = format!("{}28\nEAFNOSUPPORT EAFNOSUPPORT\nFalse\n", "ECONNREFUSED\n".repeat(4));
        assert_eq!(user.run_python(&[], &script), expected);
    }
    tcp.set_nonblocking(true).unwrap();
    udp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(udp.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn every_port_is_captured_and_servers_inside_keep_theirs() {
    let script = r#"
server = socket.create_server(("0.0.0.0", 8080))
for host, port, timeout in [("a.example.test", 8080, None), ("a.example.test", 80, 20), ("192.0.2.1", 4711, None)]:
    s = socket.create_connection((host, port), timeout)
    s.sendall(f"GET / HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n".encode())
    print(s.makefile().readline().split()[1])
socket.create_connection(("localhost", 8080)).sendall(b"own")
print(server.accept()[0].recv(3).decode())
assert socket.getaddrinfo("a.example.test", 443, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
"#;
    for user in User::all() {
        assert_eq!(user.run_python(&["--audit-log", "../../audit.log"], script), "403\n403\n403\nown\n");
        let audit = fs::read_to_string(user.path("audit.log")).unwrap();
        assert!(audit.lines().any(|line| line.contains("192.0.2.1") && line.contains("4711")), "{audit}");
    }
}

#[test]
fn no_connect_fails_under_a_fast_timer() {
    // After EINTR, Python takes the connection to be under way, as POSIX says that it is.
    let script = r#"
import signal
server = socket.create_server(("127.0.0.1", 0))
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, .001, .001)
failures = 0
for _ in range(5000):
    with socket.create_connection(server.getsockname()) as client:
        try: client.getpeername(); server.accept()[0].close()
        except OSError: failures += 1
signal.setitimer(signal.ITIMER_REAL, 0)
print(failures)
"#;
    for user in User::all() {
        assert_eq!(user.run_python(&[], script), "0\n");
    }
}

#[test]
fn a_captured_connection_keeps_its_peer_and_leaves_its_port_free() {
    let script = r#"
for address in ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1"]:
    s = socket.create_connection((address, 4711))
    s.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    print(*s.getpeername()[:2], s.makefile().readline().split()[1])
    socket.create_server(("0.0.0.0", 4711)).close()
"#;
    for user in User::all() {
        assert_eq!(
            user.run_python(&[], script),
            "192.0.2.1 4711 403\n2001:db8::1 4711 403\n::ffff:192.0.2.1 4711 403\n"
        );
    }
}

#[test]
fn the_admin_port_is_unreachable() {
    for user in User::all() {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let script = format!(
            r#"curl -s http://127.0.0.1:{port}/healthz || echo $?
            for host in 127.0.0.1 localhost; do
                curl -s -o /dev/null -w '%{{http_code}}\n' -x "$WEIR_PROXY" http://$host:{port}/healthz
            done"#
        );
        assert_eq!(user.run_in_sandbox(&["--admin", &format!("127.0.0.1:{port}")], &script), "7\n403\n403\n");
    }
}

#[test]
fn host_unix_sockets_are_unreachable_and_sockets_inside_work() {
    for user in User::all() {
        let name = format!("weir-test{}", user.root.display());
        let _named = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        let paths = ["outside.sock", "home/repo/stream.sock", "home/repo/datagram.sock"].map(|path| user.path(path));
        let _streams = [&paths[0], &paths[1]].map(|path| UnixListener::bind(path).unwrap());
        let _datagram = UnixDatagram::bind(&paths[2]).unwrap();
        paths.iter().for_each(|path| lchown(path, Some(user.uid), Some(user.gid)).unwrap());
        let script = format!(
            r#"
for path in ["\0{name}", os.environ["TOP"] + "/outside.sock", "stream.sock"]:
    fails(lambda: socket.socket(socket.AF_UNIX).connect(path))
fails(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"x", "datagram.sock"))
for path in ["own.sock", "/tmp/own.sock", "\0own"]:
    server = socket.socket(socket.AF_UNIX); server.bind(path); server.listen()
    socket.socket(socket.AF_UNIX).connect(path)
"#
        );
        user.run_python(&[], &script);
        user.run_python(&["--rw", "stream.sock"], "socket.socket(socket.AF_UNIX).connect('stream.sock')");
    }
}

#[test]
fn host_processes_and_dangerous_system_calls_are_unreachable() {
    let script = r#"
assert {int(name) for name in os.listdir("/proc") if name.isdigit()} == {1, os.getpid()}
print(fails(lambda: os.kill(int(os.environ["HOST_PID"]), 0)), fails(lambda: os.readlink("/proc/1/fd/3")))
status = dict(line.split(":\t", 1) for line in open("/proc/self/status").read().splitlines() if ":\t" in line)
assert {int(status[name], 16) for name in ["CapEff", "CapPrm", "CapBnd", "CapAmb"]} == {0}
assert status["NoNewPrivs"] == "1" and os.getuid() and os.getgid()
libc = ctypes.CDLL(None, use_errno=True)
def error(returned): return errno.errorcode[ctypes.get_errno()] if returned == -1 else returned
print(error(libc.ptrace(0, 0, 0, 0)), error(libc.unshare(0x10000000)), error(libc.syscall(425, 0, 0)))
print(fails(lambda: open("/proc/self/mem", "wb")))
fails(lambda: open("/proc/sys/kernel/hostname", "a"))
"#;
    for user in User::all() {
        let flags = ["--env", &format!("HOST_PID={}", std::process::id())];
        assert_eq!(user.run_python(&flags, script), "ESRCH EACCES\nEPERM EPERM ENOSYS\nEROFS\n");
    }
}

#[test]
fn unlisted_and_root_only_files_are_hidden() {
    for user in User::all() {
        user.write("unlisted", "secret");
        let script = r#"
for path in [os.environ["TOP"] + "/unlisted", os.path.expanduser("~/.ssh/key"), os.environ["TOP"] + "/state"]:
    print(fails(lambda: os.stat(path)))
fails(lambda: open("/etc/shadow"))
print(fails(lambda: open("/etc/new", "w")), fails(lambda: open("/usr/new", "w")), fails(lambda: open("/new", "w")))
"#;
        assert_eq!(user.run_python(&[], script), "ENOENT\nENOENT\nENOENT\nEROFS EROFS EROFS\n");
        user.run_in_sandbox(&["--ro", "/etc", "--ro", "/"], "test -r /etc/passwd; test ! -r /etc/shadow");
    }
}

#[test]
fn root_with_no_other_uid_is_warned_and_still_kept_from_its_files() {
    let user = User::current();
    let weir = r#""$WEIR" run -- sh -c 'id -u; test ! -r /etc/shadow && touch made' 2>&1"#;
    let output = assert_success(user.command("unshare").args(["-Ur", "sh", "-c", weir]));
    assert!(output.contains("root's uid on the host") && output.ends_with("\n1000\n"), "{output}");
}

#[test]
fn what_the_command_writes_belongs_to_the_caller() {
    for user in User::all() {
        user.run_in_sandbox(
            &[],
            "mkdir made; echo new >made/file; echo more >>src/main.txt; chmod u+s made/file || true",
        );
        let made = user.path("home/repo/made/file").metadata().unwrap();
        assert_eq!((made.uid(), made.gid()), (user.uid, user.gid));
        assert!(made.uid() != 0 || made.mode() & 0o4000 == 0, "a set-user-id file of root's");
    }
}

#[test]
fn the_state_directory_and_trusted_files_stay_protected_whatever_is_shared() {
    for user in User::all() {
        user.write("state/secret", "secret");
        let policy = user.write("home/repo/config/policy.yaml", "version: 1\n");
        let script = r#"
top = os.environ["TOP"]
fails(lambda: open(top + "/state/secret"))
fails(lambda: os.rename(top + "/state", top + "/moved"))
for path in ["config/policy.yaml", "audit.log"]:
    fails(lambda: open(path, "a")); fails(lambda: os.unlink(path))
fails(lambda: os.rename("config", "moved"))
open("config/other", "w")
"#;
        user.run_python(&["--rw", "../..", "--policy", "config/policy.yaml", "--audit-log", "audit.log"], script);
        assert_eq!(fs::read_to_string(policy).unwrap(), "version: 1\n");
        assert_fails(&mut user.sandbox_command(&["--ro", "../../state/secret"], "echo ran"), 125, "state directory");
    }
}

#[test]
fn a_working_directory_that_exposes_too_much_is_rejected() {
    for user in User::all() {
        for directory in [PathBuf::from("/"), user.path("home")] {
            assert_fails(
                user.sandbox_command(&[], "echo ran").current_dir(directory),
                125,
                "change to a project directory",
            );
        }
        assert_fails(
            user.sandbox_command(&[], "echo ran").env("WEIR_STATE_DIR", user.path("home/repo/state")),
            125,
            "WEIR_STATE_DIR",
        );
        assert!(!user.path("home/repo/state").exists());
    }
}

#[test]
fn variables_pass_only_by_name_and_no_descriptor_leaks() {
    for user in User::all() {
        let mut weir = user.sandbox_command(&["--env", "ASKED", "--env", "SET=a=b", "--env", "UNSET"], "env");
        let variables =
            assert_success(weir.envs([("ASKED", "yes"), ("TOKEN", "secret"), ("HTTPS_PROXY", "x"), ("LC_X", "c")]));
        let has = |prefix: &str| variables.lines().any(|line| line.starts_with(prefix));
        assert!(["ASKED=yes", "SET=a=b", "LC_X=c", "WEIR_PROXY=http://", "SSL_CERT_FILE="].into_iter().all(has));
        assert!(!["TOKEN", "HTTPS_PROXY", "UNSET", "WEIR_STATE_DIR"].into_iter().any(has), "{variables}");
        assert_eq!(user.run_on_host(r#""$WEIR" run -- sh -c 'ls /proc/$$/fd' 3</ 7<"$HOME/.ssh/key""#), "0\n1\n2\n");
        assert_fails(user.command("sh").args(["-c", r#""$WEIR" run -- echo ran </"#]), 125, "put a pipe in between");
    }
}

#[test]
fn flags_share_paths() {
    for user in User::all() {
        user.write("data/file", "data\n");
        user.write("out/old", "");
        let flags = ["--ro", "../../data", "--rw", "../../out", "--ro", "src"];
        let script = "cat $TOP/data/file; touch $TOP/out/new; touch $TOP/data/new || touch src/new || echo refused";
        assert_eq!(user.run_in_sandbox(&flags, script), "data\nrefused\n");
        assert!(user.path("out/new").exists());
        assert_fails(&mut user.sandbox_command(&["--ro", "absent"], "echo ran"), 125, "absent");

        user.run_in_sandbox(&[], "ln -s ~/.ssh planted");
        assert_fails(&mut user.sandbox_command(&["--ro", "planted"], "cat planted/key"), 125, "symbolic link");
    }
}

#[test]
fn a_dry_run_prints_the_plan_and_makes_nothing() {
    let user = User::current();
    let plan =
        assert_success(user.sandbox_command(&["--dry-run", "--env", "TOKEN"], "touch ran").env("TOKEN", "secret"));
    assert!(plan.contains(&format!("writable  {}\n", user.path("home/repo").display())), "{plan}");
    assert!(plan.contains("TOKEN=") && !plan.contains("secret"), "{plan}");
    assert!(!user.path("home/repo/ran").exists() && !user.path("state").exists());
}

#[test]
fn the_home_is_private_and_lasts_for_the_project() {
    for user in User::all() {
        let config = user.run_in_sandbox(&[], "echo kept >~/note; touch /tmp/gone; git config --global --list");
        assert_eq!(config, "http.version=HTTP/1.1\nuser.name=A\nuser.email=a@example.test\n");
        let from_subdirectory = &mut user.sandbox_command(&[], "cat ~/note; test ! -e /tmp/gone");
        assert_eq!(assert_success(from_subdirectory.current_dir(user.path("home/repo/src"))), "kept\n");
        assert!(!user.path("home/note").exists());

        user.write("home/other/file", "");
        assert_success(user.sandbox_command(&[], "test ! -e ~/note").current_dir(user.path("home/other")));
        (0..2).for_each(|_| drop(user.run_in_sandbox(&["--ephemeral"], "test ! -e ~/note; touch ~/note")));
        user.run_in_sandbox(&["--home", "../../chosen"], "touch ~/here");
        assert!(user.path("chosen/here").exists());
    }
}

#[test]
fn a_policy_lists_the_paths_and_missing_ones_are_made_inside() {
    for user in User::all() {
        user.write("data/file", "data\n");
        user.run_on_host("chmod 755 $TOP/data; chmod 644 $TOP/data/file");
        let top = user.root.display();
        let policy = format!(
            "version: 1\nprocess: {{run_as_user: \"1500\", run_as_group: \"1501\"}}\nfilesystem_policy:\n  \
             read_only: [/usr, /proc, /dev/urandom, {top}/data, {top}/absent]\n  \
             read_write: [/tmp, /dev/null, {top}/data/cache, {top}/work/out]\n"
        );
        user.write("policy.yaml", &policy);
        let script = "echo $(id -u):$(id -g); cat $TOP/data/file; touch $TOP/data/cache/a $TOP/work/out/a
            test -d $TOP/absent; test ! -w $TOP/absent; test ! -w $TOP/data; test ! -e ~/repo; test $PWD = ~";
        assert_eq!(user.run_in_sandbox(&["--policy", "../../policy.yaml"], script), "1500:1501\ndata\n");
        assert!(["absent", "data/cache", "work"].iter().all(|path| !user.path(path).exists()));
    }
}

#[test]
fn a_private_directory_fills_at_its_limit() {
    let user = User::current();
    user.write("policy.yaml", "version: 1\nlimits:\n  sandbox.scratch_bytes: 1MiB\n");
    let script = "f = open('/tmp/f', 'wb', 0); print(f.write(bytes(1 << 20)), fails(lambda: f.write(b'x')))";
    assert_eq!(user.run_python(&["--policy", "../../policy.yaml"], script), "1048576 ENOSPC\n");
}

#[test]
fn toolchains_are_followed_to_their_roots_and_no_further() {
    for user in User::all() {
        let program = user.write("home/.tools/lib/node_modules/a/cli", "#!/bin/sh\ncat ~/.tools/lib/node_modules/b\n");
        fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
        user.write("home/.tools/lib/node_modules/b", "dependency\n");
        user.write("home/.cargo/credentials.toml", "secret");
        user.write("home/.cargo/bin/other", "");
        symlink("../../.tools/lib/node_modules/a/cli", user.path("home/.cargo/bin/tool")).unwrap();
        symlink(user.path("home/.ssh/key"), user.path("home/repo/src/python")).unwrap();
        let script = "bash -lc tool; test ! -e ~/.cargo/credentials.toml; test ! -e ~/.ssh; test ! -w ~/.cargo/bin";
        let path = format!("{0}/.cargo/bin:{0}/repo/src:/usr/bin:/bin", user.path("home").display());
        assert_eq!(assert_success(user.sandbox_command(&[], script).env("PATH", path)), "dependency\n");
    }
}

#[test]
fn the_callers_own_cargo_and_python_work() {
    let user = User::current();
    let script = "bash -lc 'cargo new -q --vcs none a && cargo install -q --offline --path a && a && python3 -V'";
    let toolchain = std::env::vars().filter(|(name, _)| {
        ["HOME", "PATH", "CARGO_HOME"].contains(&name.as_str())
            || name.starts_with("RUSTUP_")
            || name.starts_with("PYENV_")
    });
    let output = assert_success(user.sandbox_command(&[], script).envs(toolchain));
    assert!(output.starts_with("Hello, world!\nPython 3"), "{output}");
}

#[test]
fn killing_weir_leaves_no_process_mount_or_file() {
    const STATUS: &str = "git status --porcelain --ignored; find . -path ./.git -prune -o -print | sort";
    for user in User::all() {
        let before = user.run_on_host(STATUS);
        assert_eq!(user.run_in_sandbox(&[], STATUS), before);
        user.run_in_sandbox(&[], "echo change >>src/main.txt; git stash -qu");

        let (mut weir, _) = user.start("trap '' TERM HUP; setsid sleep 1000 & echo started; sleep 1000");
        assert_eq!(user.run_on_host(STATUS), before);
        assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(user.root.to_str().unwrap()));
        weir.kill().unwrap();
        weir.wait().unwrap();
        // Every process inside holds this pipe, so it ends only when the last is gone.
        assert_eq!(weir.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
        assert_eq!(user.run_on_host(STATUS), before);
    }
}

#[test]
fn a_run_has_a_process_ceiling_that_leaves_the_user_some() {
    let fork_all = "import os, signal\ncount = 1\ntry:\n while os.fork(): count += 1\n signal.pause()\nexcept OSError: print(count)";
    let user = User::all().pop().unwrap();
    // In a user namespace of its own, the limit counts no other test's processes.
    let limited = |limit: &str, command: &[&str]| {
        let mut unshare = user.command("unshare");
        unshare.args(["-Uc", "prlimit", limit]).arg(user.path("weir")).args(["run", "--"]).args(command);
        assert_success(&mut unshare)
    };
    assert_eq!(limited("--nproc=8194", &["bash", "-c", "ulimit -Hu"]), "4096\n");
    // The sandbox's init is the fiftieth.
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
    let user = User::all().pop().unwrap();
    user.write("policy.yaml", "version: 1\nlimits:\n  resources.processes: 1000\n");
    let mut weir = user.command("unshare");
    weir.args(["-Uc", "prlimit", "--nproc=60"]).arg(user.path("weir")).env("WEIR_CGROUP", "");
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
    let Output { status, stdout, stderr } = weir.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.success() && stdout == b"403\n" && !stderr.contains("panicked"), "{status}\n{stderr}");
    assert!(stderr.contains("late.example.test"), "{stderr}");
    assert!(fs::read_to_string(user.path("audit.log")).unwrap().contains("python"), "the caller was not identified");
}

#[test]
fn a_process_that_holds_keys_dumps_no_core_and_the_command_may() {
    let user = User::all().pop().unwrap();
    user.write("policy.yaml", "version: 1\n");
    user.write("config.toml", "[delegate.model]\napi = 'openai'\nbase_url = 'http://127.0.0.1:9/v1'\nname = 'none'\n");
    // Each gets a request on its input, and is aborted once it has printed a line.
    let abort = |command: &str| {
        let script = format!("ulimit -c unlimited; exec {command}");
        let mut shell = user.command("sh");
        let mut child = shell.args(["-ec", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(child.stdin.as_ref().unwrap(), r#"{{"jsonrpc":"2.0","id":1,"method":"ping"}}"#).unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        rustix::process::kill_process(Pid::from_child(&child), Signal::ABORT).unwrap();
        let status = child.wait().unwrap();
        assert_eq!(status.signal(), Some(Signal::ABORT.as_raw()), "{command}: {line}");
        (status.core_dumped(), line)
    };
    assert!(abort("cat").0, "this machine dumps no core at all");
    assert_eq!(abort("$WEIR run -- sh -c 'ulimit -c; exec sleep 1000'"), (false, "unlimited\n".into()));
    assert!(!abort("$WEIR proxy --policy $TOP/policy.yaml --listen 127.0.0.1:0 2>&1").0);
    assert!(!abort("$WEIR mcp --thread test --config $TOP/config.toml").0);
}

#[test]
fn the_exit_status_follows_shell_conventions() {
    let user = User::current();
    assert_fails(&mut user.sandbox_command(&[], "sleep 1000 & exit 7"), 7, "");
    assert_fails(&mut user.sandbox_command(&[], "kill -KILL $$"), 137, "");
    assert_fails(user.command(user.path("weir")).args(["run", "--", "no-such-program"]), 127, "no-such-program");
    assert_fails(user.command(user.path("weir")).args(["run", "--", "src/main.txt"]), 126, "Permission denied");
}

/// Takes `CALL[,CALL...] ERRNO ARGUMENTS...`, and runs weir under a seccomp filter that fails those system calls.
/// The call `nftables` stands for opening a socket to netfilter.
const RUN_UNDER_SECCOMP: &str = r#"
import ctypes, os, platform, struct, sys
numbers = {"unshare": (272, 97), "sethostname": (170, 161), "landlock": (444, 444), "pidfd_getfd": (438, 438)}
numbers["nftables"] = (41, 198)
code = []
for name in sys.argv[1].split(","):
    call = numbers[name][platform.machine() == "aarch64"]
    protocol = [(0x20, 0, 0, 32), (0x15, 0, 1, 12)] if name == "nftables" else []
    code += [(0x20, 0, 0, 0), (0x15, 0, len(protocol) + 1, call), *protocol, (6, 0, 0, 0x50000 | int(sys.argv[2]))]
code.append((6, 0, 0, 0x7fff0000))
length = len(code)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, struct.pack("HP", length, ctypes.addressof(code))) == 0
os.execv(os.environ["WEIR"], ["weir", *sys.argv[3:]])
"#;

#[test]
fn a_missing_kernel_feature_exits_125_and_prints_the_fix() {
    for user in User::all() {
        assert!(user.run_on_host(r#""$WEIR" doctor"#).starts_with("ok"));
        // As in a container; as under AppArmor, where the namespace has no capabilities; and without Landlock.
        for (call, errno, fix) in
            [("unshare", "1", "namespaces."), ("sethostname", "1", "namespaces."), ("landlock", "38", "lsm=")]
        {
            let weir = |arguments: &[&str]| {
                let mut python = user.command("python3");
                python.args(["-c", RUN_UNDER_SECCOMP, call, errno]).args(arguments);
                python
            };
            assert_fails(&mut weir(&["run", "--", "echo", "ran"]), 125, fix);
            let doctor = weir(&["doctor"]).output().unwrap();
            assert!(!doctor.status.success() && String::from_utf8_lossy(&doctor.stdout).contains(fix));
        }
        // The setting is this throw-away namespace's own.
        let none_left = r#"echo 0 >/proc/sys/user/max_user_namespaces; exec "$WEIR" run -- echo ran"#;
        assert_fails(user.command("unshare").args(["-Ur", "sh", "-ec", none_left]), 125, "user.max_user_namespaces");
    }
}

#[test]
fn a_container_with_a_read_only_proc_gets_the_cause_and_a_fix() {
    let script =
        r#"mount --bind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys; exec "$WEIR" run -- echo ran"#;
    let user = User::current();
    let in_container = || {
        let mut unshare = user.command("unshare");
        unshare.args(["-Urm", "sh", "-ec", script]);
        unshare
    };
    assert_fails(&mut in_container(), 125, "masks parts of /proc or makes them read-only");
    assert_fails(&mut in_container(), 125, "systempaths=unconfined");
    assert_fails(in_container().env("KUBERNETES_SERVICE_HOST", "192.0.2.1"), 125, "privileged: true");
}

#[test]
fn without_nftables_seccomp_captures_every_port() {
    let curl = ["run", "--", "curl", "-so/dev/null", "-w%{http_code}", "http://a.example.test:4711/"];
    for user in User::all() {
        let filtered = |arguments| {
            assert_success(user.command("python3").args(["-c", RUN_UNDER_SECCOMP, "nftables", "93"]).args(arguments))
        };
        assert_eq!(filtered(&curl[..]), "403");
        assert!(filtered(&["doctor"]).contains("limited capture: "));
        assert!(user.run_on_host(r#""$WEIR" doctor"#).contains("ok      capture: "));
    }
}

#[test]
fn without_redirection_the_usual_ports_are_captured_with_a_warning() {
    let curl = ["run", "--", "curl", "-so/dev/null", "-w%{http_code}", "https://a.example.test/"];
    let user = User::current();
    let output = user
        .command("python3")
        .args(["-c", RUN_UNDER_SECCOMP, "nftables,pidfd_getfd", "1"])
        .args(curl)
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"403");
    assert!(String::from_utf8_lossy(&output.stderr).contains("only ports 80, 443"));
}
