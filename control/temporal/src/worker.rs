//! One replica: it reconciles the schedule, and then serves the sweeps' task queue and its own host's.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use tonic::Status;
use weir_delegate::{Pass, ReaperConfig, Threads};
use weir_limits::delegate::{REAPER_IDLE, REAPER_STEP, TEMPORAL_BACKOFF};
use weir_limits::{Deadline, Limits};

use crate::api::{self, Ignored, named};
use crate::client::{TemporalClient, TemporalServer};
use crate::schedule;
use crate::sweep::{SweepReport, SweepState, choose_hosts, host_queue};

/// Runs the reaper's sweeps when Temporal says so.
pub struct ReaperWorker {
    client: TemporalClient,
    /// Of the schedule, and of the task queue that all replicas poll.
    schedule_id: String,
    config: ReaperConfig,
    limits: Limits,
    log: fn(&str),
}

impl ReaperWorker {
    /// `note` hears of each removal and each failure.
    pub fn new(server: TemporalServer, deployment: &str, config: ReaperConfig, limits: &Limits, log: fn(&str)) -> Self {
        Self {
            client: TemporalClient::new(server, limits),
            schedule_id: schedule::schedule_id(deployment),
            config,
            limits: limits.clone(),
            log,
        }
    }

    /// Outlasts every failure of Temporal and of the store. It returns only if the reaper is off, once the schedule is gone.
    pub async fn run(&self, open: impl AsyncFn() -> Result<Threads, weir_delegate::Error>) {
        let (client, id) = (&self.client, &*self.schedule_id);
        if !self.config.enabled || self.limits.time(REAPER_IDLE).is_zero() {
            self.retry("remove the schedule", async || schedule::remove(client, id).await).await;
            return self.log_sanitized(&format!("the reaper is off, so Temporal has no schedule {id}"));
        }
        let opened = async || open().await.map_err(|error| Status::unavailable(error.to_string()));
        let threads = self.retry("open the store", opened).await;
        let (host, own) = (threads.host(), host_queue(id, threads.host()));
        self.retry("reconcile the schedule", async || schedule::reconcile(client, id, host, &self.limits).await).await;
        self.log_sanitized(&format!("the schedule {id} is in place; this is the host {host}"));
        let (claim, reap) = (async || self.claim(&threads).await, async || self.reap(&threads).await);
        let never = tokio::select! {
            never = self.repeat_forever("advance a sweep", async || self.handle_workflow_task(host).await) => never,
            never = self.repeat_forever("claim for a sweep", async || self.handle_activity_task(id, host, &claim).await) => never,
            never = self.repeat_forever("reap for a sweep", async || self.handle_activity_task(&own, host, &reap).await) => never,
        };
        match never {}
    }

    async fn repeat_forever(&self, action: &str, turn: impl AsyncFn() -> Result<(), Status>) -> Infallible {
        loop {
            self.retry(action, &turn).await;
        }
    }

