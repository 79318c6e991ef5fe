//! The supervisor's end of the control socket: connections, and the suspending and resuming that they ask for.

mod relay;

use std::cell::Cell;
use std::fs;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Notify, RwLock, watch};
use tokio::time::{Instant, sleep, sleep_until};
use weir_limits::backend::{
    CONTROL_CONNECTIONS, INTERRUPT_GRACE, OPERATION_WAIT, OPERATION_WAITERS, OPERATIONS, REPLY_WAIT,
};
use weir_limits::{Budget, Exceeded, Limits, Permit};
use weir_proto::control::{self, Answer, Attached, Command, Empty, Terms, answer, command};

use crate::client::POLL;
use crate::directory::SandboxDir;
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};
use crate::{ControlListener, SandboxInstance, Suspension};

type Client = BufReader<UnixStream>;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// Calls are refused, and the machine is at work.
    Suspending,
    Suspended(Suspension),
}

pub(crate) struct ControlServer<'a, M> {
    machine: &'a M,
    folder: &'a SandboxDir,
    cold: bool,
    limits: &'a Limits,
    operations: Budget,
    phase: watch::Sender<Phase>,
    /// Held for the whole of a change of phase.
    changing: Mutex<()>,
    /// Each call holds this for reading, so that a suspension can wait for the last stream to close.
    calls: RwLock<()>,
    last_used: Cell<Instant>,
    finished: Notify,
}

impl<'a, M: SandboxInstance> ControlServer<'a, M> {
    pub(crate) fn new(machine: &'a M, folder: &'a SandboxDir, cold: bool, limits: &'a Limits) -> Self {
        Self {
            machine,
            folder,
            cold,
            limits,
            operations: Budget::with_wait_queue(limits, OPERATIONS, OPERATION_WAITERS, OPERATION_WAIT),
            phase: watch::Sender::new(Phase::Running),
            changing: Mutex::new(()),
            calls: RwLock::new(()),
            last_used: Cell::new(Instant::now()),
            finished: Notify::new(),
        }
    }

    pub(crate) async fn run(&self, listener: &ControlListener, suspend_after: Option<Duration>) {
        tokio::select! {
            () = self.accept(listener) => {}
            () = self.ended() => {}
            () = self.suspend_when_idle(suspend_after) => {}
            () = self.finished.notified() => {}
        }
    }

    async fn accept(&self, listener: &ControlListener) {
        let places = Budget::new(self.limits, CONTROL_CONNECTIONS);
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok(stream) => connections.push(self.serve(stream, places.try_acquire(1))),
                    // The descriptor table is full.
                    Err(_) => sleep(POLL).await,
                },
                Some(()) = connections.next() => {}
            }
        }
    }

    /// A machine that is being suspended may end as a part of that.
    async fn ended(&self) {
        let is_watched = |phase: &Phase| matches!(phase, Phase::Running | Phase::Suspended(Suspension::InMemory));
        loop {
            self.until(is_watched).await;
            tokio::select! {
                biased;
                () = self.until(|phase| !is_watched(phase)) => {}
                () = self.machine.wait_for_exit() => return,
            }
        }
    }

    async fn suspend_when_idle(&self, after: Option<Duration>) {
        while let Some(due) = after.and_then(|after| self.last_used.get().checked_add(after)) {
            if due > Instant::now() {
                sleep_until(due).await;
                continue;
            }
            let is_idle = self.calls.try_write().is_ok();
            if is_idle && self.suspend().await == Ok(Suspension::OnDisk) {
                return;
            }
            self.until(|phase| *phase == Phase::Running).await;
            self.last_used.set(Instant::now());
        }
        std::future::pending().await
    }

    pub(crate) async fn serve(&self, stream: UnixStream, place: Result<Permit, Exceeded>) {
        let mut client = BufReader::new(stream);
        let _place = match place {
            Ok(place) => place,
            Err(full) => return tell(&mut client, exceeded(full)).await,
        };
        while let Ok(Command { kind }) = wire::receive(&mut client, MAX_SMALL_FRAME_BYTES).await {
            let answer = match kind {
                Some(command::Kind::Attach(attach)) => self.attach(attach.resume).await.unwrap_or_else(|no| no),
                Some(command::Kind::Call(call)) if self.call(&mut client, call.timeout_ms).await => continue,
                Some(command::Kind::Call(_)) => return,
                Some(command::Kind::Exec(_)) => return self.exec(&mut client).await,
                Some(command::Kind::Suspend(_)) => match self.suspend().await {
                    Ok(Suspension::InMemory) => answer::Kind::Done(Empty {}),
                    Ok(Suspension::OnDisk) => {
                        tell(&mut client, answer::Kind::Done(Empty {})).await;
                        return self.finished.notify_one();
                    }
                    Err(failed) => failed,
                },
                None => answer::Kind::Failed("its supervisor is an older weir, which lacks this command".into()),
            };
            tell(&mut client, answer).await;
        }
    }

    async fn attach(&self, resume: bool) -> Result<answer::Kind, answer::Kind> {
        // Waits out a suspension, so that the answer is how that ended.
        let _changing = self.changing.lock().await;
        let phase = *self.phase.borrow();
        match phase {
            Phase::Running => {}
            _ if !resume => return Err(answer::Kind::Suspended(Empty {})),
            Phase::Suspended(Suspension::InMemory) => {
                self.machine.resume().await.map_err(failed)?;
                let _ = fs::remove_file(self.folder.suspended());
                self.phase.send_replace(Phase::Running);
            }
            // This process is about to exit, and the client will then start another.
            _ => std::future::pending().await,
        }
        self.last_used.set(Instant::now());
        let patience_ms = [OPERATION_WAIT, INTERRUPT_GRACE, REPLY_WAIT].map(|wait| self.limits.get(wait)).iter().sum();
        Ok(answer::Kind::Attached(Attached {
            terms: Some(self.terms()),
            resumed: phase != Phase::Running,
            patience_ms,
        }))
    }

    async fn suspend(&self) -> Result<Suspension, answer::Kind> {
        let _changing = self.changing.lock().await;
        if let Phase::Suspended(kept) = *self.phase.borrow() {
            return Ok(kept);
        }
        SandboxDir::create_file(&self.folder.suspended()).map_err(failed)?;
        self.phase.send_replace(Phase::Suspending);
        drop(self.calls.write().await);
        self.settle().await;
        let kept = self.machine.suspend().await.map_err(failed);
        if kept.is_err() {
            let _ = fs::remove_file(self.folder.suspended());
        }
        self.phase.send_replace(kept.as_ref().map_or(Phase::Running, |kept| Phase::Suspended(*kept)));
        kept
    }

    async fn until(&self, wanted: impl FnMut(&Phase) -> bool) {
        let _ = self.phase.subscribe().wait_for(wanted).await;
    }

    fn terms(&self) -> Terms {
        Terms { cold: self.cold, ..wire::default_terms(self.limits) }
    }
}

/// If the client has gone, the next read finds that.
async fn tell(client: &mut Client, answer: answer::Kind) {
    let _ = wire::send(client, &Answer { kind: Some(answer) }).await;
}

fn exceeded(exceeded: Exceeded) -> answer::Kind {
    answer::Kind::Exceeded(control::Exceeded { limit: exceeded.limit().id().into(), figure: exceeded.value() })
}

fn failed(cause: impl std::fmt::Display) -> answer::Kind {
    answer::Kind::Failed(cause.to_string())
}
