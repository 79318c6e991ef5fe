//! These tests check the sandboxed command's terminal, job control and signals, by typing at an
//! interactive shell.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Child;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::user::User;

/// This only bounds how long a failing test hangs.
const READ_TIMEOUT: Timespec = Timespec {
    tv_sec: 60,
    tv_nsec: 0,
};

const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const CTRL_Z: &str = "\x1a";

/// An interactive shell on the host, running on a pseudo-terminal whose master side the test reads
/// and writes.
struct TestTerminal {
    master: File,
    shell: Child,
    /// The output that has been read from the terminal, and that no `expect` has consumed yet.
    unread: String,
}

impl TestTerminal {
    /// Starts the shell, and waits for its prompt.
    fn new(user: &User) -> TestTerminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let open_slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        // Unlike bash, sh does not repair the modes that a job leaves behind.
        let mut shell = user.command("setsid");
        shell
            .args(["--ctty", "sh", "-i"])
            .env("PS1", "host> ")
            .env("TERM", "dumb");
        let shell = shell
            .stdin(open_slave())
            .stdout(open_slave())
            .stderr(open_slave())
            .spawn()
            .unwrap();
        let mut terminal = TestTerminal {
            master: master.into(),
            shell,
            unread: String::new(),
        };
        terminal.resize(24, 80);
        terminal.expect("host> ");
        terminal
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        termios::tcsetwinsize(
            &self.master,
            Winsize {
                ws_row,
                ws_col,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
        )
        .unwrap();
    }

    /// Returns the terminal's modes, as text that can be compared.
    fn modes(&self) -> String {
        format!("{:?}", termios::tcgetattr(&self.master).unwrap())
    }

    /// Types `keys`, waits for `expected` to appear, and returns the output before it.
    #[track_caller]
    fn send_and_expect(&mut self, keys: &str, expected: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        self.expect(expected)
    }

    /// Waits for `expected` to appear, and returns the output before it.
    #[track_caller]
    fn expect(&mut self, expected: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.split_once(expected) {
                let before = before.to_owned();
                self.unread = after.to_owned();
                return before;
            }
            let ready = rustix::event::poll(
                &mut [PollFd::new(&self.master, PollFlags::IN)],
                Some(&READ_TIMEOUT),
            );
            assert_eq!(ready, Ok(1), "no {expected:?} in {:?}", self.unread);
            let mut buffer = [0; 4096];
            let count = self.master.read(&mut buffer).unwrap();
            self.unread += &String::from_utf8_lossy(&buffer[..count]);
        }
    }
}

