//! This module is a supervisor's side of the gateway API. It receives policy revisions, and sends
//! status, logs and proposals.
//!
//! A *revision* is one numbered version of a policy. A *proposal* is a rule that an AI agent in the
//! sandbox has asked for, and that a person must approve.
//!
//! `member` enrols the sandbox before it starts. [`GatewayLink`] then runs in the background, with
//! bounded queues (`status` and `logs`) between it and the supervisor, so that enforcement never
//! waits for the gateway.

mod backoff;
mod logs;
mod member;
mod proposals;
mod saved;
mod status;

use std::fmt::Display;
use std::sync::Mutex;

use futures_util::FutureExt;
use tokio::sync::{Notify, SetOnce};
use weir_advisor::Advisor;
use weir_limits::gateway::{FINAL_FLUSH, RECONNECT_BACKOFF};
use weir_limits::{Deadline, Limits, lock};

use self::backoff::Backoff;
use self::logs::LogQueue;
pub use self::member::{FleetMember, JoinError};
pub use self::saved::PolicyRevision;
use self::status::StatusOutbox;
use crate::client::{CallError, Client};
use crate::proto::{State, Watching as WatchRequest};
use crate::text::sha256_hex;

/// One supervisor's link to its gateway. One task calls [`run`](Self::run), and any thread may call
/// the other methods.
pub struct GatewayLink {
    member: Mutex<FleetMember>,
    client: Client,
    outbox: StatusOutbox,
    logs: LogQueue,
    retry_requested: Notify,
    closing: SetOnce<()>,
}

/// The state that the watch for revisions keeps across reconnections.
struct WatchState<'a> {
    /// Identifies the last revision that was tried, so that the gateway does not send it again.
    last_tried: WatchRequest,
    /// The last revision, if the supervisor rejected it. It is kept for a retry.
    rejected: Option<PolicyRevision>,
    /// Whether the user has been told that the gateway is unreachable.
    disconnected: bool,
    backoff: Backoff<'a>,
}

impl GatewayLink {
    /// Creates the link. If `member` has a revision, the supervisor must have started with it,
    /// because it is reported as loaded.
    pub fn new(member: FleetMember, limits: &Limits) -> Result<Self, CallError> {
        let client = member.client(limits)?;
        let outbox = StatusOutbox::new(limits);
        if let Some(revision) = member.revision() {
            outbox.record_loaded(revision.id());
        }
        Ok(Self {
            member: Mutex::new(member),
            client,
            outbox,
            logs: LogQueue::new(limits),
            retry_requested: Notify::new(),
            closing: SetOnce::new(),
        })
    }

    /// Queues newline-separated OCSF records. Records that do not fit are dropped and counted.
    pub fn log(&self, lines: &[u8]) {
        self.logs.push(lines);
    }

    /// Queues a report of the sandbox's new state.
    pub fn set_state(&self, state: State) {
        self.outbox.set_state(state);
    }

    /// Applies the newest revision again if the supervisor rejected it. Call this after a reload,
    /// which may have fixed the cause.
    pub fn retry_rejected_revision(&self) {
        self.retry_requested.notify_one();
    }

    /// Sets the sandbox's final state, and tells [`run`](Self::run) to send what is queued and
    /// return.
    pub fn close(&self, state: State) {
        self.set_state(lock(&self.member).final_state(state));
        let _ = self.closing.set(());
    }

