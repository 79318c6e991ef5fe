//! This module implements `weir middleware`, which helps the author of an inspection service to
//! test and secure it.
//!
//! An inspection service, or *middleware*, is an external server that weir calls to check or change
//! a sandbox's traffic.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use weir_daemon::OperatorConfig;
use weir_daemon::config::middleware::{SupervisorIdentity, signing_key};
use weir_daemon::config::policy;
use weir_daemon::runtime::new_runtime;
use weir_limits::Limits;
use weir_middleware::CheckStep;
use weir_policy::MiddlewareConfig;

use crate::error::CliError;
use crate::output::{print, reporter};

/// The subcommands of `weir middleware`.
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir middleware check --config config.toml guard")]
pub(crate) enum Command {
    /// Call a registered service, and report its capabilities, its latency and any violation of the
    /// protocol
    #[command(after_help = "\
Exits with 0 if the service follows the protocol, and 1 if not.

Example:
  weir middleware check --config config.toml guard")]
    Check(CheckArgs),
    /// Print the public key with which a service verifies that a call comes from weir
    #[command(
        after_help = "The key is created on first use.\n\nExample:\n  weir middleware key > weir.pem"
    )]
    Key(KeyArgs),
}

/// The arguments of `weir middleware check`.
#[derive(clap::Args)]
pub(crate) struct CheckArgs {
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Test the service with the configs that this policy gives it, instead of an empty config
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The directory that contains the signing key [default: $WEIR_STATE_DIR, else the XDG state
    /// directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The `name` of a [[middleware]] in the operator file
    name: String,
}

/// The arguments of `weir middleware key`.
#[derive(clap::Args)]
pub(crate) struct KeyArgs {
    /// Print a JSON Web Key Set instead of PEM
    #[arg(long)]
    jwks: bool,
    /// The directory that contains the signing key [default: $WEIR_STATE_DIR, else the XDG state
    /// directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Command {
    /// Runs the subcommand.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        match self {
            Self::Check(check) => check.run(),
            Self::Key(KeyArgs { jwks, state_dir }) => {
                let key = signing_key(state_dir.as_deref())?;
                print(
                    io::stdout(),
                    &if jwks {
                        key.public_jwks()
                    } else {
                        key.public_pem()
                    },
                );
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

impl CheckArgs {
    fn run(self) -> Result<ExitCode, CliError> {
        let name = &self.name;
        let config = OperatorConfig::load(self.config.as_deref())?;
        let Some(registration) = config
            .middleware
            .iter()
            .find(|registration| registration.name() == name)
        else {
            let names: Vec<_> = config
                .middleware
                .iter()
                .map(|registration| registration.name())
                .collect();
            let others = if names.is_empty() {
                "none; see --config".to_owned()
            } else {
                names.join(", ")
            };
            return Err(CliError::new(format!(
                "no [[middleware]] has the name {name:?}; the operator file has {others}"
            )));
        };

        let policy = policy::load(self.policy.as_deref(), &config.settings, &reporter())?;
        let default_entry = MiddlewareConfig::standalone(name);
        let mut entries: Vec<_> = policy
            .middlewares()
            .iter()
            .filter(|entry| entry.middleware == *name)
            .collect();
        if entries.is_empty() {
            if let Some(file) = &self.policy {
                return Err(CliError::new(format!(
                    "no entry of {} has `middleware: {name}`",
                    file.display()
                )));
            }
            entries.push(&default_entry);
        }

        let limits = Limits::new(policy.settings());
        let identity = SupervisorIdentity {
            limits: &limits,
            id: "check",
            state_dir: self.state_dir.as_deref(),
        };
        let context = identity.context(&config, registration.is_authenticated())?;
        let runtime = new_runtime()?;
        let steps = runtime.block_on(weir_middleware::check_service(
            registration,
            &entries,
            policy.settings(),
            &context,
        ));
        runtime.shutdown_background();

        let passed = steps.iter().all(|step| step.outcome.is_ok());
        let verdict = if passed {
            "keeps to the contract"
        } else {
            "does not work as it is"
        };
        print(
            io::stdout(),
            &format!(
                "{}{name} {verdict}\n",
                steps.iter().map(format_step).collect::<String>()
            ),
        );
        Ok(if passed {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}

/// Formats one step of the check as a row. Further lines of its detail are indented to the same
/// column.
fn format_step(step: &CheckStep) -> String {
    let (status, detail) = match &step.outcome {
        Ok(detail) => ("ok", detail.to_string()),
        Err(error) => ("FAIL", error.to_string()),
    };
    let millis = step.duration.as_secs_f64() * 1000.0;
    let prefix = format!("{status:<4}  {:<24} {millis:>7.1} ms  ", step.name);
    let indented_newline = format!("\n{}", " ".repeat(prefix.len()));
    format!("{prefix}{}\n", detail.replace('\n', &indented_newline))
}
