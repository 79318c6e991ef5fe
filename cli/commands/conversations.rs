//! `weir thread` and `weir reap`: conversations, apart from any model or tool.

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
use weir_delegate::{Pass, Reaped, ReaperConfig, Threads};
use weir_limits::Limits;

use crate::args::AdminArgs;
use crate::error::CliError;
use crate::output::{format_age, note, print};
use crate::sandboxes::local_sandboxes;

/// The owner of a conversation, unless one is named. It comes from no variable, since MCP hosts pass on few.
pub(crate) const DEFAULT_OWNER: &str = "default";

#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir thread ls\n  weir thread rm my-project")]
pub(crate) enum Command {
    /// List the conversations
    #[command(after_help = "Example:\n  weir thread ls --json")]
    Ls {
        /// As a JSON array
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        operator: ConfigArg,
    },
    /// Delete conversations, with their memory and sandboxes
    #[command(after_help = "Example:\n  weir thread rm my-project")]
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Whose they are
        #[arg(long, value_name = "NAME", default_value = DEFAULT_OWNER)]
        owner: String,
        #[command(flatten)]
        operator: ConfigArg,
    },
}

#[derive(clap::Args)]
#[command(mut_arg("admin", |admin| admin.requires("worker").conflicts_with("dry_run")))]
#[command(after_help = "\
It does nothing until the operator file has `enabled = true` under [reaper]. Idle is the limit reaper.idle.

Example:
  weir reap --dry-run")]
pub(crate) struct ReapArgs {
    /// Say what a pass would remove, even if the reaper is not enabled, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Stay, and do this host's part of each sweep that the Temporal server under [temporal] schedules
    #[arg(long, conflicts_with = "dry_run")]
    worker: bool,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    operator: ConfigArg,
}

#[derive(clap::Args)]
pub(crate) struct ConfigArg {
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        match self {
            Self::Ls { json, operator } => {
                operator.with_conversations(async |conversations, _| list(conversations, json).await)
            }
            Self::Rm { ids, owner, operator } => operator.with_conversations(async |conversations, _| {
                let mut status = ExitCode::SUCCESS;
                for id in ids {
                    match conversations.remove(&owner, &id).await {
                        Ok(true) => continue,
                        Ok(false) => note(format_args!("no conversation of {owner:?} has the id {id:?}")),
                        Err(error) => CliError::from(error).report(),
                    }
                    status = ExitCode::FAILURE;
                }
                Ok(status)
            }),
        }
    }
}

/// Prints a page at a time.
async fn list(conversations: &Threads, as_json: bool) -> Result<ExitCode, CliError> {
    let sandboxes = local_sandboxes()?.list().await.map_err(CliError::new)?;
    let states: HashMap<_, _> = sandboxes.into_iter().map(|one| (one.id, one.state.to_string())).collect();
    let row =
        |[id, owner, idle, sandbox, state]: [&str; 5]| format!("{id:23} {owner:11} {idle:5} {sandbox:13} {state}\n");
    print(io::stdout(), &if as_json { "[".into() } else { row(["ID", "OWNER", "IDLE", "SANDBOX", "STATE"]) });
    let mut last = None;
    while let page @ [_, ..] = &conversations.list(last.as_ref()).await?[..] {
        for conversation in page {
            let (key, id) = (&conversation.key, conversation.sandbox.as_ref().map(|sandbox| sandbox.id.as_str()));
            let state = match &conversation.sandbox {
                _ if conversation.retiring => "retiring",
                None => "none",
                Some(sandbox) if sandbox.host != conversations.host() => "elsewhere",
                Some(sandbox) => states.get(&sandbox.id).map_or("gone", String::as_str),
            };
            let text = if as_json {
                let updated = conversation.updated_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
                let fields =
                    json!({"id": key.id, "owner": key.owner, "updated": updated, "sandbox": id, "state": state});
                format!("{}{fields}", if last.is_some() { "," } else { "" })
            } else {
                row([&key.id, &key.owner, &format_age(conversation.updated_at), id.unwrap_or("-"), state])
            };
            print(io::stdout(), &text);
            last = Some(key.clone());
        }
    }
    print(io::stdout(), if as_json { "]\n" } else { "" });
    Ok(ExitCode::SUCCESS)
}

impl ReapArgs {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        if self.worker {
            return self.run_worker();
        }
        self.operator.with_conversations(async |conversations, config| {
            match conversations.reap(config, self.dry_run, SystemTime::now()).await? {
                Pass::Off if config.enabled || self.dry_run => note("the reaper is off, since reaper.idle is 0"),
                Pass::Off => {
                    note("the reaper is off; see what --dry-run lists, then set `enabled = true` under [reaper]")
                }
                Pass::Overlapping => note("another pass is under way, so this one is skipped"),
                Pass::Done(done) if done.is_empty() => note("nothing is idle or orphaned"),
                Pass::Done(done) => return Ok(self.report(done)),
            }
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Every step can be taken twice, so a signal may end it anywhere.
    fn run_worker(&self) -> Result<ExitCode, CliError> {
        let (config, state) = (OperatorConfig::load(self.operator.config.as_deref())?, state_dir()?);
        let missing = || CliError::new("--worker needs `address` under [temporal] in the operator file");
        let section = config.temporal.as_ref().ok_or_else(missing)?;
        new_runtime()?.block_on(async {
            let (mut terminate, limits) = (catch_signal(SignalKind::terminate())?, Limits::new(&config.settings));
            tokio::select! {
                biased;
                outcome = super::schedule::run_worker(&config, section, &state, &limits) => outcome.map(|()| ExitCode::SUCCESS),
                error = self.admin.bind(&limits)? => Err(error),
                _ = terminate.recv() => Ok(ExitCode::SUCCESS),
            }
        })
    }

    fn report(&self, done: Vec<(Reaped, Result<(), weir_delegate::Error>)>) -> ExitCode {
        let (verb, mut status) = (if self.dry_run { "would remove" } else { "removed" }, ExitCode::SUCCESS);
        for (what, outcome) in done {
            match outcome {
                Ok(()) => print(io::stdout(), &format!("{verb} {what}\n")),
                Err(error) => {
                    note(format_args!("cannot remove {what}: {error}"));
                    status = ExitCode::FAILURE;
                }
            }
        }
        status
    }
}

impl ConfigArg {
    fn with_conversations(
        &self,
        work: impl AsyncFnOnce(&Threads, ReaperConfig) -> Result<ExitCode, CliError>,
    ) -> Result<ExitCode, CliError> {
        let config = OperatorConfig::load(self.config.as_deref())?;
        new_runtime()?.block_on(async {
            let (limits, sandboxes) = (Limits::new(&config.settings), Arc::new(local_sandboxes()?));
            let conversations = Threads::open(&config.delegate, &limits, &state_dir()?, sandboxes).await?;
            let outcome = work(&conversations, config.reaper).await;
            conversations.close().await;
            outcome
        })
    }
}