    pub(crate) async fn retry<T>(&self, action: &str, attempt: impl AsyncFn() -> Result<T, Status>) -> T {
        let (mut pause, mut last_logged) = (Duration::from_millis(500), None);
        loop {
            let cause = match attempt().await {
                Ok(done) => return done,
                Err(status) => status.message().to_owned(),
            };
            if last_logged.as_ref() != Some(&cause) {
                self.log_sanitized(&format!("the reaper cannot {action}, and keeps trying: {cause}"));
            }
            (pause, last_logged) = (self.limits.time(TEMPORAL_BACKOFF).min(pause * 2), Some(cause));
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Waits for one workflow task, and answers it.
    async fn handle_workflow_task(&self, identity: &str) -> Result<(), Status> {
        let task: api::WorkflowTask =
            self.client.call("PollWorkflowTaskQueue", self.poll_request(&self.schedule_id, identity)).await?;
        // A sweep answers no queries.
        if task.token.is_empty() || task.query.is_some() {
            return Ok(());
        }
        let (mut sweep, mut page) =
            (SweepState::default(), api::HistoryPage { history: task.history, next_page: task.next_page });
        loop {
            page.history.unwrap_or_default().events.into_iter().for_each(|event| sweep.apply_event(event));
            if page.next_page.is_empty() {
                break;
            }
            let more = api::GetHistory {
                namespace: self.namespace(),
                execution: task.execution.clone(),
                next_page: page.next_page,
            };
            page = self.client.call("GetWorkflowExecutionHistory", more).await?;
        }
        let commands = sweep.next_commands(&self.schedule_id, &self.limits);
        let decided =
            api::Decided { token: task.token, commands, identity: identity.into(), namespace: self.namespace() };
        self.client.call::<Ignored>("RespondWorkflowTaskCompleted", decided).await.map(drop)
    }

    /// Waits for one activity on `queue`, and does it.
    async fn handle_activity_task(
        &self,
        queue: &str,
        identity: &str,
        work: impl AsyncFn() -> Result<SweepReport, String>,
    ) -> Result<(), Status> {
        let task: api::ActivityTask =
            self.client.call("PollActivityTaskQueue", self.poll_request(queue, identity)).await?;
        if task.token.is_empty() {
            return Ok(());
        }
        // Past this, Temporal takes the step for dead and may start the next sweep, so the work stops too.
        let allowed = task.start_to_close.and_then(|allowed| allowed.try_into().ok());
        let deadline = Deadline::within(&self.limits, REAPER_STEP, allowed.unwrap_or(self.limits.time(REAPER_STEP)));
        let (token, identity, namespace) = (task.token, identity.into(), self.namespace());
        let answered: Result<Ignored, _> = match deadline.run(work()).await.map_err(|late| late.to_string()).flatten() {
            Ok(report) => {
                let done = api::ActivityDone { token, result: report.encode(), identity, namespace };
                self.client.call("RespondActivityTaskCompleted", done).await
            }
            Err(message) => {
                self.log_sanitized(&format!("a step of the sweep failed: {message}"));
                let failure = Some(api::ActivityFailure { message, application: Some(Ignored {}) });
                self.client
                    .call("RespondActivityTaskFailed", api::ActivityFailed { token, failure, identity, namespace })
                    .await
            }
        };
        answered.map(drop)
    }

    async fn claim(&self, threads: &Threads) -> Result<SweepReport, String> {
        let report = self.summarize(threads.claim_idle(self.config, SystemTime::now()).await)?;
        let claimed = threads.hosts_with_claims().await.map_err(|error| error.to_string())?;
        // No record leads to an orphan, so its host is known only as one that polls, under its id.
        let asking = api::DescribeQueue {
            namespace: self.namespace(),
            task_queue: named(&self.schedule_id),
            kind: api::ACTIVITY_QUEUE,
        };
        let found = self.client.call::<api::Pollers>("DescribeTaskQueue", asking).await;
        let pollers =
            found.inspect_err(|status| self.log_sanitized(&format!("cannot list the hosts: {}", status.message())));
        let polling = pollers.unwrap_or_default().pollers.into_iter().map(|poller| poller.identity);
        Ok(SweepReport {
            hosts: choose_hosts(claimed, polling.chain([threads.host().into()]).collect(), &self.limits),
            ..report
        })
    }

    async fn reap(&self, threads: &Threads) -> Result<SweepReport, String> {
        self.summarize(threads.reap_claimed(self.config, SystemTime::now()).await)
    }

    fn summarize(&self, pass: Result<Pass, weir_delegate::Error>) -> Result<SweepReport, String> {
        let done = match pass.map_err(|error| error.to_string())? {
            Pass::Done(done) => done,
            Pass::Off => return Err("the reaper is off on this host".into()),
            Pass::Overlapping => return Err("another pass is under way on this host".into()),
        };
        let mut report = SweepReport::default();
        for (what, outcome) in done {
            *(if outcome.is_ok() { &mut report.removed } else { &mut report.failed }) += 1;
            self.log_sanitized(
                &outcome.map_or_else(|error| format!("cannot remove {what}: {error}"), |()| format!("removed {what}")),
            );
        }
        Ok(report)
    }

    fn poll_request(&self, queue: &str, identity: &str) -> api::Poll {
        api::Poll { namespace: self.namespace(), task_queue: named(queue), identity: identity.into() }
    }

    fn namespace(&self) -> String {
        self.client.server.namespace.clone()
    }

    /// Some of this is Temporal's own text.
    fn log_sanitized(&self, text: &str) {
        (self.log)(&text.replace(char::is_control, "\u{fffd}"));
    }
}
