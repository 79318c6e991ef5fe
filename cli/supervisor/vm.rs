//! A VM joined to its supervisor. `weir run` and `weir sandbox` share all of this.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use weir_limits::Limits;
use weir_net::{Ca, Io};
use weir_sandbox::vm::guest::Identify;
use weir_sandbox::vm::{self, Opening, Stream, Vm};
use weir_supervisor::{Callers, Carried, Door, Supervisor, Testimony, Witness};

use super::assemble::Assembly;
use crate::Failure;

/// Serves the connections of a guest that has been greeted with `ca`, for as long as `main` takes.
///
/// `stand_ins` are those that its memory may hold.
pub(crate) fn run<T>(
    vm: &Arc<Vm>,
    mut assembly: Assembly,
    ca: Ca,
    stand_ins: &[String],
    main: impl AsyncFnOnce(&Supervisor) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let guest = Arc::downgrade(vm);
    assembly.around.resolve = Some(Box::new(move |path| guest.upgrade()?.resolve(path)));
    assembly.run(
        ca,
        || Ok(Callers::in_guest()),
        async |supervisor, _| {
            supervisor.restore_stand_ins(stand_ins);
            tokio::select! {
                outcome = main(supervisor) => outcome,
                never = supervisor.serve_carried(async || carried(vm.accept().await)) => never,
            }
        },
    )
}

fn carried((stream, Opening { door, client, server, caller }): (Stream, Opening)) -> (Connection, Carried) {
    let door = match door {
        // `--allow-host-port` is granted for one address, whichever of its own the guest dialled.
        vm::Door::Captured if server.ip().is_loopback() => {
            Door::Captured((std::net::Ipv4Addr::LOCALHOST, server.port()).into())
        }
        vm::Door::Captured => Door::Captured(server),
        vm::Door::Proxy => Door::Proxy,
        vm::Door::Dns => Door::Dns,
    };
    let programs = caller.programs.into_iter();
    let programs = programs.map(|vm::Program { pid, path, sha256 }| weir_audit::Program {
        pid,
        path: path.into(),
        sha256: sha256.into(),
    });
    let caller = Testimony { programs: programs.collect(), changed: caller.changed };
    (Connection(stream), Carried { door, client, caller })
}

/// In a guest: finds callers as a supervisor does natively.
pub(crate) fn identify(sock_diag: OwnedFd, proc: OwnedFd, limits: &Limits) -> Identify {
    // Without its threads, the look-ups run on the guest's one thread, which is slower but still right.
    let _ = weir_limits::Workers::start();
    let witness = Witness::new(Callers::in_sandbox(sock_diag, proc), limits);
    Arc::new(move |client, server| {
        let witness = witness.clone();
        Box::pin(async move {
            let Testimony { programs, changed } = witness.testify(client, server).await;
            let programs = programs.iter();
            let programs = programs.map(|it| vm::Program {
                pid: it.pid,
                path: it.path.to_path_buf(),
                sha256: it.sha256.to_string(),
            });
            vm::Caller { programs: programs.collect(), changed }
        })
    })
}

/// A stream of the channel, as the supervisor wants it.
pub(crate) struct Connection(pub(crate) Stream);

impl Io for Connection {
    fn reset(&self) {
        self.0.cut();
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
