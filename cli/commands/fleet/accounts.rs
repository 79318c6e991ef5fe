//! This module implements `weir workspace` and `weir token`, which manage a gateway's tenants and
//! their access tokens.
//!
//! A tenant is called a *workspace*. A token is handed out in an *access file*, which also has the
//! gateway's address and CA.

use std::io;
use std::path::PathBuf;

use serde_json::json;
use weir_gateway::proto::{Enrollment, NewToken, Role};

use super::connection::{GatewayConnection, WorkspaceArg, call, collect_pages};
use super::table::{print_table, unix_seconds};
use crate::error::CliError;
use crate::output::{note, print};

/// The workspace name under which the gateway lists admin tokens, which belong to no workspace.
const ADMIN_WORKSPACE: &str = "*";

/// The subcommands of `weir workspace`.
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir workspace create research")]
pub(crate) enum WorkspaceCommand {
    /// Create a workspace
    #[command(after_help = "Example:\n  weir workspace create research")]
    Create {
        /// The name of the new workspace
        name: String,
    },
    /// List the workspaces
    #[command(after_help = "Example:\n  weir workspace ls")]
    Ls {
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove a workspace that has no templates or live sandboxes, with its tokens, policies and
    /// logs
    #[command(after_help = "Example:\n  weir workspace rm research")]
    Rm {
        /// The name of the workspace
        name: String,
    },
}

/// The subcommands of `weir token`.
#[derive(clap::Subcommand)]
#[command(after_help = "\
Example:
  weir token create --workspace research --label ann --out ann.toml
  WEIR_GATEWAY=ann.toml weir sandbox ls")]
pub(crate) enum TokenCommand {
    /// Create a token, and write the access file that its holder names in WEIR_GATEWAY
    #[command(after_help = "Example:\n  weir token create --sandbox builder --out builder.toml")]
    Create {
        /// What the token is allowed to do
        #[arg(long, value_enum, default_value_t = RoleArg::User, conflicts_with = "sandbox")]
        role: RoleArg,
        /// Enrol a sandbox with this name, and create its supervisor's token, which replaces any
        /// earlier one
        #[arg(long, value_name = "NAME")]
        sandbox: Option<String>,
        /// A label for the token, which `ls` shows
        #[arg(
            long,
            default_value = "",
            hide_default_value = true,
            conflicts_with = "sandbox"
        )]
        label: String,
        /// Write the access file to this path, readable only by you [default: standard output]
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
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Revoke a token immediately, on every replica of the gateway
    #[command(after_help = "Example:\n  weir token revoke 3fa91c07")]
    Revoke {
        /// The id of the token, as `ls` shows it
        id: String,
    },
}

/// The roles that `--role` accepts.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum RoleArg {
    /// Manage everything, in every workspace
    Admin,
    /// Manage one workspace's templates, policies, sandboxes and logs
    User,
    /// Only start new sandboxes in one workspace
    Enroller,
}

impl WorkspaceCommand {
    /// Runs the subcommand against the gateway.
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        let unscoped = WorkspaceArg::default();
        match self {
            Self::Create { name } => {
                call!(gateway, create_workspace, unscoped.named(&name))?;
            }
            Self::Rm { name } => {
                call!(gateway, delete_workspace, unscoped.named(&name))?;
            }
            Self::Ls { json } => {
                let names = gateway.workspaces(&unscoped).await?;
                print_table(
                    names.iter().map(|name| json!({ "name": name })).collect(),
                    &["name"],
                    json,
                );
            }
        }
        Ok(())
    }
}

impl TokenCommand {
    /// Runs the subcommand against the gateway.
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        match self {
            Self::Create {
                role,
                sandbox,
                label,
                out,
                within,
            } => {
                let workspace = within.name();
                let role = Role::from(role).into();
                let created = match sandbox {
                    Some(name) => call!(
                        gateway,
                        enroll,
                        Enrollment {
                            workspace,
                            name,
                            ..Enrollment::default()
                        }
                    )?,
                    None => call!(
                        gateway,
                        create_token,
                        NewToken {
                            workspace,
                            role,
                            label
                        }
                    )?,
                };
                note(format_args!(
                    "made the token {}",
                    created.token.unwrap_or_default().id.escape_debug()
                ));

                let access = gateway.access.with_token(&created.secret);
                match out {
                    Some(path) => access
                        .write(&path)
                        .map_err(CliError::cannot(format!("write {}", path.display())))?,
                    None => print(io::stdout(), &access.to_toml()),
                }
            }
            Self::Revoke { id } => {
                call!(gateway, revoke_token, WorkspaceArg::default().named(&id))?;
            }
            Self::Ls { within, json } => list_tokens(gateway, &within, json).await?,
        }
        Ok(())
    }
}

async fn list_tokens(
    gateway: &GatewayConnection,
    within: &WorkspaceArg,
    as_json: bool,
) -> Result<(), CliError> {
    let mut workspaces = gateway.workspaces(within).await?;
    if within.workspace.is_none() {
        workspaces.insert(0, ADMIN_WORKSPACE.into());
    }

    let mut rows = Vec::new();
    for workspace in workspaces {
        let fetch_page = async |listing| {
            call!(gateway, list_tokens, listing).map(|page| (page.tokens, page.next))
        };
        for token in collect_pages(&workspace, fetch_page).await? {
            rows.push(json!({
                "id": token.id,
                "role": token.role().as_str_name().trim_start_matches("ROLE_").to_lowercase(),
                "workspace": token.workspace,
                "sandbox": token.sandbox,
                "created": unix_seconds(token.created),
                "label": token.label,
            }));
        }
    }
    print_table(
        rows,
        &["id", "role", "workspace", "sandbox", "created", "label"],
        as_json,
    );
    Ok(())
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
