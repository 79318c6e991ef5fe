//! This module selects what `weir run` does with traffic that no rule allows: deny it, learn a
//! rule, or ask the user.

use std::path::Path;

use weir_advisor::AdvisorMode;
use weir_supervisor::Supervisor;

use super::ask::Prompter;
use super::learn::LearnOutput;
use crate::error::CliError;

/// The treatment of traffic that no rule allows.
pub(crate) enum UnmatchedMode {
    /// The traffic is denied. This is the default.
    Deny,
    /// With `--learn`, the traffic is allowed, and a policy that covers it is written at the end.
    Learn(LearnOutput),
    /// With `--ask`, each request waits for the user's answer.
    Ask(Prompter),
}

impl UnmatchedMode {
    /// Selects the mode and announces it. Call this before the sandbox can write to the terminal.
    pub(crate) fn prepare(
        learn: Option<&Path>,
        ask: bool,
        has_console: bool,
    ) -> Result<Self, CliError> {
        match learn {
            Some(out) => LearnOutput::prepare(out).map(Self::Learn),
            None if ask => Prompter::prepare(has_console).map(Self::Ask),
            None => Ok(Self::Deny),
        }
    }

    /// Turns the mode on, and then awaits `command`, which must not have started yet.
    pub(crate) async fn run_with<T>(
        &self,
        supervisor: &Supervisor,
        command: impl Future<Output = T>,
    ) -> T {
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

    /// Writes the learned policy, if there is one. Call this after the command's last connection
    /// has been evaluated.
    pub(crate) fn finish(&self, supervisor: &Supervisor) -> Result<(), CliError> {
        match self {
            Self::Learn(output) => output.finish(supervisor.advisor()),
            Self::Deny | Self::Ask(_) => Ok(()),
        }
    }
}
