//! Runs one command in a VM: boots a guest, copies the host's files in, runs the command, and
//! copies its changes back.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use weir_backend::async_trait;
use weir_git_guard::GitGuard;
use weir_limits::Limits;
use weir_native::{ExecCommand, PlanOptions};
use weir_supervisor::{CallerSource, Supervisor};
use weir_vm::{CopyIn, CopyPlan, ImageStore, RunStore, Vm, VmOptions, VmRun};

use super::copy_back::CopyBackThread;
use super::network::{GuestNetwork, connect_to_guest, path_resolver};
use super::recovery::{disk_kept_error, report_conflicts};
use crate::backend::interface::{PlannedSandbox, ReadySandbox, StartedSandbox};
use crate::backend::published::PublishedPorts;
use crate::backend::roots::root_certificates_pem;
use crate::config::inputs::LoadedConfig;
use crate::daemon::Daemon;
use crate::error::DaemonError;
use crate::paths::state_dir;
use crate::report::Reporter;

/// The plan for running one command in a VM.
pub(super) struct PlannedCommand {
    copies: CopyPlan,
    git_guard: Option<GitGuard>,
    command: ExecCommand,
    image_name: String,
}

impl PlannedCommand {
    pub(super) fn new(
        options: PlanOptions,
        image_name: String,
        loaded: &LoadedConfig,
    ) -> Result<Self, DaemonError> {
        let arguments = options.command.clone();
        let (copies, git_guard) = CopyPlan::new(options, &Limits::new(loaded.policy.settings()))
            .map_err(DaemonError::other)?;
        let command = ExecCommand {
            command: arguments,
            directory: copies.workdir().into(),
            ..ExecCommand::default()
        };
        Ok(Self {
            copies,
            git_guard,
            command,
            image_name,
        })
    }
}

impl fmt::Display for PlannedCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.copies.fmt(f)
    }
}

impl PlannedSandbox for PlannedCommand {
    fn take_git_guard(&mut self) -> Option<GitGuard> {
        self.git_guard.take()
    }

    fn exposed_files(&self) -> &[PathBuf] {
        self.copies.exposed_files()
    }

    fn start(self: Box<Self>, daemon: &mut Daemon) -> Result<StartedSandbox, DaemonError> {
        let Self {
            copies,
            command,
            image_name,
            ..
        } = *self;
        let reporter = daemon.reporter().clone();
        let limits = daemon.limits.clone();
        for warning in copies.warnings() {
            reporter.note(format_args!("warning: {warning}"));
        }

        let state_dir = state_dir()?;
        let run = Arc::new(
            RunStore::new(&state_dir)
                .create()
                .map_err(DaemonError::other)?,
        );
        let images = ImageStore::new(&state_dir);
        let options = VmOptions {
            images: &images,
            image_name: &image_name,
            storage: run.storage(),
            account: copies.account(),
        };
        let (vm, _always_cold) = Vm::start(&options, &limits).map_err(DaemonError::other)?;
        let vm = Arc::new(vm);

        // The host's files are scanned, and the CA is created, while the guest boots.
        let discarded_parent = copies.discarded_project_parent();
        let copy_in = CopyIn::scan(copies, &limits).map_err(DaemonError::other)?;
        let ca = daemon.new_ca()?;
        vm.finish_boot(&root_certificates_pem(&ca, daemon))
            .map_err(DaemonError::other)?;
        copy_in.send(&vm).map_err(DaemonError::other)?;

        let copy_back = CopyBackThread::spawn(&run, &vm, discarded_parent, reporter.clone())?;
        run.begin(copy_in, &limits).map_err(DaemonError::other)?;
        daemon.context.resolve_path = Some(path_resolver(&vm));

        let sandbox = ReadyCommand {
            vm: Arc::clone(&vm),
            run: Arc::clone(&run),
            command,
            copy_back,
            limits,
            reporter,
        };
        Ok(StartedSandbox {
            ca,
            callers: CallerSource::in_guest(),
            network: Box::new(GuestNetwork {
                vm: Arc::clone(&vm),
                restored_fake_ips: Vec::new(),
            }),
            sandbox: Box::new(sandbox),
            // QEMU is killed before the run's directory, with its disk, is deleted.
            after_exit: Box::new(move || {
                drop(vm);
                drop(run);
            }),
        })
    }
}

/// A booted guest that has its copies of the host's files.
struct ReadyCommand {
    vm: Arc<Vm>,
    /// The run's directory on the host, which keeps the guest's disk until its changes have been
    /// copied back.
    run: Arc<VmRun>,
    command: ExecCommand,
    copy_back: CopyBackThread,
    limits: Limits,
    reporter: Reporter,
}

#[async_trait(?Send)]
impl ReadySandbox for ReadyCommand {
    async fn run(
        self: Box<Self>,
        supervisor: &Supervisor,
        published: PublishedPorts,
    ) -> Result<u8, DaemonError> {
        let Self {
            vm,
            run,
            command,
            copy_back,
            limits,
            reporter,
        } = *self;
        let run_and_copy_back = async {
            let run_command = async {
                command
                    .run_on_agent(vm.open_agent_stream().await?, &limits)
                    .await
            };
            let status = tokio::select! {
                biased;
                cause = vm.wait_for_exit() => return Err(disk_kept_error(run.id(), cause)),
                status = run_command => status,
            };

            // The changes are copied back even if the command's streams failed, because its work so
            // far is worth having.
            let conflicts = copy_back.run(run.id(), &vm).await?;
            report_conflicts(&conflicts, &reporter)?;
            status.map_err(DaemonError::cannot(
                "pass on the command's input and output",
            ))
        };
        published
            .serve_during(run_and_copy_back, supervisor, &reporter, |port| {
                connect_to_guest(Arc::clone(&vm), port)
            })
            .await
    }
}
