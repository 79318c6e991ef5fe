//! `weir run` runs one command in a new sandbox, with its own supervisor.
//!
//! The *supervisor* is the policy proxy that is the sandbox's only way out. The *git guard* keeps
//! the command from planting hooks or settings that the host's git would later run, and reports
//! what it changed.

mod agents;
mod ask;
mod learn;
mod ports;
mod unmatched;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use weir_backend::BackendKind;
use weir_credentials::INFERENCE_HOST;
use weir_daemon::backend::{
    self, HostOptions, HostStorage, LaunchSpec, PlannedSandbox, PublishedPorts, ReadySandbox,
    SharedPaths,
};
use weir_daemon::fleet::{self, JoinOptions};
use weir_daemon::{ConfigInputs, Daemon, InputOptions, LoadedConfig, environment};
use weir_git_guard::GitGuard;
use weir_native::HomeMode;
use weir_policy::AllowFlag;
use weir_supervisor::{CliCommand, Supervisor};

use self::agents::AgentProfiles;
use self::ports::PortArgs;
use self::unmatched::UnmatchedMode;
use crate::args::{FleetArgs, SupervisorArgs};
use crate::error::CliError;
use crate::output::{CheckedWriter, note, print, reporter};

/// The arguments of `weir run`.
#[derive(clap::Args)]
#[command(after_help = "\
Exits with the command's status: 125 if weir itself fails, 126 if the command \
can't be run, 127 if it isn't found.

Examples:
  weir run --provider claude-code -- claude
  weir run --allow api.github.com -- curl https://api.github.com/zen
  weir run --provider github -- gh pr list")]
pub(crate) struct Args {
    /// The policy file. Without one, only the hosts given with --allow can be reached
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Allow every program and method on ports 443 and 80 of a host, or on the given port. Deny
    /// rules still apply
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<AllowFlag>,
    #[arg(long, value_name = "PROFILE", help = crate::args::PROVIDER_HELP)]
    provider: Vec<String>,
    #[command(flatten)]
    ports: PortArgs,
    /// Allow traffic that no rule allows, and then write the smallest policy that covers the run to
    /// this file
    #[arg(long, value_name = "OUT", conflicts_with = "ask")]
    learn: Option<PathBuf>,
    /// Pause each request that no rule allows until you answer, on this terminal or with `weir top`
    /// or `weir answer`
    #[arg(long)]
    ask: bool,
    /// Pass an environment variable into the sandbox, or set one there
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
    /// Use a temporary home that is deleted when the command ends
    #[arg(long, conflicts_with = "home")]
    ephemeral: bool,
    /// The kind of sandbox: native, or vm for a virtual machine with its own kernel
    #[arg(long, default_value_t)]
    backend: BackendKind,
    /// The image that a VM boots from [default: default]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Print the mounts, variables and allowed hosts without running the command
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    supervisor: SupervisorArgs,
    #[command(flatten)]
    fleet: FleetArgs,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    /// Runs the command in a sandbox, and returns the command's exit status.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let mut backend = backend::select(self.backend, self.host_options());
        if !self.dry_run {
            backend.warm_up();
        }

        let loaded = self.load_config()?;
        environment::check_command(&loaded.config, &self.command)?;
        let agents = AgentProfiles::of(&loaded.config, &self.command);
        let mut plan = backend.plan(self.launch_spec(&loaded, &agents)?, &loaded)?;
        if self.dry_run {
            print_plan(&*plan, &loaded);
            return Ok(ExitCode::SUCCESS);
        }

        let has_console = self.backend == BackendKind::Native;
        let unmatched = UnmatchedMode::prepare(self.learn.as_deref(), self.ask, has_console)?;
        let agent_hint = self.agent_hint(&agents);
        if let Some(hint) = &agent_hint {
            note(hint);
        }

        let mut daemon = Daemon::new(CliCommand::Run, &self.supervisor.daemon_options(), loaded)?;
        let published = self.ports.bind(&mut daemon)?;
        let mut git_guard = plan.take_git_guard();
        if let Some(guard) = &mut git_guard {
            guard.begin().map_err(CliError::new)?;
        }

