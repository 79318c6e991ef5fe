//! This module runs a sandbox's command. It forwards signals, implements job control, and returns
//! the exit status.
//!
//! It runs in weir's main process, the supervisor. The command's parent is init, the sandbox's
//! first process, so signals and statuses travel as messages to and from init.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{OFlags, ResolveFlags};
use weir_git_guard::SandboxHandles;
use weir_limits::sandbox::FOREGROUND_CHECK;
use weir_sys::path::open_in_root;
use weir_sys::{async_fd, message};

use super::console;
use super::exit_status::{report_start_failure, signal_status};
use super::init_process::InitProcess;
use super::port_forward::PortForward;
use super::read_only_files::ReadOnlyFiles;
use super::signals::SignalStream;
use super::stdio::{CommandStreams, OutputRelay};
use super::terminal::TerminalRelay;
use crate::error::{Error, StepContext};
use crate::protocol::{FromInit, ToInit};
use crate::resources::ResourceLimits;
use crate::setup_step::SetupStep;

const HANDLED_SIGNALS: [i32; 9] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGHUP,
    libc::SIGTSTP,
    libc::SIGCONT,
    libc::SIGWINCH,
];

/// A confined sandbox whose command has not started. Dropping it kills every process in it.
pub struct NativeSandbox {
    pub(super) parts: SandboxParts,
    /// The sandbox's root directory.
    pub(super) root: Arc<OwnedFd>,
    /// The master side of the sandbox's pseudo-terminal, if it has one.
    pub(super) master: Option<OwnedFd>,
    /// The socket for [`PortForward`], until that is taken.
    pub(super) port_forward: Option<OwnedFd>,
}

/// The parts of a sandbox that exist before init has finished building it.
pub(super) struct SandboxParts {
    pub(super) init: InitProcess,
    pub(super) streams: CommandStreams,
    /// The command's first word, for error messages.
    pub(super) program: OsString,
    pub(super) warnings: Vec<String>,
    pub(super) enforcement: Enforcement,
    /// The paths inside the sandbox at which a mount makes a trusted file read-only.
    pub(super) read_only_files: Vec<PathBuf>,
}

/// How a sandbox's resource limits are enforced.
#[derive(Clone, Copy)]
pub(crate) struct Enforcement {
    pub(crate) has_cgroup: bool,
    /// The limits that apply to each process, because no cgroup enforces them.
    pub(crate) per_process: ResourceLimits,
    /// Whether the sandbox's processes have root's uid on the host.
    pub(crate) has_root_uid: bool,
}

impl NativeSandbox {
    /// Returns a function that resolves every symbolic link in a path as the sandbox would. It
    /// gives `None` for a path that does not exist there.
    pub fn resolver(&self) -> impl Fn(&Path) -> Option<PathBuf> + use<> {
        let root = Arc::clone(&self.root);
        move |path| {
            let file = open_in_root(
                &root,
                path,
                OFlags::PATH | OFlags::CLOEXEC,
                ResolveFlags::NO_MAGICLINKS,
            )
            .ok()?;
            // The kernel names a file of another mount namespace relative to that namespace's root.
            std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
        }
    }

    /// Takes the means to reach the command's servers. This must be called within a runtime.
    ///
    /// Returns `None` after the first call, or if
    /// [`PlanOptions::publishes_ports`](crate::PlanOptions::publishes_ports) was not set.
    pub fn take_port_forward(&mut self) -> Option<io::Result<PortForward>> {
        self.port_forward.take().map(PortForward::new)
    }

    /// Returns the means to make the trusted files read-only again after the host has replaced
    /// them.
    pub fn read_only_files(&self) -> Result<ReadOnlyFiles, Error> {
        let init = self
            .parts
            .init
            .process
            .pidfd()
            .try_clone_to_owned()
            .during(SetupStep::Init)?;
        Ok(ReadOnlyFiles {
            init,
            targets: self.parts.read_only_files.clone(),
        })
    }

