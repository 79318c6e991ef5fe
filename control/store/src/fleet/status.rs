//! This module stores the status reports and log batches that supervisors send. Many messages share
//! one transaction.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::OUTCOMES;

use super::error::Result;
use super::logs::EncodedLogBatch;
use super::revision_id::RevisionId;
use super::store::{FleetStore, FleetTransaction};
use crate::sql::{get_u64, sql, sql_int};

/// One message from one supervisor.
#[derive(Clone, Debug)]
pub struct SupervisorMessage {
    /// The sandbox that the sender's token belongs to.
    pub sandbox: String,
    /// The content of the message.
    pub body: MessageBody,
}

/// The content of a [`SupervisorMessage`].
#[derive(Clone, Debug)]
pub enum MessageBody {
    /// The message reports the sandbox's state.
    Status(StatusReport),
    /// The message carries audit records.
    Logs(EncodedLogBatch),
}

/// A report of a sandbox's whole current state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StatusReport {
    /// A random id that changes each time the supervisor starts.
    pub run: String,
    /// A number that increases within a run. A report is ignored unless its number is above the
    /// last one stored.
    pub sequence: u64,
    /// The sandbox's state, as a `State` value of `gateway.proto`.
    pub state: i32,
    /// The revision that the sandbox enforces.
    pub in_force: Option<RevisionId>,
    /// The outcomes that the gateway has not acknowledged, oldest first. An earlier report may have
    /// carried some of them.
    pub outcomes: Vec<RevisionOutcome>,
}

/// The result of one sandbox's attempt to load one revision.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RevisionOutcome {
    /// The outcome's position in order. In a report it shares a counter with
    /// [`StatusReport::sequence`].
    pub sequence: u64,
    /// The revision that was tried.
    pub revision: RevisionId,
    /// The reason for the failure, or empty if the revision loaded.
    pub error: String,
    /// The time of the attempt.
    pub time: u64,
}

impl FleetStore {
    /// Stores the messages in order, in one transaction. Messages from sandboxes that have been
    /// deleted are skipped.
    pub async fn store_messages(
        &self,
        workspace: &str,
        messages: &[SupervisorMessage],
        now: u64,
    ) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        // One log sequence number is reserved for each message. Status reports leave theirs unused.
        let reserve = "UPDATE workspaces SET last_log = last_log + $2 WHERE name = $1
                       RETURNING last_log - $2";
        let first_seq = transaction
            .fetch_int(sql!(reserve, workspace, sql_int(messages.len() as u64)))
            .await?
            + 1;

        for (SupervisorMessage { sandbox, body }, seq) in messages.iter().zip(first_seq..) {
            match body {
                MessageBody::Status(report) => {
                    transaction
                        .apply_report(workspace, sandbox, report, now)
                        .await?
                }
                MessageBody::Logs(batch) => {
                    transaction
                        .insert_logs(workspace, sandbox, batch, seq)
                        .await?
                }
            }
        }
        transaction.commit().await
    }

    /// Returns the outcomes of the last revisions that a sandbox tried, oldest first.
    pub async fn outcomes(&self, workspace: &str, sandbox: &str) -> Result<Vec<RevisionOutcome>> {
        let statement =
            "SELECT * FROM outcomes WHERE workspace = $1 AND sandbox = $2 ORDER BY number";
        let outcomes = self
            .fetch(sql!(statement, workspace, sandbox), outcome_from_row)
            .await?;
        self.require_sandbox_if_empty(workspace, sandbox, outcomes)
            .await
    }
}

impl FleetTransaction<'_> {
    /// Updates a sandbox's record from a report, unless the report is a duplicate or is out of
    /// date.
    async fn apply_report(
        &mut self,
        workspace: &str,
        sandbox: &str,
        report: &StatusReport,
        now: u64,
    ) -> Result<()> {
        let select =
            "SELECT run, sequence, outcomes FROM sandboxes WHERE workspace = $1 AND name = $2";
        let Some(row) = self
            .fetch_optional(sql!(select, workspace, sandbox))
            .await?
        else {
            return Ok(());
        };
        let stored_run: String = row.try_get("run")?;
        let last_sequence = if stored_run == report.run {
            get_u64(&row, "sequence")?
        } else {
            0
        };
        if report.sequence <= last_sequence {
            return Ok(());
        }

        let in_force = report.in_force.unwrap_or_default();
        let update = sql!(
            "UPDATE sandboxes
             SET run = $3, sequence = $4, state = $5, own = $6, version = $7, seen_at = $8
             WHERE workspace = $1 AND name = $2",
            workspace,
            sandbox,
            &report.run,
            sql_int(report.sequence),
            i64::from(report.state),
            i64::from(in_force.own),
            sql_int(in_force.version),
            sql_int(now),
        );
        self.execute(update).await?;

        let new_outcomes: Vec<_> = report
            .outcomes
            .iter()
            .filter(|outcome| outcome.sequence > last_sequence)
            .collect();
        self.append_outcomes(workspace, sandbox, row.try_get("outcomes")?, &new_outcomes)
            .await
    }

    /// Stores outcomes with the numbers after `last_number`, copies the newest to the sandbox's
    /// record, and deletes those beyond the limit.
    async fn append_outcomes(
        &mut self,
        workspace: &str,
        sandbox: &str,
        mut last_number: i64,
        outcomes: &[&RevisionOutcome],
    ) -> Result<()> {
        let Some(newest) = outcomes.last() else {
            return Ok(());
        };
        for outcome in outcomes {
            last_number += 1;
            let insert = sql!(
                "INSERT INTO outcomes VALUES ($1, $2, $3, $4, $5, $6, $7)",
                workspace,
                sandbox,
                last_number,
                i64::from(outcome.revision.own),
                sql_int(outcome.revision.version),
                &outcome.error,
                sql_int(outcome.time),
            );
            self.execute(insert).await?;
        }

        let update = sql!(
            "UPDATE sandboxes
             SET outcomes = $3, tried_own = $4, tried_version = $5, error = $6
             WHERE workspace = $1 AND name = $2",
            workspace,
            sandbox,
            last_number,
            i64::from(newest.revision.own),
            sql_int(newest.revision.version),
            &newest.error,
        );
        self.execute(update).await?;

        let last_expired = last_number - self.fleet.limit_value(OUTCOMES);
        let delete = "DELETE FROM outcomes WHERE workspace = $1 AND sandbox = $2 AND number <= $3";
        self.execute(sql!(delete, workspace, sandbox, last_expired))
            .await?;
        Ok(())
    }
}

fn outcome_from_row(row: &AnyRow) -> sqlx::Result<RevisionOutcome> {
    Ok(RevisionOutcome {
        sequence: get_u64(row, "number")?,
        revision: RevisionId::from_row(row, "own", "version")?,
        error: row.try_get("error")?,
        time: get_u64(row, "happened_at")?,
    })
}
