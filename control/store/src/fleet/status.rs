//! What supervisors send, many to a transaction.

use sqlx::Row;
use weir_limits::gateway::OUTCOMES;

use super::{EncodedLogBatch, FleetStore, FleetTransaction, Result, RevisionId, get_u64};
use crate::sql_int;

/// One call from one supervisor.
#[derive(Clone, Debug)]
pub struct SupervisorMessage {
    /// The sandbox that its token names.
    pub sandbox: String,
    /// What it said.
    pub body: MessageBody,
}

/// What a supervisor can say.
#[derive(Clone, Debug)]
pub enum MessageBody {
    /// How it stands.
    Status(StatusReport),
    /// What it decided.
    Logs(EncodedLogBatch),
}

/// A sandbox's whole state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StatusReport {
    /// Names one life of its supervisor.
    pub run: String,
    /// Grows within a run. A report that does not pass the one before is ignored.
    pub sequence: u64,
    /// As the gateway's contract numbers it.
    pub state: i32,
    /// The revision that it enforces.
    pub in_force: Option<RevisionId>,
    /// Oldest first. Some may have come before.
    pub outcomes: Vec<RevisionOutcome>,
}

/// What became of one revision in one sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RevisionOutcome {
    /// Its place in the order.
    pub sequence: u64,
    /// Which.
    pub revision: RevisionId,
    /// Empty if it was loaded.
    pub error: String,
    /// When.
    pub time: u64,
}

impl FleetStore {
    /// Keeps all of these, in order, or none. What comes from a sandbox that has been forgotten is left out.
    pub async fn store_messages(&self, workspace: &str, messages: &[SupervisorMessage], now: u64) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        let reserve = "UPDATE workspaces SET last_log = last_log + $2 WHERE name = $1 RETURNING last_log - $2";
        let first = transaction.fetch_int(sql!(reserve, workspace, sql_int(messages.len() as u64))).await? + 1;
        for (SupervisorMessage { sandbox, body }, seq) in messages.iter().zip(first..) {
            match body {
                MessageBody::Status(report) => transaction.apply_report(workspace, sandbox, report, now).await?,
                MessageBody::Logs(batch) => transaction.insert_logs(workspace, sandbox, batch, seq).await?,
            }
        }
        transaction.commit().await
    }

    /// What became of the last revisions that a sandbox tried, oldest first.
    pub async fn outcomes(&self, workspace: &str, sandbox: &str) -> Result<Vec<RevisionOutcome>> {
        let text = "SELECT * FROM outcomes WHERE workspace = $1 AND sandbox = $2 ORDER BY number";
        let found = self.fetch(sql!(text, workspace, sandbox), |row| {
            let (sequence, time) = (get_u64(row, "number")?, get_u64(row, "happened_at")?);
            let revision = RevisionId::from_row(row, "own", "version")?;
            Ok(RevisionOutcome { sequence, revision, error: row.try_get("error")?, time })
        });
        self.require_sandbox_if_empty(workspace, sandbox, found.await?).await
    }
}

impl FleetTransaction<'_> {
    async fn apply_report(
        &mut self,
        workspace: &str,
        sandbox: &str,
        apply_report: &StatusReport,
        now: u64,
    ) -> Result<()> {
        let StatusReport { run, sequence, state, in_force, outcomes } = apply_report;
        let query = "SELECT run, sequence, outcomes FROM sandboxes WHERE workspace = $1 AND name = $2";
        let Some(row) = self.fetch_all(sql!(query, workspace, sandbox)).await?.pop() else { return Ok(()) };
        let last_sequence = if row.try_get::<String, _>("run")? == *run { get_u64(&row, "sequence")? } else { 0 };
        if *sequence <= last_sequence {
            return Ok(());
        }
        let RevisionId { own, version } = in_force.unwrap_or_default();
        let update = "UPDATE sandboxes SET run = $3, sequence = $4, state = $5, own = $6, version = $7, seen_at = $8
                      WHERE workspace = $1 AND name = $2";
        let (sequence, state, own) = (sql_int(*sequence), i64::from(*state), i64::from(own));
        self.execute(sql!(update, workspace, sandbox, run, sequence, state, own, sql_int(version), sql_int(now)))
            .await?;

        let (mut number, mut last): (i64, _) = (row.try_get("outcomes")?, None);
        for RevisionOutcome { revision, error, time, .. } in
            outcomes.iter().filter(|outcome| outcome.sequence > last_sequence)
        {
            let (own, version) = (i64::from(revision.own), sql_int(revision.version));
            (number, last) = (number + 1, Some((own, version, error)));
            let insert = "INSERT INTO outcomes VALUES ($1, $2, $3, $4, $5, $6, $7)";
            self.execute(sql!(insert, workspace, sandbox, number, own, version, error, sql_int(*time))).await?;
        }
        let Some((own, version, error)) = last else { return Ok(()) };
        let update = "UPDATE sandboxes SET outcomes = $3, tried_own = $4, tried_version = $5, error = $6
                      WHERE workspace = $1 AND name = $2";
        self.execute(sql!(update, workspace, sandbox, number, own, version, error)).await?;
        let trim = "DELETE FROM outcomes WHERE workspace = $1 AND sandbox = $2 AND number <= $3";
        self.execute(sql!(trim, workspace, sandbox, number - self.fleet.limit_value(OUTCOMES))).await.map(drop)
    }
}
