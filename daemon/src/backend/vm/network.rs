//! Connects a guest's network to the supervisor, by converting between the types of `weir-vm` and
//! those of `weir-supervisor`.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use weir_audit::CallerProcess;
use weir_backend::async_trait;
use weir_limits::{Limits, Workers};
use weir_supervisor::{CallerResolver, CallerSource, ListenerKind, ReportedCaller, Supervisor};
use weir_vm::guest::CallerLookup;
use weir_vm::{ChannelStream, GuestCaller, GuestListener, GuestProcess, Vm};

use crate::backend::interface::SandboxNetwork;
use crate::context::PathResolver;
use crate::error::DaemonError;

/// The connections that a guest sends to the host over its serial port.
pub(super) struct GuestNetwork {
    pub(super) vm: Arc<Vm>,
    /// The supervisor answers DNS queries with fake IPs that map back to names. Programs in a
    /// resumed guest may have cached these, so they must keep their meaning.
    pub(super) restored_fake_ips: Vec<String>,
}

#[async_trait(?Send)]
impl SandboxNetwork for GuestNetwork {
    async fn serve(self: Box<Self>, supervisor: &Supervisor) -> Result<Infallible, DaemonError> {
        supervisor.restore_fake_ips(&self.restored_fake_ips);
        let accept = async || {
            let (stream, connection) = self.vm.accept().await;
            (stream, to_supervisor_connection(connection))
        };
        supervisor.serve_guest(accept).await
    }
}

/// Returns the function that resolves the paths of a policy's `binaries` inside the guest. It does
/// not keep the guest alive.
pub(super) fn path_resolver(vm: &Arc<Vm>) -> PathResolver {
    let vm = Arc::downgrade(vm);
    Box::new(move |path| vm.upgrade()?.resolve(path))
}

/// Connects to a published port in the guest. The future owns its handle to the VM, so that it can
/// be spawned.
pub(super) async fn connect_to_guest(vm: Arc<Vm>, port: u16) -> std::io::Result<ChannelStream> {
    vm.connect(port).await
}

fn to_supervisor_connection(
    connection: weir_vm::GuestConnection,
) -> weir_supervisor::GuestConnection {
    let weir_vm::GuestConnection {
        listener,
        client,
        server,
        caller,
    } = connection;
    let listener = match listener {
        // `--allow-host-port` allows only 127.0.0.1, whichever of its loopback addresses the guest
        // connected to.
        GuestListener::Captured if server.ip().is_loopback() => {
            ListenerKind::Captured((Ipv4Addr::LOCALHOST, server.port()).into())
        }
        GuestListener::Captured => ListenerKind::Captured(server),
        GuestListener::Proxy => ListenerKind::Proxy,
        GuestListener::Dns => ListenerKind::Dns,
    };
    let programs = caller
        .programs
        .into_iter()
        .map(|GuestProcess { pid, path, sha256 }| CallerProcess {
            pid,
            path: path.into(),
            sha256: sha256.into(),
        })
        .collect();
    weir_supervisor::GuestConnection {
        listener,
        client,
        caller: ReportedCaller {
            programs,
            changed: caller.changed,
        },
    }
}

/// Creates the function with which a guest's init finds the process behind a connection, in the
/// same way as a native sandbox's supervisor.
///
/// This runs inside the guest. Pass it to [`weir_vm::guest::enter_if_guest`].
pub fn guest_caller_lookup(sock_diag: OwnedFd, proc_dir: OwnedFd, limits: &Limits) -> CallerLookup {
    // Without worker threads, lookups run on init's one thread, which is slower but still correct.
    let _ = Workers::start();
    let resolver = CallerResolver::new(CallerSource::in_sandbox(sock_diag, proc_dir), limits);
    Arc::new(move |client, server| {
        let resolver = resolver.clone();
        Box::pin(async move { to_guest_caller(&resolver.resolve(client, server).await) })
    })
}

fn to_guest_caller(caller: &ReportedCaller) -> GuestCaller {
    let to_guest_process = |process: &CallerProcess| GuestProcess {
        pid: process.pid,
        path: process.path.to_path_buf(),
        sha256: process.sha256.to_string(),
    };
    GuestCaller {
        programs: caller.programs.iter().map(to_guest_process).collect(),
        changed: caller.changed,
    }
}
