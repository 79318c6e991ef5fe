//! This module implements the two commands that run a conversation with a sub-agent.
//!
//! `weir delegate` runs one task from the command line, and `weir mcp` serves the conversation to
//! an MCP host.
//!
//! A *conversation*, which the flags call a thread, keeps one sandbox between calls. A *turn* is
//! one period of its use.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use tokio::signal::unix::SignalKind;
use weir_daemon::OperatorConfig;
use weir_daemon::paths::state_dir;
use weir_daemon::runtime::{catch_signal, new_runtime};
use weir_delegate::{Conversation, Delegator, Error, Task, printable};
use weir_limits::Limits;

use crate::args::AdminArgs;
use crate::error::CliError;
use crate::output::{CheckedWriter, note, print};
use crate::sandboxes::local_sandboxes;

/// The exit status with which a shell reports Ctrl-C.
const INTERRUPTED: u8 = 130;

/// The arguments of `weir delegate`.
#[derive(clap::Args)]
#[command(after_help = "\
Progress goes to standard error, and the answer goes to standard output.
The model is set by [delegate.model] in the operator file.

Example:
  weir delegate --thread triage --tool 'github__*' 'Which labels do the open issues of acme/app have most?'")]
pub(crate) struct DelegateArgs {
    /// The id of a conversation, whose sandbox and memory are kept for later calls. Without one,
    /// nothing is kept
    #[arg(long, value_name = "ID")]
    thread: Option<String>,
    /// Give the sub-agent a tool, or every tool that matches a glob, in addition to the core tools
    #[arg(long = "tool", value_name = "SERVER__TOOL")]
    tools: Vec<String>,
    /// Background information for the sub-agent
    #[arg(long, value_name = "TEXT")]
    context: Option<String>,
    #[command(flatten)]
    conversation: ConversationArgs,
    /// The task for the sub-agent
    task: String,
}

/// The arguments of `weir mcp`.
#[derive(clap::Args)]
#[command(after_help = "\
An MCP host starts this command, and talks to it over standard input and output.
Every tool except sandbox__delegate works without a model.

Example:
  weir mcp --thread my-project

The same command, in the host's list of servers:
  \"weir\": { \"command\": \"weir\", \"args\": [\"mcp\", \"--thread\", \"my-project\"] }")]
pub(crate) struct McpArgs {
    /// The id of the conversation, whose sandbox and memory are kept for later calls
    #[arg(long, value_name = "ID")]
    thread: String,
    /// Serve only the skills, as prompts, and never open a sandbox
    #[arg(long, conflicts_with = "attach")]
    no_sandbox: bool,
    #[command(flatten)]
    conversation: ConversationArgs,
}

/// The flags that `weir delegate` and `weir mcp` share.
#[derive(clap::Args)]
struct ConversationArgs {
    /// Use the sandbox that another process has open, and never create, resume, suspend or remove
    /// one
    #[arg(long, requires = "thread")]
    attach: bool,
    /// The owner of the conversation. Different owners may use the same id
    #[arg(long, value_name = "NAME", default_value = super::conversations::DEFAULT_OWNER)]
    owner: String,
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    admin: AdminArgs,
}

impl DelegateArgs {
    /// Runs the task as one turn of a conversation, and prints the answer.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let config = OperatorConfig::load(self.conversation.config.as_deref())?;
        if config.delegate.model.is_none() {
            return Err(Error::NoModel.into());
        }
        if self.tools.is_empty() && config.delegate.needs_named_tools() {
            note(
                "the sub-agent gets no tool server's tools: name some with --tool, or set \
                 delegate.core_tools",
            );
        }

        let conversation_id = self
            .thread
            .clone()
            .unwrap_or_else(|| format!("once-{:016x}", fastrand::u64(..)));
        let task = Task {
            task: self.task,
            context: self.context,
            tools: self.tools,
        };
        self.conversation.with_conversation(
            config,
            &conversation_id,
            async |delegator, conversation| {
                let result = run_turn(&conversation, &task).await;
                if self.thread.is_none() {
                    delegator
                        .threads()
                        .remove(&self.conversation.owner, &conversation_id)
                        .await?;
                    if result.is_err() {
                        note("without --thread, no file is kept for another try");
                    }
                }
                result
            },
        )
    }
}

