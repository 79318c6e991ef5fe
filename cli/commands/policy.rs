//! This module defines the subcommands of `weir policy`. Those that need a gateway are implemented
//! in `fleet::revisions`.

mod check;
mod confirm;
mod evaluate;
mod explain;

use std::process::ExitCode;

use self::check::CheckArgs;
use self::explain::ExplainArgs;
use super::fleet;
use crate::error::CliError;

/// The exit status with which `weir policy explain` fails, since its status 1 means that the
/// request is denied.
pub(super) const BAD_INPUT: u8 = 2;

/// The subcommands of `weir policy`.
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir policy check policy.yaml")]
pub(crate) enum Command {
    /// Validate policy files, and report each problem with its line
    #[command(after_help = "\
Exits with 0 if every file is valid, and 1 if not.

Example:
  weir policy check --strict policy.yaml")]
    Check(CheckArgs),
    /// Show how a policy decides one request, and which rule applies, without sending anything
    #[command(after_help = "\
Exits with 0 if the request would be allowed, 1 if it would be denied, and 2 on bad input.

Example:
  weir policy explain --policy policy.yaml --binary /usr/bin/curl \\
      POST https://api.github.com/repos/octocat/hello-world/issues")]
    Explain(ExplainArgs),
    /// Review and accept a change to a file that a running sandbox could have written
    Confirm(confirm::Args),
    #[command(flatten)]
    Fleet(fleet::revisions::Command),
}

impl Command {
    /// Runs the subcommand.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let succeeded = match self {
            Self::Check(args) => args.run()?,
            Self::Explain(args) => args.run()?,
            Self::Confirm(args) => args.run()?,
            Self::Fleet(command) => return fleet::run(async |gateway| command.run(gateway).await),
        };
        Ok(if succeeded {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}
