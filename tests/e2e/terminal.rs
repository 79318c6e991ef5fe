//! The command's terminal, streams and signals, driven as a person at a shell would.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::confinement::{User, assert_fails, assert_success};

/// Only bounds how long a failing test hangs.
const READ_TIMEOUT: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

/// An interactive shell on the host, on a terminal that the test holds.
struct AlternateScreen {
    master: File,
    shell: Child,
    unread: String,
}

impl AlternateScreen {
    fn new(user: &User) -> AlternateScreen {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let open_slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        // Unlike bash, sh does not repair the modes that a job leaves behind.
        let mut shell = user.command("setsid");
        shell.args(["--ctty", "sh", "-i"]).env("PS1", "host> ").env("TERM", "dumb");
        let shell = shell.stdin(open_slave()).stdout(open_slave()).stderr(open_slave()).spawn().unwrap();
        let mut terminal = AlternateScreen { master: master.into(), shell, unread: String::new() };
        terminal.resize(24, 80);
        terminal.expect("host> ");
        terminal
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        termios::tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    fn modes(&self) -> String {
        format!("{:?}", termios::tcgetattr(&self.master).unwrap())
    }

    /// Types `keys`, and returns what appears before `awaited`.
    #[track_caller]
    fn send_and_expect(&mut self, keys: &str, expected: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        self.expect(expected)
    }

    #[track_caller]
    fn expect(&mut self, expected: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.split_once(expected) {
                let before = before.to_owned();
                self.unread = after.to_owned();
                return before;
            }
            let ready = rustix::event::poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&READ_TIMEOUT));
            assert_eq!(ready, Ok(1), "no {expected:?} in {:?}", self.unread);
            let mut buffer = [0; 4096];
            let count = self.master.read(&mut buffer).unwrap();
            self.unread += &String::from_utf8_lossy(&buffer[..count]);
        }
    }
}