/// Runs `task` until it finishes or a signal arrives, prints the answer, and ends the turn.
async fn run_turn(conversation: &Conversation, task: &Task) -> Result<ExitCode, CliError> {
    let shutdown = shutdown_signal()?;
    let print_progress = |text: &str| note(printable(text));
    let turn = conversation.begin().await?;
    // This is `None` if a signal interrupted the task.
    let result = tokio::select! {
        result = turn.delegate(task, &print_progress) => Some(result),
        () = shutdown => None,
    };

    for notice in turn.notices() {
        print_progress(&notice);
    }
    if let Some(Ok(answer)) = &result {
        print(io::stdout(), &format!("{}\n", printable(answer)));
    }

    let ended = match result {
        // An unfinished task's error lists the files that it saved. Failing the turn could destroy
        // them with the sandbox.
        Some(Ok(_) | Err(Error::Unfinished { .. })) => turn.end().await,
        Some(Err(_)) | None => turn.fail().await,
    };
    let mut status = ExitCode::SUCCESS;
    if let Err(error) = ended {
        CliError::from(error).report();
        status = ExitCode::FAILURE;
    }
    match result {
        Some(Ok(_)) => Ok(status),
        Some(Err(error)) => Err(error.into()),
        None => Ok(INTERRUPTED.into()),
    }
}

impl McpArgs {
    /// Serves MCP on standard input and output until the host disconnects or a signal arrives.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let config = OperatorConfig::load(self.conversation.config.as_deref())?;
        self.conversation
            .with_conversation(config, &self.thread, async |_, conversation| {
                let conversation = if self.no_sandbox {
                    conversation.without_sandbox()
                } else {
                    conversation
                };
                let output = CheckedWriter(tokio::io::stdout());
                weir_delegate::serve(conversation, tokio::io::stdin(), output, shutdown_signal()?)
                    .await?;
                Ok(ExitCode::SUCCESS)
            })
    }
}

impl ConversationArgs {
    /// Opens the delegator and one conversation, runs `work` while serving the admin port, and
    /// closes them.
    fn with_conversation(
        &self,
        mut config: OperatorConfig,
        conversation_id: &str,
        work: impl AsyncFnOnce(&Delegator, Conversation) -> Result<ExitCode, CliError>,
    ) -> Result<ExitCode, CliError> {
        let runtime = new_runtime()?;
        let limits = Limits::new(&config.settings);
        let result = runtime.block_on(async {
            let admin_server = self.admin.bind(&limits)?;
            // The sandbox must not join a fleet: a gateway's policy could give it network access
            // that its own does not.
            let sandboxes = Arc::new(local_sandboxes()?.with_gateway(None));
            let network = config.take_network(Vec::new());
            let delegator = Delegator::open_with_network(
                config.delegate,
                network,
                &limits,
                &state_dir()?,
                sandboxes,
            )
            .await?;
            let conversation = delegator.conversation(&self.owner, conversation_id)?;
            let conversation = if self.attach {
                conversation.attached()
            } else {
                conversation
            };
            let result = tokio::select! {
                biased;
                error = admin_server => Err(error),
                result = work(&delegator, conversation) => result,
            };
            delegator.close().await;
            result
        });
        // A blocking read of standard input cannot be interrupted, so the runtime must not wait for
        // it.
        runtime.shutdown_background();
        result
    }
}

/// Returns a future that completes at the first SIGTERM, SIGINT or SIGHUP, so that the turn can be
/// ended cleanly.
fn shutdown_signal() -> Result<impl Future<Output = ()>, CliError> {
    let mut terminate = catch_signal(SignalKind::terminate())?;
    let mut interrupt = catch_signal(SignalKind::interrupt())?;
    let mut hangup = catch_signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
