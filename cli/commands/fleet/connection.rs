//! This module connects to the gateway that `WEIR_GATEWAY` names, and has the helpers that all
//! fleet commands share.
//!
//! The variable is the path of an *access file*, which has the gateway's address, its CA and a
//! bearer token.

use std::process::ExitCode;

use weir_daemon::paths::gateway_file;
use weir_daemon::runtime::new_runtime;
use weir_gateway::proto::{Empty, Listing, Named, Role};
use weir_gateway::{CallError, Client, GatewayAccess};
use weir_limits::Limits;

use crate::error::CliError;

/// The page size to request. The gateway lowers it to its own maximum.
pub(super) const MAX_PAGE_SIZE: u32 = u32::MAX;

/// Calls the gRPC method `$method` on a [`GatewayConnection`], and awaits the response.
macro_rules! call {
    ($gateway:expr, $method:ident, $request:expr) => {
        $gateway
            .client
            .call($gateway.client.rpc().$method($request))
            .await
    };
}
pub(super) use call;

/// Runs a command that needs a gateway, on a new runtime.
pub(crate) fn run(
    command: impl AsyncFnOnce(&GatewayConnection) -> Result<(), CliError>,
) -> Result<ExitCode, CliError> {
    let gateway = GatewayConnection::new()?;
    new_runtime()?.block_on(command(&gateway))?;
    Ok(ExitCode::SUCCESS)
}

/// A client for a gateway, with the address and the token that it uses.
pub(crate) struct GatewayConnection {
    pub(super) access: GatewayAccess,
    pub(super) client: Client,
}

impl GatewayConnection {
    /// Reads the access file that `WEIR_GATEWAY` names. The network connection is made at the first
    /// call.
    pub(super) fn new() -> Result<Self, CliError> {
        let Some(file) = gateway_file() else {
            return Err(CliError::new(
                "this needs a gateway: set WEIR_GATEWAY to a file such as the admin.toml that \
                 `weir gateway` writes",
            ));
        };
        let access = GatewayAccess::read(&file).map_err(CliError::new)?;
        Ok(Self {
            client: Client::new(&access, &Limits::default())?,
            access,
        })
    }

    /// Returns the workspaces that a list should cover: the selected one, or else all that the
    /// token can see.
    pub(super) async fn workspaces(
        &self,
        selected: &WorkspaceArg,
    ) -> Result<Vec<String>, CliError> {
        if let Some(name) = &selected.workspace {
            return Ok(vec![name.clone()]);
        }
        let token = call!(self, who_am_i, Empty {})?;
        if token.role() != Role::Admin {
            return Ok(vec![token.workspace]);
        }
        let fetch_page = async |listing| {
            call!(self, list_workspaces, listing).map(|page| (page.names, page.next))
        };
        // The list of workspaces does not itself belong to a workspace.
        let no_workspace = "";
        collect_pages(no_workspace, fetch_page).await
    }
}

/// The `--workspace` flag.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct WorkspaceArg {
    /// The workspace at the gateway [default: the token's own. For an admin it is `default`, or all
    /// of them in a list]
    #[arg(long, value_name = "NAME")]
    pub(crate) workspace: Option<String>,
}

impl WorkspaceArg {
    /// Returns the workspace's name for a request. An empty name lets the gateway choose the
    /// default.
    pub(super) fn name(&self) -> String {
        self.workspace.clone().unwrap_or_default()
    }

    /// Returns the message that identifies the item `name` in this workspace.
    pub(super) fn named(&self, name: &str) -> Named {
        Named {
            workspace: self.name(),
            name: name.into(),
        }
    }
}

/// Fetches every page of a list. `fetch_page` returns one page's entries, and a cursor that is
/// empty on the last page.
pub(super) async fn collect_pages<T>(
    workspace: &str,
    fetch_page: impl AsyncFn(Listing) -> Result<(Vec<T>, String), CallError>,
) -> Result<Vec<T>, CliError> {
    let mut all_entries = Vec::new();
    let mut after = String::new();
    loop {
        let (entries, next) = fetch_page(Listing {
            workspace: workspace.into(),
            after,
            size: MAX_PAGE_SIZE,
        })
        .await?;
        all_entries.extend(entries);
        if next.is_empty() {
            return Ok(all_entries);
        }
        after = next;
    }
}
