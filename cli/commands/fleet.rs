//! The commands that go through a gateway, and what they share.

pub(crate) mod accounts;
pub(crate) mod logs;
pub(crate) mod proposals;
pub(crate) mod revisions;
pub(crate) mod sandboxes;
mod table;
pub(crate) mod templates;

use std::process::ExitCode;

use weir_gateway::proto::{Empty, Listing, Named, Role};
use weir_gateway::{Access, CallError, Client};
use weir_limits::Limits;

use crate::Failure;
use crate::places::gateway_file;
use crate::runtime::runtime;

/// As many entries as a gateway will give at once.
const PAGE: u32 = u32::MAX;

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Workspace {
    /// The workspace at the gateway [default: the token's own; for an admin `default`, or in a list all]
    #[arg(long, value_name = "NAME")]
    pub(crate) workspace: Option<String>,
}

/// The gateway that `WEIR_GATEWAY` leads to.
pub(crate) struct Remote {
    access: Access,
    client: Client,
}

/// Makes one of the contract's calls.
macro_rules! call {
    ($remote:expr, $call:ident, $request:expr) => {
        $remote.client.answer($remote.client.rpc().$call($request)).await
    };
}
use call;

/// Runs a command that makes no sense without a gateway.
pub(crate) fn run(command: impl AsyncFnOnce(&Remote) -> Result<(), Failure>) -> Result<ExitCode, Failure> {
    let remote = Remote::new()?;
    runtime()?.block_on(command(&remote)).map(|()| ExitCode::SUCCESS)
}

impl Remote {
    pub(crate) fn new() -> Result<Self, Failure> {
        let unset =
            "this needs a gateway: set WEIR_GATEWAY to a file such as the admin.toml that `weir gateway` writes";
        let access = Access::read(&gateway_file().ok_or_else(|| Failure::new(unset))?).map_err(Failure::new)?;
        Ok(Self { client: Client::new(&access, &Limits::default())?, access })
    }

    /// Those that a list covers: the one named, or else all that the token can see.
    async fn workspaces(&self, asked: &Workspace) -> Result<Vec<String>, Failure> {
        if let Some(name) = &asked.workspace {
            return Ok(vec![name.clone()]);
        }
        let me = call!(self, who_am_i, Empty {})?;
        if me.role() != Role::Admin {
            return Ok(vec![me.workspace]);
        }
        pages("", async |listing| call!(self, list_workspaces, listing).map(|page| (page.names, page.next))).await
    }
}

impl Workspace {
    fn name(&self) -> String {
        self.workspace.clone().unwrap_or_default()
    }

    fn named(&self, name: &str) -> Named {
        Named { workspace: self.name(), name: name.into() }
    }
}

/// Every page of a list. `page` gives one page's entries and its `next`.
async fn pages<T>(
    workspace: &str,
    page: impl AsyncFn(Listing) -> Result<(Vec<T>, String), CallError>,
) -> Result<Vec<T>, Failure> {
    let (mut all, mut after) = (Vec::new(), String::new());
    loop {
        let (entries, next) = page(Listing { workspace: workspace.into(), after, size: PAGE }).await?;
        all.extend(entries);
        if next.is_empty() {
            return Ok(all);
        }
        after = next;
    }
}
