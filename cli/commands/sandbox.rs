//! `weir sandbox`: sandboxes that outlive a command.

mod native;
mod show;
mod supervise;
mod venvs;
mod vm;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use weir_backend::{BackendKind, Connected, LocalSandboxes, Sandbox, SandboxError, SandboxSpec, Sandboxes, StartKind};
use weir_daemon::paths::gateway_file;
use weir_daemon::runtime::new_runtime;
use weir_daemon::{files, fleet as joining};
use weir_limits::Unit;
use weir_limits::backend::FILE_BYTES;
use weir_native::ExecCommand;

use super::WEIR_FAILED;
use super::fleet::{self, WorkspaceArg};
use crate::output::{note, print, write_untrusted};
use crate::sandboxes::local_sandboxes;

#[derive(clap::Subcommand)]
#[command(after_help = "\
Exits with 3 if no sandbox has the id, 4 if it cannot be reached just now, and 5 if it is suspended.
`exec` and `bash` exit with the command's status, and with 125 for all of those.

Example:
  id=$(weir sandbox create)
  echo 'x = 6' | weir sandbox python $id
  echo 'x * 7' | weir sandbox python $id
  weir sandbox rm $id")]
pub(crate) enum Command {
    /// Make a sandbox, leave it running, and print its id
    #[command(after_help = "Example:\n  id=$(weir sandbox create --policy policy.yaml)")]
    Create(Box<Create>),
    /// List the sandboxes: with WEIR_GATEWAY set, those of the whole fleet
    #[command(after_help = "Example:\n  weir sandbox ls")]
    Ls {
        /// Only this machine's, even with WEIR_GATEWAY set
        #[arg(long, conflicts_with = "workspace")]
        local: bool,
        #[command(flatten)]
        within: WorkspaceArg,
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Run a command, with a terminal when there is one
    #[command(after_help = "Example:\n  weir sandbox exec $id -- bash")]
    Exec {
        id: String,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Run standard input as Python, which keeps its variables from call to call
    #[command(after_help = "Example:\n  echo '6 * 7' | weir sandbox python $id")]
    Python(Code),
    /// Run standard input as a shell script, with its time and output bounded
    #[command(after_help = "Example:\n  echo 'make test' | weir sandbox bash $id --timeout 30s")]
    Bash(Code),
    /// Copy a file to standard output
    #[command(after_help = "Example:\n  weir sandbox read $id report.csv > report.csv")]
    Read(Place),
    /// Copy standard input to a file
    #[command(after_help = "Example:\n  weir sandbox write $id orders.json < orders.json")]
    Write(Place),
    /// List a directory
    #[command(after_help = "Example:\n  weir sandbox files $id /tmp")]
    Files {
        id: String,
        #[arg(default_value = ".")]
        path: String,
        /// As a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Stop everything in a sandbox, keeping its memory
    #[command(after_help = "Example:\n  weir sandbox suspend $id")]
    Suspend { id: String },
    /// Let a suspended sandbox go on, or start a stopped one
    #[command(after_help = "Example:\n  weir sandbox resume $id")]
    Resume { id: String },
    /// End sandboxes and delete their files
    #[command(after_help = "Example:\n  weir sandbox rm $id")]
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Have the gateway forget a sandbox, with its token, own policy and logs. If it runs, it keeps its last policy
    #[command(after_help = "Example:\n  weir sandbox forget $id --workspace research")]
    Forget {
        id: String,
        #[command(flatten)]
        within: WorkspaceArg,
    },
    #[command(hide = true)]
    Supervise {
        id: String,
        #[arg(long)]
        new: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Create {
    /// The policy. Without one, only what --allow names can be reached
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Open ports 443 and 80 of a host, or the port given, to every program and method. Deny rules still win
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<String>,
    #[arg(long, value_name = "PROFILE", help = crate::args::PROVIDER_HELP)]
    provider: Vec<String>,
    /// Pass a variable in, or set one
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Append a record of every decision to this file, as OCSF, one JSON object a line
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// What confines it: native or vm
    #[arg(long, default_value_t)]
    backend: BackendKind,
    /// The image of a VM
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Suspend it once it has had no call for this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = time)]
    suspend_after: Option<Duration>,
    /// A label of your own, which `ls` shows
    #[arg(long, value_name = "KEY=VALUE", value_parser = tag)]
    tag: Vec<(String, String)>,
    /// Take its image, variables and resources from one of the gateway's templates
    #[arg(long, value_name = "NAME", conflicts_with_all = ["image", "env"])]
    template: Option<String>,
    #[command(flatten)]
    within: WorkspaceArg,
}

#[derive(clap::Args)]
pub(crate) struct Code {
    id: String,
    /// Interrupt it after this long, such as 30s. The default, and the most, is backend.operation_timeout
    #[arg(long, value_name = "TIME", value_parser = time)]
    timeout: Option<Duration>,
    /// Print the whole result as a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Place {
    id: String,
    /// From /home/user, unless it is absolute
    path: String,
}

impl Command {
    pub(crate) fn run(self) -> ExitCode {
        let gives_status = matches!(self, Self::Exec { .. } | Self::Bash(_));
        let failed = |status| ExitCode::from(if gives_status { WEIR_FAILED } else { status });
        let outcome = match self {
            Self::Supervise { id, new } => supervise::run(&id, new),
            Self::Ls { local: false, within, json } if within.workspace.is_some() || gateway_file().is_some() => {
                fleet::run(async |remote| fleet::sandboxes::list(remote, &within, json).await)
            }
            Self::Forget { id, within } => {
                fleet::run(async |remote| fleet::sandboxes::forget(remote, &within, &id).await)
            }
            command => local_sandboxes().and_then(|local| {
                let runtime = new_runtime()?;
                let outcome = runtime.block_on(command.perform(&local));
                runtime.shutdown_background();
                Ok(outcome.map_or_else(|error| failed(report(&error)), ExitCode::from))
            }),
        };
        outcome.unwrap_or_else(|failure| {
            failure.report();
            failed(1)
        })
    }

    async fn perform(self, local: &LocalSandboxes) -> Result<u8, SandboxError> {
        match self {
            Self::Create(create) => {
                let (template, mut spec) = (create.template.clone(), create.spec());
                if let Some(name) = template
                    && let Err(failure) = fleet::templates::apply(&name, &mut spec).await
                {
                    failure.report();
                    return Ok(1);
                }
                print(io::stdout(), &format!("{}\n", local.create(&spec).await?.id()));
            }
            Self::Ls { json, .. } => show::sandboxes(&local.list().await?, json),
            Self::Exec { id, command } => {
                return exec(local, &id, ExecCommand { command, ..ExecCommand::default() }).await;
            }
            Self::Python(Code { id, timeout, json }) => {
                let result = open(local, &id).await?.run_python(&text(input()?)?, timeout).await?;
                return Ok(show::python(&result, json));
            }
            Self::Bash(Code { id, timeout, json }) => {
                let result = open(local, &id).await?.run_bash(&text(input()?)?, timeout).await;
                let result = result.map_err(about("cannot run the script"))?;
                return Ok(show::bash(&result, json));
            }
            Self::Read(Place { id, path }) => read(&*open(local, &id).await?, &path).await?,
            Self::Write(Place { id, path }) => {
                open(local, &id).await?.write_file(&path, &input()?).await.map_err(about(&path))?;
            }
            Self::Files { id, path, json } => {
                show::listing(&open(local, &id).await?.list_files(&path).await.map_err(about(&path))?, json);
            }
            Self::Suspend { id } => local.suspend(&id).await?,
            Self::Resume { id } => drop(announced(local.connect(&id).await?)),
            Self::Rm { ids } => {
                let mut status = 0;
                for id in ids {
                    status = joining::remove_sandbox(local, &id, &crate::output::reporter())
                        .await
                        .map_or_else(|error| report(&error), |()| status);
                }
                return Ok(status);
            }
            Self::Supervise { .. } | Self::Forget { .. } => unreachable!("each makes its own runtime"),
        }
        Ok(0)
    }
}

impl Create {
    fn spec(self) -> SandboxSpec {
        let Self {
            policy, allow, provider, env, config, audit_log, backend, image, suspend_after, tag, within, ..
        } = self;
        let tags = tag.into_iter().collect();
        let placed = SandboxSpec { workspace: within.workspace, ..SandboxSpec::default() };
        SandboxSpec {
            backend,
            image,
            policy,
            allow,
            config,
            audit_log,
            env,
            credentials: true,
            providers: provider,
            suspend_after,
            tags,
            ..placed
        }
    }
}

/// Prints the error, and gives its exit status.
fn report(error: &SandboxError) -> u8 {
    note(error);
    match error {
        SandboxError::Unknown(_) => 3,
        SandboxError::Unreachable { .. } => 4,
        SandboxError::Suspended(_) => 5,
        _ => 1,
    }
}

async fn open(local: &LocalSandboxes, id: &str) -> Result<Arc<dyn Sandbox>, SandboxError> {
    local.connect_unless_suspended(id).await.map(announced)
}

fn announced(Connected { backend, start }: Connected) -> Arc<dyn Sandbox> {
    if start == StartKind::Cold {
        let id = backend.id();
        note(format_args!("sandbox {id} started cold: its files are whole, and its processes and variables are gone"));
    }
    backend
}

async fn exec(local: &LocalSandboxes, id: &str, exec: ExecCommand) -> Result<u8, SandboxError> {
    open(local, id).await?;
    exec.relay(local.exec(id, exec.request()).await?).await.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => SandboxError::Malformed,
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            SandboxError::Unreachable { id: id.into(), cause: "it was suspended or ended while the command ran".into() }
        }
        _ => about("the command's output")(SandboxError::Failed(error)),
    })
}

