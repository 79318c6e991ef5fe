//! The commands that go through a gateway, and what they share.

pub(crate) mod accounts;
pub(crate) mod logs;
pub(crate) mod proposals;
pub(crate) mod revisions;
pub(crate) mod sandboxes;
mod table;
pub(crate) mod templates;

use std::process::ExitCode;

use weir_daemon::paths::gateway_file;
use weir_daemon::runtime::new_runtime;
use weir_gateway::proto::{Empty, Listing, Named, Role};
use weir_gateway::{CallError, Client, GatewayAccess};
use weir_limits::Limits;

use crate::error::CliError;

/// As many entries as a gateway will give at once.
const MAX_PAGE_SIZE: u32 = u32::MAX;

#[derive(Clone, Default, clap::Args)]
pub(crate) struct WorkspaceArg {
    /// The workspace at the gateway [default: the token's own; for an admin `default`, or in a list all]
    #[arg(long, value_name = "NAME")]
    pub(crate) workspace: Option<String>,
}

/// The gateway that `WEIR_GATEWAY` leads to.
pub(crate) struct GatewayConnection {
    access: GatewayAccess,
    client: Client,
}

/// Makes one of the contract's calls.
macro_rules! call {
    ($remote:expr, $call:ident, $request:expr) => {
        $remote.client.call($remote.client.rpc().$call($request)).await
    };
}
use call;

/// Runs a command that makes no sense without a gateway.
pub(crate) fn run(command: impl AsyncFnOnce(&GatewayConnection) -> Result<(), CliError>) -> Result<ExitCode, CliError> {
    let gateway = GatewayConnection::new()?;
    new_runtime()?.block_on(command(&gateway)).map(|()| ExitCode::SUCCESS)
}

impl GatewayConnection {
    pub(crate) fn new() -> Result<Self, CliError> {
        let unset =
            "this needs a gateway: set WEIR_GATEWAY to a file such as the admin.toml that `weir gateway` writes";
        let access =
            GatewayAccess::read(&gateway_file().ok_or_else(|| CliError::new(unset))?).map_err(CliError::new)?;
        Ok(Self { client: Client::new(&access, &Limits::default())?, access })
    }

    /// Those that a list covers: the one named, or else all that the token can see.
    async fn workspaces(&self, selected: &WorkspaceArg) -> Result<Vec<String>, CliError> {
        if let Some(name) = &selected.workspace {
            return Ok(vec![name.clone()]);
        }
        let me = call!(self, who_am_i, Empty {})?;
        if me.role() != Role::Admin {
            return Ok(vec![me.workspace]);
        }
        collect_pages("", async |listing| call!(self, list_workspaces, listing).map(|page| (page.names, page.next)))
            .await
    }
}

impl WorkspaceArg {
    fn name(&self) -> String {
        self.workspace.clone().unwrap_or_default()
    }

    fn named(&self, name: &str) -> Named {
        Named { workspace: self.name(), name: name.into() }
    }
}

/// Every page of a list. `page` gives one page's entries and its `next`.
async fn collect_pages<T>(
    workspace: &str,
    fetch_page: impl AsyncFn(Listing) -> Result<(Vec<T>, String), CallError>,
) -> Result<Vec<T>, CliError> {
    let (mut all, mut after) = (Vec::new(), String::new());
    loop {
        let (entries, next) = fetch_page(Listing { workspace: workspace.into(), after, size: MAX_PAGE_SIZE }).await?;
        all.extend(entries);
        if next.is_empty() {
            return Ok(all);
        }
        after = next;
    }
}
