//! The main loop of the guest's first process.

use std::convert::Infallible;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit};
use weir_limits::backend::DISK;
use weir_limits::process::IDENTIFY;
use weir_limits::vm::{ANSWER, TREE_ENTRIES};
use weir_limits::{Layer, Limits, Settings};

use super::calls::CallHandler;
use super::egress::{CallerLookup, Egress};
use super::port::{self, PortReader};
use super::{agent, root};
use crate::boot::BootConfig;
use crate::channel::{Channel, CloseReason, Side};
use crate::message::PROTOCOL_VERSION;

const MAX_OPEN_FILES: u64 = 1 << 20;

/// Sets the guest up, and then serves the host until the guest is killed.
pub(super) fn run(
    make_lookup: impl FnOnce(OwnedFd, OwnedFd, &Limits) -> CallerLookup,
) -> io::Result<Infallible> {
    let config = BootConfig::read()?;
    let limits = lenient_limits();
    root::enter_image(&config)?;
    let system_roots = root::install_trust_bundle()?;

    // Only root can raise these above what the kernel derives from its memory. `RLIMIT_NPROC` does
    // not bind root itself.
    for (resource, value) in [
        (Resource::Nofile, MAX_OPEN_FILES),
        (Resource::Nproc, config.max_processes),
    ] {
        rustix::process::setrlimit(
            resource,
            Rlimit {
                current: Some(value),
                maximum: Some(value),
            },
        )?;
    }

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let egress = runtime
        .block_on(async { Egress::bind(make_lookup, &config.account.host_ports, &limits) })?;
    let calls = Arc::new(CallHandler::new(&config.account, system_roots, &limits));
    agent::spawn_supervision_thread(config)?;

    // Each iteration serves one channel, which multiplexes the serial port. The host closes it to
    // suspend the guest, and starts another after resuming.
    let port = port::open();
    loop {
        let mut version = [0];
        PortReader(port.try_clone()?).read_exact(&mut version)?;
        if version != [PROTOCOL_VERSION] {
            return Err(io::Error::other(
                "the host speaks another version of the channel",
            ));
        }

        let (channel, writer_thread) = Channel::start(
            Side::Guest,
            PortReader(port.try_clone()?),
            port.try_clone()?,
            &limits,
        )?;
        let reason = runtime.block_on(async {
            tokio::select! {
                () = calls.serve(&channel) => {}
                () = egress.serve(&channel) => {}
            }
            channel.closed().await
        });
        if reason != CloseReason::Goodbye {
            return Err(io::Error::other(format!("the channel ended: {reason:?}")));
        }
        let _ = writer_thread.join();
    }
}

/// Returns limits that are at least as high as any that the host can have. The host enforces the
/// real values.
fn lenient_limits() -> Limits {
    let mut settings = Settings::default();
    for limit in [ANSWER, TREE_ENTRIES, DISK, IDENTIFY] {
        let _ = settings.set_value(Layer::Operator, limit, limit.row().ceiling);
    }
    Limits::new(&settings)
}
