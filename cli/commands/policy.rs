//! `weir policy`.

mod confirm;
mod explain;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use weir_daemon::OperatorConfig;
use weir_daemon::config::middleware;
use weir_daemon::config::policy::load;

use self::explain::ExplainArgs;
use super::fleet;
use crate::error::CliError;
use crate::output::print;

pub(super) const BAD_INPUT: u8 = 2;

#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir policy check policy.yaml")]
pub(crate) enum Command {
    /// Check policy files, and say what is wrong with them and where
    #[command(after_help = "\
Exits with 0 if every file is valid, and 1 if not.

Example:
  weir policy check --strict policy.yaml")]
    Check(CheckArgs),
    /// Show what a policy decides for one request, and which rule decides it, without any traffic
    #[command(after_help = "\
Exits with 0 if the request would go on, 1 if it would be refused, and 2 on bad input.

Example:
  weir policy explain --policy policy.yaml --binary /usr/bin/curl \\
      POST https://api.github.com/repos/octocat/hello-world/issues")]
    Explain(ExplainArgs),
    /// Review and accept a change to a file that a running sandbox could have written
    Confirm(confirm::Args),
    #[command(flatten)]
    Fleet(fleet::revisions::Command),
}

#[derive(clap::Args)]
pub(crate) struct CheckArgs {
    /// The operator file, whose limits and middleware a policy must keep to
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Count warnings as errors
    #[arg(long)]
    strict: bool,
    /// The policy files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub(crate) fn run(command: Command) -> ExitCode {
    let (outcome, on_failure) = match command {
        Command::Check(check) => (check.run(), ExitCode::FAILURE),
        Command::Explain(explain) => (explain.run(), ExitCode::from(BAD_INPUT)),
        Command::Confirm(confirm) => (confirm.run(), ExitCode::FAILURE),
        Command::Fleet(command) => {
            (fleet::run(async |gateway| command.run(gateway).await).map(|_| true), ExitCode::FAILURE)
        }
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            error.report();
            on_failure
        }
    }
}

impl CheckArgs {
    fn run(self) -> Result<bool, CliError> {
        let config = OperatorConfig::load(self.config.as_deref())?;
        let mut all_valid = true;
        for path in &self.files {
            let file = path.display();
            let warnings = self.count_warnings(path, &config);
            let checked = warnings.and_then(|warnings| match warnings {
                0 => Ok(String::new()),
                _ if self.strict => Err(CliError::new(format!("{file} has warnings, which --strict counts as errors"))),
                1 => Ok(", with 1 warning".to_owned()),
                count => Ok(format!(", with {count} warnings")),
            });
            match checked {
                Ok(warnings) => print(io::stdout(), &format!("{file}: valid{warnings}\n")),
                Err(error) => {
                    error.report();
                    all_valid = false;
                }
            }
        }
        Ok(all_valid)
    }

    /// Loads one policy, prints its warnings, and returns their number.
    fn count_warnings(&self, path: &std::path::Path, config: &OperatorConfig) -> Result<usize, CliError> {
        let reporter = crate::output::reporter();
        let mut policy = load(Some(path), &config.settings, &reporter)?;

        // Without --config, the policy may be meant for another operator file, which has what this one lacks.
        let is_config_explicit = self.config.is_some();
        let provider_warnings = if is_config_explicit {
            config.providers.validate(&[], &mut policy)?;
            0
        } else {
            config.providers.warn_of_missing(path, &policy, &reporter)
        };
        let middleware_warnings = middleware::validate_entries(&policy, config, is_config_explicit, &reporter)?;
        Ok(policy.warnings().len() + provider_warnings + middleware_warnings)
    }
}
