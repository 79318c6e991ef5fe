//! This module stores one record for each conversation: where its sandbox is, and when it was last
//! used.
//!
//! A *conversation* is the sandbox and the ledger of earlier work that `weir delegate` and
//! `weir mcp` keep between turns (periods of use).
//!
//! The reaper removes an idle conversation in two steps. It first *claims* the record, after which
//! every write to it fails, and then *retires* (deletes) it once the sandbox is gone. The SQL table
//! is named `threads`, which is part of the stored format.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::delegate::{REAPER_BATCH, REAPER_HOSTS, STORE_NAME_BYTES, STORE_PAGE};

use crate::error::StoreError;
use crate::sql::{Query, get_u64, sql, sql_int, unix_millis};
use crate::store::Store;

/// The unique key of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConversationKey {
    /// The installation that the conversation belongs to. Several installations may share a store.
    pub deployment: String,
    /// The user who owns the conversation. Two owners may use the same id.
    pub owner: String,
    /// The name that the owner gave the conversation.
    pub id: String,
}

/// The location of a conversation's sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The [`host_id`](crate::host_id()) of the only state directory that can reach the sandbox.
    pub host: String,
    /// The sandbox's id on that host.
    pub id: String,
}

/// A snapshot of a conversation's record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConversationRecord {
    /// The key that identifies the conversation.
    pub key: ConversationKey,
    /// The location of the sandbox, or `None` if no turn has opened one.
    pub sandbox: Option<Placement>,
    /// The time of the last activity. Every use increases it, even within one tick of the clock, so
    /// it also serves as the record's version.
    pub updated_at: SystemTime,
    /// Whether the reaper has claimed the conversation.
    pub retiring: bool,
}

/// The statement behind [`Store::idle_conversations`]. A test checks its query plan.
pub(crate) const IDLE_QUERY: &str = "SELECT * FROM threads
    WHERE deployment = $1 AND updated_at < $2 AND ($3 = '' OR host IN ('', $3))
    ORDER BY updated_at LIMIT $4";

impl ConversationKey {
    /// Starts a query with this key's deployment, owner and id bound to `$1`, `$2` and `$3`.
    pub(crate) fn query(&self, statement: &'static str) -> Query<'static> {
        sql!(
            statement,
            self.deployment.clone(),
            self.owner.clone(),
            self.id.clone()
        )
    }
}

impl Store {
    /// Checks that each part of `key` is not empty, is not too long, and has no control characters.
    pub fn validate_key(&self, key: &ConversationKey) -> Result<(), StoreError> {
        // The labels are shown to users, who name a conversation with `--thread`.
        let parts = [
            ("deployment", &key.deployment),
            ("thread's owner", &key.owner),
            ("thread", &key.id),
        ];
        for (label, name) in parts {
            self.limits.check(STORE_NAME_BYTES, name.len())?;
            if name.is_empty() || name.contains(char::is_control) {
                return Err(StoreError::Name(label));
            }
        }
        Ok(())
    }

    /// Creates the record if there is none, and marks it as used at `now`.
    ///
    /// If this races with a [`claim`](Self::claim), exactly one of the two succeeds.
    pub async fn begin_turn(
        &self,
        key: &ConversationKey,
        now: SystemTime,
    ) -> Result<ConversationRecord, StoreError> {
        self.validate_key(key)?;
        let query = key.query(
            "INSERT INTO threads (deployment, owner, id, updated_at)
             VALUES ($1, $2, $3, $4)
             ON CONFLICT (deployment, owner, id) DO UPDATE
             SET updated_at = CASE
                 WHEN threads.updated_at < $4 THEN $4
                 ELSE threads.updated_at + 1 END
             WHERE threads.retiring_at IS NULL RETURNING *",
        );
        let mut records = self
            .fetch_conversations(query.bind(unix_millis(now)))
            .await?;
        records.pop().ok_or(StoreError::Retired)
    }

