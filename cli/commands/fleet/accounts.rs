//! `weir workspace` and `weir token`.

use std::io;
use std::path::PathBuf;

use serde_json::json;
use weir_gateway::proto::{Enrollment, NewToken, Role};

use super::table::{print_table, unix_seconds};
use super::{GatewayConnection, WorkspaceArg, call, collect_pages};
use crate::error::CliError;
use crate::output::{note, print};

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
        #[arg(long, value_enum, default_value_t = RoleArg::User, conflicts_with = "sandbox")]
        role: RoleArg,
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
        within: WorkspaceArg,
    },
    /// List the tokens, without their secrets
    #[command(after_help = "Example:\n  weir token ls --workspace research")]
    Ls {
        #[command(flatten)]
        within: WorkspaceArg,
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
pub(crate) enum RoleArg {
    /// Everything, in every workspace
    Admin,
    /// One workspace's templates, policies, sandboxes and logs
    User,
    /// Only start new sandboxes in one workspace
    Enroller,
}

impl WorkspaceCommand {
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        let unscoped = WorkspaceArg::default();
        match self {
            Self::Create { name } => call!(gateway, create_workspace, unscoped.named(&name)).map(drop)?,
            Self::Rm { name } => call!(gateway, delete_workspace, unscoped.named(&name)).map(drop)?,
            Self::Ls { json } => {
                let names = gateway.workspaces(&unscoped).await?;
                print_table(names.iter().map(|name| json!({ "name": name })).collect(), &["name"], json);
            }
        }
        Ok(())
    }
}

impl TokenCommand {
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        match self {
            Self::Create { role, sandbox, label, out, within } => {
                let (workspace, role) = (within.name(), Role::from(role).into());
                let created = match sandbox {
                    Some(name) => call!(gateway, enroll, Enrollment { workspace, name, ..Enrollment::default() })?,
                    None => call!(gateway, create_token, NewToken { workspace, role, label })?,
                };
                note(format_args!("made the token {}", created.token.unwrap_or_default().id.escape_debug()));
                let access = gateway.access.with_token(&created.secret);
                match out {
                    Some(path) => access.write(&path).map_err(CliError::cannot(format!("write {}", path.display())))?,
                    None => print(io::stdout(), &access.to_toml()),
                }
            }
            Self::Revoke { id } => call!(gateway, revoke_token, WorkspaceArg::default().named(&id)).map(drop)?,
            Self::Ls { within, json } => {
                let (admins, mut rows) = (within.workspace.is_none().then(|| "*".to_owned()), Vec::new());
                for workspace in admins.into_iter().chain(gateway.workspaces(&within).await?) {
                    let page =
                        async |listing| call!(gateway, list_tokens, listing).map(|page| (page.tokens, page.next));
                    rows.extend(collect_pages(&workspace, page).await?.into_iter().map(|token| {
                        json!({
                            "id": token.id,
                            "role": token.role().as_str_name().trim_start_matches("ROLE_").to_lowercase(),
                            "workspace": token.workspace,
                            "sandbox": token.sandbox,
                            "created": unix_seconds(token.created),
                            "label": token.label,
                        })
                    }));
                }
                print_table(rows, &["id", "role", "workspace", "sandbox", "created", "label"], json);
            }
        }
        Ok(())
    }
}

impl From<RoleArg> for Role {
    fn from(role: RoleArg) -> Self {
        match role {
            RoleArg::Admin => Self::Admin,
            RoleArg::User => Self::User,
            RoleArg::Enroller => Self::Enroller,
        }
    }
}