    /// Returns the descriptors with which the git guard, which protects git's hooks and settings,
    /// keeps its mounts in place.
    pub fn handles(&self) -> SandboxHandles<'_> {
        SandboxHandles {
            init: self.parts.init.process.pidfd(),
            root: self.root.as_fd(),
        }
    }

    /// Returns a message for each way in which this sandbox is confined less than usual.
    pub fn warnings(&self) -> &[String] {
        &self.parts.warnings
    }

    /// Returns how the sandbox's resource limits are enforced.
    pub(crate) fn enforcement(&self) -> Enforcement {
        self.parts.enforcement
    }

    /// Runs the command, and returns its status as a shell would: 128 + n after signal n, 127 if it
    /// was not found, and 126 if it could not be executed.
    ///
    /// When this returns, the terminal is restored and every process is gone. Output that could not
    /// be written is an error, whatever the command's status.
    ///
    /// SIGHUP is forwarded only when the terminal has hung up. Otherwise it is left to the
    /// supervisor, which reloads on it.
    pub async fn run(self) -> Result<u8, Error> {
        let SandboxParts {
            mut init,
            mut streams,
            program,
            ..
        } = self.parts;
        let mut signals = SignalStream::new(&HANDLED_SIGNALS).during(SetupStep::Relay)?;
        let mut terminal = None;
        if let Some(master) = self.master {
            let (opened, output) =
                TerminalRelay::new(master, streams.terminals).during(SetupStep::Terminal)?;
            streams.relays.push(output);
            terminal
                .insert(opened)
                .attach()
                .during(SetupStep::Terminal)?;
        }

        let outcome = supervise(&mut init, &mut terminal, &mut signals).await?;

        init.process.kill_and_wait();
        console::revoke();
        let drained = drain(streams.relays, &mut signals).await;
        drop(terminal);
        if let Some(signal) = drained? {
            return Ok(signal_status(signal));
        }
        Ok(outcome.unwrap_or_else(|error| {
            report_start_failure(
                Path::new(&program),
                &error,
                "; if the host has it, share it with --ro",
            )
        }))
    }
}

/// Starts the command, and forwards signals to it until it ends. The inner result is its status, or
/// the reason why it could not start.
async fn supervise(
    init: &mut InitProcess,
    terminal: &mut Option<TerminalRelay>,
    signals: &mut SignalStream,
) -> Result<io::Result<u8>, Error> {
    let channel = init
        .channel
        .try_clone()
        .and_then(|fd| async_fd::register_readable(fd.into()))
        .during(SetupStep::Relay)?;
    init.send(&ToInit::Start, &[])?;

    let mut stop_requested = false;
    loop {
        let in_background = terminal
            .as_ref()
            .is_some_and(TerminalRelay::awaits_foreground);
        let mut forward = None;
        tokio::select! {
            ready = channel.readable() => {
                let mut ready = ready.during(SetupStep::Channel)?;
                if !has_input(channel.get_ref()) {
                    ready.clear_ready();
                    continue;
                }
                let (message, _fds) = init.receive()?;
                match message {
                    FromInit::Exited(code) => return Ok(Ok(code)),
                    FromInit::NotStarted(errno) => return Ok(Err(io::Error::from_raw_os_error(errno))),
                    // weir stops together with the command only if the user may have asked for
                    // that.
                    FromInit::Stopped if stop_requested || terminal.as_ref().is_some_and(TerminalRelay::is_raw) => {
                        if let Some(terminal) = terminal {
                            terminal.detach();
                        }
                        // If weir got no SIGTSTP, Ctrl-Z went to the sandbox's terminal, and the
                        // rest of weir's job has not stopped yet.
                        let whole_job = !stop_requested;
                        weir_sys::signal::suspend(whole_job);
                        stop_requested = false;
                        forward = Some(libc::SIGCONT);
                    }
                    FromInit::Stopped => {}
                    _ => return Err(message::protocol_error()).during(SetupStep::Channel),
                }
            }
            number = signals.next() => match number {
                libc::SIGWINCH => terminal.iter().for_each(TerminalRelay::resize),
                libc::SIGCONT => {}
                libc::SIGHUP if !terminal.as_ref().is_some_and(TerminalRelay::has_hung_up) => {}
                _ => {
                    stop_requested |= number == libc::SIGTSTP;
                    forward = Some(number);
                }
            },
            // A shell sends no signal when it brings a running job to the foreground.
            () = tokio::time::sleep(init.limits.time(FOREGROUND_CHECK)), if in_background => {}
        }

        if let Some(terminal) = terminal {
            terminal.attach().during(SetupStep::Terminal)?;
        }
        if let Some(number) = forward {
            // If init has just exited, its last message is still there to read.
            let _ = message::send(&init.channel, &ToInit::Signal(number), &[]);
        }
    }
}

/// Waits for the last of the command's output to be written. Returns the signal with which the user
/// gave up waiting, if any.
async fn drain(relays: Vec<OutputRelay>, signals: &mut SignalStream) -> Result<Option<i32>, Error> {
    let mut written = Ok(None);
    for mut relay in relays {
        // The remaining output is no more than a pipe holds, but whoever reads it may be slow.
        loop {
            tokio::select! {
                biased;
                ended = &mut relay => {
                    if let Ok(Err(error)) = ended {
                        written = Err(error);
                    }
                    break;
                }
                number = signals.next() => if matches!(number, libc::SIGINT | libc::SIGTERM) {
                    return written.map(|_| Some(number));
                },
            }
        }
    }
    written
}

/// Returns whether a read would not block. The channel is a blocking socket, and Tokio's readiness
/// may be stale.
fn has_input(channel: &impl AsFd) -> bool {
    let poll = || {
        rustix::event::poll(
            &mut [PollFd::new(channel, PollFlags::IN)],
            Some(&Timespec::default()),
        )
    };
    rustix::io::retry_on_intr(poll) != Ok(0)
}
