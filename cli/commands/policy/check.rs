//! This module implements `weir policy check`, which validates policy files without reading a
//! secret or calling a service.

use std::io;
use std::path::{Path, PathBuf};

use weir_daemon::OperatorConfig;
use weir_daemon::config::{middleware, policy};

use crate::error::CliError;
use crate::output::{print, reporter};

/// The arguments of `weir policy check`.
#[derive(clap::Args)]
pub(crate) struct CheckArgs {
    /// The operator file, against whose limits, providers and middleware each policy is checked
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Treat warnings as errors
    #[arg(long)]
    strict: bool,
    /// The policy files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

impl CheckArgs {
    /// Checks every file, even after one has failed, and returns whether all of them are valid.
    pub(super) fn run(self) -> Result<bool, CliError> {
        let config = OperatorConfig::load(self.config.as_deref())?;
        let mut all_valid = true;
        for path in &self.files {
            if let Err(error) = self.check_file(path, &config) {
                error.report();
                all_valid = false;
            }
        }
        Ok(all_valid)
    }

    fn check_file(&self, path: &Path, config: &OperatorConfig) -> Result<(), CliError> {
        let file = path.display();
        let result = match self.count_warnings(path, config)? {
            0 => "valid".to_owned(),
            _ if self.strict => {
                return Err(CliError::new(format!(
                    "{file} has warnings, which --strict counts as errors"
                )));
            }
            1 => "valid, with 1 warning".to_owned(),
            count => format!("valid, with {count} warnings"),
        };
        print(io::stdout(), &format!("{file}: {result}\n"));
        Ok(())
    }

    /// Loads one policy, prints its warnings, and returns their number.
    fn count_warnings(&self, path: &Path, config: &OperatorConfig) -> Result<usize, CliError> {
        let reporter = reporter();
        let mut policy = policy::load(Some(path), &config.settings, &reporter)?;

        // Without --config, the policy may be meant for another operator file. A provider or a
        // middleware service that the default file lacks is then only a warning.
        let is_config_explicit = self.config.is_some();
        let provider_warnings = if is_config_explicit {
            config.providers.validate(&[], &mut policy)?;
            0
        } else {
            config.providers.warn_of_missing(path, &policy, &reporter)
        };
        let middleware_warnings =
            middleware::validate_entries(&policy, config, is_config_explicit, &reporter)?;
        Ok(policy.warnings().len() + provider_warnings + middleware_warnings)
    }
}
