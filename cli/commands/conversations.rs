//! This module implements `weir thread`, which lists and deletes conversations, and `weir reap`,
//! which deletes the idle ones.
//!
//! A *conversation* is the sandbox and the memory that `weir delegate` and `weir mcp` keep between
//! calls. The command line calls it a thread. Neither command here needs a model or a tool server.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;
use tokio::signal::unix::SignalKind;
use weir_backend::Sandboxes;
use weir_daemon::OperatorConfig;
use weir_daemon::paths::state_dir;
use weir_daemon::runtime::{catch_signal, new_runtime};
use weir_delegate::{Pass, Reaped, ReaperConfig, Threads as ConversationManager};
use weir_limits::Limits;

use crate::args::AdminArgs;
use crate::error::CliError;
use crate::output::{format_age, note, print};
use crate::sandboxes::local_sandboxes;

/// The owner of a conversation when `--owner` is not given.
///
/// It does not come from an environment variable such as `USER`, because MCP hosts pass few
/// variables to their servers.
pub(crate) const DEFAULT_OWNER: &str = "default";

/// The subcommands of `weir thread`.
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir thread ls\n  weir thread rm my-project")]
pub(crate) enum Command {
    /// List the conversations
    #[command(after_help = "Example:\n  weir thread ls --json")]
    Ls {
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        operator: ConfigArg,
    },
    /// Delete conversations, with their memory and sandboxes
    #[command(after_help = "Example:\n  weir thread rm my-project")]
    Rm {
        /// The ids of the conversations
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// The owner of the conversations
        #[arg(long, value_name = "NAME", default_value = DEFAULT_OWNER)]
        owner: String,
        #[command(flatten)]
        operator: ConfigArg,
    },
}

/// The arguments of `weir reap`.
#[derive(clap::Args)]
#[command(mut_arg("admin", |admin| admin.requires("worker").conflicts_with("dry_run")))]
#[command(after_help = "\
The reaper does nothing until the operator file has `enabled = true` under [reaper].
A conversation is idle once it has been unused for the limit reaper.idle.

Example:
  weir reap --dry-run")]
pub(crate) struct ReapArgs {
    /// List what would be removed, even if the reaper is not enabled, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep running, and do this host's part of each sweep that the Temporal server in [temporal]
    /// schedules
    #[arg(long, conflicts_with = "dry_run")]
    worker: bool,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    operator: ConfigArg,
}

/// The `--config` flag of the commands in this module.
#[derive(clap::Args)]
pub(crate) struct ConfigArg {
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Command {
    /// Runs the subcommand.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        match self {
            Self::Ls { json, operator } => operator
                .with_conversations(async |conversations, _| list(conversations, json).await),
            Self::Rm {
                ids,
                owner,
                operator,
            } => operator.with_conversations(async |conversations, _| {
                Ok(remove(conversations, &owner, &ids).await)
            }),
        }
    }
}

/// Removes each conversation, and keeps going if one fails.
async fn remove(conversations: &ConversationManager, owner: &str, ids: &[String]) -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    for id in ids {
        match conversations.remove(owner, id).await {
            Ok(true) => continue,
            Ok(false) => note(format_args!(
                "no conversation of {owner:?} has the id {id:?}"
            )),
            Err(error) => CliError::from(error).report(),
        }
        status = ExitCode::FAILURE;
    }
    status
}

