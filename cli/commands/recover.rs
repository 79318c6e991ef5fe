//! `weir recover` copies back the changes of a VM run that was interrupted, or discards them.
//!
//! A VM works on a copy of the project, on its own disk. The changes are applied under the *git
//! guard*, which watches for edits that could make the host's git or shell run the sandbox's code.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use weir_daemon::backend::vm::{disk_kept_error, recovery_hint, report_conflicts};
use weir_daemon::paths::state_dir;
use weir_git_guard::GitGuard;
use weir_limits::Limits;
use weir_native::PlanOptions;
use weir_vm::{CopyPlan, RunStore, UnfinishedRun, VmRun};

use crate::error::CliError;
use crate::output::{note, print, reporter};

/// The arguments of `weir recover`.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir recover\n  weir recover 3fa9c2d1b07e")]
pub(crate) struct Args {
    /// The id of the run to recover. Without one, the unfinished runs are listed
    id: Option<String>,
    /// Delete the run's disk, and with it the changes that are not on the host
    #[arg(long, requires = "id")]
    discard: bool,
}

impl Args {
    /// Lists, recovers or discards, as the arguments ask.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        // The path must be absolute, because a recovery changes the working directory.
        let state_dir = std::path::absolute(state_dir()?)
            .map_err(CliError::cannot("find the state directory"))?;
        let runs = RunStore::new(&state_dir);
        let Some(id) = self.id else {
            let rows: String = runs
                .unfinished()
                .iter()
                .map(|run| format!("{:14}{}\n", run.id, display_workdir(run)))
                .collect();
            print(io::stdout(), &format!("{:14}DIRECTORY\n{rows}", "ID"));
            return Ok(ExitCode::SUCCESS);
        };

        let run = runs.open(&id).map_err(CliError::new)?;
        if self.discard {
            run.discard().map_err(CliError::new)?;
        } else {
            recover(&run, state_dir)?;
            note(format_args!("the run {id} is recovered"));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Copies the run's changes back under a git guard, which reports changes to files such as `.envrc`
/// as it does after a run.
fn recover(run: &VmRun, state_dir: PathBuf) -> Result<(), CliError> {
    let workdir = run.workdir().map_err(CliError::new)?;
    let mut git_guard = enter_and_guard(&workdir, state_dir);
    if let Some(guard) = &mut git_guard {
        guard.begin().map_err(CliError::new)?;
    }

    let recovered = match run.recover() {
        Ok(conflicts) => report_conflicts(&conflicts, &reporter()),
        Err(error) => Err(disk_kept_error(run.id(), error)),
    };
    // The guard reports even after an error, because some changes may have been applied.
    let has_command_failed = false;
    let guarded = git_guard.map_or(Ok(()), |guard| {
        guard.finish(has_command_failed, io::stderr())
    });
    recovered?;
    guarded.map_err(CliError::new)
}

/// Changes to the run's working directory, and creates the git guard that a run there would have.
///
/// There is no guard if the directory is gone, or is not one that a run would share by default.
fn enter_and_guard(workdir: &Path, state_dir: PathBuf) -> Option<GitGuard> {
    std::env::set_current_dir(workdir).ok()?;
    // A plan needs a command, but this one is never run.
    let options = PlanOptions {
        command: vec!["true".into()],
        state_dir,
        ..PlanOptions::default()
    };
    let (_plan, git_guard) = CopyPlan::new(options, &Limits::default()).ok()?;
    git_guard
}

/// Reminds the user of each unfinished run, and of what to do about it.
pub(super) fn remind() {
    let Ok(state_dir) = state_dir() else { return };
    for run in RunStore::new(&state_dir).unfinished() {
        note(format_args!(
            "a VM run in {} was cut short. {}",
            display_workdir(&run),
            recovery_hint(&run.id)
        ));
    }
}

fn display_workdir(run: &UnfinishedRun) -> String {
    match &run.workdir {
        Some(workdir) => weir_text::Escaped(&workdir.to_string_lossy()).to_string(),
        None => "an unknown directory".into(),
    }
}
