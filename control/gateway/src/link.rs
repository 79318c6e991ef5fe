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
pub use self::member::{JoinError, Member, Revision};
use self::status::Outbox;
use crate::proto::{State, Watching};
use crate::{CallError, Client, lock};

/// One supervisor's link to its gateway. Any thread may feed it while one runs it.
pub struct Link {
    member: Mutex<Member>,
    client: Client,
    outbox: Outbox,
    logs: LogQueue,
    mended: Notify,
    closing: SetOnce<()>,
}

impl Link {
    /// For a supervisor that has started with the member's revision, if it has one.
    pub fn new(member: Member, limits: &Limits) -> Result<Self, CallError> {
        let client = member.client(limits)?;
        let (outbox, logs) = (Outbox::new(client.limits()), LogQueue::new(client.limits()));
        member.revision().inspect(|revision| outbox.record(revision.id(), Ok(())));
        Ok(Self { member: member.into(), client, outbox, logs, mended: Notify::new(), closing: SetOnce::new() })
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
    pub fn try_again(&self) {
        self.mended.notify_one();
    }

    /// Has [`Link::run`] send what is left, and return.
    pub fn close(&self, state: State) {
        self.set_state(lock(&self.member).farewell(state));
        let _ = self.closing.set(());
    }

    /// Runs until it is closed, and says whether the gateway then had everything. `apply` puts a revision in force or
    /// says why not, and `tell` gets what the user should know.
    pub async fn run(&self, apply: impl AsyncFn(&Revision) -> Result<(), String>, tell: impl Fn(&str)) -> bool {
        let client = &self.client;
        let report = async |report| client.answer(client.rpc().report_status(report)).await.map(drop);
        let push = async |batch| client.answer(client.rpc().push_logs(batch)).await.map(drop);
        let sending = async {
            let sent = tokio::join!(self.outbox.deliver(report, &self.closing), self.logs.deliver(push, &self.closing));
            self.closing.wait().await;
            sent == (true, true)
        };
        let watching = async {
            tokio::select! {
                () = self.watch(apply, tell) => self.closing.wait().await,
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
    async fn watch(&self, apply: impl AsyncFn(&Revision) -> Result<(), String>, tell: impl Fn(&str)) {
        let (client, mut backoff) = (&self.client, Backoff::with_jitter(self.client.limits(), RECONNECT_BACKOFF));
        let (mut tried, mut lost) = (lock(&self.member).revision().map(watching).unwrap_or_default(), false);
        let mut refused = None;
        loop {
            let session = async {
                let mut updates = client.answer(client.rpc().watch(tried.clone())).await?;
                loop {
                    let next = tokio::select! {
                        biased;
                        update = updates.message() => {
                            let Some(update) = update? else { return Ok::<_, CallError>(()) };
                            backoff.reset();
                            if std::mem::take(&mut lost) {
                                tell("the gateway is back");
                            }
                            update.revision.map(Revision::from)
                        }
                        () = self.mended.notified(), if refused.is_some() => refused.take(),
                    };
                    let Some(revision) = next else { continue };
                    tried = watching(&revision);
                    refused = self.attempt(revision, &apply, &tell).await;
                }
            };
            match session.await {
                Err(error) if error.code() == Code::Unauthenticated => {
                    return tell("the gateway has revoked this sandbox's token; the policy in force stays");
                }
                _ if std::mem::replace(&mut lost, true) => {}
                _ => tell("the gateway is out of reach; the policy in force stays"),
            }
            tokio::time::sleep(backoff.next()).await;
        }
    }

    /// Gives the revision back if it was refused.
    async fn attempt(
        &self,
        revision: Revision,
        apply: &impl AsyncFn(&Revision) -> Result<(), String>,
        tell: &impl Fn(&str),
    ) -> Option<Revision> {
        // What has been mended so far, this attempt will see.
        let _ = self.mended.notified().now_or_never();
        let (id, outcome) = (revision.id(), apply(&revision).await);
        let refused = outcome.is_err().then(|| revision.clone());
        if let Some(Err(error)) = outcome.is_ok().then(|| lock(&self.member).adopt(revision)) {
            tell(&error.to_string());
        }
        self.outbox.record(id, outcome);
        refused
    }
}

fn watching(revision: &Revision) -> Watching {
    Watching { id: Some(revision.id()), sha256: crate::sha256(revision.text.as_bytes()) }
}