    /// Marks an existing record as used at `now`. Unlike [`begin_turn`](Self::begin_turn), this
    /// does not recreate a record that has been removed.
    pub async fn touch(
        &self,
        key: &ConversationKey,
        now: SystemTime,
    ) -> Result<ConversationRecord, StoreError> {
        let query = key.query(
            "UPDATE threads
             SET updated_at = CASE WHEN updated_at < $4 THEN $4 ELSE updated_at + 1 END
             WHERE deployment = $1 AND owner = $2 AND id = $3 AND retiring_at IS NULL
             RETURNING *",
        );
        let mut records = self
            .fetch_conversations(query.bind(unix_millis(now)))
            .await?;
        records.pop().ok_or(StoreError::Retired)
    }

    /// Records where the conversation's sandbox is, or that it has none.
    ///
    /// This counts as activity, so the reaper cannot claim the conversation from an older listing
    /// that names another sandbox.
    pub async fn set_sandbox(
        &self,
        key: &ConversationKey,
        sandbox: Option<&Placement>,
    ) -> Result<(), StoreError> {
        let host = sandbox.map_or("", |sandbox| &sandbox.host);
        let id = sandbox.map_or("", |sandbox| &sandbox.id);
        let query = key.query(
            "UPDATE threads SET host = $4, sandbox = $5, updated_at = updated_at + 1
             WHERE deployment = $1 AND owner = $2 AND id = $3 AND retiring_at IS NULL",
        );
        let updated = self
            .execute(query.bind(host.to_owned()).bind(id.to_owned()))
            .await?;
        if updated {
            Ok(())
        } else {
            Err(StoreError::Retired)
        }
    }

    /// Returns the conversation's record, or `None` if there is none.
    pub async fn conversation(
        &self,
        key: &ConversationKey,
    ) -> Result<Option<ConversationRecord>, StoreError> {
        let query =
            key.query("SELECT * FROM threads WHERE deployment = $1 AND owner = $2 AND id = $3");
        Ok(self.fetch_conversations(query).await?.pop())
    }

    /// Returns the page of a deployment's conversations that follows `after`, ordered by owner and
    /// id.
    pub async fn conversations(
        &self,
        deployment: &str,
        after: Option<&ConversationKey>,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let query = sql!(
            "SELECT * FROM threads WHERE deployment = $1 AND (owner, id) > ($2, $3)
             ORDER BY owner, id LIMIT $4",
            deployment,
            after.map_or("", |key| &key.owner),
            after.map_or("", |key| &key.id),
            sql_int(self.limits.get(STORE_PAGE)),
        );
        self.fetch_conversations(query).await
    }

    /// Returns a batch of the conversations last used before `cutoff`, oldest first. If `host` is
    /// given, conversations whose sandbox is on another host are left out.
    pub async fn idle_conversations(
        &self,
        deployment: &str,
        cutoff: SystemTime,
        host: Option<&str>,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let query = sql!(
            IDLE_QUERY,
            deployment,
            unix_millis(cutoff),
            host.unwrap_or_default(),
            self.batch_size()
        );
        self.fetch_conversations(query).await
    }

    /// Returns a batch of the idle conversations on all hosts, oldest first. Conversations that are
    /// already claimed, and wait for their host to kill a sandbox, are left out.
    pub async fn unclaimed_conversations(
        &self,
        deployment: &str,
        cutoff: SystemTime,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let query = sql!(
            "SELECT * FROM threads
             WHERE deployment = $1 AND updated_at < $2
                 AND (retiring_at IS NULL OR host = '')
             ORDER BY updated_at LIMIT $3",
            deployment,
            unix_millis(cutoff),
            self.batch_size(),
        );
        self.fetch_conversations(query).await
    }

