//! The agent process, which runs the user's commands in a guest, and the thread in init that keeps
//! it running.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions};
use weir_agent::Agent;

use super::exit::exit_with_error;
use crate::boot::BootConfig;
use crate::message;

/// The first argument that makes the `weir` binary act as a guest's agent.
pub(super) const AGENT_ARGUMENT: &str = "weir-guest-agent";
/// The socket on which the agent accepts calls. Init binds it, and passes it to the agent as
/// standard input.
pub(super) const AGENT_SOCKET: &str = "/.weir/agent";

/// The delay before a restart, so that an agent that cannot start does not use all of the
/// processor.
const RESTART_DELAY: Duration = Duration::from_millis(100);
/// The usual soft limit on descriptors. Init's own, much higher, would break programs that use
/// `select`.
const USER_OPEN_FILES: u64 = 1024;

/// This is set once the user's processes have been killed so that their files can be copied back,
/// after which the agent must not start again.
static IS_STOPPED: AtomicBool = AtomicBool::new(false);

/// Starts the thread in init that runs the agent, restarts it whenever it exits, and reaps the
/// guest's orphans.
pub(super) fn spawn_supervision_thread(config: BootConfig) -> io::Result<()> {
    let listener = UnixListener::bind(AGENT_SOCKET)?;
    thread::Builder::new().spawn(move || {
        let Err(error) = keep_running(&config, &listener);
        exit_with_error(&error)
    })?;
    Ok(())
}

/// Kills every process but init, and keeps the agent from being restarted.
pub(super) fn kill_user_processes() {
    IS_STOPPED.store(true, Ordering::SeqCst);
    weir_sys::signal::send_to_all(libc::SIGKILL);
}

fn keep_running(config: &BootConfig, listener: &UnixListener) -> io::Result<Infallible> {
    let (program, arguments) = config
        .weir_command
        .split_first()
        .ok_or_else(message::malformed)?;
    loop {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .arg(AGENT_ARGUMENT)
            .env_clear()
            .stdin(OwnedFd::from(listener.try_clone()?));
        command
            .uid(config.account.uid)
            .gid(config.account.gid)
            .process_group(0);
        // Spawning fails while the user is at the limit on processes, and is then retried.
        if !IS_STOPPED.load(Ordering::SeqCst)
            && let Ok(agent) = command.spawn()
        {
            reap_children_until(Pid::from_child(&agent))?;
        }
        thread::sleep(RESTART_DELAY);
    }
}

/// Reaps every child of init that exits, until `target` has.
fn reap_children_until(target: Pid) -> io::Result<()> {
    loop {
        let exited = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))?;
        if exited.is_some_and(|(pid, _)| pid == target) {
            return Ok(());
        }
    }
}

/// Runs as the agent process, serving each connection to the listener on standard input.
pub(super) fn run() -> io::Result<Infallible> {
    let account = BootConfig::read()?.account;
    let open_files = Rlimit {
        current: Some(USER_OPEN_FILES),
        ..rustix::process::getrlimit(Resource::Nofile)
    };
    rustix::process::setrlimit(Resource::Nofile, open_files)?;

    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;

    weir_agent::runtime()?.block_on(async {
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let agent = Agent::new(account.env, account.home);
        weir_agent::reserve_thread();
        loop {
            let (stream, _) = listener.accept().await?;
            tokio::spawn(agent.clone().serve(stream));
        }
    })
}
