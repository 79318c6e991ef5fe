//! This module stores each conversation's ledger: a bounded list of the tasks, files and tools that
//! later turns should know about.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::Limit;
use weir_limits::delegate::{LEDGER_ENTRY_BYTES, LEDGER_EPISODES, LEDGER_RECEIPTS, LEDGER_TOOLS};

use crate::conversations::ConversationKey;
use crate::error::StoreError;
use crate::sql::sql_int;
use crate::store::Store;

/// The kind of a ledger entry. Each kind has its own limit on how many entries are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LedgerKind {
    /// The subject is a delegated task, and the detail is its answer or error.
    Episode,
    /// The subject is the path of a file in a sandbox, and the detail describes its content.
    Receipt,
    /// The subject is a tool that a skill has unlocked, and the detail is the skill's name.
    Disclosure,
}

/// One entry of a ledger. Its text may come from a sandbox or a model, and is untrusted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerEntry {
    /// The kind of entry, which gives `subject` and `detail` their meaning.
    pub kind: LedgerKind,
    /// The id of the sandbox that the entry applies to, or empty if it applies to the whole
    /// conversation.
    pub sandbox: String,
    /// The task, path or tool. An entry replaces an earlier one with the same kind, sandbox and
    /// subject.
    pub subject: String,
    /// The text that describes the subject.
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
    /// Adds an entry to a conversation's ledger. If that exceeds the limit for its kind, the oldest
    /// entry of that kind is deleted.
    pub async fn append_to_ledger(
        &self,
        key: &ConversationKey,
        entry: &LedgerEntry,
    ) -> Result<(), StoreError> {
        let appended = self.with_deadline(self.try_append(key, entry)).await?;
        if appended {
            Ok(())
        } else {
            Err(StoreError::Retired)
        }
    }

    /// Returns a conversation's entries of one kind, oldest first.
    pub async fn ledger(
        &self,
        key: &ConversationKey,
        kind: LedgerKind,
    ) -> Result<Vec<LedgerEntry>, StoreError> {
        let query = key.query(
            "SELECT sandbox, subject, detail FROM ledger
             WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4
             ORDER BY seq",
        );
        let rows = self
            .with_deadline(query.bind(kind.column_value()).fetch_all(&self.pool))
            .await?;
        rows.iter()
            .map(|row| Ok(entry_from_row(kind, row)?))
            .collect()
    }

    /// Appends in one transaction. Returns `false` if the conversation has been claimed or removed.
    async fn try_append(&self, key: &ConversationKey, entry: &LedgerEntry) -> sqlx::Result<bool> {
        let kind = entry.kind.column_value();
        let subject = self.sanitize(&entry.subject);
        let mut transaction = self.pool.begin().await?;

        // Starting with a write takes SQLite's write lock, or PostgreSQL's row lock, so appends run
        // one at a time.
        let lock = key.query(
            "UPDATE threads SET updated_at = updated_at + 1
             WHERE deployment = $1 AND owner = $2 AND id = $3 AND retiring_at IS NULL",
        );
        if lock.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }

        let delete_previous = key.query(
            "DELETE FROM ledger
             WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4
                 AND sandbox = $5 AND subject = $6",
        );
        let delete_previous = delete_previous
            .bind(kind)
            .bind(&entry.sandbox)
            .bind(&subject);
        delete_previous.execute(&mut *transaction).await?;

        let insert = key.query(
            "INSERT INTO ledger (deployment, owner, thread, kind, sandbox, subject, detail)
             VALUES ($1, $2, $3, $4, $5, $6, $7)",
        );
        let insert = insert
            .bind(kind)
            .bind(&entry.sandbox)
            .bind(&subject)
            .bind(self.sanitize(&entry.detail));
        insert.execute(&mut *transaction).await?;

        let delete_oldest = key.query(
            "DELETE FROM ledger
             WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4
             AND seq NOT IN (
                 SELECT seq FROM ledger
                 WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4
                 ORDER BY seq DESC LIMIT $5)",
        );
        let max_entries = sql_int(self.limits.get(entry.kind.retention_limit()));
        delete_oldest
            .bind(kind)
            .bind(max_entries)
            .execute(&mut *transaction)
            .await?;

        transaction.commit().await?;
        Ok(true)
    }

    /// Truncates text to the entry limit, and replaces NUL, which PostgreSQL rejects in text
    /// columns.
    fn sanitize(&self, text: &str) -> String {
        let end = text.floor_char_boundary(self.limits.size(LEDGER_ENTRY_BYTES));
        text[..end].replace('\0', " ")
    }
}

fn entry_from_row(kind: LedgerKind, row: &AnyRow) -> sqlx::Result<LedgerEntry> {
    Ok(LedgerEntry {
        kind,
        sandbox: row.try_get("sandbox")?,
        subject: row.try_get("subject")?,
        detail: row.try_get("detail")?,
    })
}
