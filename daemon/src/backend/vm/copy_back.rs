//! Copies the files that a command changed in a VM back to the host. That blocks, so it runs on its
//! own thread, while the supervisor keeps running and signals can interrupt it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tokio::signal::unix::SignalKind;
use tokio::sync::oneshot;
use weir_vm::{ConflictReport, Vm, VmError, VmRun};

use super::recovery::disk_kept_error;
use crate::backend::error::BackendError;
use crate::error::DaemonError;
use crate::report::Reporter;
use crate::runtime::catch_signal;

/// A thread that waits to copy a run's changes back.
///
/// It is spawned before the command starts, so that a failure to get a thread cannot strand the
/// command's work.
pub(super) struct CopyBackThread {
    start: oneshot::Sender<()>,
    outcome: oneshot::Receiver<Result<ConflictReport, VmError>>,
    interrupted: Arc<AtomicBool>,
}

impl CopyBackThread {
    /// Spawns the thread. It warns of any repository that the command has created in
    /// `discarded_parent`, which is not copied back.
    pub(super) fn spawn(
        run: &Arc<VmRun>,
        vm: &Arc<Vm>,
        discarded_parent: Option<PathBuf>,
        reporter: Reporter,
    ) -> Result<Self, DaemonError> {
        let (start, start_receiver) = oneshot::channel();
        let (outcome_sender, outcome) = oneshot::channel();
        let interrupted = Arc::<AtomicBool>::default();

        // The thread has strong references only while it copies, so that it is the main thread that
        // ends QEMU and deletes the disk.
        let weak_run = Arc::downgrade(run);
        let weak_vm = Arc::downgrade(vm);
        let thread_interrupted = Arc::clone(&interrupted);
        let copy = move || {
            let run = weak_run.upgrade()?;
            let vm = weak_vm.upgrade()?;
            let copied = run.copy_back(&vm, &thread_interrupted);
            if copied.is_ok()
                && let Some(parent) = &discarded_parent
            {
                warn_of_discarded_repositories(&vm, parent, &reporter);
            }
            Some(copied)
        };
        let wait_and_copy = move || {
            if start_receiver.blocking_recv().is_ok()
                && let Some(copied) = copy()
            {
                let _ = outcome_sender.send(copied);
            }
        };
        thread::Builder::new()
            .name("weir-copy".into())
            .spawn(wait_and_copy)
            .map_err(DaemonError::cannot("start a thread"))?;
        Ok(Self {
            start,
            outcome,
            interrupted,
        })
    }

    /// Starts the copy back, and waits for its outcome.
    ///
    /// SIGINT or SIGTERM stops the copy, unless it has begun to change the host's files. A second
    /// signal also kills the VM, in case the copy is waiting for it.
    pub(super) async fn run(
        mut self,
        run_id: &str,
        vm: &Vm,
    ) -> Result<ConflictReport, DaemonError> {
        let mut sigint = catch_signal(SignalKind::interrupt())?;
        let mut sigterm = catch_signal(SignalKind::terminate())?;
        let _ = self.start.send(());

        let outcome = loop {
            tokio::select! {
                outcome = &mut self.outcome => break outcome,
                _ = sigint.recv() => {}
                _ = sigterm.recv() => {}
            }
            let was_already_interrupted = self.interrupted.swap(true, Ordering::Relaxed);
            if was_already_interrupted {
                vm.kill();
            }
        };
        match outcome {
            Ok(copied) => copied.map_err(|error| disk_kept_error(run_id, error)),
            Err(_) => Err(disk_kept_error(run_id, BackendError::CopyBackPanicked)),
        }
    }
}

/// Warns of each clone or worktree that the command created beside the project, where it is lost
/// with the VM.
fn warn_of_discarded_repositories(vm: &Vm, parent: &Path, reporter: &Reporter) {
    for name in vm.repositories_in(parent) {
        reporter.note(format_args!(
            "{:?} was made in a directory of the sandbox's own, and is gone. To work \
             beside the project, make the directory first and add --rw DIRECTORY",
            parent.join(name)
        ));
    }
}
