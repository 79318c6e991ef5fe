//! Tokens, of which only a hash is kept.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{STARTUP_TOKENS, TOKENS};

use super::{Fleet, FleetError, Result, Write, unsigned};
use crate::count;

/// Whom a secret stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Token {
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

impl Fleet {
    /// Keeps a token that is not a supervisor's.
    pub async fn create_token(&self, token: &Token, hash: &str) -> Result<()> {
        let mut write = self.write(&token.workspace).await?;
        write.insert_token(token, hash).await?;
        let counting = sql!("SELECT COUNT(*) FROM tokens WHERE workspace = $1 AND sandbox = ''", &token.workspace);
        write.admit(TOKENS, counting).await?;
        write.commit().await
    }

    /// Keeps the token that a gateway makes for itself, which no count may refuse: it is how an operator gets back in.
    /// It takes the place of the oldest with its label, if there are too many.
    pub async fn create_first_token(&self, token: &Token, hash: &str) -> Result<()> {
        let mut write = self.write(&token.workspace).await?;
        let text = "DELETE FROM tokens WHERE workspace = $1 AND label = $2 AND id NOT IN
            (SELECT id FROM tokens WHERE workspace = $1 AND label = $2 ORDER BY created_at DESC, id LIMIT $3)";
        let others = self.store.limits.get(STARTUP_TOKENS).cast_signed() - 1;
        write.run(sql!(text, &token.workspace, &token.label, others)).await?;
        write.insert_token(token, hash).await?;
        write.commit().await
    }

    /// The token with this hash, unless it has been revoked.
    pub async fn token(&self, hash: &str) -> Result<Option<Token>> {
        Ok(self.read(sql!("SELECT * FROM tokens WHERE hash = $1", hash), token).await?.pop())
    }

    /// Up to `most` tokens, by id.
    pub async fn tokens(&self, workspace: &str, after: &str, most: u32) -> Result<Vec<Token>> {
        let text = "SELECT * FROM tokens WHERE workspace = $1 AND id > $2 ORDER BY id LIMIT $3";
        self.listed(workspace, self.read(sql!(text, workspace, after, i64::from(most)), token).await?).await
    }

    /// Forgets a token.
    pub async fn revoke(&self, id: &str) -> Result<()> {
        let missing = || FleetError::Missing("token", id.into());
        let found =
            self.read(sql!("SELECT * FROM tokens WHERE id = $1", id), token).await?.pop().ok_or_else(missing)?;
        let (workspace, sandbox) = (&found.workspace, &found.sandbox);
        let mut write = self.write(workspace).await?;
        write.run(sql!("DELETE FROM tokens WHERE id = $1", id)).await?;
        if !sandbox.is_empty() {
            write.announce(workspace, sandbox).await?;
        }
        write.commit().await
    }
}

impl Write<'_> {
    pub(super) async fn insert_token(&mut self, token: &Token, hash: &str) -> Result<()> {
        let Token { id, role, workspace, sandbox, label, created } = token;
        let text = "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7)";
        self.run(sql!(text, hash, workspace, id, i64::from(*role), sandbox, label, count(*created))).await.map(drop)
    }
}

fn token(row: &AnyRow) -> sqlx::Result<Token> {
    Ok(Token {
        id: row.try_get("id")?,
        role: unsigned(row, "role")?.try_into().unwrap_or_default(),
        workspace: row.try_get("workspace")?,
        sandbox: row.try_get("sandbox")?,
        label: row.try_get("label")?,
        created: unsigned(row, "created_at")?,
    })
}
