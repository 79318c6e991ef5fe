//! What supervisors send, many to a transaction.

use sqlx::Row;
use weir_limits::gateway::OUTCOMES;

use super::{Batch, Fleet, Result, RevisionId, Write, unsigned};
use crate::count;

/// One call from one supervisor.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// The sandbox that its token names.
    pub sandbox: String,
    /// What it said.
    pub news: News,
}

/// What a supervisor can say.
#[derive(Clone, Debug)]
pub enum News {
    /// How it stands.
    Status(Report),
    /// What it decided.
    Logs(Batch),
}

/// A sandbox's whole state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Names one life of its supervisor.
    pub run: String,
    /// Grows within a run. A report that does not pass the one before is ignored.
    pub sequence: u64,
    /// As the gateway's contract numbers it.
    pub state: i32,
    /// The revision that it enforces.
    pub in_force: Option<RevisionId>,
    /// Oldest first. Some may have come before.
    pub outcomes: Vec<Outcome>,
}

/// What became of one revision in one sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// Its place in the order.
    pub sequence: u64,
    /// Which.
    pub revision: RevisionId,
    /// Empty if it was loaded.
    pub error: String,
    /// When.
    pub time: u64,
}

impl Fleet {
    /// Keeps all of these, in order, or none. What comes from a sandbox that has been forgotten is left out.
    pub async fn receive(&self, workspace: &str, arrivals: &[Arrival], now: u64) -> Result<()> {
        let mut write = self.write(workspace).await?;
        let reserve = "UPDATE workspaces SET last_log = last_log + $2 WHERE name = $1 RETURNING last_log - $2";
        let first = write.number(sql!(reserve, workspace, count(arrivals.len() as u64))).await? + 1;
        for (Arrival { sandbox, news }, seq) in arrivals.iter().zip(first..) {
            match news {
                News::Status(report) => write.report(workspace, sandbox, report, now).await?,
                News::Logs(batch) => write.log(workspace, sandbox, batch, seq).await?,
            }
        }
        write.commit().await
    }

    /// What became of the last revisions that a sandbox tried, oldest first.
    pub async fn outcomes(&self, workspace: &str, sandbox: &str) -> Result<Vec<Outcome>> {
        let text = "SELECT * FROM outcomes WHERE workspace = $1 AND sandbox = $2 ORDER BY number";
        let found = self.read(sql!(text, workspace, sandbox), |row| {
            let (sequence, time) = (unsigned(row, "number")?, unsigned(row, "happened_at")?);
            let revision = RevisionId::read(row, "own", "version")?;
            Ok(Outcome { sequence, revision, error: row.try_get("error")?, time })
        });
        self.listed_for(workspace, sandbox, found.await?).await
    }
}

impl Write<'_> {
    async fn report(&mut self, workspace: &str, sandbox: &str, report: &Report, now: u64) -> Result<()> {
        let Report { run, sequence, state, in_force, outcomes } = report;
        let query = "SELECT run, sequence, outcomes FROM sandboxes WHERE workspace = $1 AND name = $2";
        let Some(row) = self.rows(sql!(query, workspace, sandbox)).await?.pop() else { return Ok(()) };
        let heard = if row.try_get::<String, _>("run")? == *run { unsigned(&row, "sequence")? } else { 0 };
        if *sequence <= heard {
            return Ok(());
        }
        let RevisionId { own, version } = in_force.unwrap_or_default();
        let update = "UPDATE sandboxes SET run = $3, sequence = $4, state = $5, own = $6, version = $7, seen_at = $8
                      WHERE workspace = $1 AND name = $2";
        let (sequence, state, own) = (count(*sequence), i64::from(*state), i64::from(own));
        self.run(sql!(update, workspace, sandbox, run, sequence, state, own, count(version), count(now))).await?;

        let (mut number, mut last): (i64, _) = (row.try_get("outcomes")?, None);
        for Outcome { revision, error, time, .. } in outcomes.iter().filter(|outcome| outcome.sequence > heard) {
            let (own, version) = (i64::from(revision.own), count(revision.version));
            (number, last) = (number + 1, Some((own, version, error)));
            let insert = "INSERT INTO outcomes VALUES ($1, $2, $3, $4, $5, $6, $7)";
            self.run(sql!(insert, workspace, sandbox, number, own, version, error, count(*time))).await?;
        }
        let Some((own, version, error)) = last else { return Ok(()) };
        let update = "UPDATE sandboxes SET outcomes = $3, tried_own = $4, tried_version = $5, error = $6
                      WHERE workspace = $1 AND name = $2";
        self.run(sql!(update, workspace, sandbox, number, own, version, error)).await?;
        let trim = "DELETE FROM outcomes WHERE workspace = $1 AND sandbox = $2 AND number <= $3";
        self.run(sql!(trim, workspace, sandbox, number - self.fleet.figure(OUTCOMES))).await.map(drop)
    }
}