/// In as many operations as the file's size takes.
async fn read(backend: &dyn Sandbox, path: &str) -> Result<(), SandboxError> {
    let (mut offset, mut end) = (0, u64::MAX);
    while offset < end {
        let content = backend.read_file(path, offset, end - offset).await.map_err(about(path))?;
        // A file that grows meanwhile must not keep us here for ever.
        end = if content.bytes.is_empty() { offset } else { end.min(content.size) };
        offset += content.bytes.len() as u64;
        if write_untrusted(io::stdout(), &content.bytes).is_err() {
            break;
        }
    }
    Ok(())
}

fn input() -> Result<Vec<u8>, SandboxError> {
    files::read_bounded(io::stdin(), FILE_BYTES.row().ceiling)
        .map_err(SandboxError::Failed)
        .map_err(about("standard input"))
}

fn text(bytes: Vec<u8>) -> Result<String, SandboxError> {
    String::from_utf8(bytes).map_err(|error| about("standard input")(SandboxError::Failed(io::Error::other(error))))
}

/// For `map_err`: names what an operation failed on.
fn about(subject: &str) -> impl Fn(SandboxError) -> SandboxError {
    move |error| match error {
        SandboxError::Failed(cause) => {
            SandboxError::Failed(io::Error::new(cause.kind(), format!("{}: {cause}", subject.escape_debug())))
        }
        other => other,
    }
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = || text.parse::<u64>().ok()?.checked_mul(1000);
    let time = Unit::Milliseconds.parse(text).or_else(seconds).filter(|time| *time > 0);
    time.map(Duration::from_millis).ok_or("it is a whole number of ms, s, m, h or d, such as 30s, and more than zero")
}

fn tag(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).ok_or("it is KEY=VALUE")
}
