//! What agents have proposed, from the offer until their supervisors have heard the verdict.

use sqlx::Row;
use sqlx::any::AnyRow;

use super::sandboxes::ENDED;
use super::{Fleet, FleetError, NewRevision, Result, RevisionId, Write, unsigned};

/// One sandbox's wish for a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    /// Its name in its workspace.
    pub id: String,
    /// Whose it is.
    pub sandbox: String,
    /// As the gateway's contract encodes it.
    pub content: Vec<u8>,
    /// Once a person has given one.
    pub verdict: Option<Verdict>,
}

/// A person's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is in a revision.
    Approved,
    /// With words for the agent.
    Rejected(String),
}

impl Fleet {
    /// Makes these ids and contents the sandbox's only proposals, and gives the verdict on each. One that is known
    /// already stays as it is.
    pub async fn offer(
        &self,
        workspace: &str,
        sandbox: &str,
        all: &[(String, Vec<u8>)],
    ) -> Result<Vec<Option<Verdict>>> {
        let query = sql!("SELECT * FROM proposals WHERE workspace = $1 AND sandbox = $2", workspace, sandbox);
        let known = self.read(query, proposal).await?;
        let find = |id: &String| known.iter().find(|known| known.id == *id);
        if known.len() != all.len() || all.iter().any(|(id, _)| find(id).is_none()) {
            let mut write = self.write(workspace).await?;
            for gone in known.iter().filter(|known| all.iter().all(|(id, _)| *id != known.id)) {
                write.run(sql!("DELETE FROM proposals WHERE workspace = $1 AND id = $2", workspace, &gone.id)).await?;
            }
            let insert = "INSERT INTO proposals (workspace, id, sandbox, content) VALUES ($1, $2, $3, $4)
                          ON CONFLICT DO NOTHING";
            for (id, content) in all.iter().filter(|(id, _)| find(id).is_none()) {
                write.run(sql!(insert, workspace, id, sandbox, content)).await?;
            }
            let counting =
                sql!("SELECT COUNT(*) FROM proposals WHERE workspace = $1 AND sandbox = $2", workspace, sandbox);
            write.admit(weir_limits::gateway::PROPOSALS, counting).await?;
            write.commit().await?;
        }
        Ok(all.iter().map(|(id, _)| find(id)?.verdict.clone()).collect())
    }

    /// Up to `most` of those that wait in sandboxes that have not ended, by id.
    pub async fn proposals(&self, workspace: &str, after: &str, most: u32) -> Result<Vec<Proposal>> {
        let text = "SELECT p.* FROM proposals p JOIN sandboxes s ON s.workspace = p.workspace AND s.name = p.sandbox
                    WHERE p.workspace = $1 AND p.id > $2 AND p.verdict = 0 AND s.state <> $3 ORDER BY p.id LIMIT $4";
        self.listed(workspace, self.read(sql!(text, workspace, after, ENDED, i64::from(most)), proposal).await?).await
    }

    /// One that waits.
    pub async fn proposal(&self, workspace: &str, id: &str) -> Result<Proposal> {
        let query = sql!("SELECT * FROM proposals WHERE workspace = $1 AND id = $2 AND verdict = 0", workspace, id);
        self.read(query, proposal).await?.pop().ok_or_else(|| not_waiting(id))
    }

    /// Keeps it as a person has just been shown it.
    pub async fn shown(&self, workspace: &str, id: &str, content: &[u8]) -> Result<()> {
        let mut write = self.write(workspace).await?;
        write
            .run(sql!("UPDATE proposals SET content = $3 WHERE workspace = $1 AND id = $2", workspace, id, content))
            .await?;
        write.commit().await
    }

    /// Approves it and pushes `revision` for its sandbox, in one step, unless the sandbox has left `base`.
    pub async fn approve(
        &self,
        workspace: &str,
        it: &Proposal,
        base: RevisionId,
        revision: &NewRevision,
    ) -> Result<u64> {
        let mut write = self.write(workspace).await?;
        write.decide(workspace, &it.id, 1, "").await?;
        let newest = "SELECT version, sha256 FROM revisions WHERE workspace = $1 AND sandbox = $2
                      ORDER BY version DESC LIMIT 1";
        let mut current = None;
        for (own, scope) in [(false, ""), (true, &*it.sandbox)] {
            for row in write.rows(sql!(newest, workspace, scope)).await? {
                if !row.try_get::<String, _>("sha256")?.is_empty() {
                    current = Some(RevisionId { own, version: unsigned(&row, "version")? });
                }
            }
        }
        if current != Some(base) {
            return Err(FleetError::Conflict("the policy has just changed; try again"));
        }
        let version = write.push(workspace, &it.sandbox, revision).await?;
        write.commit().await.map(|()| version)
    }

    /// Refuses one that waits.
    pub async fn reject(&self, workspace: &str, id: &str, reason: &str) -> Result<()> {
        let mut write = self.write(workspace).await?;
        write.decide(workspace, id, 2, reason).await?;
        write.commit().await
    }
}

impl Write<'_> {
    async fn decide(&mut self, workspace: &str, id: &str, verdict: i64, reason: &str) -> Result<()> {
        let text = "UPDATE proposals SET verdict = $3, reason = $4 WHERE workspace = $1 AND id = $2 AND verdict = 0";
        if self.run(sql!(text, workspace, id, verdict, reason)).await? { Ok(()) } else { Err(not_waiting(id)) }
    }
}

fn not_waiting(id: &str) -> FleetError {
    FleetError::Missing("waiting proposal", id.into())
}

fn proposal(row: &AnyRow) -> sqlx::Result<Proposal> {
    let verdict = match unsigned(row, "verdict")? {
        0 => None,
        1 => Some(Verdict::Approved),
        _ => Some(Verdict::Rejected(row.try_get("reason")?)),
    };
    Ok(Proposal { id: row.try_get("id")?, sandbox: row.try_get("sandbox")?, content: row.try_get("content")?, verdict })
}
