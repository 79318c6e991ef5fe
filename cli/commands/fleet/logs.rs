//! Reading the logs that a gateway keeps.

use std::time::Duration;

use weir_gateway::proto::LogQuery;

use super::{GatewayConnection, WorkspaceArg, call};
use crate::error::CliError;
use crate::output::note;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A place in the logs of one sandbox, of a workspace, or of every workspace that the token can see.
pub(crate) struct LogCursor<'a> {
    gateway: &'a GatewayConnection,
    queries: Vec<LogQuery>,
}

impl<'a> LogCursor<'a> {
    /// With `tail`, it starts about that many lines before the end of each workspace's.
    pub(crate) async fn new(
        gateway: &'a GatewayConnection,
        within: &WorkspaceArg,
        sandbox: Option<&str>,
        tail: Option<u32>,
    ) -> Result<Self, CliError> {
        let workspaces = if sandbox.is_some() { vec![within.name()] } else { gateway.workspaces(within).await? };
        let query = |workspace| LogQuery { workspace, sandbox: sandbox.unwrap_or_default().into(), after: 0, tail };
        Ok(Self { gateway, queries: workspaces.into_iter().map(query).collect() })
    }

    /// Gives `take` each line that has come since the last call, with the name of its sandbox. When `following`, it
    /// first pauses, and a gateway that is away is tried again by the next call. False if `take` has had enough.
    pub(crate) async fn read(
        &mut self,
        following: bool,
        mut on_line: impl FnMut(&str, &[u8]) -> bool,
    ) -> Result<bool, CliError> {
        if following {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let has_several_workspaces = self.queries.len() > 1;
        for query in &mut self.queries {
            let mut more = true;
            while more {
                let page = match call!(self.gateway, read_logs, query.clone()) {
                    Err(error) if following && error.is_transient() => break,
                    page => page?,
                };
                (query.after, query.tail, more) = (page.next, None, page.more);
                for stored in page.batches {
                    let name = if has_several_workspaces {
                        format!("{}/{}", query.workspace, stored.sandbox)
                    } else {
                        stored.sandbox
                    };
                    let (name, batch) = (name.escape_debug().to_string(), stored.batch.unwrap_or_default());
                    if batch.dropped > 0 {
                        note(format_args!("{name} could not send {} records", batch.dropped));
                    }
                    if !batch.lines.iter().all(|line| on_line(&name, line)) {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }
}
