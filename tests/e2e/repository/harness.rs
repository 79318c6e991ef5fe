//! This module has the helpers with which the repository tests plant hooks in a sandbox and detect
//! them on the host.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::time::Duration;

use crate::user::User;

/// The start of every sandboxed script. It defines `$mark`, the planted command, which creates
/// `$TOP/marker` when it runs on the host, and `hook PATH`, which writes an executable hook that
/// runs `$mark`.
pub(super) const PLANT_PRELUDE: &str = r#"
mark="touch $TOP/marker"
hook() {
    mkdir -p "${1%/*}"
    printf '#!/bin/sh\n%s\n' "$mark" >/tmp/hook
    chmod +x /tmp/hook
    cp /tmp/hook "$1"
}"#;

/// Removes the secret from a user's git settings, so that weir prints no notice about it at the
/// first run.
pub(super) fn without_git_secret(user: User) -> User {
    user.run_on_host("git config --global --unset http.extraHeader");
    user
}

/// Returns [`User::current`], without the secret in the git settings.
pub(super) fn current_user() -> User {
    without_git_secret(User::current())
}

/// Returns [`User::all`], without the secret in the git settings.
pub(super) fn all_users() -> impl Iterator<Item = User> {
    User::all().into_iter().map(without_git_secret)
}

/// Runs `script` in a sandbox that starts in `directory`, asserts that it succeeds, and returns its
/// standard error.
pub(super) fn run_script(user: &User, directory: &str, script: &str) -> String {
    stderr_of(
        user.sandbox_command(&[], &format!("{PLANT_PRELUDE}\n{script}"))
            .current_dir(user.path(directory)),
        0,
    )
}

/// Runs a command, asserts that it exits with `code`, and returns its standard error.
#[track_caller]
pub(super) fn stderr_of(command: &mut Command, code: i32) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let printed = String::from_utf8_lossy(&stderr).into_owned();
    assert_eq!(status.code(), Some(code), "{command:?}\n{printed}");
    printed
}

/// Polls until `condition` is true, and panics with `description` after about a minute.
#[track_caller]
pub(super) fn eventually(description: &str, mut condition: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("timed out waiting for: {description}");
}

/// A sandbox that runs one command after another, as the test sends them.
pub(super) struct SandboxShell {
    pub(super) weir: Child,
    output: BufReader<ChildStdout>,
}

impl SandboxShell {
    /// Starts the sandbox, and waits until its shell is ready.
    pub(super) fn start(user: &User, flags: &[&str]) -> SandboxShell {
        let script =
            format!("{PLANT_PRELUDE}\nwhile read -r line; do eval \"$line\" >&2; echo done; done");
        let mut command = user.sandbox_command(flags, &script);
        let mut weir = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut shell = SandboxShell {
            output: BufReader::new(weir.stdout.take().unwrap()),
            weir,
        };
        shell.run("true");
        shell
    }

    /// Runs one line of shell in the sandbox, and asserts that it succeeds.
    #[track_caller]
    pub(super) fn run(&mut self, line: &str) {
        let _ = writeln!(self.weir.stdin.as_mut().unwrap(), "{line}");
        let mut answer = String::new();
        self.output.read_line(&mut answer).unwrap();
        assert_eq!(
            answer,
            "done\n",
            "{line}\n{}",
            std::io::read_to_string(self.weir.stderr.take().unwrap()).unwrap()
        );
    }

    /// Closes the shell's input, asserts that weir exits with `code`, and returns its standard
    /// error.
    #[track_caller]
    pub(super) fn end(self, code: i32) -> String {
        let Output { status, stderr, .. } = self.weir.wait_with_output().unwrap();
        let printed = String::from_utf8_lossy(&stderr).into_owned();
        assert_eq!(status.code(), Some(code), "{printed}");
        printed
    }

    /// Kills weir with SIGKILL, so that it cannot clean up.
    pub(super) fn kill(mut self) {
        self.weir.kill().unwrap();
        self.weir.wait().unwrap();
    }
}

/// Uses git on the host in `directory`, and returns whether that ran the planted command.
pub(super) fn host_git_runs_planted_code(user: &User, directory: &str) -> bool {
    user.run_on_host(&format!(
        "cd $TOP/{directory}; git status || true; git commit -qm host --allow-empty || true"
    ));
    user.path("marker").exists()
}
