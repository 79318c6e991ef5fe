//! `weir run --backend vm`: boot, copy in, run the command, and bring its changes back.

use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use tokio::signal::unix::SignalKind;
use weir_limits::Limits;
use weir_sandbox::vm::{Conflicts, Images, Lent, Share, Storage, Vm};
use weir_sandbox::{Exec, Spec};

use super::{Args, describe};
use crate::places::state_dir;
use crate::runtime::catch;
use crate::supervisor::confine;
use crate::supervisor::inputs::Loaded;
use crate::supervisor::vm::Connection;
use crate::{Failure, note, print};

pub(super) fn run(args: &Args, spec: Spec, loaded: Loaded) -> Result<ExitCode, Failure> {
    let (share, review) = Share::new(spec, &Limits::new(loaded.policy.settings())).map_err(Failure::new)?;
    if args.dry_run {
        return Ok(describe(&share, &loaded));
    }
    let command = Exec { command: args.command.clone(), directory: share.workdir().into(), ..Exec::default() };
    let image = args.image.as_deref().unwrap_or(Images::DEFAULT);
    let (assembly, published, escort) = args.prepare(loaded, review)?;
    let _marks = confine::marks(share.exposed(), &assembly.loaded)?;
    let (state, limits) = (state_dir()?, assembly.limits.clone());
    share.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let started = Vm::start((&Images::in_state(&state), image), Storage::Temporary(&state), share.account(), &limits);
    let vm = Arc::new(started.map_err(Failure::new)?.0);
    let (lent, ca) = (share.survey(&limits).map_err(Failure::new)?, assembly.new_ca()?);
    vm.greet(&confine::added_roots(&ca, &assembly)).and_then(|()| lent.send(&vm)).map_err(Failure::new)?;

    let aside = state.join("conflicts").join(&assembly.around.id);
    let command = async {
        let status = tokio::select! {
            biased;
            ended = vm.ended() => return Err(Failure::new(format_args!("the command's changes are lost: {ended}"))),
            status = async { command.run_on_agent(vm.agent().await?, &limits).await } => status,
        };
        // Whatever became of the command, its work so far is worth having.
        let (conflicts, taken) = take_back(lent, &vm, aside).await?;
        print(io::stderr(), &conflicts.to_string());
        taken.map_err(Failure::new)?;
        status.map_err(Failure::to("follow the command in the VM"))
    };
    let connect = |port| {
        let vm = Arc::clone(&vm);
        async move { vm.connect(port).await.map(Connection) }
    };
    crate::supervisor::vm::run(&vm, assembly, ca, &[], async |supervisor| {
        escort.beside(supervisor, published.beside(supervisor, connect, command)).await
    })
}

type Taken = (Conflicts, Result<(), weir_sandbox::vm::Error>);

/// A signal ends the VM, and so the copy, which leaves no file half-written.
async fn take_back(lent: Lent, vm: &Arc<Vm>, aside: std::path::PathBuf) -> Result<Taken, Failure> {
    let (mut interrupted, mut terminated) = (catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
    let guest = Arc::clone(vm);
    let mut copy = tokio::task::spawn_blocking(move || lent.take_back(&guest, aside));
    loop {
        tokio::select! {
            taken = &mut copy => return taken.map_err(Failure::to("bring back the changes")),
            _ = interrupted.recv() => vm.kill(),
            _ = terminated.recv() => vm.kill(),
        }
    }
}
