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
use weir_delegate::{Pass, Reaped, ReaperConfig, Threads};
use weir_limits::Limits;

use crate::config::Config;
use crate::output::age;
use crate::places::{sandboxes, state_dir};
use crate::runtime::{Admin, catch, runtime};
use crate::{Failure, note, print};

/// The owner of a conversation, unless one is named. It comes from no variable, since MCP hosts pass on few.
pub(crate) const OWNER: &str = "default";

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
        operator: Operator,
    },
    /// Delete conversations, with their memory and sandboxes
    #[command(after_help = "Example:\n  weir thread rm my-project")]
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Whose they are
        #[arg(long, value_name = "NAME", default_value = OWNER)]
        owner: String,
        #[command(flatten)]
        operator: Operator,
    },
}

#[derive(clap::Args)]
#[command(mut_arg("admin", |admin| admin.requires("worker").conflicts_with("dry_run")))]
#[command(after_help = "\
It does nothing until the operator file has `enabled = true` under [reaper]. Idle is the limit reaper.idle.

Example:
  weir reap --dry-run")]
pub(crate) struct Reap {
    /// Say what a pass would remove, even if the reaper is not enabled, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Stay, and do this host's part of each sweep that the Temporal server under [temporal] schedules
    #[arg(long, conflicts_with = "dry_run")]
    worker: bool,
    #[command(flatten)]
    admin: Admin,
    #[command(flatten)]
    operator: Operator,
}

#[derive(clap::Args)]
pub(crate) struct Operator {
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        match self {
            Self::Ls { json, operator } => operator.with(async |threads, _| list(threads, json).await),
            Self::Rm { ids, owner, operator } => operator.with(async |threads, _| {
                let mut status = ExitCode::SUCCESS;
                for id in ids {
                    match threads.remove(&owner, &id).await {
                        Ok(true) => continue,
                        Ok(false) => note(format_args!("no conversation of {owner:?} has the id {id:?}")),
                        Err(error) => Failure::from(error).report(),
                    }
                    status = ExitCode::FAILURE;
                }
                Ok(status)
            }),
        }
    }
}

/// Prints a page at a time.
async fn list(threads: &Threads, as_json: bool) -> Result<ExitCode, Failure> {
    let sandboxes = sandboxes()?.list().await.map_err(Failure::new)?;
    let states: HashMap<_, _> = sandboxes.into_iter().map(|one| (one.id, one.state.to_string())).collect();
    let row =
        |[id, owner, idle, sandbox, state]: [&str; 5]| format!("{id:23} {owner:11} {idle:5} {sandbox:13} {state}\n");
    print(io::stdout(), &if as_json { "[".into() } else { row(["ID", "OWNER", "IDLE", "SANDBOX", "STATE"]) });
    let mut last = None;
    while let page @ [_, ..] = &threads.list(last.as_ref()).await?[..] {
        for thread in page {
            let (key, id) = (&thread.key, thread.sandbox.as_ref().map(|sandbox| sandbox.id.as_str()));
            let state = match &thread.sandbox {
                _ if thread.retiring => "retiring",
                None => "none",
                Some(sandbox) if sandbox.host != threads.host() => "elsewhere",
                Some(sandbox) => states.get(&sandbox.id).map_or("gone", String::as_str),
            };
            let text = if as_json {
                let updated = thread.updated_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
                let fields =
                    json!({"id": key.id, "owner": key.owner, "updated": updated, "sandbox": id, "state": state});
                format!("{}{fields}", if last.is_some() { "," } else { "" })
            } else {
                row([&key.id, &key.owner, &age(thread.updated_at), id.unwrap_or("-"), state])
            };
            print(io::stdout(), &text);
            last = Some(key.clone());
        }
    }
    print(io::stdout(), if as_json { "]\n" } else { "" });
    Ok(ExitCode::SUCCESS)
}

impl Reap {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        if self.worker {
            return self.work();
        }
        self.operator.with(async |threads, config| {
            match threads.reap(config, self.dry_run, SystemTime::now()).await? {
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
    fn work(&self) -> Result<ExitCode, Failure> {
        let (config, state) = (Config::load(self.operator.config.as_deref())?, state_dir()?);
        let missing = || Failure::new("--worker needs `address` under [temporal] in the operator file");
        let section = config.temporal.as_ref().ok_or_else(missing)?;
        runtime()?.block_on(async {
            let (mut terminate, limits) = (catch(SignalKind::terminate())?, Limits::new(&config.settings));
            tokio::select! {
                biased;
                outcome = super::schedule::work(&config, section, &state, &limits) => outcome.map(|()| ExitCode::SUCCESS),
                failure = self.admin.bind(&limits)? => Err(failure),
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

impl Operator {
    fn with(
        &self,
        work: impl AsyncFnOnce(&Threads, ReaperConfig) -> Result<ExitCode, Failure>,
    ) -> Result<ExitCode, Failure> {
        let config = Config::load(self.config.as_deref())?;
        runtime()?.block_on(async {
            let (limits, sandboxes) = (Limits::new(&config.settings), Arc::new(sandboxes()?));
            let threads = Threads::open(&config.delegate, &limits, &state_dir()?, sandboxes).await?;
            let outcome = work(&threads, config.reaper).await;
            threads.close().await;
            outcome
        })
    }
}
