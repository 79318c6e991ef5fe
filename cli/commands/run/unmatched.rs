//! What `weir run` does about traffic that no rule allows: deny it, learn it, or ask.

use std::path::Path;

use weir_advisor::AdvisorMode;
use weir_supervisor::Supervisor;

use super::ask::Prompter;
use super::learn::LearnOutput;
use crate::error::CliError;

pub(crate) enum UnmatchedMode {
    Deny,
    Learn(LearnOutput),
    Ask(Prompter),
}

impl UnmatchedMode {
    /// Says what will happen, before the sandbox can write to the terminal.
    pub(crate) fn prepare(learn: Option<&Path>, ask: bool, has_console: bool) -> Result<Self, CliError> {
        match learn {
            Some(out) => LearnOutput::prepare(out).map(Self::Learn),
            None if ask => Prompter::prepare(has_console).map(Self::Ask),
            None => Ok(Self::Deny),
        }
    }

    /// `command` must not have started.
    pub(crate) async fn run_with<T>(&self, supervisor: &Supervisor, command: impl Future<Output = T>) -> T {
        let advisor = supervisor.advisor();
        match self {
            Self::Deny => {}
            Self::Learn(_) => advisor.set_mode(AdvisorMode::Learn),
            Self::Ask(prompter) => {
                advisor.set_mode(AdvisorMode::Ask);
                return tokio::select! {
                    result = command => result,
                    never = prompter.serve(advisor) => never,
                };
            }
        }
        command.await
    }

    /// Once the command's last connection has been decided.
    pub(crate) fn finish(&self, supervisor: &Supervisor) -> Result<(), CliError> {
        if let Self::Learn(output) = self { output.finish(supervisor.advisor()) } else { Ok(()) }
    }
}
