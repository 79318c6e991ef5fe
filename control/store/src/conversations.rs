//! The record of a conversation: where its sandbox is, and when it was last used.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, Row};
use weir_limits::delegate::{REAPER_BATCH, REAPER_HOSTS, STORE_NAME_BYTES, STORE_PAGE};

use crate::{Store, StoreError, sql_int, unix_millis};

/// Names one conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConversationKey {
    /// The installation that it belongs to. Several may share a store.
    pub deployment: String,
    /// Whose it is. Two owners may use the same id.
    pub owner: String,
    /// The name that its owner gave it.
    pub id: String,
}

/// Where a sandbox is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The [`host_id`](crate::host_id) of the only state directory that can reach it.
    pub host: String,
    /// Its id there.
    pub id: String,
}

/// A conversation's record, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConversationRecord {
    /// Its name.
    pub key: ConversationKey,
    /// Its sandbox, once a turn has opened one.
    pub sandbox: Option<Placement>,
    /// Its last activity. Every use moves this forward, even within one tick of the clock.
    pub updated_at: SystemTime,
    /// Whether the reaper has claimed it.
    pub retiring: bool,
}

pub(crate) const IDLE_QUERY: &str = "SELECT * FROM threads
    WHERE deployment = $1 AND updated_at < $2 AND ($3 = '' OR host IN ('', $3)) ORDER BY updated_at LIMIT $4";

impl ConversationKey {
    /// A query whose first three parameters are this key.
    pub(crate) fn query(&self, sql: &'static str) -> Query<'static, Any, AnyArguments> {
        sqlx::query(sql).bind(self.deployment.clone()).bind(self.owner.clone()).bind(self.id.clone())
    }
}

impl Store {
    /// Whether `key` can name a thread.
    pub fn validate_key(&self, key: &ConversationKey) -> Result<(), StoreError> {
        for (what, name) in [("deployment", &key.deployment), ("thread's owner", &key.owner), ("thread", &key.id)] {
            self.limits.check(STORE_NAME_BYTES, name.len())?;
            if name.is_empty() || name.contains(char::is_control) {
                return Err(StoreError::Name(what));
            }
        }
        Ok(())
    }

    /// Starts a turn: makes the record if there is none, and marks it as used at `now`. Of this and a
    /// [`claim`](Self::claim), exactly one succeeds.
    pub async fn begin_turn(&self, key: &ConversationKey, now: SystemTime) -> Result<ConversationRecord, StoreError> {
        self.validate_key(key)?;
        let query = key.query(
            "INSERT INTO threads (deployment, owner, id, updated_at) VALUES ($1, $2, $3, $4)
             ON CONFLICT (deployment, owner, id) DO UPDATE
             SET updated_at = CASE WHEN threads.updated_at < $4 THEN $4 ELSE threads.updated_at + 1 END
             WHERE threads.retiring_at IS NULL RETURNING *",
        );
        self.fetch_conversations(query.bind(unix_millis(now))).await?.pop().ok_or(StoreError::Retired)
    }

    /// As [`enter`](Self::enter), within a turn: a record that has been removed is not made again.
    pub async fn touch(&self, key: &ConversationKey, now: SystemTime) -> Result<ConversationRecord, StoreError> {
        let query = key.query(
            "UPDATE threads SET updated_at = CASE WHEN updated_at < $4 THEN $4 ELSE updated_at + 1 END
             WHERE deployment = $1 AND owner = $2 AND id = $3 AND retiring_at IS NULL RETURNING *",
        );
        self.fetch_conversations(query.bind(unix_millis(now))).await?.pop().ok_or(StoreError::Retired)
    }

    /// Records where the thread's sandbox is, or that it has none. This counts as activity, so a claim never rests
    /// on a listing that names another sandbox.
    pub async fn set_sandbox(&self, key: &ConversationKey, sandbox: Option<&Placement>) -> Result<(), StoreError> {
        let (host, id) = sandbox.map(|sandbox| (sandbox.host.clone(), sandbox.id.clone())).unwrap_or_default();
        let query = key.query(
            "UPDATE threads SET host = $4, sandbox = $5, updated_at = updated_at + 1
             WHERE deployment = $1 AND owner = $2 AND id = $3 AND retiring_at IS NULL",
        );
        if self.execute(query.bind(host).bind(id)).await? { Ok(()) } else { Err(StoreError::Retired) }
    }

    /// The record, if there is one.
    pub async fn conversation(&self, key: &ConversationKey) -> Result<Option<ConversationRecord>, StoreError> {
        Ok(self
            .fetch_conversations(key.query("SELECT * FROM threads WHERE deployment = $1 AND owner = $2 AND id = $3"))
            .await?
            .pop())
    }

    /// One page of a deployment's threads, by owner and id, starting after `after`.
    pub async fn conversations(
        &self,
        deployment: &str,
        after: Option<&ConversationKey>,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let (owner, id) = after.map(|key| (key.owner.clone(), key.id.clone())).unwrap_or_default();
        let query = ConversationKey { deployment: deployment.into(), owner, id }.query(
            "SELECT * FROM threads WHERE deployment = $1 AND (owner, id) > ($2, $3) ORDER BY owner, id LIMIT $4",
        );
        self.fetch_conversations(query.bind(sql_int(self.limits.get(STORE_PAGE)))).await
    }

