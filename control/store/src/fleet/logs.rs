//! The newest log lines of each sandbox, in the batches that they came in.

use sqlx::Row;
use weir_limits::gateway::{LOG_LINES, MESSAGE_BYTES, PAGE};

use super::{FleetStore, FleetTransaction, Result, get_u64};
use crate::sql_int;

/// Lines that were sent together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EncodedLogBatch {
    /// As the gateway's contract encodes it.
    pub encoded: Vec<u8>,
    /// How many lines that holds.
    pub lines: u32,
    /// How many were lost before it.
    pub dropped: u32,
}

/// Batches in the order of their arrival.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogPage {
    /// Each sandbox's name, and an encoded batch.
    pub batches: Vec<(String, Vec<u8>)>,
    /// Where to go on from.
    pub next: u64,
    /// Whether more may be there already.
    pub more: bool,
}

impl FleetStore {
    /// The batches after `after`, of one sandbox or, if that is empty, of all. A page holds about one message's bytes.
    pub async fn logs(&self, workspace: &str, sandbox: &str, after: u64) -> Result<LogPage> {
        let sizes = self.batch_sizes(workspace, sandbox, after, false).await?;
        let (mut next, mut bytes, mut taken) = (after, 0, 0);
        for &(seq, _, size) in &sizes {
            if bytes >= self.store.limits.get(MESSAGE_BYTES) {
                break;
            }
            (next, bytes, taken) = (seq, bytes + size, taken + 1);
        }
        let text = "SELECT sandbox, batch FROM logs
                    WHERE workspace = $1 AND $2 = '' AND seq > $3 AND seq <= $4 ORDER BY seq";
        let one = "SELECT sandbox, batch FROM logs
                   WHERE workspace = $1 AND sandbox = $2 AND seq + 0 > $3 AND seq + 0 <= $4 ORDER BY first_line";
        let query =
            sql!(if sandbox.is_empty() { text } else { one }, workspace, sandbox, sql_int(after), sql_int(next));
        let batches = self.fetch(query, |row| Ok((row.try_get(0)?, row.try_get(1)?))).await?;
        Ok(LogPage { batches, next, more: taken < sizes.len() || taken == self.store.limits.size(PAGE) })
    }

    /// The `after` from which [`FleetStore::logs`] gives the last `lines` lines, as far back as a page of batches goes.
    pub async fn log_tail(&self, workspace: &str, sandbox: &str, lines: u32) -> Result<u64> {
        let (mut after, mut found) = (0, 0);
        for (seq, held, _) in self.batch_sizes(workspace, sandbox, 0, true).await? {
            if found >= u64::from(lines) {
                return Ok(seq);
            }
            (after, found) = (seq - 1, found + held);
        }
        Ok(after)
    }

    /// The number, lines and bytes of a page of batches. `seq + 0` keeps one sandbox's query on that sandbox's index.
    async fn batch_sizes(
        &self,
        workspace: &str,
        sandbox: &str,
        after: u64,
        newest: bool,
    ) -> Result<Vec<(u64, u64, u64)>> {
        macro_rules! select {
            ($rest:literal) => {
                concat!("SELECT seq, lines, bytes FROM logs WHERE workspace = $1 AND ", $rest, " LIMIT $4")
            };
        }
        let text = match (sandbox.is_empty(), newest) {
            (true, false) => select!("$2 = '' AND seq > $3 ORDER BY seq"),
            (true, true) => select!("$2 = '' AND seq > $3 ORDER BY seq DESC"),
            (false, false) => select!("sandbox = $2 AND seq + 0 > $3 ORDER BY first_line"),
            (false, true) => select!("sandbox = $2 AND seq + 0 > $3 ORDER BY first_line DESC"),
        };
        let query = sql!(text, workspace, sandbox, sql_int(after), self.limit_value(PAGE));
        let found = self.fetch(query, |row| Ok((get_u64(row, "seq")?, get_u64(row, "lines")?, get_u64(row, "bytes")?)));
        self.require_sandbox_if_empty(workspace, sandbox, found.await?).await
    }
}

impl FleetTransaction<'_> {
    pub(super) async fn insert_logs(
        &mut self,
        workspace: &str,
        sandbox: &str,
        batch: &EncodedLogBatch,
        seq: i64,
    ) -> Result<()> {
        // A batch that only tells of a loss takes a row, so it counts as a line.
        let (lines, bytes) = (i64::from(batch.lines), sql_int(batch.encoded.len() as u64));
        let text = "UPDATE sandboxes SET log_lines = log_lines + $3, dropped_logs = dropped_logs + $4
                    WHERE workspace = $1 AND name = $2 RETURNING log_lines";
        let counted =
            self.fetch_all(sql!(text, workspace, sandbox, lines.max(1), i64::from(batch.dropped))).await?.pop();
        let Some(total) = counted.map(|row| row.try_get::<i64, _>(0)).transpose()? else { return Ok(()) };
        let insert = "INSERT INTO logs VALUES ($1, $2, $3, $4, $5, $6, $7)";
        self.execute(sql!(insert, workspace, seq, sandbox, total - lines.max(1), lines, bytes, &batch.encoded)).await?;
        let oldest = total - self.fleet.limit_value(LOG_LINES);
        if oldest > 0 {
            let trim = "DELETE FROM logs WHERE workspace = $1 AND sandbox = $2 AND first_line < $3";
            self.execute(sql!(trim, workspace, sandbox, oldest)).await?;
        }
        Ok(())
    }
}
