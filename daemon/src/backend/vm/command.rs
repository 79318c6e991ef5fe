//! `weir run --backend vm`: boot, copy in, run the command, and bring its changes back.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tokio::signal::unix::SignalKind;
use tokio::sync::oneshot;
use weir_daemon::LoadedConfig;
use weir_daemon::backend::native as confine;
use weir_daemon::backend::vm::Connection;
use weir_daemon::paths::state_dir;
use weir_daemon::runtime::catch_signal;
use weir_limits::Limits;
use weir_native::{ExecCommand, PlanOptions};
use weir_vm::{ConflictReport, CopyPlan, ImageStore, RunStore, Vm, VmRun};

use super::{Args, describe};
use crate::commands::recover;
use crate::error::CliError;
use crate::output::note;

pub(super) fn run(args: &Args, spec: PlanOptions, loaded: LoadedConfig) -> Result<ExitCode, CliError> {
    let (share, review) = CopyPlan::new(spec, &Limits::new(loaded.policy.settings())).map_err(CliError::new)?;
    if args.dry_run {
        return Ok(describe(&share, &loaded));
    }
    let command =
        ExecCommand { command: args.command.clone(), directory: share.workdir().into(), ..ExecCommand::default() };
    let image = args.image.as_deref().unwrap_or(ImageStore::DEFAULT);
    let (assembly, published, escort) = args.prepare(loaded, review)?;
    let _marks = confine::marks(share.exposed(), &assembly.loaded)?;
    let (state, limits) = (state_dir()?, assembly.limits.clone());
    share.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let run = Arc::new(RunStore::new(&state).create().map_err(CliError::new)?);
    let started = Vm::start((&ImageStore::new(&state), image), run.storage(), share.account(), &limits);
    let vm = Arc::new(started.map_err(CliError::new)?.0);
    let private_parent = share.private_parent();
    let (lent, ca) = (share.scan(&limits).map_err(CliError::new)?, assembly.new_ca()?);
    vm.finish_boot(&confine::added_roots(&ca, &assembly)).and_then(|()| lent.send(&vm)).map_err(CliError::new)?;
    let copy_back = CopyBack::spawn(&run, &vm, private_parent)?;
    run.begin(lent, &limits).map_err(CliError::new)?;

    let command = async {
        let status = tokio::select! {
            biased;
            ended = vm.wait_for_exit() => return Err(recover::kept(run.id(), ended)),
            status = async { command.run_on_agent(vm.open_agent_stream().await?, &limits).await } => status,
        };
        // Whatever became of the command, its work so far is worth having.
        recover::report(&copy_back.finish(run.id(), &vm).await?)?;
        status.map_err(CliError::cannot("pass on the command's input and output"))
    };
    let connect = |port| {
        let vm = Arc::clone(&vm);
        async move { vm.connect(port).await.map(Connection) }
    };
    weir_daemon::backend::vm::run(&vm, assembly, ca, &[], async |supervisor| {
        escort.beside(supervisor, published.beside(supervisor, connect, command)).await
    })
}

/// The thread that brings the changes back. It exists before the command starts, when a thread can surely be had.
struct CopyBack {
    start: oneshot::Sender<()>,
    outcome: oneshot::Receiver<Result<ConflictReport, weir_vm::VmError>>,
    interrupted: Arc<AtomicBool>,
}

impl CopyBack {
    fn spawn(run: &Arc<VmRun>, vm: &Arc<Vm>, private_parent: Option<PathBuf>) -> Result<CopyBack, CliError> {
        let ((start, started), (report, outcome)) = (oneshot::channel(), oneshot::channel());
        let copy_back = CopyBack { start, outcome, interrupted: Arc::default() };
        let (run, vm, interrupted) = (Arc::downgrade(run), Arc::downgrade(vm), Arc::clone(&copy_back.interrupted));
        let work = move || {
            let handles = started.blocking_recv().ok().and_then(|()| run.upgrade().zip(vm.upgrade()));
            let take_back = |(run, vm): (Arc<VmRun>, Arc<Vm>)| {
                let conflicts = run.copy_back(&vm, &interrupted)?;
                private_parent.iter().for_each(|parent| note_work_beside_the_project(&vm, parent));
                Ok(conflicts)
            };
            // The handles are dropped first, so that the main thread is the one to end QEMU and delete its disk.
            if let Some(taken) = handles.map(take_back) {
                let _ = report.send(taken);
            }
        };
        thread::Builder::new().name("weir-copy".into()).spawn(work).map_err(CliError::cannot("start a thread"))?;
        Ok(copy_back)
    }

    /// A signal stops the copy, unless the host's files have begun to change. A second one also ends the VM, in case
    /// the copy is waiting for it.
    async fn finish(mut self, id: &str, vm: &Vm) -> Result<ConflictReport, CliError> {
        let (mut interrupts, mut terminations) =
            (catch_signal(SignalKind::interrupt())?, catch_signal(SignalKind::terminate())?);
        let _ = self.start.send(());
        loop {
            tokio::select! {
                taken = &mut self.outcome => {
                    let taken = taken.map_err(|_| recover::kept(id, "the copy back ended without a result"))?;
                    return taken.map_err(|error| recover::kept(id, error));
                }
                _ = interrupts.recv() => {}
                _ = terminations.recv() => {}
            }
            if self.interrupted.swap(true, Ordering::Relaxed) {
                vm.kill();
            }
        }
    }
}

/// A clone or a worktree that was made beside the project is not in any tree that comes back.
fn note_work_beside_the_project(vm: &Vm, parent: &Path) {
    for name in vm.repositories_in(parent) {
        note(format_args!(
            "{:?} was made in a directory of the sandbox's own, and is gone. To work beside the project, make the \
             directory first and add --rw DIRECTORY",
            parent.join(name)
        ));
    }
}
