//! The commands of `weir policy` that work on a gateway's revisions.

use std::io;
use std::path::PathBuf;

use serde_json::json;
use weir_daemon::files::read;
use weir_gateway::proto::{History, Push, Pushed, Which};
use weir_limits::gateway::POLICY_BYTES;

use super::table::{print_table, unix_seconds};
use super::{GatewayConnection, MAX_PAGE_SIZE, WorkspaceArg, call};
use crate::error::CliError;
use crate::output::{print, write_untrusted};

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
        scope: ScopeArgs,
    },
    /// List the gateway's revisions, and how many running sandboxes have loaded or refused each
    #[command(after_help = "Example:\n  weir policy history --workspace research")]
    History {
        #[command(flatten)]
        scope: ScopeArgs,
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
        scope: ScopeArgs,
    },
    /// Print one of the gateway's revisions
    #[command(after_help = "Example:\n  weir policy show 3 > policy.yaml")]
    Show {
        /// Its version [default: the one to enforce]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        version: Option<u64>,
        #[command(flatten)]
        scope: ScopeArgs,
    },
    /// List the revisions that one sandbox has tried, in order, and why any did not load
    #[command(after_help = "Example:\n  weir policy status --sandbox builder")]
    Status {
        /// Its name
        #[arg(long, value_name = "NAME")]
        sandbox: String,
        #[command(flatten)]
        within: WorkspaceArg,
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct ScopeArgs {
    /// This sandbox's own policy, which outranks its workspace's
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    sandbox: Option<String>,
    #[command(flatten)]
    within: WorkspaceArg,
}

impl Command {
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        match self {
            Self::Push { file, inherit, note, scope } => {
                let text = file.as_ref().map(|path| read(path, POLICY_BYTES)).transpose()?.unwrap_or_default().into();
                let file = file.map(|path| path.display().to_string()).unwrap_or_default();
                let Which { workspace, sandbox, .. } = scope.which(None);
                print_pushed(&call!(gateway, push_policy, Push { workspace, sandbox, text, note, inherit, file })?);
            }
            Self::Rollback { version, scope } => print_pushed(&call!(gateway, rollback_policy, scope.which(version))?),
            Self::Show { version, scope } => {
                let revision = call!(gateway, get_policy, scope.which(version))?.revision;
                let _ = write_untrusted(
                    io::stdout(),
                    &revision.ok_or_else(|| CliError::new("no policy has been pushed"))?.text,
                );
            }
            Self::History { scope, json } => print_history(gateway, scope.which(None), json).await?,
            Self::Status { sandbox, within, json } => {
                let rows = call!(gateway, list_outcomes, within.named(&sandbox))?.outcomes.into_iter().map(|outcome| {
                    json!({
                        "revision": outcome.revision.unwrap_or_default().to_string(),
                        "time": unix_seconds(outcome.time),
                        "status": if outcome.error.is_empty() { "loaded" } else { "failed" },
                        "error": outcome.error,
                    })
                });
                print_table(rows.collect(), &["revision", "time", "status", "error"], json);
            }
        }
        Ok(())
    }
}

impl ScopeArgs {
    fn which(self, version: Option<u64>) -> Which {
        Which {
            workspace: self.within.name(),
            sandbox: self.sandbox.unwrap_or_default(),
            version: version.unwrap_or(0),
        }
    }
}

async fn print_history(
    gateway: &GatewayConnection,
    Which { workspace, sandbox, .. }: Which,
    json: bool,
) -> Result<(), CliError> {
    let (mut request, mut rows) = (History { workspace, sandbox, before: 0, size: MAX_PAGE_SIZE }, Vec::new());
    while rows.is_empty() || request.before > 0 {
        let page = call!(gateway, list_revisions, request.clone())?;
        if page.revisions.is_empty() {
            break;
        }
        request.before = page.next;
        rows.extend(page.revisions.into_iter().map(|revision| {
            json!({
                "version": revision.id.unwrap_or_default().version,
                "created": unix_seconds(revision.created),
                "policy": revision.sha256.get(..12).unwrap_or("inherited"),
                "sha256": revision.sha256,
                "token": revision.author,
                "loaded": revision.loaded,
                "failed": revision.failed,
                "note": revision.note,
            })
        }));
    }
    print_table(rows, &["version", "created", "policy", "token", "loaded", "failed", "note"], json);
    Ok(())
}

pub(super) fn print_pushed(pushed: &Pushed) {
    for warning in &pushed.warnings {
        let _ = write_untrusted(io::stderr(), format!("{warning}\n").as_bytes());
    }
    print(io::stdout(), &format!("revision {}\n", pushed.version));
}
