//! This module handles the RPCs that store and read audit logs.
//!
//! A line is filed under the sandbox whose token sent it, whatever the line itself claims.

use bytes::Bytes;
use prost::Message;
use weir_limits::gateway::{LOG_BATCH, LOG_LINE_BYTES};
use weir_store::fleet::{EncodedLogBatch, MessageBody};

use super::auth::Principal;
use super::error::{Result, invalid, too_large};
use super::state::GatewayState;
use crate::proto::{Empty, LogBatch, LogPage, LogQuery, StoredLogs};

/// Stores a supervisor's batch of log lines, and responds once it has been committed.
pub(super) async fn push_logs(
    gateway: &GatewayState,
    principal: &Principal,
    batch: LogBatch,
) -> Result<Empty> {
    let token = principal.require_supervisor()?;
    gateway
        .limits
        .check(LOG_BATCH, batch.lines.len())
        .map_err(too_large("the batch"))?;
    for line in &batch.lines {
        gateway
            .limits
            .check(LOG_LINE_BYTES, line.len())
            .map_err(too_large("a line"))?;
        if line.contains(&b'\n') {
            return Err(invalid("a line must not hold a line break"));
        }
    }

    let encoded = EncodedLogBatch {
        encoded: batch.encode_to_vec(),
        lines: batch.lines.len().try_into().unwrap_or(u32::MAX),
        dropped: batch.dropped.try_into().unwrap_or(u32::MAX),
    };
    // Only one copy stays in memory while the call waits for the store.
    drop(batch);
    gateway
        .writes
        .store(token, MessageBody::Logs(encoded))
        .await?;
    Ok(Empty {})
}

/// Returns a page of logs, starting either at a cursor or at the last `tail` lines.
pub(super) async fn read_logs(
    gateway: &GatewayState,
    principal: &Principal,
    request: LogQuery,
) -> Result<LogPage> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_scope(&request.sandbox)?;
    let after = match request.tail {
        Some(lines) => {
            gateway
                .fleet
                .log_tail(&workspace, &request.sandbox, lines)
                .await?
        }
        None => request.after,
    };

    let page = gateway
        .fleet
        .logs(&workspace, &request.sandbox, after)
        .await?;
    let batches = page.batches.into_iter().map(|stored| StoredLogs {
        sandbox: stored.sandbox,
        batch: LogBatch::decode(Bytes::from(stored.encoded)).ok(),
    });
    Ok(LogPage {
        batches: batches.collect(),
        next: page.next,
        more: page.more,
    })
}
