//! This module is the Temporal worker that runs on each host. It takes part in *sweeps*, which
//! remove idle conversations: a *claim* activity marks them for removal, and a *reap* activity on
//! each host then deletes their sandboxes.
//!
//! It first reconciles the schedule. It then polls for three kinds of task: workflow tasks and
//! claim activities on the queue that all workers share, and reap activities on its own host's
//! queue.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use tonic::Status;
use weir_delegate::{Pass, ReaperConfig, Threads as ConversationManager};
use weir_limits::delegate::{REAPER_IDLE, REAPER_STEP, TEMPORAL_BACKOFF};
use weir_limits::{Deadline, Exceeded, Limits};

use crate::api::{self, Ignored, named};
use crate::client::TemporalClient;
use crate::schedule;
use crate::server::TemporalServer;
use crate::sweep::{SweepReport, SweepState, choose_hosts, host_queue};

const INITIAL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A worker that runs the reaper's sweeps when Temporal schedules them.
pub struct ReaperWorker {
    client: TemporalClient,
    /// The id of the schedule, which is also the name of the task queue that all workers poll.
    schedule_id: String,
    config: ReaperConfig,
    limits: Limits,
    log: fn(&str),
}

/// The reason why an activity failed. Its text is reported to Temporal.
#[derive(Debug, thiserror::Error)]
enum ActivityError {
    #[error(transparent)]
    Reaper(#[from] weir_delegate::Error),
    #[error(transparent)]
    Timeout(#[from] Exceeded),
    #[error("the reaper is off on this host")]
    Off,
    #[error("another pass is under way on this host")]
    Overlapping,
}

impl ReaperWorker {
    /// Creates a worker without connecting. `log` receives a message for each removal and each
    /// failure.
    pub fn new(
        server: TemporalServer,
        deployment: &str,
        config: ReaperConfig,
        limits: &Limits,
        log: fn(&str),
    ) -> Self {
        Self {
            client: TemporalClient::new(server, limits),
            schedule_id: schedule::schedule_id(deployment),
            config,
            limits: limits.clone(),
            log,
        }
    }

    /// Runs the worker, and retries every failure of Temporal or of the store. `open` opens this
    /// host's conversations.
    ///
    /// If the reaper is off, this removes the schedule and returns. Otherwise it never returns.
    pub async fn run(
        &self,
        open: impl AsyncFn() -> Result<ConversationManager, weir_delegate::Error>,
    ) {
        let client = &self.client;
        let id = self.schedule_id.as_str();
        if !self.config.enabled || self.limits.time(REAPER_IDLE).is_zero() {
            self.retry("remove the schedule", async || {
                schedule::remove(client, id).await
            })
            .await;
            self.log_sanitized(format_args!(
                "the reaper is off, so Temporal has no schedule {id}"
            ));
            return;
        }

        let open_store = async || {
            open()
                .await
                .map_err(|error| Status::unavailable(error.to_string()))
        };
        let conversations = self.retry("open the store", open_store).await;
        let host = conversations.host();
        self.retry("reconcile the schedule", async || {
            schedule::reconcile(client, id, host, &self.limits).await
        })
        .await;
        self.log_sanitized(format_args!(
            "the schedule {id} is in place; this is the host {host}"
        ));

        let own_queue = host_queue(id, host);
        let advance = async || self.handle_workflow_task(host).await;
        let claim = async || {
            self.handle_activity_task(id, host, self.claim(&conversations))
                .await
        };
        let reap = async || {
            self.handle_activity_task(&own_queue, host, self.reap(&conversations))
                .await
        };
        tokio::select! {
            never = self.repeat_forever("advance a sweep", advance) => never,
            never = self.repeat_forever("claim for a sweep", claim) => never,
            never = self.repeat_forever("reap for a sweep", reap) => never,
        }
    }

    async fn repeat_forever(
        &self,
        action: &str,
        attempt: impl AsyncFn() -> Result<(), Status>,
    ) -> ! {
        loop {
            self.retry(action, &attempt).await;
        }
    }

    /// Repeats `attempt` until it succeeds, with exponential backoff and jitter. A failure is
    /// logged unless it is the same as the previous one.
    pub(crate) async fn retry<T>(
        &self,
        action: &str,
        attempt: impl AsyncFn() -> Result<T, Status>,
    ) -> T {
        let mut next_delay = INITIAL_RETRY_DELAY;
        let mut last_logged = None;
        loop {
            let cause = match attempt().await {
                Ok(value) => return value,
                Err(status) => status.message().to_owned(),
            };
            if last_logged.as_ref() != Some(&cause) {
                self.log_sanitized(format_args!(
                    "the reaper cannot {action}, and keeps trying: {cause}"
                ));
                last_logged = Some(cause);
            }

            let delay = next_delay.min(self.limits.time(TEMPORAL_BACKOFF));
            next_delay = delay * 2;
            tokio::time::sleep(delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Polls for one workflow task, and answers it with the sweep's next commands.
    async fn handle_workflow_task(&self, identity: &str) -> Result<(), Status> {
        let poll = self.poll_request(&self.schedule_id, identity);
        let task: api::PollWorkflowTaskQueueResponse =
            self.client.call("PollWorkflowTaskQueue", poll).await?;
        // An empty token means that the poll timed out. A sweep supports no queries.
        if task.task_token.is_empty() || task.query.is_some() {
            return Ok(());
        }

        let mut sweep = SweepState::default();
        let mut page = api::GetWorkflowExecutionHistoryResponse {
            history: task.history,
            next_page_token: task.next_page_token,
        };
        loop {
            for event in page.history.unwrap_or_default().events {
                sweep.apply_event(event);
            }
            if page.next_page_token.is_empty() {
                break;
            }
            let request = api::GetWorkflowExecutionHistoryRequest {
                namespace: self.client.namespace(),
                execution: task.workflow_execution.clone(),
                next_page_token: page.next_page_token,
            };
            page = self
                .client
                .call("GetWorkflowExecutionHistory", request)
                .await?;
        }

        let request = api::RespondWorkflowTaskCompletedRequest {
            task_token: task.task_token,
            commands: sweep.next_commands(&self.schedule_id, &self.limits),
            identity: identity.into(),
            namespace: self.client.namespace(),
        };
        self.client
            .call::<Ignored>("RespondWorkflowTaskCompleted", request)
            .await?;
        Ok(())
    }

    /// Polls `queue` for one activity task. If there is one, this runs `activity` and reports its
    /// result.
    async fn handle_activity_task(
        &self,
        queue: &str,
        identity: &str,
        activity: impl Future<Output = Result<SweepReport, ActivityError>>,
    ) -> Result<(), Status> {
        let poll = self.poll_request(queue, identity);
        let task: api::PollActivityTaskQueueResponse =
            self.client.call("PollActivityTaskQueue", poll).await?;
        if task.task_token.is_empty() {
            return Ok(());
        }

        // After this timeout Temporal treats the activity as dead and may start the next sweep, so
        // the work must stop too.
        let timeout = task
            .start_to_close_timeout
            .and_then(|timeout| timeout.try_into().ok());
        let deadline = Deadline::within(
            &self.limits,
            REAPER_STEP,
            timeout.unwrap_or(self.limits.time(REAPER_STEP)),
        );
        let result = deadline
            .run(activity)
            .await
            .unwrap_or_else(|exceeded| Err(exceeded.into()));

        match result {
            Ok(report) => {
                let request = api::RespondActivityTaskCompletedRequest {
                    task_token: task.task_token,
                    result: report.encode(),
                    identity: identity.into(),
                    namespace: self.client.namespace(),
                };
                self.client
                    .call::<Ignored>("RespondActivityTaskCompleted", request)
                    .await?;
            }
            Err(error) => {
                self.log_sanitized(format_args!("a step of the sweep failed: {error}"));
                let failure = api::Failure {
                    message: error.to_string(),
                    application_failure_info: Some(Ignored {}),
                };
                let request = api::RespondActivityTaskFailedRequest {
                    task_token: task.task_token,
                    failure: Some(failure),
                    identity: identity.into(),
                    namespace: self.client.namespace(),
                };
                self.client
                    .call::<Ignored>("RespondActivityTaskFailed", request)
                    .await?;
            }
        }
        Ok(())
    }

    /// Runs the claim activity: claims the idle conversations of all hosts, and chooses the hosts
    /// to visit.
    async fn claim(
        &self,
        conversations: &ConversationManager,
    ) -> Result<SweepReport, ActivityError> {
        let report = self.summarize(
            conversations
                .claim_idle(self.config, SystemTime::now())
                .await?,
        )?;
        let with_claims = conversations.hosts_with_claims().await?;

        // The store has no record of an orphaned sandbox, so every host that is polling is visited
        // too.
        let mut polling = self.polling_hosts().await;
        polling.push(conversations.host().into());
        Ok(SweepReport {
            hosts: choose_hosts(with_claims, polling, &self.limits),
            ..report
        })
    }

    /// Runs the reap activity: removes this host's claimed conversations and orphaned sandboxes.
    async fn reap(
        &self,
        conversations: &ConversationManager,
    ) -> Result<SweepReport, ActivityError> {
        self.summarize(
            conversations
                .reap_claimed(self.config, SystemTime::now())
                .await?,
        )
    }

    /// Returns the hosts whose workers poll the shared queue, or none if Temporal cannot list them.
    /// A worker's identity is its host id.
    async fn polling_hosts(&self) -> Vec<String> {
        let request = api::DescribeTaskQueueRequest {
            namespace: self.client.namespace(),
            task_queue: named(&self.schedule_id),
            task_queue_type: api::TASK_QUEUE_TYPE_ACTIVITY,
        };
        match self
            .client
            .call::<api::DescribeTaskQueueResponse>("DescribeTaskQueue", request)
            .await
        {
            Ok(response) => response
                .pollers
                .into_iter()
                .map(|poller| poller.identity)
                .collect(),
            Err(status) => {
                self.log_sanitized(format_args!("cannot list the hosts: {}", status.message()));
                Vec::new()
            }
        }
    }

    /// Logs and counts what a pass removed, and what it failed to remove.
    fn summarize(&self, pass: Pass) -> Result<SweepReport, ActivityError> {
        let results = match pass {
            Pass::Done(results) => results,
            Pass::Off => return Err(ActivityError::Off),
            Pass::Overlapping => return Err(ActivityError::Overlapping),
        };
        let mut report = SweepReport::default();
        for (target, result) in results {
            match result {
                Ok(()) => {
                    report.removed += 1;
                    self.log_sanitized(format_args!("removed {target}"));
                }
                Err(error) => {
                    report.failed += 1;
                    self.log_sanitized(format_args!("cannot remove {target}: {error}"));
                }
            }
        }
        Ok(report)
    }

    fn poll_request(&self, queue: &str, identity: &str) -> api::PollRequest {
        api::PollRequest {
            namespace: self.client.namespace(),
            task_queue: named(queue),
            identity: identity.into(),
        }
    }

    /// Logs a message with its control characters replaced, because it may include text from
    /// Temporal.
    fn log_sanitized(&self, message: impl Display) {
        (self.log)(&message.to_string().replace(char::is_control, "\u{fffd}"));
    }
}
