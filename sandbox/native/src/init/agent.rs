//! This module starts the agent of a long-lived native sandbox: the process that runs code and file
//! operations when the host asks.
//!
//! Init, the sandbox's first process, forks it. The supervisor, weir's process on the host, then
//! sends it one stream for each call.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Resource};
use weir_agent::Agent;
use weir_sys::{async_fd, message};

use super::channel::SupervisorChannel;
use crate::protocol::InitConfig;
use crate::resources;

/// Forks the agent, which does not inherit init's `channel`. The only one of `streams` is the
/// socket on which it gets calls.
///
/// There is no `exec`, so the agent needs no binary inside the sandbox, and it stays undumpable as
/// init is.
pub(super) fn spawn(
    channel: &SupervisorChannel,
    config: &InitConfig,
    mut streams: Vec<OwnedFd>,
) -> io::Result<Pid> {
    let supervisor = streams.pop().ok_or_else(message::protocol_error)?.into();
    weir_sys::process::fork_without_exec(channel.as_fd(), || serve(config, supervisor))
}

fn serve(config: &InitConfig, supervisor: UnixStream) -> io::Result<()> {
    weir_sys::signal::set_signal_mask(&[])?;
    let runtime = weir_agent::runtime()?;
    let memory = resources::clamp_to_rlimit(Resource::Data, config.resources.memory);
    let agent = runtime.block_on(async {
        Agent::with_memory_limit(config.env.clone(), config.workdir.clone(), memory)
    });
    runtime.block_on(async {
        weir_agent::reserve_thread();
        supervisor.set_nonblocking(true)?;
        let readiness = async_fd::register_readable(supervisor.try_clone()?.into())?;
        loop {
            // A message is a few bytes, sent at once, so it never arrives in part.
            let receive = |_: &OwnedFd| message::receive::<()>(&supervisor, u64::MAX);
            let ((), streams) = readiness
                .async_io(tokio::io::Interest::READABLE, receive)
                .await?;
            for stream in streams {
                rustix::io::ioctl_fionbio(&stream, true)?;
                tokio::spawn(
                    agent
                        .clone()
                        .serve(tokio::net::UnixStream::from_std(stream.into())?),
                );
            }
        }
    })
}
