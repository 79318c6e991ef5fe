//! `weir policy`, and the reading of a policy file for every other command.

mod explain;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use weir_limits::Settings;
use weir_policy::Policy;

use self::explain::Explain;
use crate::config::Config;
use crate::{Failure, middleware, print};

const BAD_INPUT: u8 = 2;

#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir policy check policy.yaml")]
pub(crate) enum Command {
    /// Check policy files, and say what is wrong with them and where
    #[command(after_help = "\
Exits with 0 if every file is valid, and 1 if not.

Example:
  weir policy check --strict policy.yaml")]
    Check(Check),
    /// Show what a policy decides for one request, and which rule decides it, without any traffic
    #[command(after_help = "\
Exits with 0 if the request would go on, 1 if it would be refused, and 2 on bad input.

Example:
  weir policy explain --policy policy.yaml --binary /usr/bin/curl \\
      POST https://api.github.com/repos/octocat/hello-world/issues")]
    Explain(Explain),
    /// Review and accept a change to a file that a running sandbox could have written
    Confirm(crate::confirm::Args),
    #[command(flatten)]
    Fleet(crate::fleet::revisions::Command),
}

#[derive(clap::Args)]
pub(crate) struct Check {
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
            (crate::fleet::run(async |remote| command.run(remote).await).map(|_| true), ExitCode::FAILURE)
        }
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(failure) => {
            failure.report();
            on_failure
        }
    }
}

/// Reads a policy and prints its warnings. No file means that nothing is allowed.
pub(crate) fn load(path: Option<&Path>, operator: &Settings) -> Result<Policy, Failure> {
    let Some(path) = path else { return Ok(Policy::deny_all(operator)) };
    let name = path.display().to_string();
    // One byte more than the limit is enough for `parse` to refuse the file, which may be endless.
    let most = operator.get(weir_limits::policy::FILE_BYTES) + 1;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(most).read_to_end(&mut bytes))
        .map_err(|error| Failure::new(format!("cannot read the policy {name}: {error}")))?;
    parse(&name, &bytes, operator)
}

/// Prints the warnings.
pub(crate) fn parse(name: &str, bytes: &[u8], operator: &Settings) -> Result<Policy, Failure> {
    let policy = Policy::parse(name, bytes, operator)?;
    let warnings: String = policy.warnings().iter().map(|warning| format!("{warning}\n")).collect();
    print(io::stderr(), &warnings);
    Ok(policy)
}

impl Check {
    fn run(self) -> Result<bool, Failure> {
        let config = Config::load(self.config.as_deref())?;
        let mut all_valid = true;
        for path in &self.files {
            let file = path.display();
            let warnings = load(Some(path), &config.settings).and_then(|mut policy| {
                let unattached = config.providers.check_policy(path, &mut policy, self.config.is_some())?;
                Ok(policy.warnings().len()
                    + unattached
                    + middleware::check_entries(&policy, &config, self.config.is_some())?)
            });
            let checked = warnings.and_then(|warnings| match warnings {
                0 => Ok(String::new()),
                _ if self.strict => Err(Failure::new(format!("{file} has warnings, which --strict counts as errors"))),
                1 => Ok(", with 1 warning".to_owned()),
                count => Ok(format!(", with {count} warnings")),
            });
            match checked {
                Ok(warnings) => print(io::stdout(), &format!("{file}: valid{warnings}\n")),
                Err(failure) => {
                    failure.report();
                    all_valid = false;
                }
            }
        }
        Ok(all_valid)
    }
}