impl Drop for AlternateScreen {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

// The terminal echoes what is typed, so each awaited word is typed with a pair of quotes in it.

#[test]
fn a_shell_inside_has_a_size_and_job_control() {
    for user in User::all() {
        let mut terminal = AlternateScreen::new(&user);
        let modes = terminal.modes();
        terminal.send_and_expect("$WEIR run --env PS1=in''side: -- bash --norc -i\n", "inside:");
        terminal.send_and_expect("stty size\n", "24 80");
        terminal.send_and_expect(
            "sh -c 'trap \"stty size; exit\" WINCH; echo wai''ting; while sleep .05; do :; done'\n",
            "waiting",
        );
        terminal.resize(40, 120);
        terminal.expect("40 120");
        terminal.expect("inside:");

        terminal.send_and_expect("sh -c 'echo rea''dy; exec sed s/ping/pong/'\n", "ready");
        terminal.send_and_expect("\x1a", "Stopped");
        terminal.send_and_expect("fg\n", "s/ping/pong/");
        terminal.send_and_expect("ping\n", "pong\r\n");
        terminal.send_and_expect("\x03", "inside:");
        terminal.send_and_expect("echo status $?\n", "status 130");
        terminal.send_and_expect("exit 3\n", "host> ");
        assert_eq!(terminal.modes(), modes);
        terminal.send_and_expect("echo status $?\n", "status 3");
    }
}

#[test]
fn ctrl_z_stops_weir_with_its_command_and_fg_resumes_both() {
    for user in User::all() {
        let mut terminal = AlternateScreen::new(&user);
        let modes = terminal.modes();
        terminal.send_and_expect("$WEIR run -- sh -c 'echo rea''dy; read line; stty size; exec cat'\n", "ready");
        assert_ne!(terminal.modes(), modes);
        terminal.send_and_expect("\x1a", "host> ");
        assert_eq!(terminal.modes(), modes);
        terminal.resize(30, 100);
        terminal.send_and_expect("fg\nline\n", "30 100");
        terminal.send_and_expect("\x03", "host> ");
        assert_eq!(terminal.modes(), modes);
        terminal.send_and_expect("echo status $?\n", "status 130");
    }
}

#[test]
fn a_background_job_takes_the_keyboard_after_fg() {
    let user = User::current();
    let mut terminal = AlternateScreen::new(&user);
    let modes = terminal.modes();
    terminal.send_and_expect("$WEIR run -- sh -c 'echo rea''dy; read line; echo \"<$line>\"' &\n", "ready");
    assert_eq!(terminal.modes(), modes);
    terminal.send_and_expect("fg\ntyped\n", "<typed>");
}

#[test]
fn the_host_terminal_is_never_passed_into_the_sandbox() {
    for user in User::all() {
        let mut terminal = AlternateScreen::new(&user);
        let probe = "stat -L -c %d /dev/pts/ptmx /proc/$$/fd/$1 | uniq | wc -l | sed s/^/devices=/ >/dev/tty";
        fs::write(user.path("home/repo/probe"), probe).unwrap();
        for redirections in ["0 >/dev/null 2>&1", "1 </dev/null 2>/dev/null", "2 </dev/null >/dev/null"] {
            terminal.send_and_expect(&format!("$WEIR run -- sh probe {redirections}\n"), "devices=1\r\n");
            terminal.expect("host> ");
        }
        let shown = terminal
            .send_and_expect("$WEIR run -- sh -c 'echo le''ak >/dev/tty' </dev/null >/dev/null 2>&1\n", "host> ");
        assert!(!shown.contains("leak"), "{shown}");
    }
}

#[test]
fn in_a_pipeline_the_terminal_keeps_its_modes_and_keys() {
    for user in User::all() {
        let mut terminal = AlternateScreen::new(&user);
        let modes = terminal.modes();
        terminal.send_and_expect("$WEIR run -- sh -c 'echo rea''dy; wc -l' | cat\n", "ready");
        assert_eq!(terminal.modes(), modes);
        terminal.send_and_expect("a\nb\n\x04", "2\r\nhost> ");
        terminal.send_and_expect("$WEIR run -- sh -c 'echo rea''dy; exec sleep 1000' </dev/null\n", "ready");
        terminal.send_and_expect("\x1a", "host> ");
        terminal.send_and_expect("kill %1; fg; echo status $?\n", "status 143");
    }
}

#[test]
fn piped_bytes_pass_unchanged() {
    let bytes: Vec<u8> = (0..=u8::MAX).cycle().take(1 << 20).collect();
    for user in User::all() {
        let mut weir =
            user.sandbox_command(&[], "exec cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut stdin, sent) = (weir.stdin.take().unwrap(), bytes.clone());
        let writer = std::thread::spawn(move || stdin.write_all(&sent).unwrap());
        assert!(weir.wait_with_output().unwrap().stdout == bytes);
        writer.join().unwrap();
    }
}

#[test]
fn a_log_file_keeps_its_order_and_earlier_contents() {
    for user in User::all() {
        let script = r#"echo old >$TOP/log; umask 022; echo 3 >$TOP/input; git config --global --remove-section http
            $WEIR run -- sh -ec 'echo 1 >/dev/stdout; echo 2 >/dev/stderr; cat /dev/stdin' <$TOP/input >>$TOP/log 2>&1
            cat $TOP/log"#;
        assert_eq!(assert_success(user.command("sh").args(["-ec", script])), "old\n1\n2\n3\n");
    }
}

#[test]
fn output_truncated_by_a_full_disk_exits_125() {
    let user = User::current();
    fs::create_dir(user.path("small")).unwrap();
    // The first command has ended before the write fails, and the second is still writing.
    for command in ["head -c 5000 /dev/zero", "yes"] {
        let script = format!("mount -t tmpfs -o size=4k none $TOP/small; exec $WEIR run -- {command} >$TOP/small/file");
        let cause = "cannot write the command's standard output, so it is incomplete: No space left on device";
        assert_fails(user.command("unshare").args(["-Urm", "sh", "-ec", &script]), 125, cause);
    }
}

#[test]
fn an_audit_log_truncated_by_a_full_disk_exits_125() {
    let user = User::current();
    let script =
        "mkdir $TOP/small; mount -t tmpfs -o size=4k none $TOP/small; head -c 4096 /dev/zero >$TOP/small/ballast
        exec $WEIR run --audit-log $TOP/small/log -- curl -so /dev/null http://denied.example.test/";
    assert_fails(user.command("unshare").args(["-Urm", "sh", "-ec", script]), 125, "a write to the audit log failed");
}

#[test]
fn a_file_size_limit_fails_weirs_write_and_still_signals_the_command() {
    let user = User::current();
    let limited = |command: &str| {
        let mut prlimit = user.command("prlimit");
        prlimit.args(["--fsize=5000000", "--core=0", "sh", "-c", &format!("exec $WEIR run -- {command}")]);
        prlimit
    };
    assert_fails(&mut limited("yes >$TOP/file"), 125, "File too large");
    assert_fails(&mut limited("sh -c 'exec yes >file'"), 128 + Signal::XFSZ.as_raw(), "");
    assert_fails(
        user.command("prlimit").args(["--fsize=1000", "sh", "-c", "exec $WEIR run -- true"]),
        125,
        "ulimit -f",
    );
}

#[test]
fn every_command_fails_when_its_output_cannot_be_written_but_not_when_its_reader_has_gone() {
    let user = User::current();
    user.run_on_host(
        "echo 'version: 1' >policy.yaml
        $WEIR run --audit-log $TOP/audit.log -- curl -so /dev/null http://denied.example.test/",
    );
    for (arguments, status) in [
        ("--help", 1),
        ("--version", 1),
        ("limits", 1),
        ("schema policy", 1),
        ("completions bash", 1),
        ("doctor", 1),
        ("sandbox ls --json", 1),
        ("logs $TOP/audit.log", 1),
        ("policy check policy.yaml", 1),
        ("policy explain --policy policy.yaml GET https://example.test/", 2),
        ("run --dry-run -- true", 125),
    ] {
        let full = &format!("exec $WEIR {arguments} >/dev/full");
        assert_fails(
            user.command("sh").args(["-c", full]),
            status,
            "weir: cannot write to standard output: No space left",
        );
    }
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_success(user.command(user.path("weir")).arg("limits").stdout(writer));
}

#[test]
fn the_terminal_is_not_asked_for_its_clipboard_and_still_copies() {
    let user = User::current();
    let mut terminal = AlternateScreen::new(&user);
    fs::write(user.path("home/repo/output"), "<\x1b]52;c;?\x07|\x1b]52;c;aGk=\x07>\n").unwrap();
    for command in [
        "$WEIR run -- cat output",
        "$WEIR run -- sh -c 'cat output >&2' </dev/null | cat",
        "id=$($WEIR sandbox create); $WEIR sandbox exec $id -- cat <output; $WEIR sandbox rm $id",
    ] {
        let shown = terminal.send_and_expect(&format!("{command}\n"), "host> ");
        assert!(shown.contains("<|\x1b]52;c;aGk=\x07>"), "{shown:?}");
    }
}

#[test]
fn signals_reach_the_command() {
    for user in User::all() {
        for (signal, name) in [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::USR1, "USR1")] {
            let handle = format!("signal.signal(signal.SIG{name}, lambda *_: os._exit(42))");
            let script = format!("import os, signal, time\n{handle}\nprint(flush=True)\nwhile 1: time.sleep(.05)");
            let (mut weir, _) = user.start(&format!("exec python3 -c '{script}'"));
            rustix::process::kill_process(Pid::from_child(&weir), signal).unwrap();
            assert_eq!(weir.wait().unwrap().code(), Some(42));
        }
    }
}