impl Drop for TestTerminal {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

// The terminal echoes what is typed. So a word that a test waits for is typed with an empty pair of
// quotes in it, as in rea''dy, and only the command's output has the plain word.
//
// A shell reports death by a signal as 128 plus its number, which is 130 for SIGINT and 143 for
// SIGTERM.

#[test]
fn a_shell_inside_has_a_size_and_job_control() {
    for user in User::all() {
        let mut terminal = TestTerminal::new(&user);
        let modes = terminal.modes();
        terminal.send_and_expect(
            "$WEIR run --env PS1=in''side: -- bash --norc -i\n",
            "inside:",
        );
        terminal.send_and_expect("stty size\n", "24 80");
        terminal.send_and_expect(
            "sh -c 'trap \"stty size; exit\" WINCH; echo wai''ting; while sleep .05; do :; \
             done'\n",
            "waiting",
        );
        terminal.resize(40, 120);
        terminal.expect("40 120");
        terminal.expect("inside:");

        terminal.send_and_expect("sh -c 'echo rea''dy; exec sed s/ping/pong/'\n", "ready");
        terminal.send_and_expect(CTRL_Z, "Stopped");
        terminal.send_and_expect("fg\n", "s/ping/pong/");
        terminal.send_and_expect("ping\n", "pong\r\n");
        terminal.send_and_expect(CTRL_C, "inside:");
        terminal.send_and_expect("echo status $?\n", "status 130");
        terminal.send_and_expect("exit 3\n", "host> ");
        assert_eq!(terminal.modes(), modes);
        terminal.send_and_expect("echo status $?\n", "status 3");
    }
}

#[test]
fn ctrl_z_stops_weir_with_its_command_and_fg_resumes_both() {
    for user in User::all() {
        let mut terminal = TestTerminal::new(&user);
        let modes = terminal.modes();
        terminal.send_and_expect(
            "$WEIR run -- sh -c 'echo rea''dy; read line; stty size; exec cat'\n",
            "ready",
        );
        // weir puts the host's terminal in raw mode while the command has the keyboard.
        assert_ne!(terminal.modes(), modes);
        terminal.send_and_expect(CTRL_Z, "host> ");
        assert_eq!(terminal.modes(), modes);
        terminal.resize(30, 100);
        terminal.send_and_expect("fg\nline\n", "30 100");
        terminal.send_and_expect(CTRL_C, "host> ");
        assert_eq!(terminal.modes(), modes);
        terminal.send_and_expect("echo status $?\n", "status 130");
    }
}

#[test]
fn a_background_job_takes_the_keyboard_after_fg() {
    let user = User::current();
    let mut terminal = TestTerminal::new(&user);
    let modes = terminal.modes();
    terminal.send_and_expect(
        "$WEIR run -- sh -c 'echo rea''dy; read line; echo \"<$line>\"' &\n",
        "ready",
    );
    assert_eq!(terminal.modes(), modes);
    terminal.send_and_expect("fg\ntyped\n", "<typed>");
}

#[test]
fn the_host_terminal_is_never_passed_into_the_sandbox() {
    for user in User::all() {
        let mut terminal = TestTerminal::new(&user);
        // This counts the distinct devices behind the sandbox's own /dev/pts and the descriptor
        // `$1`. One means that the descriptor is a terminal of the sandbox.
        let probe = "stat -L -c %d /dev/pts/ptmx /proc/$$/fd/$1 | uniq | wc -l | \
             sed s/^/devices=/ >/dev/tty";
        fs::write(user.path("home/repo/probe"), probe).unwrap();
        // Each case starts with the probe's argument, which is the one descriptor left on a
        // terminal.
        for redirections in [
            "0 >/dev/null 2>&1",
            "1 </dev/null 2>/dev/null",
            "2 </dev/null >/dev/null",
        ] {
            terminal.send_and_expect(
                &format!("$WEIR run -- sh probe {redirections}\n"),
                "devices=1\r\n",
            );
            terminal.expect("host> ");
        }
        // With no stream on a terminal, `/dev/tty` must not lead to the host's either.
        let shown = terminal.send_and_expect(
            "$WEIR run -- sh -c 'echo le''ak >/dev/tty' </dev/null >/dev/null 2>&1\n",
            "host> ",
        );
        assert!(!shown.contains("leak"), "{shown}");
    }
}

#[test]
fn in_a_pipeline_the_terminal_keeps_its_modes_and_keys() {
    for user in User::all() {
        let mut terminal = TestTerminal::new(&user);
        let modes = terminal.modes();
        terminal.send_and_expect("$WEIR run -- sh -c 'echo rea''dy; wc -l' | cat\n", "ready");
        assert_eq!(terminal.modes(), modes);
        terminal.send_and_expect(&format!("a\nb\n{CTRL_D}"), "2\r\nhost> ");
        terminal.send_and_expect(
            "$WEIR run -- sh -c 'echo rea''dy; exec sleep 1000' </dev/null\n",
            "ready",
        );
        terminal.send_and_expect(CTRL_Z, "host> ");
        terminal.send_and_expect("kill %1; fg; echo status $?\n", "status 143");
    }
}

#[test]
fn the_terminal_is_not_asked_for_its_clipboard_and_still_copies() {
    let user = User::current();
    let mut terminal = TestTerminal::new(&user);
    // These are two OSC 52 sequences. The first asks for the clipboard's content, and the second
    // copies `hi` to it.
    fs::write(
        user.path("home/repo/output"),
        "<\x1b]52;c;?\x07|\x1b]52;c;aGk=\x07>\n",
    )
    .unwrap();
    for command in [
        "$WEIR run -- cat output",
        "$WEIR run -- sh -c 'cat output >&2' </dev/null | cat",
        "id=$($WEIR sandbox create); $WEIR sandbox exec $id -- cat <output; \
         $WEIR sandbox rm $id",
    ] {
        let shown = terminal.send_and_expect(&format!("{command}\n"), "host> ");
        assert!(shown.contains("<|\x1b]52;c;aGk=\x07>"), "{shown:?}");
    }
}

#[test]
fn signals_reach_the_command() {
    for user in User::all() {
        for (signal, name) in [
            (Signal::TERM, "TERM"),
            (Signal::INT, "INT"),
            (Signal::USR1, "USR1"),
        ] {
            let handle = format!("signal.signal(signal.SIG{name}, lambda *_: os._exit(42))");
            let script = format!(
                "import os, signal, time\n{handle}\nprint(flush=True)\n\
                 while 1: time.sleep(.05)"
            );
            let mut weir = user.start(&format!("exec python3 -c '{script}'"));
            rustix::process::kill_process(Pid::from_child(&weir), signal).unwrap();
            assert_eq!(weir.wait().unwrap().code(), Some(42));
        }
    }
}
