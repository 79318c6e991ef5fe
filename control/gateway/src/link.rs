//! A supervisor's side: revisions in, status and logs out. Enforcement never waits for any of it.

mod backoff;
mod logs;
mod member;
mod proposals;
mod status;

use std::sync::Mutex;

use futures_util::FutureExt;
use tokio::sync::{Notify, SetOnce};
use tonic::Code;
use weir_limits::gateway::{FINAL_FLUSH, RECONNECT_BACKOFF};
use weir_limits::{Deadline, Limits};

use self::backoff::Backoff;
use self::logs::LogQueue;
pub use self::member::{FleetMember, JoinError, PolicyRevision};
use self::status::StatusOutbox;
use crate::proto::{State, Watching};
use crate::{CallError, Client, lock};

/// One supervisor's link to its gateway. Any thread may feed it while one runs it.
pub struct GatewayLink {
    member: Mutex<FleetMember>,
    client: Client,
    outbox: StatusOutbox,
    logs: LogQueue,
    retry_requested: Notify,
    closing: SetOnce<()>,
}

impl GatewayLink {
    /// For a supervisor that has started with the member's revision, if it has one.
    pub fn new(member: FleetMember, limits: &Limits) -> Result<Self, CallError> {
        let client = member.client(limits)?;
        let (outbox, logs) = (StatusOutbox::new(client.limits()), LogQueue::new(client.limits()));
        member.revision().inspect(|revision| outbox.record(revision.id(), Ok(())));
        Ok(Self {
            member: member.into(),
            client,
            outbox,
            logs,
            retry_requested: Notify::new(),
            closing: SetOnce::new(),
        })
    }

    /// Queues whole OCSF lines, or drops and counts them.
    pub fn log(&self, lines: &[u8]) {
        self.logs.push(lines);
    }

    /// Says how the sandbox now stands.
    pub fn set_state(&self, state: State) {
        self.outbox.set_state(state);
    }

    /// Applies the newest revision again, if it was refused.
    pub fn retry_rejected_revision(&self) {
        self.retry_requested.notify_one();
    }

    /// Has [`GatewayLink::run`] send what is left, and return.
    pub fn close(&self, state: State) {
        self.set_state(lock(&self.member).final_state(state));
        let _ = self.closing.set(());
    }

    /// Runs until it is closed, and says whether the gateway then had everything. `apply` puts a revision in force or
    /// says why not, and `tell` gets what the user should know.
    pub async fn run(&self, apply: impl AsyncFn(&PolicyRevision) -> Result<(), String>, notify: impl Fn(&str)) -> bool {
        let client = &self.client;
        let report = async |report| client.call(client.rpc().report_status(report)).await.map(drop);
        let push = async |batch| client.call(client.rpc().push_logs(batch)).await.map(drop);
        let sending = async {
            let sent = tokio::join!(self.outbox.deliver(report, &self.closing), self.logs.deliver(push, &self.closing));
            self.closing.wait().await;
            sent == (true, true)
        };
        let watching = async {
            tokio::select! {
                () = self.watch(apply, notify) => self.closing.wait().await,
                closed = self.closing.wait() => closed,
            };
            Deadline::total(client.limits(), FINAL_FLUSH).run(std::future::pending::<()>()).await
        };
        tokio::select! {
            complete = sending => complete,
            _ = watching => false,
        }
    }

    /// Returns only if the token has been revoked.
    async fn watch(&self, apply: impl AsyncFn(&PolicyRevision) -> Result<(), String>, notify: impl Fn(&str)) {
        let (client, mut backoff) = (&self.client, Backoff::with_jitter(self.client.limits(), RECONNECT_BACKOFF));
        let (mut tried, mut lost) = (lock(&self.member).revision().map(watch_request).unwrap_or_default(), false);
        let mut refused = None;
        loop {
            let session = async {
                let mut updates = client.call(client.rpc().watch(tried.clone())).await?;
                loop {
                    let next = tokio::select! {
                        biased;
                        update = updates.message() => {
                            let Some(update) = update? else { return Ok::<_, CallError>(()) };
                            backoff.reset();
                            if std::mem::take(&mut lost) {
                                notify("the gateway is back");
                            }
                            update.revision.map(PolicyRevision::from)
                        }
                        () = self.retry_requested.notified(), if refused.is_some() => refused.take(),
                    };
                    let Some(revision) = next else { continue };
                    tried = watch_request(&revision);
                    refused = self.apply_revision(revision, &apply, &notify).await;
                }
            };
            match session.await {
                Err(error) if error.code() == Code::Unauthenticated => {
                    return notify("the gateway has revoked this sandbox's token; the policy in force stays");
                }
                _ if std::mem::replace(&mut lost, true) => {}
                _ => notify("the gateway is out of reach; the policy in force stays"),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    /// Gives the revision back if it was refused.
    async fn apply_revision(
        &self,
        revision: PolicyRevision,
        apply: &impl AsyncFn(&PolicyRevision) -> Result<(), String>,
        notify: &impl Fn(&str),
    ) -> Option<PolicyRevision> {
        // What has been mended so far, this attempt will see.
        let _ = self.retry_requested.notified().now_or_never();
        let (id, outcome) = (revision.id(), apply(&revision).await);
        let refused = outcome.is_err().then(|| revision.clone());
        if let Some(Err(error)) = outcome.is_ok().then(|| lock(&self.member).save_revision(revision)) {
            notify(&error.to_string());
        }
        self.outbox.record(id, outcome);
        refused
    }
}

fn watch_request(revision: &PolicyRevision) -> Watching {
    Watching { id: Some(revision.id()), sha256: crate::sha256_hex(revision.text.as_bytes()) }
}
