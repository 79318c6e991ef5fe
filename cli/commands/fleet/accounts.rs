//! `weir workspace` and `weir token`.

use std::io;
use std::path::PathBuf;

use serde_json::json;
use weir_gateway::proto::{Enrollment, NewToken, Role};

use super::table::{seconds, show};
use super::{Remote, Workspace, call, pages};
use crate::{Failure, note, print};

#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir workspace create research")]
pub(crate) enum WorkspaceCommand {
    /// Make a workspace
    #[command(after_help = "Example:\n  weir workspace create research")]
    Create { name: String },
    /// List the workspaces
    #[command(after_help = "Example:\n  weir workspace ls")]
    Ls {
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove a workspace that has no templates or live sandboxes, with its tokens, policies and logs
    #[command(after_help = "Example:\n  weir workspace rm research")]
    Rm { name: String },
}

#[derive(clap::Subcommand)]
#[command(after_help = "\
Example:
  weir token create --workspace research --label ann --out ann.toml
  WEIR_GATEWAY=ann.toml weir sandbox ls")]
pub(crate) enum TokenCommand {
    /// Make a token, and give the file that WEIR_GATEWAY names for its holder
    #[command(after_help = "Example:\n  weir token create --sandbox builder --out builder.toml")]
    Create {
        /// What it may do
        #[arg(long, value_enum, default_value_t = Holder::User, conflicts_with = "sandbox")]
        role: Holder,
        /// Enrol a sandbox of this name, and make its supervisor's token, which replaces any earlier one
        #[arg(long, value_name = "NAME")]
        sandbox: Option<String>,
        /// Words of your own, which `ls` shows
        #[arg(long, default_value = "", hide_default_value = true, conflicts_with = "sandbox")]
        label: String,
        /// Write it to this file, for you alone to read [default: standard output]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        within: Workspace,
    },
    /// List the tokens, without their secrets
    #[command(after_help = "Example:\n  weir token ls --workspace research")]
    Ls {
        #[command(flatten)]
        within: Workspace,
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Make a token useless, at once and on every gateway
    #[command(after_help = "Example:\n  weir token revoke 3fa91c07")]
    Revoke {
        /// As `ls` shows it
        id: String,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Holder {
    /// Everything, in every workspace
    Admin,
    /// One workspace's templates, policies, sandboxes and logs
    User,
    /// Only start new sandboxes in one workspace
    Enroller,
}

impl WorkspaceCommand {
    pub(crate) async fn run(self, remote: &Remote) -> Result<(), Failure> {
        let anywhere = Workspace::default();
        match self {
            Self::Create { name } => call!(remote, create_workspace, anywhere.named(&name)).map(drop)?,
            Self::Rm { name } => call!(remote, delete_workspace, anywhere.named(&name)).map(drop)?,
            Self::Ls { json } => {
                let names = remote.workspaces(&anywhere).await?;
                show(names.iter().map(|name| json!({ "name": name })).collect(), &["name"], json);
            }
        }
        Ok(())
    }
}

impl TokenCommand {
    pub(crate) async fn run(self, remote: &Remote) -> Result<(), Failure> {
        match self {
            Self::Create { role, sandbox, label, out, within } => {
                let (workspace, role) = (within.name(), Role::from(role).into());
                let made = match sandbox {
                    Some(name) => call!(remote, enroll, Enrollment { workspace, name, ..Enrollment::default() })?,
                    None => call!(remote, create_token, NewToken { workspace, role, label })?,
                };
                note(format_args!("made the token {}", made.token.unwrap_or_default().id.escape_debug()));
                let access = remote.access.with_token(&made.secret);
                match out {
                    Some(path) => access.write(&path).map_err(Failure::to(format!("write {}", path.display())))?,
                    None => print(io::stdout(), &access.to_toml()),
                }
            }
            Self::Revoke { id } => call!(remote, revoke_token, Workspace::default().named(&id)).map(drop)?,
            Self::Ls { within, json } => {
                let (admins, mut rows) = (within.workspace.is_none().then(|| "*".to_owned()), Vec::new());
                for workspace in admins.into_iter().chain(remote.workspaces(&within).await?) {
                    let page = async |listing| call!(remote, list_tokens, listing).map(|page| (page.tokens, page.next));
                    rows.extend(pages(&workspace, page).await?.into_iter().map(|token| {
                        json!({
                            "id": token.id,
                            "role": token.role().as_str_name().trim_start_matches("ROLE_").to_lowercase(),
                            "workspace": token.workspace,
                            "sandbox": token.sandbox,
                            "created": seconds(token.created),
                            "label": token.label,
                        })
                    }));
                }
                show(rows, &["id", "role", "workspace", "sandbox", "created", "label"], json);
            }
        }
        Ok(())
    }
}

impl From<Holder> for Role {
    fn from(holder: Holder) -> Self {
        match holder {
            Holder::Admin => Self::Admin,
            Holder::User => Self::User,
            Holder::Enroller => Self::Enroller,
        }
    }
}
