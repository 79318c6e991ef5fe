//! The command line: a module for each family of commands.

mod answer;
mod conversations;
mod delegate;
mod demo;
mod doctor;
mod fleet;
mod gateway;
mod image;
mod limits;
mod logs;
mod middleware;
mod policy;
mod proposals;
mod proxy;
mod recover;
mod reference;
mod run;
mod sandbox;
mod schedule;
mod schema;
mod top;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;

use crate::error::CliError;
use crate::output;

/// The exit status when the fault is weir's, and not that of the command that it was to run.
const WEIR_FAILED: u8 = 125;

/// Runs an untrusted program in a sandbox whose only way out is its own supervisor
#[derive(Parser)]
#[command(name = "weir", version)]
#[command(after_help = "Examples:\n  weir demo\n  weir run --allow example.com -- curl https://example.com")]
enum Command {
    /// Run a command in a new sandbox
    Run(run::Args),
    /// Keep sandboxes that outlive a command, and suspend and resume them
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Make and list the images that VMs start from
    #[command(subcommand)]
    Image(image::Command),
    /// Bring back the changes of a VM run that was cut short
    Recover(recover::Args),
    /// Serve one conversation's sub-agent and sandbox to an MCP host
    Mcp(delegate::McpArgs),
    /// Hand one task to a sub-agent, and print its answer
    Delegate(delegate::DelegateArgs),
    /// List and delete conversations
    #[command(subcommand)]
    Thread(conversations::Command),
    /// Delete idle conversations and orphaned sandboxes, in one pass
    Reap(conversations::ReapArgs),
    /// Run the supervisor alone, as an HTTP proxy
    Proxy(proxy::Args),
    /// Watch curl get one request through and another refused, offline
    #[command(after_help = "Example:\n  weir demo")]
    Demo,
    /// Check a policy, ask what it decides, or push it to a gateway
    #[command(subcommand)]
    Policy(policy::Command),
    /// Try out an inspection service, or print the key that signs calls to it
    #[command(subcommand)]
    Middleware(middleware::Command),
    /// Watch a supervisor: destinations, denials, questions and budgets
    Top(top::Args),
    /// List or answer the questions of `weir run --ask`
    Answer(answer::Args),
    /// Review the rules that agents have proposed
    Proposals(proposals::Args),
    /// Read an audit log, one line an event
    Logs(logs::Args),
    /// Run the control plane of a fleet: one place for policy, logs and templates
    Gateway(gateway::Args),
    /// Keep templates for sandboxes, at the gateway
    #[command(subcommand)]
    Template(fleet::templates::Command),
    /// Make and list the gateway's workspaces
    #[command(subcommand)]
    Workspace(fleet::accounts::WorkspaceCommand),
    /// Make, list and revoke the gateway's tokens
    #[command(subcommand)]
    Token(fleet::accounts::TokenCommand),
    /// List every limit, and the memory that they add up to
    Limits(limits::Args),
    /// Print the JSON Schema of a policy or of the operator file
    Schema(schema::Args),
    /// Say what this machine supports, and how to fix what it doesn't
    #[command(after_help = "Exits with 0 if `weir run` works.\n\nExample:\n  weir doctor")]
    Doctor,
    /// Print a shell's completions
    Completions(reference::CompletionsArgs),
    /// Write the man pages
    Man(reference::ManArgs),
}

/// Does what the process's arguments say.
pub(crate) fn run() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        // Status 2 would be taken for the command's own.
        Err(error) if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|name| name == "run") => {
            let _ = error.print();
            return ExitCode::from(WEIR_FAILED);
        }
        Err(error) if error.use_stderr() || std::io::stdout().is_terminal() => error.exit(),
        Err(help) => {
            output::print(std::io::stdout(), &help.to_string());
            return output::exit_status(ExitCode::SUCCESS, ExitCode::FAILURE);
        }
    };
    let failed = command.failure_status();
    if let Err(error) = command.protect_secrets() {
        CliError::cannot("turn off core dumps")(error).report();
        return failed;
    }
    output::exit_status(dispatch(command), failed)
}

impl Command {
    /// The exit status for a failure of weir's own. Some commands give status 1 another meaning.
    fn failure_status(&self) -> ExitCode {
        match self {
            Self::Run(_) | Self::Sandbox(sandbox::Command::Exec { .. } | sandbox::Command::Bash(_)) => {
                WEIR_FAILED.into()
            }
            Self::Policy(policy::Command::Explain(_)) => policy::BAD_INPUT.into(),
            _ => ExitCode::FAILURE,
        }
    }

    /// Keeps the keys that a long-running command holds out of core dumps.
    fn protect_secrets(&self) -> std::io::Result<()> {
        match self {
            Self::Run(_) | Self::Proxy(_) | Self::Gateway(_) | Self::Sandbox(sandbox::Command::Supervise { .. }) => {
                weir_sys::crash::protect_memory()
            }
            Self::Mcp(_) | Self::Delegate(_) | Self::Reap(_) => weir_sys::crash::limit_core_dumps(),
            _ => Ok(()),
        }
    }
}

fn dispatch(command: Command) -> ExitCode {
    let (outcome, on_failure) = match command {
        Command::Run(args) => {
            recover::remind();
            (args.run(), ExitCode::from(WEIR_FAILED))
        }
        Command::Proxy(args) => (args.run(), ExitCode::FAILURE),
        Command::Image(command) => (command.run(), ExitCode::FAILURE),
        Command::Recover(args) => (args.run(), ExitCode::FAILURE),
        Command::Mcp(args) => (args.run(), ExitCode::FAILURE),
        Command::Delegate(args) => (args.run(), ExitCode::FAILURE),
        Command::Thread(command) => (command.run(), ExitCode::FAILURE),
        Command::Reap(args) => (args.run(), ExitCode::FAILURE),
        Command::Demo => (demo::run(), ExitCode::FAILURE),
        Command::Top(args) => (args.run(), ExitCode::FAILURE),
        Command::Answer(args) => (args.run(), ExitCode::FAILURE),
        Command::Proposals(args) => (args.run(), ExitCode::FAILURE),
        Command::Logs(args) => (args.run(), ExitCode::FAILURE),
        Command::Limits(args) => (args.run(), ExitCode::FAILURE),
        Command::Middleware(command) => (command.run(), ExitCode::FAILURE),
        Command::Gateway(args) => (args.run(), ExitCode::FAILURE),
        Command::Template(command) => (fleet::run(async |remote| command.run(remote).await), ExitCode::FAILURE),
        Command::Workspace(command) => (fleet::run(async |remote| command.run(remote).await), ExitCode::FAILURE),
        Command::Token(command) => (fleet::run(async |remote| command.run(remote).await), ExitCode::FAILURE),
        Command::Man(args) => (args.run(), ExitCode::FAILURE),
        Command::Completions(args) => return args.run(),
        Command::Policy(command) => return policy::run(command),
        Command::Sandbox(command) => return command.run(),
        Command::Schema(args) => return args.run(),
        Command::Doctor => return doctor::run(),
    };
    outcome.unwrap_or_else(|failure| {
        failure.report();
        on_failure
    })
}