        let hooks = RunHooks {
            unmatched,
            agents,
            agent_hint,
            git_guard,
        };
        backend::launch(plan, daemon, async |supervisor, sandbox| {
            hooks.run(supervisor, sandbox, published).await
        })
    }

    /// Joins the gateway, if one is configured, and loads the policy and the operator file.
    fn load_config(&self) -> Result<LoadedConfig, CliError> {
        let options = InputOptions {
            policy: self.policy.as_ref().into(),
            config: self.supervisor.config.clone(),
            allow: self
                .allow
                .iter()
                .cloned()
                .chain(self.ports.allow_flags())
                .collect(),
            providers: self.provider.clone(),
            ..InputOptions::default()
        };
        let mut inputs = ConfigInputs::new(options, reporter());
        fleet::join(
            &JoinOptions {
                backend: Some(self.backend),
                ..self.fleet.join_options()
            },
            &mut inputs,
        )?;
        Ok(inputs.load()?)
    }

    fn host_options(&self) -> HostOptions {
        let home = match &self.home {
            Some(directory) => HomeMode::Dir(directory.clone()),
            None if self.ephemeral => HomeMode::Ephemeral,
            None => HomeMode::Project,
        };
        HostOptions {
            policy_file: self.policy.clone(),
            audit_log: self.supervisor.audit_log.clone(),
            storage: HostStorage::Workdir(SharedPaths {
                read_only: self.ro.clone(),
                read_write: self.rw.clone(),
                home,
            }),
        }
    }

    fn launch_spec(
        &self,
        loaded: &LoadedConfig,
        agents: &AgentProfiles,
    ) -> Result<LaunchSpec, CliError> {
        Ok(LaunchSpec {
            command: self.command.clone(),
            image: self.image.clone(),
            files: agents.files(),
            host_ports: self.ports.allow_host_port.clone(),
            publishes_ports: self.ports.publishes_any(),
            ..LaunchSpec::new(loaded, &self.env)?
        })
    }

    /// Returns advice on `--provider`, if the command is a known coding agent that seems to have no
    /// way to reach its model.
    fn agent_hint(&self, agents: &AgentProfiles) -> Option<String> {
        // A policy that the user wrote may have its own route to a model.
        let is_configured =
            self.policy.is_some() || (!agents.is_empty() && !self.provider.is_empty());
        if is_configured {
            None
        } else {
            agents::hint(&self.command)
        }
    }
}

/// The work that `weir run` does around the command, and the reports that it prints afterwards.
struct RunHooks {
    unmatched: UnmatchedMode,
    agents: AgentProfiles,
    agent_hint: Option<String>,
    git_guard: Option<GitGuard>,
}

impl RunHooks {
    /// Runs the sandbox's command under the git guard, and then prints the guard's report and the
    /// summary of denials.
    async fn run(
        self,
        supervisor: &Supervisor,
        sandbox: Box<dyn ReadySandbox>,
        published: PublishedPorts,
    ) -> Result<ExitCode, CliError> {
        let Self {
            unmatched,
            agents,
            agent_hint,
            mut git_guard,
        } = self;
        if let Some(guard) = &mut git_guard {
            sandbox.attach_git_guard(guard)?;
        }
        agents.begin(supervisor.summary());

        let guarded_command = async {
            let command = sandbox.run(supervisor, published);
            let Some(guard) = &git_guard else {
                return Ok(command.await?);
            };
            tokio::select! {
                status = command => Ok(status?),
                // The guard's monitor process has died, so the command is killed by dropping it.
                // The guard's report explains why.
                () = guard.monitor_died() => Err(CliError::new("the command was stopped")),
            }
        };
        let mut status = unmatched.run_with(supervisor, guarded_command).await;

        let has_failed = !matches!(status, Ok(0));
        if let Some(guard) = git_guard
            && let Err(error) = guard.finish(has_failed, CheckedWriter(io::stderr()))
        {
            status = Err(CliError::new(error));
        }
        supervisor.settle().await;
        print(io::stderr(), &supervisor.summary().to_string());
        // On a terminal, the agent has drawn over the hint that was printed at the start.
        if let Some(hint) = agent_hint
            && io::stdout().is_terminal()
        {
            note(hint);
        }
        unmatched.finish(supervisor)?;
        status.map(ExitCode::from)
    }
}

/// Prints the sandbox's plan and the hosts that it may reach, for `--dry-run`.
fn print_plan(plan: &dyn PlannedSandbox, loaded: &LoadedConfig) {
    let mut hosts: Vec<String> = loaded.policy.destinations().into_iter().collect();
    if loaded.config.credentials.has_inference_routes() {
        hosts.push(format!("{INFERENCE_HOST}:443"));
    }
    if hosts.is_empty() {
        hosts.push("none".into());
    }
    let host_lines: String = hosts.iter().map(|host| format!("  {host}\n")).collect();
    print(io::stdout(), &format!("{plan}Hosts:\n{host_lines}"));
}
