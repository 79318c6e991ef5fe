//! This module stores the gateway's bearer tokens. It never sees a token's secret, only the
//! secret's hash.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{STARTUP_TOKENS, TOKENS};

use super::error::{FleetError, Result};
use super::store::{FleetStore, FleetTransaction};
use crate::sql::{get_u64, sql, sql_int};

/// The identity and permissions that a token grants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenRecord {
    /// The public id, by which the token is listed and revoked.
    pub id: String,
    /// The token's role, as a `Role` value of `gateway.proto`.
    pub role: i32,
    /// The token's workspace, which is [`ADMIN_WORKSPACE`](super::ADMIN_WORKSPACE) for an admin.
    pub workspace: String,
    /// The sandbox that a supervisor's token belongs to. It is empty for other roles.
    pub sandbox: String,
    /// The description that the token's creator gave.
    pub label: String,
    /// The time of creation.
    pub created: u64,
}

impl FleetStore {
    /// Stores an admin's, user's or enroller's token. A supervisor's token is stored by
    /// [`FleetStore::enroll`].
    pub async fn create_token(&self, token: &TokenRecord, hash: &str) -> Result<()> {
        let mut transaction = self.begin_in(&token.workspace).await?;
        transaction.insert_token(token, hash).await?;
        let count = sql!(
            "SELECT COUNT(*) FROM tokens WHERE workspace = $1 AND sandbox = ''",
            &token.workspace
        );
        transaction.check_count(TOKENS, count).await?;
        transaction.commit().await
    }

    /// Stores the admin token that a gateway creates when it starts.
    ///
    /// No limit may reject this token, because it is how an operator regains access. If there are
    /// too many tokens with its label, the oldest are deleted instead.
    pub async fn create_startup_token(&self, token: &TokenRecord, hash: &str) -> Result<()> {
        let mut transaction = self.begin_in(&token.workspace).await?;
        let delete_oldest = "DELETE FROM tokens
            WHERE workspace = $1 AND label = $2 AND id NOT IN (
                SELECT id FROM tokens WHERE workspace = $1 AND label = $2
                ORDER BY created_at DESC, id LIMIT $3)";
        let others_kept = self.limit_value(STARTUP_TOKENS) - 1;
        transaction
            .execute(sql!(
                delete_oldest,
                &token.workspace,
                &token.label,
                others_kept
            ))
            .await?;
        transaction.insert_token(token, hash).await?;
        transaction.commit().await
    }

    /// Returns the token whose secret has this hash, or `None` if it is unknown or has been
    /// revoked.
    pub async fn token_by_hash(&self, hash: &str) -> Result<Option<TokenRecord>> {
        Ok(self
            .fetch(
                sql!("SELECT * FROM tokens WHERE hash = $1", hash),
                token_from_row,
            )
            .await?
            .pop())
    }

    /// Returns a page of a workspace's tokens, ordered by id.
    pub async fn tokens(
        &self,
        workspace: &str,
        after: &str,
        page_size: u32,
    ) -> Result<Vec<TokenRecord>> {
        let statement =
            "SELECT * FROM tokens WHERE workspace = $1 AND id > $2 ORDER BY id LIMIT $3";
        let tokens = self
            .fetch(
                sql!(statement, workspace, after, i64::from(page_size)),
                token_from_row,
            )
            .await?;
        self.require_workspace_if_empty(workspace, tokens).await
    }

    /// Deletes a token. For a supervisor's token it also records a change, so that gateways close
    /// that supervisor's stream.
    pub async fn revoke_token(&self, id: &str) -> Result<()> {
        let mut tokens = self
            .fetch(
                sql!("SELECT * FROM tokens WHERE id = $1", id),
                token_from_row,
            )
            .await?;
        let token = tokens
            .pop()
            .ok_or_else(|| FleetError::not_found("token", id))?;

        let mut transaction = self.begin_in(&token.workspace).await?;
        transaction
            .execute(sql!("DELETE FROM tokens WHERE id = $1", id))
            .await?;
        if !token.sandbox.is_empty() {
            transaction
                .record_change(&token.workspace, &token.sandbox)
                .await?;
        }
        transaction.commit().await
    }
}

impl FleetTransaction<'_> {
    pub(super) async fn insert_token(&mut self, token: &TokenRecord, hash: &str) -> Result<()> {
        let TokenRecord {
            id,
            role,
            workspace,
            sandbox,
            label,
            created,
        } = token;
        let insert = "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7)";
        self.execute(sql!(
            insert,
            hash,
            workspace,
            id,
            i64::from(*role),
            sandbox,
            label,
            sql_int(*created)
        ))
        .await?;
        Ok(())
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