    /// Returns a batch of the claimed conversations whose sandbox is on `host`, oldest first.
    pub async fn claimed_conversations(
        &self,
        deployment: &str,
        host: &str,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let query = sql!(
            "SELECT * FROM threads
             WHERE deployment = $1 AND host = $2 AND retiring_at IS NOT NULL
             ORDER BY updated_at LIMIT $3",
            deployment,
            host,
            self.batch_size(),
        );
        self.fetch_conversations(query).await
    }

    /// Returns the hosts that have the sandbox of a claimed conversation. If there are more than
    /// `reaper.hosts`, it returns a random sample.
    pub async fn hosts_with_claims(&self, deployment: &str) -> Result<Vec<String>, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT host FROM threads
             WHERE deployment = $1 AND host <> '' AND retiring_at IS NOT NULL
             GROUP BY host ORDER BY random() LIMIT $2",
        );
        let query = query
            .bind(deployment)
            .bind(sql_int(self.limits.get(REAPER_HOSTS)));
        self.with_deadline(query.fetch_all(&self.pool)).await
    }

    /// Claims a conversation for the reaper. Returns `false` if it has been used since the `listed`
    /// snapshot was read.
    ///
    /// A conversation can be claimed again, which lets one pass finish what another began.
    pub async fn claim(
        &self,
        listed: &ConversationRecord,
        now: SystemTime,
    ) -> Result<bool, StoreError> {
        let query = listed.key.query(
            "UPDATE threads SET retiring_at = $4
             WHERE deployment = $1 AND owner = $2 AND id = $3 AND updated_at = $5",
        );
        self.execute(
            query
                .bind(unix_millis(now))
                .bind(unix_millis(listed.updated_at)),
        )
        .await
    }

    /// Deletes a claimed conversation and its ledger. A new conversation that has since taken the
    /// same key is not deleted.
    pub async fn retire(&self, key: &ConversationKey) -> Result<(), StoreError> {
        let query = key.query(
            "DELETE FROM threads
             WHERE deployment = $1 AND owner = $2 AND id = $3
                 AND retiring_at IS NOT NULL",
        );
        self.execute(query).await?;
        Ok(())
    }

    /// Deletes a conversation and its ledger, claimed or not, and returns the deleted record.
    pub async fn remove(
        &self,
        key: &ConversationKey,
    ) -> Result<Option<ConversationRecord>, StoreError> {
        let query = key.query(
            "DELETE FROM threads WHERE deployment = $1 AND owner = $2 AND id = $3
             RETURNING *",
        );
        Ok(self.fetch_conversations(query).await?.pop())
    }

    fn batch_size(&self) -> i64 {
        sql_int(self.limits.get(REAPER_BATCH))
    }

    /// Runs a statement, and returns whether it changed any row.
    async fn execute(&self, query: Query<'_>) -> Result<bool, StoreError> {
        let result = self.with_deadline(query.execute(&self.pool)).await?;
        Ok(result.rows_affected() > 0)
    }

    /// Runs a query that returns records. It always reads every row, because SQLite commits a write
    /// with `RETURNING` only after the last one.
    async fn fetch_conversations(
        &self,
        query: Query<'_>,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let rows = self.with_deadline(query.fetch_all(&self.pool)).await?;
        Ok(rows
            .iter()
            .map(conversation_from_row)
            .collect::<sqlx::Result<_>>()?)
    }
}

fn conversation_from_row(row: &AnyRow) -> sqlx::Result<ConversationRecord> {
    let key = ConversationKey {
        deployment: row.try_get("deployment")?,
        owner: row.try_get("owner")?,
        id: row.try_get("id")?,
    };
    let placement = Placement {
        host: row.try_get("host")?,
        id: row.try_get("sandbox")?,
    };
    let retiring_at: Option<i64> = row.try_get("retiring_at")?;
    Ok(ConversationRecord {
        key,
        sandbox: if placement.id.is_empty() {
            None
        } else {
            Some(placement)
        },
        updated_at: UNIX_EPOCH + Duration::from_millis(get_u64(row, "updated_at")?),
        retiring: retiring_at.is_some(),
    })
}
