//! This module sets up the user account, home directory and git repository in which a test runs
//! weir.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

/// `weir run` exits with this status when weir itself fails, as opposed to the command.
pub(crate) const EXIT_WEIR_FAILED: i32 = 125;

/// The user id and group id of the unprivileged user that the tests add when they run as root.
const ORDINARY_ID: u32 = 4321;

/// The start of every Python script. Its `fails(f)` calls `f`, which must raise `OSError`, and
/// returns the errno's name.
///
/// If `f` succeeds, the script exits with the number of the calling line, not counting the six
/// lines of this prelude.
const PYTHON_PRELUDE: &str = r#"
import ctypes, errno, os, socket, sys
def fails(f):
    try: f()
    except OSError as e: return errno.errorcode.get(e.errno, repr(e))
    sys.exit(f"line {sys._getframe(1).f_lineno - 6} succeeded")
"#;

/// A user who runs weir, with a temporary directory that contains everything the user has.
///
/// In that directory, `home` is the home, `home/repo` is a git repository and the working
/// directory, `state` is weir's state directory, and `weir` is the binary.
pub(crate) struct User {
    _scratch: tempfile::TempDir,
    /// The temporary directory, which scripts know as `$TOP`.
    pub(crate) root: PathBuf,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl User {
    /// Returns the user who runs the tests and, if that is root, an unprivileged user as well.
    pub(crate) fn all() -> Vec<User> {
        let me = User::current();
        if me.uid == 0 {
            vec![me, User::new(ORDINARY_ID, ORDINARY_ID)]
        } else {
            vec![me]
        }
    }

    /// Returns an unprivileged user: the one who runs the tests, unless that is root.
    pub(crate) fn least_privileged() -> User {
        if rustix::process::geteuid().is_root() {
            User::new(ORDINARY_ID, ORDINARY_ID)
        } else {
            User::current()
        }
    }

    /// Returns the user who runs the tests.
    pub(crate) fn current() -> User {
        User::new(
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
        )
    }

    fn new(uid: u32, gid: u32) -> User {
        let scratch = tempfile::tempdir().unwrap();
        let user = User {
            root: scratch.path().canonicalize().unwrap(),
            _scratch: scratch,
            uid,
            gid,
        };
        lchown(&user.root, Some(uid), Some(gid)).unwrap();
        // `http.extraHeader` and the key below are secrets that a sandbox must not see.
        user.write(
            "home/.gitconfig",
            "[user]\nname = A\nemail = a@example.test\n[http]\nextraHeader = token\n",
        );
        user.write("home/.ssh/key", "secret");
        user.write("home/repo/src/main.txt", "text\n");
        // An unprivileged user may not have access to the build directory.
        if fs::hard_link(env!("CARGO_BIN_EXE_weir"), user.path("weir")).is_err() {
            assert_success(
                Command::new("cp")
                    .arg(env!("CARGO_BIN_EXE_weir"))
                    .arg(user.path("weir")),
            );
        }
        user.run_on_host("git init -q && mkdir -p .git/hooks && git add . && git commit -qm first");
        user
    }

    /// Returns the absolute form of a path that is relative to the temporary directory.
    pub(crate) fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    /// Writes a file and creates its parent directories, all owned by this user. Returns its
    /// absolute path.
    pub(crate) fn write(&self, relative: &str, text: &str) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        for ancestor in path
            .ancestors()
            .take_while(|ancestor| *ancestor != self.root)
        {
            lchown(ancestor, Some(self.uid), Some(self.gid)).unwrap();
        }
        path
    }

    /// Returns a command that runs `program` on the host as this user, in the repository. `$WEIR`
    /// is the binary.
    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("setpriv");
        if self.uid != rustix::process::geteuid().as_raw() {
            command.args([
                format!("--reuid={}", self.uid),
                format!("--regid={}", self.gid),
                "--clear-groups".into(),
            ]);
        }
        command
            .arg(program.as_ref())
            .current_dir(self.path("home/repo"))
            .stdin(Stdio::null())
            .env_clear();
        command.env(
            "PATH",
            format!(
                "/usr/local/bin:/usr/bin:/bin:{}",
                std::env::var("PATH").unwrap()
            ),
        );
        command
            .env("HOME", self.path("home"))
            .env("WEIR_STATE_DIR", self.path("state"));
        command
            .env("WEIR", self.path("weir"))
            .env("TOP", &self.root);
        command
    }

    /// Returns the command `weir run FLAGS -- sh -ec SCRIPT`.
    pub(crate) fn sandbox_command(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.command(self.path("weir"));
        command
            .args(["run", "--env", "TOP"])
            .args(flags)
            .args(["--", "sh", "-ec", script]);
        command
    }

    /// Runs a shell script in a sandbox, asserts that it succeeds, and returns its output.
    pub(crate) fn run_in_sandbox(&self, flags: &[&str], script: &str) -> String {
        assert_success(&mut self.sandbox_command(flags, script))
    }

    /// Runs a Python script in a sandbox, asserts that it succeeds, and returns its output.
    pub(crate) fn run_python(&self, flags: &[&str], script: &str) -> String {
        let flags = [flags, &["--env", "SCRIPT"]].concat();
        assert_success(
            self.sandbox_command(&flags, r#"exec python3 -c "$SCRIPT""#)
                .env("SCRIPT", format!("{PYTHON_PRELUDE}{script}")),
        )
    }

    /// Runs a shell script on the host, asserts that it succeeds, and returns its output.
    pub(crate) fn run_on_host(&self, script: &str) -> String {
        assert_success(self.command("sh").args(["-ec", script]))
    }

    /// Starts a shell script in a sandbox, and returns weir's process once the script has printed a
    /// line.
    pub(crate) fn start(&self, script: &str) -> Child {
        let mut weir = self
            .sandbox_command(&[], script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(weir.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert!(!line.is_empty(), "{:?}", weir.wait());
        weir
    }
}

/// Runs a command, asserts that it succeeds, and returns its standard output.
#[track_caller]
pub(crate) fn assert_success(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&stdout);
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.success(), "{command:?}\n{status}\n{stdout}{stderr}");
    stdout.into_owned()
}

/// Runs a command, and asserts that it exits with `code`, prints `expected` as an error, and has no
/// standard output.
#[track_caller]
pub(crate) fn assert_fails(command: &mut Command, code: i32, expected: &str) {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(
        status.code() == Some(code) && stderr.contains(expected) && stdout.is_empty(),
        "{status}\n{stderr}"
    );
}
