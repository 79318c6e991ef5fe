//! `weir run`: a command in a sandbox, with a supervisor of its own.

mod agents;
mod ask;
mod learn;
mod ports;
mod unmatched;
mod vm;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use weir_backend::BackendKind;
use weir_credentials::INFERENCE_HOST;
use weir_daemon::InputOptions;
use weir_daemon::backend::native as confine;
use weir_daemon::fleet::{self, JoinOptions};
use weir_daemon::{ConfigInputs, Daemon, LoadedConfig, environment};
use weir_git_guard::GitGuard;
use weir_limits::Limits;
use weir_native::{HomeMode, PlanOptions, PrespawnedInit, ResourceLimits, SandboxPlan};
use weir_policy::AllowFlag;
use weir_supervisor::Supervisor;

use self::agents::AgentProfiles;
use self::ports::{Ports, Published};
use self::unmatched::UnmatchedMode;
use crate::args::{FleetArgs, SupervisorArgs};
use crate::error::CliError;
use crate::output::{CheckedWriter, note, print};

#[derive(clap::Args)]
#[command(after_help = "\
Exits with the command's status: 125 if weir itself fails, 126 if the command can't be run, 127 if it isn't found.

Examples:
  weir run --provider claude-code -- claude
  weir run --allow api.github.com -- curl https://api.github.com/zen
  weir run --provider github -- gh pr list")]
pub(crate) struct Args {
    /// The policy file. Without one, only the hosts given with --allow can be reached
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Allow every program and method on ports 443 and 80 of a host, or on the given port. Deny rules still apply
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<AllowFlag>,
    #[arg(long, value_name = "PROFILE", help = crate::args::PROVIDER_HELP)]
    provider: Vec<String>,
    #[command(flatten)]
    ports: Ports,
    /// Allow traffic that no rule allows, and then write the smallest policy that covers the run to this file
    #[arg(long, value_name = "OUT", conflicts_with = "ask")]
    learn: Option<PathBuf>,
    /// Pause each request that no rule allows until you answer, on this terminal or with `weir top` or `weir answer`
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
    options: SupervisorArgs,
    #[command(flatten)]
    naming: FleetArgs,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let early =
            (self.backend == BackendKind::Native && !self.dry_run).then(PrespawnedInit::spawn).unwrap_or_default();
        let options = InputOptions {
            policy: self.policy.as_ref().into(),
            config: self.options.config.clone(),
            allow: self.allow.iter().cloned().chain(self.ports.allows()).collect(),
            providers: self.provider.clone(),
            ..InputOptions::default()
        };
        let mut inputs = ConfigInputs::new(options, crate::output::reporter());
        fleet::join(&JoinOptions { backend: Some(self.backend), ..self.naming.join_options() }, &mut inputs)?;
        let loaded = inputs.load()?;
        environment::check_command(&loaded.config, &self.command)?;
        let (spec, settings) = (self.spec(&loaded)?, loaded.policy.settings());
        match self.backend {
            BackendKind::Vm => return vm::run(&self, spec, loaded),
            BackendKind::Native if self.image.is_some() => return Err(CliError::new("--image needs --backend vm")),
            BackendKind::Native => {}
        }
        let plan = SandboxPlan::new(spec).map_err(CliError::new)?;
        let mut plan = plan.with_resource_limits(ResourceLimits::configured(settings), None);
        let review = plan.git_guard(&Limits::new(settings));
        if self.dry_run {
            return Ok(describe(&plan, &loaded));
        }
        let (assembly, published, mut escort) = self.prepare(loaded, review)?;
        confine::run((plan, early), assembly, async |supervisor, sandbox| {
            escort.review.iter_mut().try_for_each(|review| review.attach(sandbox.handles())).map_err(CliError::new)?;
            escort.beside(supervisor, published.run(supervisor, sandbox)).await
        })
    }

    /// All that comes before a sandbox of either kind starts.
    fn prepare(
        &self,
        loaded: LoadedConfig,
        mut review: Option<GitGuard>,
    ) -> Result<(Daemon, Published, Escort), CliError> {
        let guide = UnmatchedMode::prepare(self.learn.as_deref(), self.ask, self.backend == BackendKind::Native)?;
        let agents = AgentProfiles::of(&loaded.config, &self.command);
        // A policy of the user's may have its own way to a model.
        let hint = agents::hint(&self.command)
            .filter(|_| self.policy.is_none() && (agents.is_empty() || self.provider.is_empty()));
        hint.iter().for_each(note);
        let mut assembly = Daemon::new(weir_supervisor::CliCommand::Run, &self.options.daemon_options(), loaded)?;
        let published = self.ports.bind(&mut assembly)?;
        review.iter_mut().try_for_each(GitGuard::begin).map_err(CliError::new)?;
        Ok((assembly, published, Escort { guide, agents, hint, review }))
    }

    fn spec(&self, loaded: &LoadedConfig) -> Result<PlanOptions, CliError> {
        Ok(PlanOptions {
            command: self.command.clone(),
            env: environment::variables(&loaded.config, &self.env)?,
            files: AgentProfiles::of(&loaded.config, &self.command).files(),
            host_ports: self.ports.allow_host_port.clone(),
            publishes_ports: self.ports.publishes(),
            read_only: self.ro.clone(),
            read_write: self.rw.clone(),
            home: if self.ephemeral {
                HomeMode::Ephemeral
            } else {
                self.home.clone().map_or(HomeMode::Project, HomeMode::Dir)
            },
            audit_log: self.options.audit_log.clone(),
            ..confine::spec(loaded, self.policy.iter())?
        })
    }
}

/// What goes on around the command, and what is said after it.
struct Escort {
    guide: UnmatchedMode,
    agents: AgentProfiles,
    hint: Option<String>,
    review: Option<GitGuard>,
}

impl Escort {
    /// `command` returns only once nothing of the sandbox's can change a file any more.
    async fn beside(
        self,
        supervisor: &Supervisor,
        command: impl Future<Output = Result<u8, CliError>>,
    ) -> Result<ExitCode, CliError> {
        let Self { guide, agents, hint, review } = self;
        agents.begin(supervisor.summary());
        let guarded = async {
            let Some(review) = &review else { return command.await };
            tokio::select! {
                status = command => status,
                // Dropping the command kills it, and the review says why.
                () = review.monitor_died() => Err(CliError::new("the command was stopped")),
            }
        };
        let mut status = guide.run_with(supervisor, guarded).await;
        if let Some(Err(error)) =
            review.map(|review| review.finish(!matches!(status, Ok(0)), CheckedWriter(io::stderr())))
        {
            status = Err(CliError::new(error));
        }
        supervisor.settle().await;
        print(io::stderr(), &supervisor.summary().to_string());
        // The agent has drawn over it.
        hint.iter().filter(|_| io::stdout().is_terminal()).for_each(note);
        guide.finish(supervisor)?;
        status.map(ExitCode::from)
    }
}

/// What `--dry-run` prints.
fn describe(sandbox: &impl Display, LoadedConfig { config, policy, .. }: &LoadedConfig) -> ExitCode {
    let local = config.credentials.has_inference_routes().then(|| format!("{INFERENCE_HOST}:443"));
    let hosts: String = policy.destinations().into_iter().chain(local).map(|host| format!("  {host}\n")).collect();
    print(io::stdout(), &format!("{sandbox}Hosts:\n{}", if hosts.is_empty() { "  none\n" } else { &hosts }));
    ExitCode::SUCCESS
}
