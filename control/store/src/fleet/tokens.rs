//! Tokens, of which only a hash is kept.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{STARTUP_TOKENS, TOKENS};

use super::{FleetError, FleetStore, FleetTransaction, Result, get_u64};
use crate::sql_int;

/// Whom a secret stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenRecord {
    /// Its public name.
    pub id: String,
    /// What it may do, as the gateway's contract numbers it.
    pub role: i32,
    /// Its workspace, or [`ADMINS`](super::ADMINS).
    pub workspace: String,
    /// Empty unless it is a supervisor's.
    pub sandbox: String,
    /// Its maker's words.
    pub label: String,
    /// When it was made.
    pub created: u64,
}

impl FleetStore {
    /// Keeps a token that is not a supervisor's.
    pub async fn create_token(&self, token: &TokenRecord, hash: &str) -> Result<()> {
        let mut transaction = self.begin_in(&token.workspace).await?;
        transaction.insert_token(token, hash).await?;
        let counting = sql!("SELECT COUNT(*) FROM tokens WHERE workspace = $1 AND sandbox = ''", &token.workspace);
        transaction.check_count(TOKENS, counting).await?;
        transaction.commit().await
    }

    /// Keeps the token that a gateway makes for itself, which no count may refuse: it is how an operator gets back in.
    /// It takes the place of the oldest with its label, if there are too many.
    pub async fn create_startup_token(&self, token: &TokenRecord, hash: &str) -> Result<()> {
        let mut transaction = self.begin_in(&token.workspace).await?;
        let statement = "DELETE FROM tokens WHERE workspace = $1 AND label = $2 AND id NOT IN
            (SELECT id FROM tokens WHERE workspace = $1 AND label = $2 ORDER BY created_at DESC, id LIMIT $3)";
        let others = self.store.limits.get(STARTUP_TOKENS).cast_signed() - 1;
        transaction.execute(sql!(statement, &token.workspace, &token.label, others)).await?;
        transaction.insert_token(token, hash).await?;
        transaction.commit().await
    }

    /// The token with this hash, unless it has been revoked.
    pub async fn token_by_hash(&self, hash: &str) -> Result<Option<TokenRecord>> {
        Ok(self.fetch(sql!("SELECT * FROM tokens WHERE hash = $1", hash), token_from_row).await?.pop())
    }

    /// Up to `most` tokens, by id.
    pub async fn tokens(&self, workspace: &str, after: &str, page_size: u32) -> Result<Vec<TokenRecord>> {
        let statement = "SELECT * FROM tokens WHERE workspace = $1 AND id > $2 ORDER BY id LIMIT $3";
        self.require_workspace_if_empty(
            workspace,
            self.fetch(sql!(statement, workspace, after, i64::from(page_size)), token_from_row).await?,
        )
        .await
    }

    /// Forgets a token.
    pub async fn revoke_token(&self, id: &str) -> Result<()> {
        let missing = || FleetError::NotFound("token", id.into());
        let found = self
            .fetch(sql!("SELECT * FROM tokens WHERE id = $1", id), token_from_row)
            .await?
            .pop()
            .ok_or_else(missing)?;
        let (workspace, sandbox) = (&found.workspace, &found.sandbox);
        let mut transaction = self.begin_in(workspace).await?;
        transaction.execute(sql!("DELETE FROM tokens WHERE id = $1", id)).await?;
        if !sandbox.is_empty() {
            transaction.record_change(workspace, sandbox).await?;
        }
        transaction.commit().await
    }
}

impl FleetTransaction<'_> {
    pub(super) async fn insert_token(&mut self, token: &TokenRecord, hash: &str) -> Result<()> {
        let TokenRecord { id, role, workspace, sandbox, label, created } = token;
        let statement = "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7)";
        self.execute(sql!(statement, hash, workspace, id, i64::from(*role), sandbox, label, sql_int(*created)))
            .await
            .map(drop)
    }
}

fn token_from_row(row: &AnyRow) -> sqlx::Result<TokenRecord> {
    Ok(TokenRecord {
        id: row.try_get("id")?,
        role: get_u64(row, "role")?.try_into().unwrap_or_default(),
        workspace: row.try_get("workspace")?,
        sandbox: row.try_get("sandbox")?,
        label: row.try_get("label")?,
        created: get_u64(row, "created_at")?,
    })
}
