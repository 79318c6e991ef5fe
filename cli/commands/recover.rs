//! `weir recover`: the changes of a VM run that was cut short.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use weir_daemon::paths::state_dir;
use weir_git_guard::GitGuard;
use weir_limits::Limits;
use weir_native::PlanOptions;
use weir_vm::{ConflictReport, CopyPlan, RunStore, UnfinishedRun};

use crate::error::CliError;
use crate::output::{note, print};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir recover\n  weir recover 3fa9c2d1b07e")]
pub(crate) struct Args {
    /// The run. Without one, the runs that were cut short are listed
    id: Option<String>,
    /// Delete the run's disk, and with it the changes that are not on the host
    #[arg(long, requires = "id")]
    discard: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let state = std::path::absolute(state_dir()?).map_err(CliError::cannot("find the state directory"))?;
        let runs = RunStore::new(&state);
        let Some(id) = self.id else {
            let rows: String = runs.unfinished().iter().map(|run| format!("{:14}{}\n", run.id, place(run))).collect();
            print(io::stdout(), &format!("{:14}DIRECTORY\n{rows}", "ID"));
            return Ok(ExitCode::SUCCESS);
        };
        let run = runs.open(&id).map_err(CliError::new)?;
        if self.discard {
            run.discard().map_err(CliError::new)?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut review = review_of(&run.workdir().map_err(CliError::new)?, state);
        review.iter_mut().try_for_each(GitGuard::begin).map_err(CliError::new)?;
        let recovered = run.recover().map_err(|error| kept(&id, error)).and_then(|conflicts| report(&conflicts));
        let reviewed = review.map_or(Ok(()), |review| review.finish(false, io::stderr()));
        recovered.and(reviewed.map_err(CliError::new))?;
        note(format_args!("the run {id} is recovered"));
        Ok(ExitCode::SUCCESS)
    }
}

/// Enters the run's directory, and makes the review that shows changes to files such as `.envrc`, as a run's does.
/// There is none if the directory has gone, or is not one that a run would share by default.
fn review_of(workdir: &Path, state_dir: PathBuf) -> Option<GitGuard> {
    std::env::set_current_dir(workdir).ok()?;
    let spec = PlanOptions { command: vec!["true".into()], state_dir, ..PlanOptions::default() };
    CopyPlan::new(spec, &Limits::default()).ok()?.1
}

/// Says which runs were cut short, and what to do about each.
pub(super) fn remind() {
    let Ok(state) = state_dir() else { return };
    for run in RunStore::new(&state).unfinished() {
        note(format_args!("a VM run in {} was cut short. {}", place(&run), remedy(&run.id)));
    }
}

/// The failure of a run whose disk is kept.
pub(super) fn kept(id: &str, cause: impl std::fmt::Display) -> CliError {
    CliError::new(format_args!("{cause}\nweir: the VM's disk is kept. {}", remedy(id)))
}

/// Prints the changes that were not applied, and fails if the host refused to write any.
pub(super) fn report(conflicts: &ConflictReport) -> Result<(), CliError> {
    print(io::stderr(), &conflicts.to_string());
    match conflicts.failed {
        0 => Ok(()),
        count => Err(CliError::new(format_args!("{count} of the sandbox's changes could not be written"))),
    }
}

fn remedy(id: &str) -> String {
    format!("`weir recover {id}` brings its changes back, and `weir recover --discard {id}` deletes them")
}

fn place(run: &UnfinishedRun) -> String {
    let workdir = run.workdir.as_ref().map(|workdir| weir_text::Escaped(&workdir.to_string_lossy()).to_string());
    workdir.unwrap_or_else(|| "an unknown directory".into())
}