    /// Runs the link until it is closed, and returns whether everything that was queued reached the
    /// gateway.
    ///
    /// `apply` puts a revision in force, or returns the reason why it cannot. `notify` receives
    /// messages for the user.
    pub async fn run<E: Display>(
        &self,
        apply: impl AsyncFn(&PolicyRevision) -> Result<(), E>,
        notify: impl Fn(&str),
    ) -> bool {
        let client = &self.client;
        let send_status = async |report| {
            client
                .call(client.rpc().report_status(report))
                .await
                .map(drop)
        };
        let send_logs = async |batch| client.call(client.rpc().push_logs(batch)).await.map(drop);
        let send_until_flushed = async {
            let (status_sent, logs_sent) = tokio::join!(
                self.outbox.deliver(send_status, &self.closing),
                self.logs.deliver(send_logs, &self.closing)
            );
            // Delivery also stops when the token is revoked, but the link runs until it is closed.
            self.closing.wait().await;
            status_sent && logs_sent
        };

        let watch_until_flush_timeout = async {
            tokio::select! {
                () = self.watch_revisions(apply, notify) => self.closing.wait().await,
                closed = self.closing.wait() => closed,
            };
            Deadline::total(client.limits(), FINAL_FLUSH)
                .run(std::future::pending::<()>())
                .await
        };

        tokio::select! {
            all_sent = send_until_flushed => all_sent,
            _ = watch_until_flush_timeout => false,
        }
    }

    /// Sends the pending proposals, which `advisor` holds, to the gateway for review, and applies
    /// the verdicts. Returns only if the token has been revoked.
    pub async fn sync_proposals(&self, advisor: &Advisor) {
        proposals::sync(&self.client, advisor).await;
    }

    /// Applies each revision that the gateway sends, and reconnects with backoff. Returns only if
    /// the token has been revoked.
    async fn watch_revisions<E: Display>(
        &self,
        apply: impl AsyncFn(&PolicyRevision) -> Result<(), E>,
        notify: impl Fn(&str),
    ) {
        let mut state = WatchState {
            last_tried: lock(&self.member)
                .revision()
                .map(watch_request)
                .unwrap_or_default(),
            rejected: None,
            disconnected: false,
            backoff: Backoff::with_jitter(self.client.limits(), RECONNECT_BACKOFF),
        };
        loop {
            if let Err(error) = self.read_updates(&mut state, &apply, &notify).await {
                tracing::debug!(code = ?error.code(), "the watch for policy revisions failed");
                if error.is_revoked() {
                    notify(
                        "the gateway has revoked this sandbox's token; \
                         the policy in force stays",
                    );
                    return;
                }
            }
            if !state.disconnected {
                state.disconnected = true;
                notify("the gateway is out of reach; the policy in force stays");
            }
            tokio::time::sleep(state.backoff.next_delay()).await;
        }
    }

    /// Opens one `Watch` stream, and applies its revisions until the stream ends.
    async fn read_updates<E: Display>(
        &self,
        state: &mut WatchState<'_>,
        apply: &impl AsyncFn(&PolicyRevision) -> Result<(), E>,
        notify: &impl Fn(&str),
    ) -> Result<(), CallError> {
        let mut updates = self
            .client
            .call(self.client.rpc().watch(state.last_tried.clone()))
            .await?;
        loop {
            let revision = tokio::select! {
                biased;
                update = updates.message() => {
                    let Some(update) = update? else { return Ok(()) };
                    state.backoff.reset();
                    if state.disconnected {
                        state.disconnected = false;
                        notify("the gateway is back");
                    }
                    update.revision.map(PolicyRevision::from)
                }
                () = self.retry_requested.notified(), if state.rejected.is_some() => {
                    state.rejected.take()
                }
            };
            // The first update of a stream is empty if the supervisor is already up to date.
            let Some(revision) = revision else { continue };
            state.last_tried = watch_request(&revision);

            // This attempt sees the effect of every reload so far, so any pending retry request is
            // consumed.
            let _ = self.retry_requested.notified().now_or_never();
            let id = revision.id();
            match apply(&revision).await {
                Ok(()) => {
                    state.rejected = None;
                    if let Err(error) = lock(&self.member).save_revision(revision) {
                        notify(&error.to_string());
                    }
                    self.outbox.record_loaded(id);
                }
                Err(reason) => {
                    state.rejected = Some(revision);
                    self.outbox.record_failure(id, &reason.to_string());
                }
            }
        }
    }
}

/// Returns the `Watch` request of a supervisor that already has `revision`.
fn watch_request(revision: &PolicyRevision) -> WatchRequest {
    WatchRequest {
        id: Some(revision.id()),
        sha256: sha256_hex(revision.text.as_bytes()),
    }
}
