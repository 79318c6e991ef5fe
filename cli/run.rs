//! `weir run`: a command in a sandbox, with a supervisor of its own.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use weir_limits::Limits;
use weir_policy::{Allow, Policy};
use weir_sandbox::{Home, Plan, Resources, Review, Spec};

use crate::agents::{self, Agents};
use crate::assemble::{Assembly, Options};
use crate::config::Config;
use crate::ports::Ports;
use crate::{Failure, confine, note, print, providers};

/// The exit status when the fault is weir's, and not the command's.
pub(crate) const WEIR_FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "\
Exits with the command's status: 125 if weir itself fails, 126 if the command can't be run, 127 if it isn't found.

Examples:
  weir run --provider claude-code -- claude
  weir run --allow api.github.com -- curl https://api.github.com/zen
  weir run --provider github -- gh pr list")]
pub(crate) struct Args {
    /// The policy. Without one, only what --allow names can be reached
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Open ports 443 and 80 of a host, or the port given, to every program and method. Deny rules still win
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Allow>,
    /// Attach a provider and open its endpoints: claude-code, codex, codex-chatgpt, github, anthropic, openai,
    /// aws-s3, a profile's file, or a [[provider]]
    #[arg(long, value_name = "PROFILE")]
    provider: Vec<String>,
    #[command(flatten)]
    ports: Ports,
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
        self.allow.iter().cloned().chain(self.ports.allows()).for_each(|allow| policy.allow(allow));
        config.attach(&self.provider, &mut policy)?;
        providers::check_command(&config, &self.command)?;
        let plan = Plan::new(self.spec(&config, &policy)?).map_err(Failure::new)?;
        let mut plan = plan.bounded(Resources::asked(policy.settings()), None);
        let mut review = Review::of(&mut plan, &Limits::new(policy.settings()));
        if self.dry_run {
            let hosts: String = policy.destinations().iter().map(|host| format!("  {host}\n")).collect();
            print(io::stdout(), &format!("{plan}Hosts:\n{}", if hosts.is_empty() { "  none\n" } else { &hosts }));
            return Ok(ExitCode::SUCCESS);
        }

        let agents = Agents::of(&config, &self.command);
        // A policy of the user's may have its own way to a model.
        let hint = agents::hint(&self.command)
            .filter(|_| self.policy.is_none() && (agents.is_empty() || self.provider.is_empty()));
        hint.iter().for_each(note);
        let mut assembly = Assembly::new(&self.options, config, &policy)?;
        let published = self.ports.bind(&mut assembly)?;
        review.iter_mut().try_for_each(Review::begin).map_err(Failure::new)?;
        confine::run(plan, assembly, policy, async |supervisor, sandbox| {
            agents.begin(supervisor.summary());
            let status = published.run(supervisor, sandbox).await;
            review.into_iter().for_each(|review| review.finish(io::stderr()));
            supervisor.settle().await;
            print(io::stderr(), &supervisor.summary().to_string());
            // The agent has drawn over it.
            hint.iter().filter(|_| io::stdout().is_terminal()).for_each(note);
            status.map(ExitCode::from)
        })
    }

    fn spec(&self, config: &Config, policy: &Policy) -> Result<Spec, Failure> {
        Ok(Spec {
            command: self.command.clone(),
            env: providers::environment(config, self.env.iter().map(|setting| confine::variable(setting)))?,
            files: Agents::of(config, &self.command).files(),
            host_ports: self.ports.allow_host_port.clone(),
            publishes: self.ports.publishes(),
            read_only: self.ro.clone(),
            read_write: self.rw.clone(),
            home: if self.ephemeral { Home::Ephemeral } else { self.home.clone().map_or(Home::Project, Home::Dir) },
            ..confine::spec(config, policy, self.policy.iter().chain(&self.options.audit_log))?
        })
    }
}
