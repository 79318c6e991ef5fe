//! `weir delegate` and `weir mcp`: the two commands that hold a conversation.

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

/// As a shell reports Ctrl-C.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
#[command(after_help = "\
Progress goes to standard error, and the answer to standard output. The model is [delegate.model] in the operator file.

Example:
  weir delegate --thread triage --tool 'github__*' 'Which labels do the open issues of acme/app have most?'")]
pub(crate) struct DelegateArgs {
    /// The conversation, whose sandbox and memory last. Without one, nothing is kept
    #[arg(long, value_name = "ID")]
    thread: Option<String>,
    /// Give the sub-agent a tool, or all that match a glob, beside the core tools
    #[arg(long = "tool", value_name = "SERVER__TOOL")]
    tools: Vec<String>,
    /// What the sub-agent needs to know
    #[arg(long, value_name = "TEXT")]
    context: Option<String>,
    #[command(flatten)]
    caller: ConversationArgs,
    /// What the sub-agent is to do
    task: String,
}

#[derive(clap::Args)]
#[command(after_help = "\
An MCP host starts this, and speaks to it on standard input and output. All but sandbox__delegate work without a model.

Example:
  weir mcp --thread my-project

The same, in the host's list of servers:
  \"weir\": { \"command\": \"weir\", \"args\": [\"mcp\", \"--thread\", \"my-project\"] }")]
pub(crate) struct McpArgs {
    /// The conversation, whose sandbox and memory last
    #[arg(long, value_name = "ID")]
    thread: String,
    /// Serve only the skills, as prompts, and never open a sandbox
    #[arg(long, conflicts_with = "attach")]
    no_sandbox: bool,
    #[command(flatten)]
    caller: ConversationArgs,
}

#[derive(clap::Args)]
struct ConversationArgs {
    /// Use the sandbox that another process has open, and never create, resume, suspend or remove one
    #[arg(long, requires = "thread")]
    attach: bool,
    /// Whose conversation it is. Two owners may use the same id
    #[arg(long, value_name = "NAME", default_value = super::conversations::DEFAULT_OWNER)]
    owner: String,
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    admin: AdminArgs,
}

impl DelegateArgs {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let config = OperatorConfig::load(self.caller.config.as_deref())?;
        if config.delegate.model.is_none() {
            return Err(Error::NoModel.into());
        }
        if self.tools.is_empty() && config.delegate.needs_named_tools() {
            note("the sub-agent gets no tool server's tools: name some with --tool, or set delegate.core_tools");
        }
        let conversation_id = self.thread.clone().unwrap_or_else(|| format!("once-{:016x}", fastrand::u64(..)));
        let task = Task { task: self.task, context: self.context, tools: self.tools };
        self.caller.with_conversation(config, &conversation_id, async |delegator, conversation| {
            let outcome = run_turn(&conversation, &task).await;
            if self.thread.is_none() {
                delegator.threads().remove(&self.caller.owner, &conversation_id).await?;
                if outcome.is_err() {
                    note("without --thread, no file is kept for another try");
                }
            }
            outcome
        })
    }
}

async fn run_turn(conversation: &Conversation, task: &Task) -> Result<ExitCode, CliError> {
    let (stop, progress) = (shutdown_signal()?, |text: &str| note(printable(text)));
    let turn = conversation.begin().await?;
    let outcome = tokio::select! {
        outcome = turn.delegate(task, &progress) => Some(outcome),
        () = stop => None,
    };
    turn.notices().iter().for_each(|notice| progress(notice));
    if let Some(Ok(answer)) = &outcome {
        print(io::stdout(), &format!("{}\n", printable(answer)));
    }
    let ended = match outcome {
        // One that stopped has reported its receipts, so their files must stay.
        Some(Ok(_) | Err(Error::Unfinished { .. })) => turn.end().await,
        Some(Err(_)) | None => turn.fail().await,
    };
    let status =
        ended.map_err(|error| CliError::from(error).report()).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    Ok(if outcome.transpose()?.is_some() { status } else { INTERRUPTED.into() })
}

impl McpArgs {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let config = OperatorConfig::load(self.caller.config.as_deref())?;
        self.caller.with_conversation(config, &self.thread, async |_, conversation| {
            let conversation = if self.no_sandbox { conversation.without_sandbox() } else { conversation };
            weir_delegate::serve(
                conversation,
                tokio::io::stdin(),
                CheckedWriter(tokio::io::stdout()),
                shutdown_signal()?,
            )
            .await?;
            Ok(ExitCode::SUCCESS)
        })
    }
}

impl ConversationArgs {
    fn with_conversation(
        &self,
        config: OperatorConfig,
        conversation_id: &str,
        work: impl AsyncFnOnce(&Delegator, Conversation) -> Result<ExitCode, CliError>,
    ) -> Result<ExitCode, CliError> {
        let (runtime, limits) = (new_runtime()?, Limits::new(&config.settings));
        let outcome = runtime.block_on(async {
            let admin_server = self.admin.bind(&limits)?;
            // A gateway's revision would give it a network that its own policy does not.
            let sandboxes = Arc::new(local_sandboxes()?.with_gateway(None));
            let delegator = Delegator::open(config.delegate, &limits, &state_dir()?, sandboxes).await?;
            let conversation = delegator.conversation(&self.owner, conversation_id)?;
            let outcome = tokio::select! {
                biased;
                error = admin_server => Err(error),
                outcome = work(&delegator, if self.attach { conversation.attached() } else { conversation }) => outcome,
            };
            delegator.close().await;
            outcome
        });
        // A read of standard input cannot be interrupted.
        runtime.shutdown_background();
        outcome
    }
}

/// Ready at the first signal that asks weir to end, so that the turn can be ended first.
fn shutdown_signal() -> Result<impl Future<Output = ()>, CliError> {
    let mut terminate = catch_signal(SignalKind::terminate())?;
    let (mut interrupt, mut hangup) = (catch_signal(SignalKind::interrupt())?, catch_signal(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
