//! Running the command: signals and job control in, its exit status out.

use std::future::poll_fn;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use tokio::signal::unix::{Signal, SignalKind, signal};
use weir_limits::sandbox::FOREGROUND_CHECK;

use super::frozen::ReadOnlyFiles;
use super::inward::PortForward;
use super::start::StartingSandbox;
use super::streams::OutputRelay;
use super::terminal::TerminalRelay;
use crate::channel::{self, FromInit, ToInit};
use crate::error::{Error, SetupStep, StepContext};
use crate::resources::ResourceLimits;
use crate::sys;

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
    pub(super) parts: StartingSandbox,
    pub(super) root: Arc<OwnedFd>,
    master: Option<OwnedFd>,
}

impl NativeSandbox {
    pub(super) fn new(parts: StartingSandbox, root: OwnedFd, master: Option<OwnedFd>) -> NativeSandbox {
        NativeSandbox { parts, root: root.into(), master }
    }

    /// Follows every link in a path as the sandbox would, and gives `None` if it does not exist there.
    pub fn resolver(&self) -> impl Fn(&Path) -> Option<PathBuf> + use<> {
        let root = Arc::clone(&self.root);
        move |path| Self::resolve(&root, path)
    }

    fn resolve(root: &OwnedFd, path: &Path) -> Option<PathBuf> {
        let (flags, within) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
        // The kernel gives up on `..` when anything on the machine is renamed or mounted meanwhile.
        let mut tries = (0..8).map(|_| rustix::fs::openat2(root, path, flags, Mode::empty(), within));
        let file = tries.find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)))?.ok()?;
        // A file of another mount namespace is named from that namespace's root.
        std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
    }

    /// The way to the command's servers, once, if [`Spec::publishes`](crate::Spec::publishes). Needs a runtime.
    pub fn take_port_forward(&mut self) -> Option<io::Result<PortForward>> {
        self.parts.port_forward.take().map(PortForward::new)
    }

    /// What keeps the trusted files read-only after they have been replaced.
    pub fn read_only_files(&self) -> Result<ReadOnlyFiles, Error> {
        Ok(ReadOnlyFiles::new(
            self.parts.init.process.pidfd.try_clone().during(SetupStep::Init)?,
            &self.parts.read_only_files,
        ))
    }

    /// The ways in which this sandbox is confined less than usual.
    pub fn warnings(&self) -> &[String] {
        &self.parts.warnings
    }

    /// Whether it has a control group, and the ceilings that are left to each process.
    pub(crate) fn containment(&self) -> (bool, ResourceLimits) {
        (self.parts.init.cgroup.is_some(), self.parts.per_process)
    }

    /// Whether its programs have root's uid on the host.
    pub(crate) fn keeps_root(&self) -> bool {
        self.parts.keeps_root
    }

    /// Runs the command, and returns its status as a shell would: 128 + n after signal n, 127 if it was not
    /// found and 126 if it could not be executed. By then the terminal is restored and every process is gone.
    /// Output that could not be written is an error, whatever the command's status.
    ///
    /// SIGHUP is passed on only when the terminal has hung up; otherwise it is the caller's, for reloading.
    pub async fn run(self) -> Result<u8, Error> {
        let StartingSandbox { mut init, mut streams, program, .. } = self.parts;
        let mut signals = SignalStream::new(&HANDLED_SIGNALS).during(SetupStep::Relay)?;
        let channel =
            init.channel.try_clone().and_then(|fd| sys::register_readable(fd.into())).during(SetupStep::Relay)?;
        let mut terminal = None;
        if let Some(master) = self.master {
            let (opened, output) = TerminalRelay::new(master, streams.terminals).during(SetupStep::Terminal)?;
            streams.relays.push(output);
            terminal.insert(opened).attach().during(SetupStep::Terminal)?;
        }
        init.send(&ToInit::Start, &[])?;

        let mut stop_requested = false;
        let outcome = loop {
            let in_background = terminal.as_ref().is_some_and(TerminalRelay::awaits_foreground);
            let mut forward = None;
            tokio::select! {
                ready = channel.readable() => {
                    let mut ready = ready.during(SetupStep::Channel)?;
                    if !has_input(channel.get_ref()) {
                        ready.clear_ready();
                        continue;
                    }
                    match init.receive()?.0 {
                        FromInit::Exited(code) => break Ok(code),
                        FromInit::NotStarted(errno) => break Err(io::Error::from_raw_os_error(errno)),
                        // Only a stop that the user may have asked for stops weir as well.
                        FromInit::Stopped if stop_requested || terminal.as_ref().is_some_and(TerminalRelay::is_raw) => {
                            terminal.iter_mut().for_each(TerminalRelay::detach);
                            sys::suspend(!std::mem::take(&mut stop_requested));
                            forward = Some(libc::SIGCONT);
                        }
                        FromInit::Stopped => {}
                        _ => return Err(channel::protocol_error()).during(SetupStep::Channel),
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
            terminal.iter_mut().try_for_each(TerminalRelay::attach).during(SetupStep::Terminal)?;
            if let Some(number) = forward {
                // If init has just gone, its last report is still there to read.
                let _ = channel::send(&init.channel, &ToInit::Signal(number), &[]);
            }
        };

        init.process.kill_and_wait();
        super::console::revoke();
        let drained = drain(streams.relays, &mut signals).await;
        drop(terminal);
        if let Some(signal) = drained? {
            return Ok(u8::try_from(128 + signal).unwrap_or(u8::MAX));
        }
        Ok(outcome.unwrap_or_else(|error| {
            report_start_failure(Path::new(&program), &error, "; if the host has it, share it with --ro")
        }))
    }
}

/// Waits for the last of the command's output to be written. Returns the signal with which the user gave up, if any.
async fn drain(relays: Vec<OutputRelay>, signals: &mut SignalStream) -> Result<Option<i32>, Error> {
    let mut written = Ok(None);
    for mut relay in relays {
        // The rest is no more than a pipe holds, but whoever reads it may be slow.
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

pub(super) fn report_start_failure(program: &Path, error: &io::Error, if_missing: &str) -> u8 {
    let (code, cause) = match error.kind() {
        io::ErrorKind::NotFound => (127, format!("not found in the sandbox{if_missing}")),
        _ => (126, error.to_string()),
    };
    let _ = writeln!(io::stderr(), "weir: {}: {cause}", program.display());
    code
}

/// The channel is blocking, and tokio's readiness may be stale.
fn has_input(channel: &impl std::os::fd::AsFd) -> bool {
    let poll = || rustix::event::poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&Timespec::default()));
    rustix::io::retry_on_intr(poll) != Ok(0)
}

pub(super) struct SignalStream(Vec<(i32, Signal)>);

impl SignalStream {
    pub(super) fn new(numbers: &[i32]) -> io::Result<SignalStream> {
        let listen = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        numbers.iter().copied().map(listen).collect::<io::Result<_>>().map(SignalStream)
    }

    pub(super) async fn next(&mut self) -> i32 {
        poll_fn(|context| {
            let arrived = self.0.iter_mut().find_map(|(number, s)| s.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
