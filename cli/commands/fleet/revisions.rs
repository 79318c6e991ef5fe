//! This module implements the subcommands of `weir policy` that manage the policy revisions stored
//! at a gateway.
//!
//! A *revision* is one numbered version of a policy. A workspace has a history of them, and a
//! sandbox may have its own.

use std::io;
use std::path::PathBuf;

use serde_json::json;
use weir_daemon::files::read;
use weir_gateway::proto::{History, Push, Pushed, Which as RevisionSelector};
use weir_limits::gateway::POLICY_BYTES;

use super::connection::{GatewayConnection, MAX_PAGE_SIZE, WorkspaceArg, call};
use super::table::{print_table, unix_seconds};
use crate::error::CliError;
use crate::output::{print, write_untrusted};

/// The number of hex digits of a policy's SHA-256 that the history table shows.
const SHORT_HASH_DIGITS: usize = 12;

/// The subcommands of `weir policy` that need a gateway.
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Upload a new revision to the gateway. Running sandboxes load it immediately
    #[command(after_help = "Example:\n  weir policy push policy.yaml --note 'read only'")]
    Push {
        /// The policy file
        #[arg(required_unless_present = "inherit")]
        file: Option<PathBuf>,
        /// Instead of uploading a file, make the sandbox follow its workspace's policy again
        #[arg(long, requires = "sandbox", conflicts_with = "file")]
        inherit: bool,
        /// A note about the revision, which `history` shows
        #[arg(long, default_value = "", hide_default_value = true)]
        note: String,
        #[command(flatten)]
        scope: ScopeArgs,
    },
    /// List the gateway's revisions, and how many running sandboxes have loaded or rejected each
    #[command(after_help = "Example:\n  weir policy history --workspace research")]
    History {
        #[command(flatten)]
        scope: ScopeArgs,
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Push an earlier revision again
    #[command(after_help = "Example:\n  weir policy rollback 3")]
    Rollback {
        /// The version to restore [default: the one before the newest]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        version: Option<u64>,
        #[command(flatten)]
        scope: ScopeArgs,
    },
    /// Print one of the gateway's revisions
    #[command(after_help = "Example:\n  weir policy show 3 > policy.yaml")]
    Show {
        /// The version to print [default: the one that sandboxes should enforce]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        version: Option<u64>,
        #[command(flatten)]
        scope: ScopeArgs,
    },
    /// List the revisions that one sandbox has tried to load, in order, with the error for each
    /// that failed
    #[command(after_help = "Example:\n  weir policy status --sandbox builder")]
    Status {
        /// The name of the sandbox
        #[arg(long, value_name = "NAME")]
        sandbox: String,
        #[command(flatten)]
        within: WorkspaceArg,
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
    },
}

/// The flags that select either a workspace's policy or one sandbox's own policy.
#[derive(clap::Args)]
pub(crate) struct ScopeArgs {
    /// Use this sandbox's own policy, which overrides its workspace's
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    sandbox: Option<String>,
    #[command(flatten)]
    within: WorkspaceArg,
}

impl Command {
    /// Runs the subcommand against the gateway.
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        match self {
            Self::Push {
                file,
                inherit,
                note,
                scope,
            } => {
                let text = match &file {
                    Some(path) => read(path, POLICY_BYTES)?,
                    None => Vec::new(),
                };
                let file = file
                    .map(|path| path.display().to_string())
                    .unwrap_or_default();
                let request = Push {
                    workspace: scope.within.name(),
                    sandbox: scope.sandbox.unwrap_or_default(),
                    text: text.into(),
                    note,
                    inherit,
                    file,
                };
                print_pushed(&call!(gateway, push_policy, request)?);
            }
            Self::Rollback { version, scope } => {
                print_pushed(&call!(gateway, rollback_policy, scope.select(version))?)
            }
            Self::Show { version, scope } => {
                let Some(revision) = call!(gateway, get_policy, scope.select(version))?.revision
                else {
                    return Err(CliError::new("no policy has been pushed"));
                };
                let _ = write_untrusted(io::stdout(), &revision.text);
            }
            Self::History { scope, json } => print_history(gateway, scope, json).await?,
            Self::Status {
                sandbox,
                within,
                json,
            } => {
                let outcomes = call!(gateway, list_outcomes, within.named(&sandbox))?.outcomes;
                let rows = outcomes.into_iter().map(|outcome| {
                    json!({
                        "revision": outcome.revision.unwrap_or_default().to_string(),
                        "time": unix_seconds(outcome.time),
                        "status": if outcome.error.is_empty() { "loaded" } else { "failed" },
                        "error": outcome.error,
                    })
                });
                print_table(
                    rows.collect(),
                    &["revision", "time", "status", "error"],
                    json,
                );
            }
        }
        Ok(())
    }
}

impl ScopeArgs {
    /// Returns the message that selects a revision in this scope. With no `version`, the gateway
    /// uses its default.
    fn select(self, version: Option<u64>) -> RevisionSelector {
        RevisionSelector {
            workspace: self.within.name(),
            sandbox: self.sandbox.unwrap_or_default(),
            version: version.unwrap_or(0),
        }
    }
}

async fn print_history(
    gateway: &GatewayConnection,
    scope: ScopeArgs,
    json: bool,
) -> Result<(), CliError> {
    let workspace = scope.within.name();
    let sandbox = scope.sandbox.unwrap_or_default();
    // The cursor is a version. It is 0 in a request for the first page, and in the response with
    // the last.
    let mut request = History {
        workspace,
        sandbox,
        before: 0,
        size: MAX_PAGE_SIZE,
    };
    let mut rows = Vec::new();
    loop {
        let page = call!(gateway, list_revisions, request.clone())?;
        if page.revisions.is_empty() {
            break;
        }
        rows.extend(page.revisions.into_iter().map(|revision| {
            json!({
                "version": revision.id.unwrap_or_default().version,
                "created": unix_seconds(revision.created),
                // A revision that makes a sandbox follow its workspace's policy has no text, and so
                // no digest.
                "policy": revision.sha256.get(..SHORT_HASH_DIGITS).unwrap_or("inherited"),
                "sha256": revision.sha256,
                "token": revision.author,
                "loaded": revision.loaded,
                "failed": revision.failed,
                "note": revision.note,
            })
        }));
        if page.next == 0 {
            break;
        }
        request.before = page.next;
    }
    print_table(
        rows,
        &[
            "version", "created", "policy", "token", "loaded", "failed", "note",
        ],
        json,
    );
    Ok(())
}

/// Prints the version of a new revision, and the warnings that the gateway has about it.
pub(super) fn print_pushed(pushed: &Pushed) {
    for warning in &pushed.warnings {
        let _ = write_untrusted(io::stderr(), format!("{warning}\n").as_bytes());
    }
    print(io::stdout(), &format!("revision {}\n", pushed.version));
}
