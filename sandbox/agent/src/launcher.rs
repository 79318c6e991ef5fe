//! This module starts and signals the programs that the agent runs, and converts their results for
//! its replies. The agent is the process inside a long-lived sandbox that serves calls from the
//! host.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal};
use tokio::process::{Child, Command};

/// A shell reports a program that signal `n` killed as this number plus `n`.
const SIGNAL_STATUS_BASE: i32 = 128;
const UNKNOWN_STATUS: u32 = 255;

/// The environment in which every program of the sandbox starts.
pub(crate) struct Launcher {
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) home: PathBuf,
    /// The limit on each program's private memory. It does not apply to the agent itself, which may
    /// have to transfer a larger file.
    pub(crate) memory_limit: Option<u64>,
}

impl Launcher {
    /// Returns a command for `program`. The program leads its own session, so that a signal can
    /// reach everything that it starts and nothing else.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // Without this, Debian's pip refuses to install even into the home, which is the only
        // writable place here.
        command.env_clear().env("PIP_BREAK_SYSTEM_PACKAGES", "1");
        // Over HTTP/2, some versions of git hang now and then at the end of a large push.
        command
            .env("GIT_CONFIG_COUNT", "1")
            .env("GIT_CONFIG_KEY_0", "http.version");
        command.env("GIT_CONFIG_VALUE_0", "HTTP/1.1");
        command
            .envs(self.env.iter().cloned())
            .current_dir(&self.home)
            .kill_on_drop(true);

        weir_sys::command::start_new_session(command.as_std_mut());
        if let Some(bytes) = self.memory_limit {
            weir_sys::command::limit_memory(command.as_std_mut(), bytes);
        }
        command
    }
}

/// The process group of a child that [`Launcher::command`] started.
#[derive(Clone, Copy)]
pub(crate) struct ProcessGroup(Option<Pid>);

impl ProcessGroup {
    /// Returns the group that `child` leads.
    pub(crate) fn of_child(child: &Child) -> Self {
        Self(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)))
    }

    /// Sends `signal` to every process in the group.
    pub(crate) fn signal(self, signal: Signal) {
        if let Some(leader) = self.0 {
            // The whole group may have exited already.
            let _ = rustix::process::kill_process_group(leader, signal);
        }
    }
}

/// Converts an exit status to the number that a shell would report.
pub(crate) fn shell_status(status: ExitStatus) -> u32 {
    let code = status
        .code()
        .or(status.signal().map(|signal| SIGNAL_STATUS_BASE + signal));
    code.map_or(UNKNOWN_STATUS, i32::unsigned_abs)
}

/// Returns the `errno` that stands for `error` in a reply.
pub(crate) fn errno_of(error: &io::Error) -> i32 {
    match error.raw_os_error() {
        Some(errno) => errno,
        None if error.kind() == io::ErrorKind::OutOfMemory => libc::ENOMEM,
        None => libc::EINVAL,
    }
}