    /// A batch of the threads last used before `cutoff`, oldest first. With `host`, those whose sandbox is on another
    /// host are left out.
    pub async fn idle_conversations(
        &self,
        deployment: &str,
        cutoff: SystemTime,
        host: Option<&str>,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let query = sqlx::query(IDLE_QUERY).bind(deployment).bind(unix_millis(cutoff)).bind(host.unwrap_or_default());
        self.fetch_conversations(query.bind(sql_int(self.limits.get(REAPER_BATCH)))).await
    }

    /// As [`idle`](Self::idle) for every host, without the claimed threads that wait for theirs.
    pub async fn unclaimed_conversations(
        &self,
        deployment: &str,
        cutoff: SystemTime,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let query = sqlx::query(
            "SELECT * FROM threads WHERE deployment = $1 AND updated_at < $2 AND (retiring_at IS NULL OR host = '')
             ORDER BY updated_at LIMIT $3",
        );
        self.fetch_conversations(
            query.bind(deployment).bind(unix_millis(cutoff)).bind(sql_int(self.limits.get(REAPER_BATCH))),
        )
        .await
    }

    /// A batch of the claimed threads whose sandbox is on `host`, oldest first.
    pub async fn claimed_conversations(
        &self,
        deployment: &str,
        host: &str,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        let query = sqlx::query(
            "SELECT * FROM threads WHERE deployment = $1 AND host = $2 AND retiring_at IS NOT NULL
             ORDER BY updated_at LIMIT $3",
        );
        self.fetch_conversations(query.bind(deployment).bind(host).bind(sql_int(self.limits.get(REAPER_BATCH)))).await
    }

    /// The hosts that claimed threads wait for. Of more than `reaper.hosts`, a different choice each time.
    pub async fn hosts_with_claims(&self, deployment: &str) -> Result<Vec<String>, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT host FROM threads WHERE deployment = $1 AND host <> '' AND retiring_at IS NOT NULL
             GROUP BY host ORDER BY random() LIMIT $2",
        );
        self.with_deadline(query.bind(deployment).bind(sql_int(self.limits.get(REAPER_HOSTS))).fetch_all(&self.pool))
            .await
    }

    /// Claims a thread for retirement, unless it has been used since it was `listed`. A claim can be taken again,
    /// which is how one pass finishes what another began.
    pub async fn claim(&self, listed: &ConversationRecord, now: SystemTime) -> Result<bool, StoreError> {
        let query = listed.key.query(
            "UPDATE threads SET retiring_at = $4 WHERE deployment = $1 AND owner = $2 AND id = $3 AND updated_at = $5",
        );
        self.execute(query.bind(unix_millis(now)).bind(unix_millis(listed.updated_at))).await
    }

    /// Deletes a claimed thread with its ledger. A new thread that has since taken the name is left alone.
    pub async fn retire(&self, key: &ConversationKey) -> Result<(), StoreError> {
        let sql = "DELETE FROM threads WHERE deployment = $1 AND owner = $2 AND id = $3 AND retiring_at IS NOT NULL";
        self.execute(key.query(sql)).await.map(drop)
    }

    /// Deletes a thread with its ledger, and gives the record as it was.
    pub async fn remove(&self, key: &ConversationKey) -> Result<Option<ConversationRecord>, StoreError> {
        let query = key.query("DELETE FROM threads WHERE deployment = $1 AND owner = $2 AND id = $3 RETURNING *");
        Ok(self.fetch_conversations(query).await?.pop())
    }

    async fn execute(&self, query: Query<'_, Any, AnyArguments>) -> Result<bool, StoreError> {
        Ok(self.with_deadline(query.execute(&self.pool)).await?.rows_affected() > 0)
    }

    /// Reads to the end, since SQLite commits a write that returns rows only then.
    async fn fetch_conversations(
        &self,
        query: Query<'_, Any, AnyArguments>,
    ) -> Result<Vec<ConversationRecord>, StoreError> {
        self.with_deadline(async { query.fetch_all(&self.pool).await?.iter().map(conversation_from_row).collect() })
            .await
    }
}

fn conversation_from_row(row: &AnyRow) -> sqlx::Result<ConversationRecord> {
    let sandbox = Placement { host: row.try_get("host")?, id: row.try_get("sandbox")? };
    Ok(ConversationRecord {
        key: ConversationKey {
            deployment: row.try_get("deployment")?,
            owner: row.try_get("owner")?,
            id: row.try_get("id")?,
        },
        sandbox: Some(sandbox).filter(|sandbox| !sandbox.id.is_empty()),
        updated_at: UNIX_EPOCH + Duration::from_millis(row.try_get::<i64, _>("updated_at")?.unsigned_abs()),
        retiring: row.try_get::<Option<i64>, _>("retiring_at")?.is_some(),
    })
}
