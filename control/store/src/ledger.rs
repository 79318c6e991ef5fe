//! What a conversation carries from turn to turn.

use sqlx::Row;
use weir_limits::Limit;
use weir_limits::delegate::{LEDGER_ENTRY_BYTES, LEDGER_EPISODES, LEDGER_RECEIPTS, LEDGER_TOOLS};

use crate::{Store, StoreError, ThreadKey, count};

/// What an entry records. Each kind keeps its own number of the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A task that was delegated, and how it came out.
    Episode,
    /// A file in a sandbox, and what it holds.
    Receipt,
    /// A tool that a skill has disclosed, and the skill.
    Disclosure,
}

/// One line of a ledger. Its text may come from a sandbox or a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What it records.
    pub kind: Kind,
    /// The sandbox that it is true of, or nothing.
    pub sandbox: String,
    /// The task, path or tool. An entry replaces an earlier one of the same kind, sandbox and subject.
    pub subject: String,
    /// What there is to say about it.
    pub detail: String,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Episode => "episode",
            Self::Receipt => "receipt",
            Self::Disclosure => "disclosure",
        }
    }

    fn limit(self) -> Limit {
        match self {
            Self::Episode => LEDGER_EPISODES,
            Self::Receipt => LEDGER_RECEIPTS,
            Self::Disclosure => LEDGER_TOOLS,
        }
    }
}

impl Store {
    /// Adds to a thread's ledger, and drops the oldest entry of that kind if there is no room.
    pub async fn record(&self, key: &ThreadKey, entry: &Entry) -> Result<(), StoreError> {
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
            let of_kind = |sql| key.query(sql).bind(entry.kind.name());
            let about = |sql| of_kind(sql).bind(entry.sandbox.clone()).bind(self.storable(&entry.subject));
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
            let kept = count(self.limits.get(entry.kind.limit()));
            for query in [replace, insert.bind(self.storable(&entry.detail)), trim.bind(kept)] {
                query.execute(&mut *transaction).await?;
            }
            transaction.commit().await.map(|()| true)
        };
        if self.timed(recording).await? { Ok(()) } else { Err(StoreError::Retired) }
    }

    /// A thread's entries of one kind, oldest first.
    pub async fn ledger(&self, key: &ThreadKey, kind: Kind) -> Result<Vec<Entry>, StoreError> {
        let query = key.query(
            "SELECT sandbox, subject, detail FROM ledger
             WHERE deployment = $1 AND owner = $2 AND thread = $3 AND kind = $4 ORDER BY seq",
        );
        let reading = async {
            let rows = query.bind(kind.name()).fetch_all(&self.pool).await?;
            let entry = |row: &sqlx::any::AnyRow| {
                Ok(Entry { kind, sandbox: row.try_get(0)?, subject: row.try_get(1)?, detail: row.try_get(2)? })
            };
            rows.iter().map(entry).collect()
        };
        self.timed(reading).await
    }

    /// Cut to the bound, and without NUL, which PostgreSQL refuses in text.
    fn storable(&self, text: &str) -> String {
        text[..text.floor_char_boundary(self.limits.size(LEDGER_ENTRY_BYTES))].replace('\0', " ")
    }
}
