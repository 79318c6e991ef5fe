//! Reading the logs that a gateway keeps.

use std::time::Duration;

use weir_gateway::proto::LogQuery;

use super::{Remote, Workspace, call};
use crate::{Failure, note};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A place in the logs of one sandbox, of a workspace, or of every workspace that the token can see.
pub(crate) struct Cursor<'a> {
    remote: &'a Remote,
    queries: Vec<LogQuery>,
}

impl<'a> Cursor<'a> {
    /// With `tail`, it starts about that many lines before the end of each workspace's.
    pub(crate) async fn new(
        remote: &'a Remote,
        within: &Workspace,
        sandbox: Option<&str>,
        tail: Option<u32>,
    ) -> Result<Self, Failure> {
        let workspaces = if sandbox.is_some() { vec![within.name()] } else { remote.workspaces(within).await? };
        let query = |workspace| LogQuery { workspace, sandbox: sandbox.unwrap_or_default().into(), after: 0, tail };
        Ok(Self { remote, queries: workspaces.into_iter().map(query).collect() })
    }

    /// Gives `take` each line that has come since the last call, with the name of its sandbox. When `following`, it
    /// first pauses, and a gateway that is away is tried again by the next call. False if `take` has had enough.
    pub(crate) async fn read(
        &mut self,
        following: bool,
        mut take: impl FnMut(&str, &[u8]) -> bool,
    ) -> Result<bool, Failure> {
        if following {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let several = self.queries.len() > 1;
        for query in &mut self.queries {
            let mut more = true;
            while more {
                let page = match call!(self.remote, read_logs, query.clone()) {
                    Err(error) if following && error.is_transient() => break,
                    page => page?,
                };
                (query.after, query.tail, more) = (page.next, None, page.more);
                for stored in page.batches {
                    let name = if several { format!("{}/{}", query.workspace, stored.sandbox) } else { stored.sandbox };
                    let (name, batch) = (name.escape_debug().to_string(), stored.batch.unwrap_or_default());
                    if batch.dropped > 0 {
                        note(format_args!("{name} could not send {} records", batch.dropped));
                    }
                    if !batch.lines.iter().all(|line| take(&name, line)) {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }
}
