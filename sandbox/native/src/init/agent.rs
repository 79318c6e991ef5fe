//! The agent of a native sandbox: a copy of init that serves each stream that the supervisor hands it.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::{io, process};

use rustix::process::{Pid, Resource};

use super::CHANNEL_FD;
use crate::agent::{self, Agent};
use crate::channel::{self, InitConfig};
use crate::{resources, sys};

/// With no `exec`, the copy needs no file inside, and stays as closed to the sandbox's programs as init is.
pub(super) fn spawn(config: &InitConfig, mut streams: Vec<OwnedFd>) -> io::Result<Pid> {
    let supervisor = streams.pop().ok_or_else(channel::protocol_error)?.into();
    // SAFETY: init has one thread.
    let forked = sys::checked(unsafe { libc::fork() })?;
    if let Some(pid) = i32::try_from(forked).ok().and_then(Pid::from_raw) {
        return Ok(pid);
    }
    // SAFETY: this copy never returns to the owner of the channel.
    unsafe { libc::close(CHANNEL_FD) };
    process::exit(i32::from(std::panic::catch_unwind(|| serve(config, supervisor).is_err()).unwrap_or(true)))
}

fn serve(config: &InitConfig, supervisor: UnixStream) -> io::Result<()> {
    sys::set_signal_mask(&[])?;
    let runtime = agent::runtime()?;
    let memory = resources::clamp_to_rlimit(Resource::Data, config.resources.memory);
    let agent =
        runtime.block_on(async { Agent::with_memory_limit(config.env.clone(), config.workdir.clone(), memory) });
    runtime.block_on(async {
        agent::reserve_thread();
        supervisor.set_nonblocking(true)?;
        let readiness = sys::register_readable(supervisor.try_clone()?.into())?;
        loop {
            // A message is a few bytes, sent at once, so it never arrives in part.
            let receive = |_: &OwnedFd| channel::receive::<()>(&supervisor, u64::MAX);
            for stream in readiness.async_io(tokio::io::Interest::READABLE, receive).await?.1 {
                rustix::io::ioctl_fionbio(&stream, true)?;
                tokio::spawn(agent.clone().serve(tokio::net::UnixStream::from_std(stream.into())?));
            }
        }
    })
}
