//! What a conversation carries from turn to turn.

use sqlx::Row;
use weir_limits::Limit;
use weir_limits::delegate::{LEDGER_ENTRY_BYTES, LEDGER_EPISODES, LEDGER_RECEIPTS, LEDGER_TOOLS};

use crate::{ConversationKey, Store, StoreError, sql_int};

/// What an entry records. Each kind keeps its own number of the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LedgerKind {
    /// A task that was delegated, and how it came out.
    Episode,
    /// A file in a sandbox, and what it holds.
    Receipt,
    /// A tool that a skill has disclosed, and the skill.
    Disclosure,
}

/// One line of a ledger. Its text may come from a sandbox or a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerEntry {
    /// What it records.
    pub kind: LedgerKind,
    /// The sandbox that it is true of, or nothing.
    pub sandbox: String,
    /// The task, path or tool. An entry replaces an earlier one of the same kind, sandbox and subject.
    pub subject: String,
    /// What there is to say about it.
    pub detail: String,
}

impl LedgerKind {
    fn column_value(self) -> &'static str {
        match self {
            Self::Episode => "episode",
            Self::Receipt => "receipt",
            Self::Disclosure => "disclosure",
        }
    }

    fn retention_limit(self) -> Limit {
        match self {
            Self::Episode => LEDGER_EPISODES,
            Self::Receipt => LEDGER_RECEIPTS,
            Self::Disclosure => LEDGER_TOOLS,
        }
    }
}

impl Store {
    /// Adds to a thread's ledger, and drops the oldest entry of that kind if there is no room.
    pub async fn append_to_ledger(&self, key: &ConversationKey, entry: &LedgerEntry) -> Result<(), StoreError> {
        let recording = async {
            let mut transaction = self.pool.begin().await?;
            // A write first: it takes SQLite's lock and PostgreSQL's row, so writers go one at a time.
            let lock = key.query(
                "UPDATE threads SET updated_at = updated_at + 1
                 WHERE deployment = $1 AND owner = $2 AND id = $3 AND retiring_at IS NULL",
            );
            if lock.execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
            let of_kind = |sql| key.query(sql).bind(entry.kind.column_value());
            let about = |sql| of_kind(sql).bind(entry.sandbox.clone()).bind(self.sanitize(&entry.subject));
            let replace = about(
                "DELETE FROM ledger
                 WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4 AND sandbox = $5 AND subject = $6",
            );
            let insert = about(
                "INSERT INTO ledger (deployment, owner, thread, kind, sandbox, subject, detail)
                 VALUES ($1, $2, $3, $4, $5, $6, $7)",
            );
            let trim = of_kind(
                "DELETE FROM ledger WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4 AND seq NOT IN (
                     SELECT seq FROM ledger WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4
                     ORDER BY seq DESC LIMIT $5)",
            );
            let kept = sql_int(self.limits.get(entry.kind.retention_limit()));
            for query in [replace, insert.bind(self.sanitize(&entry.detail)), trim.bind(kept)] {
                query.execute(&mut *transaction).await?;
            }
            transaction.commit().await.map(|()| true)
        };
        if self.with_deadline(recording).await? { Ok(()) } else { Err(StoreError::Retired) }
    }

    /// A thread's entries of one kind, oldest first.
    pub async fn ledger(&self, key: &ConversationKey, kind: LedgerKind) -> Result<Vec<LedgerEntry>, StoreError> {
        let query = key.query(
            "SELECT sandbox, subject, detail FROM ledger
             WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4 ORDER BY seq",
        );
        let reading = async {
            let rows = query.bind(kind.column_value()).fetch_all(&self.pool).await?;
            let entry = |row: &sqlx::any::AnyRow| {
                Ok(LedgerEntry { kind, sandbox: row.try_get(0)?, subject: row.try_get(1)?, detail: row.try_get(2)? })
            };
            rows.iter().map(entry).collect()
        };
        self.with_deadline(reading).await
    }

    /// Cut to the bound, and without NUL, which PostgreSQL refuses in text.
    fn sanitize(&self, text: &str) -> String {
        text[..text.floor_char_boundary(self.limits.size(LEDGER_ENTRY_BYTES))].replace('\0', " ")
    }
}
