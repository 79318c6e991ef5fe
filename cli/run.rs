//! `weir run`: a command in a sandbox, with a supervisor of its own.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use weir_policy::{Allow, Policy};
use weir_sandbox::{Home, Plan, Resources, Spec};

use crate::assemble::{Assembly, Options};
use crate::config::Config;
use crate::guide::Guide;
use crate::{Failure, confine, print, providers};

/// The exit status when the fault is weir's, and not the command's.
pub(crate) const WEIR_FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "\
Exits with the command's status: 125 if weir itself fails, 126 if the command can't be run, 127 if it isn't found.

Examples:
  weir run --allow api.github.com -- curl https://api.github.com/zen
  weir run --provider github -- gh pr list")]
pub(crate) struct Args {
    /// The policy. Without one, only what --allow names can be reached
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Open ports 443 and 80 of a host, or the port given, to every program and method. Deny rules still win
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Allow>,
    /// Attach a provider and open its endpoints: anthropic, aws-s3, github, openai, a profile's file, or a [[provider]]
    #[arg(long, value_name = "PROFILE")]
    provider: Vec<String>,
    /// Let through what no rule allows, and then write the least policy that allows the run to this file
    #[arg(long, value_name = "OUT", conflicts_with = "ask")]
    learn: Option<PathBuf>,
    /// Hold each request that no rule allows, and ask you: here, or with `weir top` or `weir answer`
    #[arg(long)]
    ask: bool,
    /// Pass a variable in, or set one
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Let the command read a path
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Let the command read and write a path
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Use this directory as the home [default: one for each project, under the state directory]
    #[arg(long, value_name = "DIR")]
    home: Option<PathBuf>,
    /// Use a home that is gone when the command ends
    #[arg(long, conflicts_with = "home")]
    ephemeral: bool,
    /// Print the mounts, variables and hosts, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: Options,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let mut config = Config::load(self.options.config.as_deref())?;
        let mut policy = crate::policy::load(self.policy.as_deref(), &config.settings)?;
        self.allow.iter().for_each(|allow| policy.allow(allow.clone()));
        config.attach(&self.provider, &mut policy)?;
        providers::check_command(&config, &self.command)?;
        let plan = Plan::new(self.spec(&config, &policy)?).map_err(Failure::new)?;
        let plan = plan.bounded(Resources::asked(policy.settings()), None);
        if self.dry_run {
            let hosts: String = policy.destinations().iter().map(|host| format!("  {host}\n")).collect();
            print(io::stdout(), &format!("{plan}Hosts:\n{}", if hosts.is_empty() { "  none\n" } else { &hosts }));
            return Ok(ExitCode::SUCCESS);
        }

        let guide = Guide::prepare(self.learn.as_deref(), self.ask)?;
        let assembly = Assembly::new(&self.options, config, &policy)?;
        confine::run(plan, assembly, policy, async |supervisor, sandbox| {
            let status = guide.beside(supervisor, sandbox.run()).await;
            supervisor.settle().await;
            print(io::stderr(), &supervisor.summary().to_string());
            guide.finish(supervisor)?;
            status.map(ExitCode::from).map_err(Failure::new)
        })
    }

    fn spec(&self, config: &Config, policy: &Policy) -> Result<Spec, Failure> {
        Ok(Spec {
            command: self.command.clone(),
            env: providers::environment(config, self.env.iter().map(|setting| confine::variable(setting)))?,
            read_only: self.ro.clone(),
            read_write: self.rw.clone(),
            home: if self.ephemeral { Home::Ephemeral } else { self.home.clone().map_or(Home::Project, Home::Dir) },
            ..confine::spec(config, policy, self.policy.iter().chain(&self.options.audit_log))?
        })
    }
}
