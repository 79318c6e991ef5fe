//! This module stores each sandbox's newest log lines, with one row for each batch that its
//! supervisor sent.
//!
//! Batches are numbered in order of arrival within their workspace, and a reader uses that number
//! as its cursor. Queries for a single sandbox say `seq + 0`, which stops the database from
//! choosing the workspace's index over the sandbox's.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{LOG_LINES, MESSAGE_BYTES, PAGE};

use super::error::Result;
use super::store::{FleetStore, FleetTransaction};
use crate::sql::{get_u64, sql, sql_int};

/// A batch of log lines to store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EncodedLogBatch {
    /// The encoded `LogBatch` message.
    pub encoded: Vec<u8>,
    /// The number of lines in the batch.
    pub lines: u32,
    /// The number of lines that the supervisor dropped before this batch.
    pub dropped: u32,
}

/// A batch of log lines that has been read back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredLogBatch {
    /// The name of the sandbox that sent the batch.
    pub sandbox: String,
    /// The encoded `LogBatch` message.
    pub encoded: Vec<u8>,
}

/// One page of log batches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogPage {
    /// The batches, in order of arrival.
    pub batches: Vec<StoredLogBatch>,
    /// The cursor to pass as `after` for the next page.
    pub next: u64,
    /// Whether the next page may already have batches.
    pub more: bool,
}

/// A batch's row without its content, which is enough to choose where a page starts or ends.
struct BatchSize {
    seq: u64,
    lines: u64,
    bytes: u64,
}

#[derive(Clone, Copy)]
enum SortOrder {
    OldestFirst,
    NewestFirst,
}

impl FleetStore {
    /// Returns the batches after the cursor `after`, for one sandbox or, if `sandbox` is empty, for
    /// the whole workspace.
    ///
    /// The page ends with the batch that brings it to `gateway.message_bytes`.
    pub async fn logs(&self, workspace: &str, sandbox: &str, after: u64) -> Result<LogPage> {
        let sizes = self
            .batch_sizes(workspace, sandbox, after, SortOrder::OldestFirst)
            .await?;
        let mut last_seq = after;
        let mut page_bytes = 0;
        let mut page_len = 0;
        for size in &sizes {
            if page_bytes >= self.limits().get(MESSAGE_BYTES) {
                break;
            }
            last_seq = size.seq;
            page_bytes += size.bytes;
            page_len += 1;
        }

        // The first statement mentions `$2` only so that both take the same parameters.
        let statement = if sandbox.is_empty() {
            "SELECT sandbox, batch FROM logs
             WHERE workspace = $1 AND $2 = '' AND seq > $3 AND seq <= $4
             ORDER BY seq"
        } else {
            "SELECT sandbox, batch FROM logs
             WHERE workspace = $1 AND sandbox = $2 AND seq + 0 > $3 AND seq + 0 <= $4
             ORDER BY first_line"
        };
        let query = sql!(
            statement,
            workspace,
            sandbox,
            sql_int(after),
            sql_int(last_seq)
        );
        let batches = self.fetch(query, batch_from_row).await?;

        let more = page_len < sizes.len() || page_len == self.limits().size(PAGE);
        Ok(LogPage {
            batches,
            next: last_seq,
            more,
        })
    }

    /// Returns the cursor from which [`FleetStore::logs`] yields at least the last `lines` lines.
    /// It looks back at most one page of batches.
    pub async fn log_tail(&self, workspace: &str, sandbox: &str, lines: u32) -> Result<u64> {
        let mut cursor = 0;
        let mut lines_found = 0;
        for size in self
            .batch_sizes(workspace, sandbox, 0, SortOrder::NewestFirst)
            .await?
        {
            if lines_found >= u64::from(lines) {
                return Ok(size.seq);
            }
            cursor = size.seq - 1;
            lines_found += size.lines;
        }
        Ok(cursor)
    }

    /// Returns the sizes of up to one page of the batches after `after`.
    async fn batch_sizes(
        &self,
        workspace: &str,
        sandbox: &str,
        after: u64,
        order: SortOrder,
    ) -> Result<Vec<BatchSize>> {
        macro_rules! select_where {
            ($condition:literal) => {
                concat!(
                    "SELECT seq, lines, bytes FROM logs WHERE workspace = $1 AND ",
                    $condition,
                    " LIMIT $4"
                )
            };
        }
        let statement = match (sandbox, order) {
            ("", SortOrder::OldestFirst) => select_where!("$2 = '' AND seq > $3 ORDER BY seq"),
            ("", SortOrder::NewestFirst) => select_where!("$2 = '' AND seq > $3 ORDER BY seq DESC"),
            (_, SortOrder::OldestFirst) => {
                select_where!("sandbox = $2 AND seq + 0 > $3 ORDER BY first_line")
            }
            (_, SortOrder::NewestFirst) => {
                select_where!("sandbox = $2 AND seq + 0 > $3 ORDER BY first_line DESC")
            }
        };
        let query = sql!(
            statement,
            workspace,
            sandbox,
            sql_int(after),
            self.limit_value(PAGE)
        );
        let sizes = self.fetch(query, size_from_row).await?;
        self.require_sandbox_if_empty(workspace, sandbox, sizes)
            .await
    }
}

impl FleetTransaction<'_> {
    /// Stores a batch as number `seq`, and deletes the sandbox's batches that are beyond the line
    /// limit. Does nothing if the sandbox has been deleted.
    pub(super) async fn insert_logs(
        &mut self,
        workspace: &str,
        sandbox: &str,
        batch: &EncodedLogBatch,
        seq: i64,
    ) -> Result<()> {
        let lines = i64::from(batch.lines);
        // A batch that only reports dropped lines still takes a row, so it counts as one line.
        let counted_lines = lines.max(1);
        let update_totals = sql!(
            "UPDATE sandboxes
             SET log_lines = log_lines + $3, dropped_logs = dropped_logs + $4
             WHERE workspace = $1 AND name = $2 RETURNING log_lines",
            workspace,
            sandbox,
            counted_lines,
            i64::from(batch.dropped),
        );
        let Some(row) = self.fetch_optional(update_totals).await? else {
            return Ok(());
        };
        let total_lines: i64 = row.try_get("log_lines")?;

        let first_line = total_lines - counted_lines;
        let bytes = sql_int(batch.encoded.len() as u64);
        let insert = "INSERT INTO logs VALUES ($1, $2, $3, $4, $5, $6, $7)";
        self.execute(sql!(
            insert,
            workspace,
            seq,
            sandbox,
            first_line,
            lines,
            bytes,
            &batch.encoded
        ))
        .await?;

        let oldest_kept_line = total_lines - self.fleet.limit_value(LOG_LINES);
        if oldest_kept_line > 0 {
            let delete =
                "DELETE FROM logs WHERE workspace = $1 AND sandbox = $2 AND first_line < $3";
            self.execute(sql!(delete, workspace, sandbox, oldest_kept_line))
                .await?;
        }
        Ok(())
    }
}

fn batch_from_row(row: &AnyRow) -> sqlx::Result<StoredLogBatch> {
    Ok(StoredLogBatch {
        sandbox: row.try_get("sandbox")?,
        encoded: row.try_get("batch")?,
    })
}

fn size_from_row(row: &AnyRow) -> sqlx::Result<BatchSize> {
    Ok(BatchSize {
        seq: get_u64(row, "seq")?,
        lines: get_u64(row, "lines")?,
        bytes: get_u64(row, "bytes")?,
    })
}
