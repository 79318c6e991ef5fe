//! This module defines the top level of the command line, parses it, and runs the chosen
//! subcommand.

#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use super::{
    WEIR_FAILED, answer, conversations, delegate, demo, doctor, fleet, gateway, image, limits,
    logs, middleware, policy, proposals, proxy, recover, reference, run, sandbox, schema, top,
};
use crate::error::CliError;
use crate::{diagnostics, help, output};

// A new command must also be added to `help::COMMAND_GROUPS`.
/// Runs an untrusted program in a sandbox whose only way out is its own supervisor
#[derive(clap::Parser)]
#[command(name = "weir", version)]
#[command(after_help = "\
Examples:
  weir demo
  weir run --allow example.com -- curl https://example.com")]
enum Command {
    /// Run a command in a new sandbox
    Run(run::Args),
    /// Create, use, suspend and resume sandboxes that outlive a command
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Build, import and list the images that VMs boot from
    #[command(subcommand)]
    Image(image::Command),
    /// Copy back the file changes of a VM run that was interrupted
    Recover(recover::Args),
    /// Serve one conversation's sub-agent and sandbox to an MCP host
    Mcp(delegate::McpArgs),
    /// Give one task to a sub-agent, and print its answer
    Delegate(delegate::DelegateArgs),
    /// List and delete conversations
    #[command(subcommand)]
    Thread(conversations::Command),
    /// Delete idle conversations and orphaned sandboxes
    Reap(conversations::ReapArgs),
    /// Run the supervisor without a sandbox, as an HTTP proxy
    Proxy(proxy::Args),
    /// Show one curl request being allowed and another denied, offline
    #[command(after_help = "Example:\n  weir demo")]
    Demo,
    /// Validate a policy, explain its decisions, or push it to a gateway
    #[command(subcommand)]
    Policy(policy::Command),
    /// Test an inspection service, or print the key that signs calls to it
    #[command(subcommand)]
    Middleware(middleware::Command),
    /// Watch a supervisor's destinations, denials, questions and budgets
    Top(top::Args),
    /// List or answer the questions of `weir run --ask`
    Answer(answer::Args),
    /// Review the rules that agents have proposed
    Proposals(proposals::Args),
    /// Print an audit log, with one line for each event
    Logs(logs::Args),
    /// Run a fleet's control plane, which stores policies, logs and templates
    Gateway(gateway::Args),
    /// Manage the gateway's sandbox templates
    #[command(subcommand)]
    Template(fleet::templates::Command),
    /// Create, list and remove the gateway's workspaces
    #[command(subcommand)]
    Workspace(fleet::accounts::WorkspaceCommand),
    /// Create, list and revoke the gateway's access tokens
    #[command(subcommand)]
    Token(fleet::accounts::TokenCommand),
    /// List every limit, and the worst-case memory that they add up to
    Limits(limits::Args),
    /// Print the JSON Schema of a policy or of the operator file
    Schema(schema::Args),
    /// Check what this machine supports, and print fixes for what it does not
    #[command(after_help = "Exits with 0 if `weir run` works.\n\nExample:\n  weir doctor")]
    Doctor,
    /// Print a completion script for a shell
    Completions(reference::CompletionsArgs),
    /// Write the man pages to a directory
    Man(reference::ManArgs),
}

/// Parses the process's arguments, runs the subcommand, and returns the exit status.
pub(crate) fn run() -> ExitCode {
    let parsed = definition()
        .try_get_matches()
        .and_then(|mut matches| Command::from_arg_matches_mut(&mut matches));
    let command = match parsed {
        Ok(command) => command,
        Err(error) => return print_usage(&error),
    };

    let failure_status = command.failure_status();
    let status = command.run().unwrap_or_else(|error| {
        error.report();
        failure_status
    });
    output::exit_status(status, failure_status)
}

/// Returns clap's definition of the whole command line.
fn definition() -> clap::Command {
    help::group_commands(Command::command())
}

/// Prints a usage error, or the text of `--help` or `--version`, which clap also returns as an
/// error.
fn print_usage(error: &clap::Error) -> ExitCode {
    // For `weir run`, clap's usual status 2 could be mistaken for the status of the sandboxed
    // command.
    if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|name| name == "run") {
        let _ = error.print();
        return ExitCode::from(WEIR_FAILED);
    }
    if error.use_stderr() || io::stdout().is_terminal() {
        error.exit();
    }
    // clap ignores a failed write, so help that goes to a file or a pipe is written here.
    output::print(io::stdout(), &error.to_string());
    output::exit_status(ExitCode::SUCCESS, ExitCode::FAILURE)
}

impl Command {
    fn run(self) -> Result<ExitCode, CliError> {
        self.disable_core_dumps()
            .map_err(CliError::cannot("turn off core dumps"))?;
        diagnostics::init()?;

        match self {
            Self::Run(args) => {
                recover::remind();
                args.run()
            }
            Self::Sandbox(command) => Ok(command.run()),
            Self::Image(command) => command.run(),
            Self::Recover(args) => args.run(),
            Self::Mcp(args) => args.run(),
            Self::Delegate(args) => args.run(),
            Self::Thread(command) => command.run(),
            Self::Reap(args) => args.run(),
            Self::Proxy(args) => args.run(),
            Self::Demo => demo::run(),
            Self::Policy(command) => command.run(),
            Self::Middleware(command) => command.run(),
            Self::Top(args) => args.run(),
            Self::Answer(args) => args.run(),
            Self::Proposals(args) => args.run(),
            Self::Logs(args) => args.run(),
            Self::Gateway(args) => args.run(),
            Self::Template(command) => fleet::run(async |gateway| command.run(gateway).await),
            Self::Workspace(command) => fleet::run(async |gateway| command.run(gateway).await),
            Self::Token(command) => fleet::run(async |gateway| command.run(gateway).await),
            Self::Limits(args) => args.run(),
            Self::Schema(args) => Ok(args.run()),
            Self::Doctor => Ok(doctor::run()),
            Self::Completions(args) => Ok(args.run(definition())),
            Self::Man(args) => args.run(definition()),
        }
    }

    /// Returns the exit status for a failure of weir itself. It is not 1 for commands that give 1
    /// another meaning.
    fn failure_status(&self) -> ExitCode {
        match self {
            Self::Run(_)
            | Self::Sandbox(sandbox::Command::Exec { .. } | sandbox::Command::Bash(_)) => {
                WEIR_FAILED.into()
            }
            Self::Policy(policy::Command::Explain(_)) => policy::BAD_INPUT.into(),
            _ => ExitCode::FAILURE,
        }
    }

    /// Keeps the secrets in a long-running command's memory out of core dumps.
    fn disable_core_dumps(&self) -> io::Result<()> {
        match self {
            Self::Run(_)
            | Self::Proxy(_)
            | Self::Gateway(_)
            | Self::Sandbox(sandbox::Command::Supervise { .. }) => {
                weir_sys::crash::protect_memory()
            }
            Self::Mcp(_) | Self::Delegate(_) | Self::Reap(_) => weir_sys::crash::limit_core_dumps(),
            _ => Ok(()),
        }
    }
}
