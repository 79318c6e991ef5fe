//! A VM joined to its supervisor. `weir run` and `weir sandbox` share all of this.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use weir_limits::Limits;
use weir_net::{AsyncTransport, CertificateAuthority};
use weir_supervisor::{
    CallerResolver, CallerSource, GuestConnection as IncomingConnection, ListenerKind, ReportedCaller, Supervisor,
};
use weir_vm::guest::CallerLookup;
use weir_vm::{self as vm, ChannelStream, GuestConnection, Vm};

use crate::daemon::Daemon;
use crate::error::DaemonError;

/// Serves the connections of a guest that has been greeted with `ca`, for as long as `main` takes.
///
/// `stand_ins` are those that its memory may hold.
pub fn run<T, E: From<DaemonError>>(
    vm: &Arc<Vm>,
    mut assembly: Daemon,
    ca: CertificateAuthority,
    stand_ins: &[String],
    main: impl AsyncFnOnce(&Supervisor) -> Result<T, E>,
) -> Result<T, E> {
    let guest = Arc::downgrade(vm);
    assembly.context.resolve_path = Some(Box::new(move |path| guest.upgrade()?.resolve(path)));
    assembly.run(
        ca,
        || Ok(CallerSource::in_guest()),
        async |supervisor, _| {
            supervisor.restore_fake_ips(stand_ins);
            tokio::select! {
                outcome = main(supervisor) => outcome,
                never = supervisor.serve_guest(async || carried(vm.accept().await)) => never,
            }
        },
    )
}

fn carried(
    (stream, GuestConnection { door, client, server, caller }): (ChannelStream, GuestConnection),
) -> (Connection, IncomingConnection) {
    let door = match door {
        // `--allow-host-port` is granted for one address, whichever of its own the guest dialled.
        vm::GuestListener::Captured if server.ip().is_loopback() => {
            ListenerKind::Captured((std::net::Ipv4Addr::LOCALHOST, server.port()).into())
        }
        vm::GuestListener::Captured => ListenerKind::Captured(server),
        vm::GuestListener::Proxy => ListenerKind::Proxy,
        vm::GuestListener::Dns => ListenerKind::Dns,
    };
    let programs = caller.programs.into_iter();
    let programs = programs.map(|vm::GuestProcess { pid, path, sha256 }| weir_audit::CallerProcess {
        pid,
        path: path.into(),
        sha256: sha256.into(),
    });
    let caller = ReportedCaller { programs: programs.collect(), changed: caller.changed };
    (Connection(stream), IncomingConnection { listener: door, client, caller })
}

/// In a guest: finds callers as a supervisor does natively.
pub fn identify(sock_diag: OwnedFd, proc: OwnedFd, limits: &Limits) -> CallerLookup {
    // Without its threads, the look-ups run on the guest's one thread, which is slower but still right.
    let _ = weir_limits::Workers::start();
    let witness = CallerResolver::new(CallerSource::in_sandbox(sock_diag, proc), limits);
    Arc::new(move |client, server| {
        let witness = witness.clone();
        Box::pin(async move {
            let ReportedCaller { programs, changed } = witness.resolve(client, server).await;
            let programs = programs.iter();
            let programs = programs.map(|it| vm::GuestProcess {
                pid: it.pid,
                path: it.path.to_path_buf(),
                sha256: it.sha256.to_string(),
            });
            vm::GuestCaller { programs: programs.collect(), changed }
        })
    })
}

/// A stream of the channel, as the supervisor wants it.
pub struct Connection(pub ChannelStream);

impl AsyncTransport for Connection {
    fn reset(&self) {
        self.0.abort();
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
