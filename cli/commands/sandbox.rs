//! `weir sandbox` manages long-lived sandboxes, and runs code in them.
//!
//! Most subcommands are clients of a sandbox's control socket. The hidden `supervise` subcommand is
//! the process at the other end.

mod args;
mod show;
mod supervise;

use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use weir_backend::{Connected, LocalSandboxes, Sandbox, SandboxError, Sandboxes, StartKind};
use weir_daemon::files::read_bounded;
use weir_daemon::fleet::remove_sandbox;
use weir_daemon::paths::gateway_file;
use weir_daemon::runtime::new_runtime;
use weir_limits::backend::FILE_BYTES;
use weir_native::ExecCommand;

pub(crate) use self::args::Command;
use self::args::{CodeArgs, CreateArgs, FileArgs};
use super::{WEIR_FAILED, fleet};
use crate::error::CliError;
use crate::output::{note, print, reporter, write_untrusted};
use crate::sandboxes::local_sandboxes;

// These are the exit statuses of the subcommands. clap uses 2 for a usage error.
const EXIT_FAILURE: u8 = 1;
const EXIT_UNKNOWN_ID: u8 = 3;
const EXIT_UNREACHABLE: u8 = 4;
const EXIT_SUSPENDED: u8 = 5;

impl Command {
    /// Runs the subcommand, prints any error, and returns the exit status.
    pub(crate) fn run(self) -> ExitCode {
        // `exec` and `bash` exit with their command's status, so all of weir's own failures must
        // share one other status.
        let passes_status_on = matches!(self, Self::Exec { .. } | Self::Bash(_));
        let failure = |status| {
            ExitCode::from(if passes_status_on {
                WEIR_FAILED
            } else {
                status
            })
        };

        let outcome = match self {
            Self::Supervise { id, new } => supervise::run(&id, new),
            Self::Ls {
                local: false,
                scope,
                json,
            } if scope.workspace.is_some() || gateway_file().is_some() => {
                fleet::run(async |gateway| fleet::sandboxes::list(gateway, &scope, json).await)
            }
            Self::Forget { id, scope } => {
                fleet::run(async |gateway| fleet::sandboxes::forget(gateway, &scope, &id).await)
            }
            command => command.block_on_local().map(|outcome| match outcome {
                Ok(status) => ExitCode::from(status),
                Err(error) => failure(report_error(&error)),
            }),
        };
        outcome.unwrap_or_else(|error| {
            error.report();
            failure(EXIT_FAILURE)
        })
    }

    /// Runs a subcommand on this machine's sandboxes. The outer error means that the subcommand
    /// could not begin.
    fn block_on_local(self) -> Result<Result<u8, SandboxError>, CliError> {
        let sandboxes = local_sandboxes()?;
        let runtime = new_runtime()?;
        let outcome = runtime.block_on(self.run_local(&sandboxes));
        runtime.shutdown_background();
        Ok(outcome)
    }

    async fn run_local(self, sandboxes: &LocalSandboxes) -> Result<u8, SandboxError> {
        match self {
            Self::Create(args) => return create(sandboxes, *args).await,
            Self::Ls { json, .. } => show::sandboxes(&sandboxes.list().await?, json),
            Self::Exec { id, command } => {
                return exec(
                    sandboxes,
                    &id,
                    ExecCommand {
                        command,
                        ..ExecCommand::default()
                    },
                )
                .await;
            }
            Self::Python(CodeArgs { id, timeout, json }) => {
                let sandbox = connect(sandboxes, &id).await?;
                let result = sandbox.run_python(&read_stdin_text()?, timeout).await?;
                return Ok(show::python(&result, json));
            }
            Self::Bash(CodeArgs { id, timeout, json }) => {
                let sandbox = connect(sandboxes, &id).await?;
                let result = sandbox
                    .run_bash(&read_stdin_text()?, timeout)
                    .await
                    .map_err(with_subject("cannot run the script"))?;
                return Ok(show::bash(&result, json));
            }
            Self::Read(FileArgs { id, path }) => {
                let sandbox = connect(sandboxes, &id).await?;
                print_file(&*sandbox, &path).await?;
            }
            Self::Write(FileArgs { id, path }) => {
                let sandbox = connect(sandboxes, &id).await?;
                sandbox
                    .write_file(&path, &read_stdin()?)
                    .await
                    .map_err(with_subject(&path))?;
            }
            Self::Files { id, path, json } => {
                let sandbox = connect(sandboxes, &id).await?;
                show::listing(
                    &sandbox
                        .list_files(&path)
                        .await
                        .map_err(with_subject(&path))?,
                    json,
                );
            }
            Self::Suspend { id } => sandboxes.suspend(&id).await?,
            Self::Resume { id } => note_cold_start(&sandboxes.connect(&id).await?),
            Self::Rm { ids } => return Ok(remove_all(sandboxes, &ids).await),
            Self::Supervise { .. } | Self::Forget { .. } => {
                unreachable!("`run` handles these subcommands itself")
            }
        }
        Ok(0)
    }
}

