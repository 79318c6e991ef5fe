//! This module stores proposals: policy rules that agents have asked for, and that a person
//! approves or rejects.
//!
//! A proposal's row exists for as long as its supervisor keeps offering it, which the supervisor
//! does until it has learnt the verdict.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::PROPOSALS;

use super::error::{FleetError, Result};
use super::revision_id::RevisionId;
use super::revisions::RevisionContent;
use super::sandbox_state::STATE_ENDED;
use super::store::{FleetStore, FleetTransaction};
use crate::sql::sql;

// These are the values of the `verdict` column.
const PENDING: i64 = 0;
const APPROVED: i64 = 1;
const REJECTED: i64 = 2;

/// A proposal as a supervisor offers it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OfferedProposal {
    /// The id, which is unique within the workspace.
    pub id: String,
    /// The proposal as JSON, which the store does not parse.
    pub content: Vec<u8>,
}

/// A proposal as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredProposal {
    /// The id, which is unique within the workspace.
    pub id: String,
    /// The name of the sandbox that made the proposal.
    pub sandbox: String,
    /// The proposal as JSON, which the store does not parse.
    pub content: Vec<u8>,
    /// The reviewer's decision, or `None` while the proposal is pending.
    pub verdict: Option<ProposalVerdict>,
}

/// A reviewer's decision on a proposal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProposalVerdict {
    /// The rule has been added in a new revision.
    Approved,
    /// The rule was rejected. The text is the reason, which is shown to the agent.
    Rejected(String),
}

impl FleetStore {
    /// Makes `offered` the sandbox's whole set of proposals, and returns their verdicts in the same
    /// order.
    ///
    /// A proposal that is already stored keeps its content and verdict.
    pub async fn sync_proposals(
        &self,
        workspace: &str,
        sandbox: &str,
        offered: &[OfferedProposal],
    ) -> Result<Vec<Option<ProposalVerdict>>> {
        let query = sql!(
            "SELECT * FROM proposals WHERE workspace = $1 AND sandbox = $2",
            workspace,
            sandbox
        );
        let stored = self.fetch(query, proposal_from_row).await?;
        let find_stored = |id: &str| stored.iter().find(|proposal| proposal.id == id);
        let is_offered = |id: &str| offered.iter().any(|proposal| proposal.id == id);
        let added: Vec<_> = offered
            .iter()
            .filter(|proposal| find_stored(&proposal.id).is_none())
            .collect();

        // Supervisors poll with an unchanged set, and that case needs no transaction.
        if !added.is_empty() || stored.len() != offered.len() {
            let mut transaction = self.begin_in(workspace).await?;
            for withdrawn in stored.iter().filter(|proposal| !is_offered(&proposal.id)) {
                let delete = "DELETE FROM proposals WHERE workspace = $1 AND id = $2";
                transaction
                    .execute(sql!(delete, workspace, &withdrawn.id))
                    .await?;
            }
            for proposal in added {
                let insert = "INSERT INTO proposals (workspace, id, sandbox, content)
                              VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
                transaction
                    .execute(sql!(
                        insert,
                        workspace,
                        &proposal.id,
                        sandbox,
                        &proposal.content
                    ))
                    .await?;
            }
            let count = "SELECT COUNT(*) FROM proposals WHERE workspace = $1 AND sandbox = $2";
            transaction
                .check_count(PROPOSALS, sql!(count, workspace, sandbox))
                .await?;
            transaction.commit().await?;
        }

        Ok(offered
            .iter()
            .map(|proposal| find_stored(&proposal.id)?.verdict.clone())
            .collect())
    }