/// Prints every conversation. It prints each page as it is read, so memory use does not grow with
/// their number.
async fn list(conversations: &ConversationManager, as_json: bool) -> Result<ExitCode, CliError> {
    let sandboxes = local_sandboxes()?.list().await.map_err(CliError::new)?;
    let states: HashMap<_, _> = sandboxes
        .into_iter()
        .map(|sandbox| (sandbox.id, sandbox.state.to_string()))
        .collect();

    let header = if as_json {
        "[".into()
    } else {
        format_row("ID", "OWNER", "IDLE", "SANDBOX", "STATE")
    };
    print(io::stdout(), &header);
    let mut last_key = None;
    loop {
        let page = conversations.list(last_key.as_ref()).await?;
        if page.is_empty() {
            break;
        }
        for conversation in &page {
            let key = &conversation.key;
            let sandbox_id = conversation
                .sandbox
                .as_ref()
                .map(|sandbox| sandbox.id.as_str());
            let state = match &conversation.sandbox {
                _ if conversation.retiring => "retiring",
                None => "none",
                Some(sandbox) if sandbox.host != conversations.host() => "elsewhere",
                Some(sandbox) => states.get(&sandbox.id).map_or("gone", String::as_str),
            };
            let text = if as_json {
                let updated = conversation
                    .updated_at
                    .duration_since(UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_secs();
                let object = json!({
                    "id": key.id,
                    "owner": key.owner,
                    "updated": updated,
                    "sandbox": sandbox_id,
                    "state": state,
                });
                let separator = if last_key.is_some() { "," } else { "" };
                format!("{separator}{object}")
            } else {
                let idle = format_age(conversation.updated_at);
                format_row(&key.id, &key.owner, &idle, sandbox_id.unwrap_or("-"), state)
            };
            print(io::stdout(), &text);
            last_key = Some(key.clone());
        }
    }
    if as_json {
        print(io::stdout(), "]\n");
    }
    Ok(ExitCode::SUCCESS)
}

fn format_row(id: &str, owner: &str, idle: &str, sandbox: &str, state: &str) -> String {
    format!("{id:23} {owner:11} {idle:5} {sandbox:13} {state}\n")
}

impl ReapArgs {
    /// Runs one pass of the reaper, or with `--worker` serves passes until it is stopped.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        if self.worker {
            return self.run_worker();
        }
        self.operator
            .with_conversations(async |conversations, config| {
                match conversations
                    .reap(config, self.dry_run, SystemTime::now())
                    .await?
                {
                    Pass::Off if config.enabled || self.dry_run => {
                        note("the reaper is off, since reaper.idle is 0")
                    }
                    Pass::Off => note(
                        "the reaper is off; see what --dry-run lists, then set `enabled = true` \
                     under [reaper]",
                    ),
                    Pass::Overlapping => note("another pass is under way, so this one is skipped"),
                    Pass::Done(results) if results.is_empty() => {
                        note("nothing is idle or orphaned")
                    }
                    Pass::Done(results) => return Ok(self.print_results(results)),
                }
                Ok(ExitCode::SUCCESS)
            })
    }

    /// Runs as a Temporal worker. Every step of a sweep is idempotent, so a signal may stop the
    /// worker at any point.
    fn run_worker(&self) -> Result<ExitCode, CliError> {
        let config = OperatorConfig::load(self.operator.config.as_deref())?;
        let state_dir = state_dir()?;
        let Some(temporal) = &config.temporal else {
            return Err(CliError::new(
                "--worker needs `address` under [temporal] in the operator file",
            ));
        };

        new_runtime()?.block_on(async {
            let mut terminate = catch_signal(SignalKind::terminate())?;
            let limits = Limits::new(&config.settings);
            let worker = super::schedule::run_worker(&config, temporal, &state_dir, &limits);
            tokio::select! {
                biased;
                result = worker => result.map(|()| ExitCode::SUCCESS),
                error = self.admin.bind(&limits)? => Err(error),
                _ = terminate.recv() => Ok(ExitCode::SUCCESS),
            }
        })
    }

    fn print_results(&self, results: Vec<(Reaped, Result<(), weir_delegate::Error>)>) -> ExitCode {
        let verb = if self.dry_run {
            "would remove"
        } else {
            "removed"
        };
        let mut status = ExitCode::SUCCESS;
        for (item, result) in results {
            match result {
                Ok(()) => print(io::stdout(), &format!("{verb} {item}\n")),
                Err(error) => {
                    note(format_args!("cannot remove {item}: {error}"));
                    status = ExitCode::FAILURE;
                }
            }
        }
        status
    }
}

impl ConfigArg {
    /// Opens the store of conversations, runs `work` with it, and closes it.
    fn with_conversations(
        &self,
        work: impl AsyncFnOnce(&ConversationManager, ReaperConfig) -> Result<ExitCode, CliError>,
    ) -> Result<ExitCode, CliError> {
        let config = OperatorConfig::load(self.config.as_deref())?;
        new_runtime()?.block_on(async {
            let limits = Limits::new(&config.settings);
            let sandboxes = Arc::new(local_sandboxes()?);
            let conversations =
                ConversationManager::open(&config.delegate, &limits, &state_dir()?, sandboxes)
                    .await?;
            let result = work(&conversations, config.reaper).await;
            conversations.close().await;
            result
        })
    }
}
