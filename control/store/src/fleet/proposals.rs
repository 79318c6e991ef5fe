//! What agents have proposed, from the offer until their supervisors have heard the verdict.

use sqlx::Row;
use sqlx::any::AnyRow;

use super::sandboxes::STATE_ENDED;
use super::{FleetError, FleetStore, FleetTransaction, Result, RevisionContent, RevisionId, get_u64};

/// One sandbox's wish for a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredProposal {
    /// Its name in its workspace.
    pub id: String,
    /// Whose it is.
    pub sandbox: String,
    /// As the gateway's contract encodes it.
    pub content: Vec<u8>,
    /// Once a person has given one.
    pub verdict: Option<ProposalVerdict>,
}

/// A person's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProposalVerdict {
    /// It is in a revision.
    Approved,
    /// With words for the agent.
    Rejected(String),
}

impl FleetStore {
    /// Makes these ids and contents the sandbox's only proposals, and gives the verdict on each. One that is known
    /// already stays as it is.
    pub async fn sync_proposals(
        &self,
        workspace: &str,
        sandbox: &str,
        all: &[(String, Vec<u8>)],
    ) -> Result<Vec<Option<ProposalVerdict>>> {
        let query = sql!("SELECT * FROM proposals WHERE workspace = $1 AND sandbox = $2", workspace, sandbox);
        let known = self.fetch(query, proposal_from_row).await?;
        let find = |id: &String| known.iter().find(|known| known.id == *id);
        if known.len() != all.len() || all.iter().any(|(id, _)| find(id).is_none()) {
            let mut transaction = self.begin_in(workspace).await?;
            for gone in known.iter().filter(|known| all.iter().all(|(id, _)| *id != known.id)) {
                transaction
                    .execute(sql!("DELETE FROM proposals WHERE workspace = $1 AND id = $2", workspace, &gone.id))
                    .await?;
            }
            let insert = "INSERT INTO proposals (workspace, id, sandbox, content) VALUES ($1, $2, $3, $4)
                          ON CONFLICT DO NOTHING";
            for (id, content) in all.iter().filter(|(id, _)| find(id).is_none()) {
                transaction.execute(sql!(insert, workspace, id, sandbox, content)).await?;
            }
            let counting =
                sql!("SELECT COUNT(*) FROM proposals WHERE workspace = $1 AND sandbox = $2", workspace, sandbox);
            transaction.check_count(weir_limits::gateway::PROPOSALS, counting).await?;
            transaction.commit().await?;
        }
        Ok(all.iter().map(|(id, _)| find(id)?.verdict.clone()).collect())
    }

    /// Up to `most` of those that wait in sandboxes that have not ended, by id.
    pub async fn pending_proposals(&self, workspace: &str, after: &str, page_size: u32) -> Result<Vec<StoredProposal>> {
        let text = "SELECT p.* FROM proposals p JOIN sandboxes s ON s.workspace = p.workspace AND s.name = p.sandbox
                    WHERE p.workspace = $1 AND p.id > $2 AND p.verdict = 0 AND s.state <> $3 ORDER BY p.id LIMIT $4";
        self.require_workspace_if_empty(
            workspace,
            self.fetch(sql!(text, workspace, after, STATE_ENDED, i64::from(page_size)), proposal_from_row).await?,
        )
        .await
    }

    /// One that waits.
    pub async fn pending_proposal(&self, workspace: &str, id: &str) -> Result<StoredProposal> {
        let query = sql!("SELECT * FROM proposals WHERE workspace = $1 AND id = $2 AND verdict = 0", workspace, id);
        self.fetch(query, proposal_from_row).await?.pop().ok_or_else(|| not_pending(id))
    }

    /// Keeps it as a person has just been shown it.
    pub async fn update_proposal(&self, workspace: &str, id: &str, content: &[u8]) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        transaction
            .execute(sql!("UPDATE proposals SET content = $3 WHERE workspace = $1 AND id = $2", workspace, id, content))
            .await?;
        transaction.commit().await
    }

    /// Approves it and pushes `revision` for its sandbox, in one step, unless the sandbox has left `base`.
    pub async fn approve_proposal(
        &self,
        workspace: &str,
        proposal: &StoredProposal,
        base: RevisionId,
        revision: &RevisionContent,
    ) -> Result<u64> {
        let mut transaction = self.begin_in(workspace).await?;
        transaction.set_verdict(workspace, &proposal.id, 1, "").await?;
        let newest = "SELECT version, sha256 FROM revisions WHERE workspace = $1 AND sandbox = $2
                      ORDER BY version DESC LIMIT 1";
        let mut current = None;
        for (own, scope) in [(false, ""), (true, &*proposal.sandbox)] {
            for row in transaction.fetch_all(sql!(newest, workspace, scope)).await? {
                if !row.try_get::<String, _>("sha256")?.is_empty() {
                    current = Some(RevisionId { own, version: get_u64(&row, "version")? });
                }
            }
        }
        if current != Some(base) {
            return Err(FleetError::Conflict("the policy has just changed; try again"));
        }
        let version = transaction.push_revision(workspace, &proposal.sandbox, revision).await?;
        transaction.commit().await.map(|()| version)
    }

    /// Refuses one that waits.
    pub async fn reject_proposal(&self, workspace: &str, id: &str, reason: &str) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        transaction.set_verdict(workspace, id, 2, reason).await?;
        transaction.commit().await
    }
}

impl FleetTransaction<'_> {
    async fn set_verdict(&mut self, workspace: &str, id: &str, verdict: i64, reason: &str) -> Result<()> {
        let text = "UPDATE proposals SET verdict = $3, reason = $4 WHERE workspace = $1 AND id = $2 AND verdict = 0";
        if self.execute(sql!(text, workspace, id, verdict, reason)).await? { Ok(()) } else { Err(not_pending(id)) }
    }
}

fn not_pending(id: &str) -> FleetError {
    FleetError::NotFound("waiting proposal", id.into())
}

fn proposal_from_row(row: &AnyRow) -> sqlx::Result<StoredProposal> {
    let verdict = match get_u64(row, "verdict")? {
        0 => None,
        1 => Some(ProposalVerdict::Approved),
        _ => Some(ProposalVerdict::Rejected(row.try_get("reason")?)),
    };
    Ok(StoredProposal {
        id: row.try_get("id")?,
        sandbox: row.try_get("sandbox")?,
        content: row.try_get("content")?,
        verdict,
    })
}
