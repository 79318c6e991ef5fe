//! `weir middleware`.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use weir_daemon::OperatorConfig;
use weir_daemon::config::middleware::{SupervisorIdentity, signing_key};
use weir_daemon::runtime::new_runtime;
use weir_limits::Limits;
use weir_middleware::CheckStep;
use weir_policy::MiddlewareConfig;

use crate::error::CliError;
use crate::output::print;

#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir middleware check --config config.toml guard")]
pub(crate) enum Command {
    /// Call a registered service, and report what it offers, how fast it answers and which rule it breaks
    #[command(after_help = "\
Exits with 0 if the service keeps to the contract, and 1 if not.

Example:
  weir middleware check --config config.toml guard")]
    Check(CheckArgs),
    /// Print the public key with which a service verifies weir's caller tokens
    #[command(after_help = "The key is made on first use.\n\nExample:\n  weir middleware key > weir.pem")]
    Key(KeyArgs),
}

#[derive(clap::Args)]
pub(crate) struct CheckArgs {
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Try the configs that this policy gives the service, and not an empty one
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Where the signing key is [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The `name` of a [[middleware]] in the operator file
    name: String,
}

#[derive(clap::Args)]
pub(crate) struct KeyArgs {
    /// Print a JSON Web Key Set, and not PEM
    #[arg(long)]
    jwks: bool,
    /// Where the signing key is [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        match self {
            Self::Check(check) => check.run(),
            Self::Key(KeyArgs { jwks, state_dir }) => {
                let key = signing_key(state_dir.as_deref())?;
                print(io::stdout(), &if jwks { key.public_jwks() } else { key.public_pem() });
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

impl CheckArgs {
    fn run(self) -> Result<ExitCode, CliError> {
        let (name, config) = (&self.name, OperatorConfig::load(self.config.as_deref())?);
        let Some(registration) = config.middleware.iter().find(|registration| registration.name() == name) else {
            let names: Vec<_> = config.middleware.iter().map(|registration| registration.name()).collect();
            let others = if names.is_empty() { "none; see --config".to_owned() } else { names.join(", ") };
            return Err(CliError::new(format!(
                "no [[middleware]] has the name {name:?}; the operator file has {others}"
            )));
        };
        let (policy, bare) = (
            weir_daemon::config::policy::load(self.policy.as_deref(), &config.settings, &crate::output::reporter())?,
            MiddlewareConfig::standalone(name),
        );
        let mut entries: Vec<_> = policy.middlewares().iter().filter(|entry| entry.middleware == *name).collect();
        match &self.policy {
            Some(file) if entries.is_empty() => {
                return Err(CliError::new(format!("no entry of {} has `middleware: {name}`", file.display())));
            }
            Some(_) => {}
            None => entries.push(&bare),
        }

        let limits = Limits::new(policy.settings());
        let caller = SupervisorIdentity { limits: &limits, id: "check", state_dir: self.state_dir.as_deref() };
        let environment = caller.context(&config, registration.is_authenticated())?;
        let runtime = new_runtime()?;
        let steps =
            runtime.block_on(weir_middleware::check_service(registration, &entries, policy.settings(), &environment));
        runtime.shutdown_background();

        let passed = steps.iter().all(|step| step.outcome.is_ok());
        let verdict = if passed { "keeps to the contract" } else { "does not work as it is" };
        print(io::stdout(), &format!("{}{name} {verdict}\n", steps.iter().map(format_step).collect::<String>()));
        Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn format_step(CheckStep { name, duration: took, outcome }: &CheckStep) -> String {
    let (mark, text) = outcome.as_ref().map_or_else(|error| ("FAIL", error), |detail| ("ok", detail));
    let start = format!("{mark:<4}  {name:<24} {:>7.1} ms  ", took.as_secs_f64() * 1000.0);
    format!("{start}{}\n", text.replace('\n', &format!("\n{}", " ".repeat(start.len()))))
}
