//! This module reads the audit logs that a gateway has collected, for `weir logs`.

use std::time::Duration;

use weir_gateway::proto::LogQuery;

use super::connection::{GatewayConnection, WorkspaceArg, call};
use crate::error::CliError;
use crate::output::note;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The phase of `weir logs` in which a read is made.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReadMode {
    /// The read fetches the lines that are already stored. Any failure is an error.
    Backlog,
    /// The read first waits for the poll interval. It ignores a transient failure, since the next
    /// read tries again.
    Follow,
}

/// A position in the logs of one sandbox, of one workspace, or of every workspace that the token
/// can see.
pub(crate) struct LogCursor<'a> {
    gateway: &'a GatewayConnection,
    /// The next query to send, for each workspace.
    queries: Vec<LogQuery>,
}

impl<'a> LogCursor<'a> {
    /// Creates a cursor at the start of the logs, or about `tail` lines before the end of each
    /// workspace's log.
    pub(crate) async fn new(
        gateway: &'a GatewayConnection,
        within: &WorkspaceArg,
        sandbox: Option<&str>,
        tail: Option<u32>,
    ) -> Result<Self, CliError> {
        let workspaces = if sandbox.is_some() {
            vec![within.name()]
        } else {
            gateway.workspaces(within).await?
        };
        let query = |workspace| LogQuery {
            workspace,
            sandbox: sandbox.unwrap_or_default().into(),
            after: 0,
            tail,
        };
        Ok(Self {
            gateway,
            queries: workspaces.into_iter().map(query).collect(),
        })
    }

    /// Calls `on_line` with the sandbox's name and the text of each line that has arrived since the
    /// last call.
    ///
    /// It stops and returns false as soon as `on_line` returns false.
    pub(crate) async fn read(
        &mut self,
        mode: ReadMode,
        mut on_line: impl FnMut(&str, &[u8]) -> bool,
    ) -> Result<bool, CliError> {
        if mode == ReadMode::Follow {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let has_several_workspaces = self.queries.len() > 1;
        for query in &mut self.queries {
            let mut more = true;
            while more {
                let page = match call!(self.gateway, read_logs, query.clone()) {
                    Err(error) if mode == ReadMode::Follow && error.is_transient() => break,
                    page => page?,
                };
                query.after = page.next;
                query.tail = None;
                more = page.more;

                for stored in page.batches {
                    let name = if has_several_workspaces {
                        format!("{}/{}", query.workspace, stored.sandbox)
                    } else {
                        stored.sandbox
                    };
                    let name = name.escape_debug().to_string();
                    let batch = stored.batch.unwrap_or_default();
                    if batch.dropped > 0 {
                        note(format_args!(
                            "{name} could not send {} records",
                            batch.dropped
                        ));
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
