//! Taking and giving logs. A line is filed under the token that sent it, whatever it says of itself.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use weir_limits::gateway::{LOG_BATCH, LOG_LINE_BYTES};
use weir_store::fleet::{EncodedLogBatch, MessageBody};

use super::auth::Principal;
use super::error::{Result, invalid, too_large};
use super::{GatewayState, write_batcher};
use crate::proto::{Empty, LogBatch, LogPage, LogQuery, StoredLogs};

pub(super) async fn push_logs(gateway: &Arc<GatewayState>, caller: &Principal, batch: LogBatch) -> Result<Empty> {
    let sandbox = caller.require_supervisor()?;
    gateway.limits.check(LOG_BATCH, batch.lines.len()).map_err(too_large("the batch"))?;
    for line in &batch.lines {
        gateway.limits.check(LOG_LINE_BYTES, line.len()).map_err(too_large("a line"))?;
        if line.contains(&b'\n') {
            return Err(invalid("a line must not hold a line break"));
        }
    }
    let (lines, dropped) = (batch.lines.len().try_into(), batch.dropped.try_into());
    let stored = EncodedLogBatch {
        encoded: batch.encode_to_vec(),
        lines: lines.unwrap_or(u32::MAX),
        dropped: dropped.unwrap_or(u32::MAX),
    };
    drop(batch);
    write_batcher::store_message(gateway, sandbox, MessageBody::Logs(stored)).await
}

pub(super) async fn read_logs(gateway: &GatewayState, caller: &Principal, query: LogQuery) -> Result<LogPage> {
    let workspace = caller.authorize_workspace(gateway, &query.workspace)?;
    gateway.validate_scope(&query.sandbox)?;
    let after = match query.tail {
        Some(lines) => gateway.fleet.log_tail(&workspace, &query.sandbox, lines).await?,
        None => query.after,
    };
    let page = gateway.fleet.logs(&workspace, &query.sandbox, after).await?;
    let decode = |(sandbox, encoded)| StoredLogs { sandbox, batch: LogBatch::decode(Bytes::from(encoded)).ok() };
    Ok(LogPage { batches: page.batches.into_iter().map(decode).collect(), next: page.next, more: page.more })
}
