//! The commands of `weir policy` that work on a gateway's revisions.

use std::io;
use std::path::PathBuf;

use serde_json::json;
use weir_gateway::proto::{History, Push, Pushed, Which};
use weir_limits::gateway::POLICY_BYTES;

use super::table::{seconds, show};
use super::{PAGE, Remote, Workspace, call};
use crate::files::read;
use crate::output::untrusted;
use crate::{Failure, print};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Give the gateway a new revision, which running sandboxes take at once
    #[command(after_help = "Example:\n  weir policy push policy.yaml --note 'read only'")]
    Push {
        /// The policy
        #[arg(required_unless_present = "inherit")]
        file: Option<PathBuf>,
        /// In place of a file: have the sandbox follow its workspace's policy again
        #[arg(long, requires = "sandbox", conflicts_with = "file")]
        inherit: bool,
        /// Words of your own, which `history` shows
        #[arg(long, default_value = "", hide_default_value = true)]
        note: String,
        #[command(flatten)]
        scope: Scope,
    },
    /// List the gateway's revisions, and how many running sandboxes have loaded or refused each
    #[command(after_help = "Example:\n  weir policy history --workspace research")]
    History {
        #[command(flatten)]
        scope: Scope,
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Push an earlier revision again
    #[command(after_help = "Example:\n  weir policy rollback 3")]
    Rollback {
        /// Its version [default: the one before the newest]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        version: Option<u64>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Print one of the gateway's revisions
    #[command(after_help = "Example:\n  weir policy show 3 > policy.yaml")]
    Show {
        /// Its version [default: the one to enforce]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        version: Option<u64>,
        #[command(flatten)]
        scope: Scope,
    },
    /// List the revisions that one sandbox has tried, in order, and why any did not load
    #[command(after_help = "Example:\n  weir policy status --sandbox builder")]
    Status {
        /// Its name
        #[arg(long, value_name = "NAME")]
        sandbox: String,
        #[command(flatten)]
        within: Workspace,
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Scope {
    /// This sandbox's own policy, which outranks its workspace's
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    sandbox: Option<String>,
    #[command(flatten)]
    within: Workspace,
}

impl Command {
    pub(crate) async fn run(self, remote: &Remote) -> Result<(), Failure> {
        match self {
            Self::Push { file, inherit, note, scope } => {
                let text = file.as_ref().map(|path| read(path, POLICY_BYTES)).transpose()?.unwrap_or_default().into();
                let file = file.map(|path| path.display().to_string()).unwrap_or_default();
                let Which { workspace, sandbox, .. } = scope.which(None);
                announce(&call!(remote, push_policy, Push { workspace, sandbox, text, note, inherit, file })?);
            }
            Self::Rollback { version, scope } => announce(&call!(remote, rollback_policy, scope.which(version))?),
            Self::Show { version, scope } => {
                let revision = call!(remote, get_policy, scope.which(version))?.revision;
                let _ =
                    untrusted(io::stdout(), &revision.ok_or_else(|| Failure::new("no policy has been pushed"))?.text);
            }
            Self::History { scope, json } => history(remote, scope.which(None), json).await?,
            Self::Status { sandbox, within, json } => {
                let rows = call!(remote, list_outcomes, within.named(&sandbox))?.outcomes.into_iter().map(|outcome| {
                    json!({
                        "revision": outcome.revision.unwrap_or_default().to_string(),
                        "time": seconds(outcome.time),
                        "status": if outcome.error.is_empty() { "loaded" } else { "failed" },
                        "error": outcome.error,
                    })
                });
                show(rows.collect(), &["revision", "time", "status", "error"], json);
            }
        }
        Ok(())
    }
}

impl Scope {
    fn which(self, version: Option<u64>) -> Which {
        Which {
            workspace: self.within.name(),
            sandbox: self.sandbox.unwrap_or_default(),
            version: version.unwrap_or(0),
        }
    }
}

async fn history(remote: &Remote, Which { workspace, sandbox, .. }: Which, json: bool) -> Result<(), Failure> {
    let (mut asked, mut rows) = (History { workspace, sandbox, before: 0, size: PAGE }, Vec::new());
    while rows.is_empty() || asked.before > 0 {
        let page = call!(remote, list_revisions, asked.clone())?;
        if page.revisions.is_empty() {
            break;
        }
        asked.before = page.next;
        rows.extend(page.revisions.into_iter().map(|revision| {
            json!({
                "version": revision.id.unwrap_or_default().version,
                "created": seconds(revision.created),
                "policy": revision.sha256.get(..12).unwrap_or("inherited"),
                "sha256": revision.sha256,
                "token": revision.author,
                "loaded": revision.loaded,
                "failed": revision.failed,
                "note": revision.note,
            })
        }));
    }
    show(rows, &["version", "created", "policy", "token", "loaded", "failed", "note"], json);
    Ok(())
}

pub(super) fn announce(pushed: &Pushed) {
    for warning in &pushed.warnings {
        let _ = untrusted(io::stderr(), format!("{warning}\n").as_bytes());
    }
    print(io::stdout(), &format!("revision {}\n", pushed.version));
}