    /// Returns a page of the pending proposals, ordered by id. Those of sandboxes that have ended
    /// are left out.
    pub async fn pending_proposals(
        &self,
        workspace: &str,
        after: &str,
        page_size: u32,
    ) -> Result<Vec<StoredProposal>> {
        let query = sql!(
            "SELECT p.* FROM proposals p
             JOIN sandboxes s ON s.workspace = p.workspace AND s.name = p.sandbox
             WHERE p.workspace = $1 AND p.id > $2 AND p.verdict = $3 AND s.state <> $4
             ORDER BY p.id LIMIT $5",
            workspace,
            after,
            PENDING,
            STATE_ENDED,
            i64::from(page_size),
        );
        let proposals = self.fetch(query, proposal_from_row).await?;
        self.require_workspace_if_empty(workspace, proposals).await
    }

    /// Returns one proposal, and fails unless it is pending.
    pub async fn pending_proposal(&self, workspace: &str, id: &str) -> Result<StoredProposal> {
        let statement = "SELECT * FROM proposals WHERE workspace = $1 AND id = $2 AND verdict = $3";
        let mut proposals = self
            .fetch(sql!(statement, workspace, id, PENDING), proposal_from_row)
            .await?;
        proposals.pop().ok_or_else(|| not_pending(id))
    }

    /// Replaces a proposal's content. The gateway uses this to record what a reviewer has just been
    /// shown.
    pub async fn update_proposal(&self, workspace: &str, id: &str, content: &[u8]) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        let update = "UPDATE proposals SET content = $3 WHERE workspace = $1 AND id = $2";
        transaction
            .execute(sql!(update, workspace, id, content))
            .await?;
        transaction.commit().await
    }

    /// Approves a proposal and pushes `revision` for its sandbox in one transaction, and returns
    /// the new version.
    ///
    /// `base` is the revision that `revision` was derived from. If that is no longer the sandbox's
    /// effective revision, nothing is changed.
    pub async fn approve_proposal(
        &self,
        workspace: &str,
        proposal: &StoredProposal,
        base: RevisionId,
        revision: &RevisionContent,
    ) -> Result<u64> {
        let mut transaction = self.begin_in(workspace).await?;
        let no_reason = "";
        transaction
            .set_verdict(workspace, &proposal.id, APPROVED, no_reason)
            .await?;
        if transaction
            .effective_revision_id(workspace, &proposal.sandbox)
            .await?
            != Some(base)
        {
            return Err(FleetError::Conflict(
                "the policy has just changed; try again",
            ));
        }
        let version = transaction
            .push_revision(workspace, &proposal.sandbox, revision)
            .await?;
        transaction.commit().await?;
        Ok(version)
    }

    /// Rejects a pending proposal.
    pub async fn reject_proposal(&self, workspace: &str, id: &str, reason: &str) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        transaction
            .set_verdict(workspace, id, REJECTED, reason)
            .await?;
        transaction.commit().await
    }
}

impl FleetTransaction<'_> {
    /// Sets a proposal's verdict, and fails unless the proposal is pending.
    async fn set_verdict(
        &mut self,
        workspace: &str,
        id: &str,
        verdict: i64,
        reason: &str,
    ) -> Result<()> {
        let update = "UPDATE proposals SET verdict = $3, reason = $4
                      WHERE workspace = $1 AND id = $2 AND verdict = $5";
        let updated = self
            .execute(sql!(update, workspace, id, verdict, reason, PENDING))
            .await?;
        if updated {
            Ok(())
        } else {
            Err(not_pending(id))
        }
    }
}

fn not_pending(id: &str) -> FleetError {
    FleetError::not_found("waiting proposal", id)
}

fn proposal_from_row(row: &AnyRow) -> sqlx::Result<StoredProposal> {
    let verdict = match row.try_get("verdict")? {
        PENDING => None,
        APPROVED => Some(ProposalVerdict::Approved),
        _ => Some(ProposalVerdict::Rejected(row.try_get("reason")?)),
    };
    Ok(StoredProposal {
        id: row.try_get("id")?,
        sandbox: row.try_get("sandbox")?,
        content: row.try_get("content")?,
        verdict,
    })
}