async fn create(sandboxes: &LocalSandboxes, mut args: CreateArgs) -> Result<u8, SandboxError> {
    let template = args.template.take();
    let mut spec = args.into_spec();
    if let Some(template) = template
        && let Err(error) = fleet::templates::apply(&template, &mut spec).await
    {
        error.report();
        return Ok(EXIT_FAILURE);
    }
    let sandbox = sandboxes.create(&spec).await?;
    print(io::stdout(), &format!("{}\n", sandbox.id()));
    Ok(0)
}

/// Removes every sandbox that it can, and returns the exit status of the last failure.
async fn remove_all(sandboxes: &LocalSandboxes, ids: &[String]) -> u8 {
    let mut status = 0;
    for id in ids {
        if let Err(error) = remove_sandbox(sandboxes, id, &reporter()).await {
            status = report_error(&error);
        }
    }
    status
}

async fn exec(
    sandboxes: &LocalSandboxes,
    id: &str,
    command: ExecCommand,
) -> Result<u8, SandboxError> {
    // This starts the sandbox if it is stopped.
    connect(sandboxes, id).await?;
    let stream = sandboxes.exec(id, command.request()).await?;
    command
        .relay(stream)
        .await
        .map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => SandboxError::Malformed,
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                SandboxError::Unreachable {
                    id: id.into(),
                    cause: "it was suspended or ended while the command ran".into(),
                }
            }
            _ => io_failure("the command's output", &error),
        })
}

/// Copies a file to standard output, in as many reads as its size requires.
async fn print_file(sandbox: &dyn Sandbox, path: &str) -> Result<(), SandboxError> {
    let mut offset = 0;
    let mut end = u64::MAX;
    while offset < end {
        let content = sandbox
            .read_file(path, offset, end - offset)
            .await
            .map_err(with_subject(path))?;
        // The end only ever moves back, so that a file that keeps growing cannot keep this loop
        // going.
        end = end.min(content.size);
        offset += content.bytes.len() as u64;
        if content.bytes.is_empty() || write_untrusted(io::stdout(), &content.bytes).is_err() {
            break;
        }
    }
    Ok(())
}

/// Connects to a sandbox, starting it if it is stopped. A suspended sandbox is an error.
async fn connect(sandboxes: &LocalSandboxes, id: &str) -> Result<Arc<dyn Sandbox>, SandboxError> {
    let connected = sandboxes.connect_unless_suspended(id).await?;
    note_cold_start(&connected);
    Ok(connected.backend)
}

/// Tells the user if the sandbox had to be started without its memory.
fn note_cold_start(connected: &Connected) {
    if connected.start == StartKind::Cold {
        note(format_args!(
            "sandbox {} started cold: its files are whole, and its processes and \
             variables are gone",
            connected.backend.id()
        ));
    }
}

/// Prints the error, and returns the exit status for it.
fn report_error(error: &SandboxError) -> u8 {
    note(error);
    match error {
        SandboxError::Unknown(_) => EXIT_UNKNOWN_ID,
        SandboxError::Unreachable { .. } => EXIT_UNREACHABLE,
        SandboxError::Suspended(_) => EXIT_SUSPENDED,
        _ => EXIT_FAILURE,
    }
}

fn read_stdin() -> Result<Vec<u8>, SandboxError> {
    read_bounded(io::stdin(), FILE_BYTES.row().ceiling)
        .map_err(|error| io_failure("standard input", &error))
}

fn read_stdin_text() -> Result<String, SandboxError> {
    String::from_utf8(read_stdin()?)
        .map_err(|error| io_failure("standard input", &io::Error::other(error)))
}

/// Returns a function for `map_err` that names what an operation failed on. Errors about the
/// sandbox itself pass unchanged.
fn with_subject(subject: &str) -> impl Fn(SandboxError) -> SandboxError {
    move |error| match error {
        SandboxError::Failed(cause) => io_failure(subject, &cause),
        other => other,
    }
}

fn io_failure(subject: &str, cause: &io::Error) -> SandboxError {
    SandboxError::Failed(io::Error::new(
        cause.kind(),
        format!("{}: {cause}", subject.escape_debug()),
    ))
}
