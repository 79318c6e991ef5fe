//! The supervisor's end of the control socket. It accepts connections, dispatches their commands,
//! and suspends and resumes the sandbox.
//!
//! Each command gets an *answer* (`proto/control.proto`). A command that runs code or touches files
//! is passed by `relay` to the agent, weir's process inside the sandbox.

mod activity;
mod answers;
mod relay;

use std::fs;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, sleep_until};
use weir_limits::backend::{CONTROL_CONNECTIONS, INTERRUPT_GRACE, OPERATION_WAIT, REPLY_WAIT};
use weir_limits::{Budget, Exceeded, Limits, Permit};
use weir_proto::control::{Attached, Command, Empty, answer, command};

use self::activity::{Activity, Phase};
use self::answers::{CommandResult, exceeded, failed, send_answer};
use self::relay::AgentRelay;
use crate::directory::{SandboxDir, recreate_file};
use crate::instance::{SandboxInstance, Suspension};
use crate::socket::{ControlListener, RETRY_INTERVAL};
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};

/// Serves the control socket of one sandbox. All of its connections run concurrently within one
/// task.
pub(crate) struct ControlServer<'a, I> {
    instance: &'a I,
    dir: &'a SandboxDir,
    limits: &'a Limits,
    activity: Rc<Activity>,
    relay: AgentRelay<'a, I>,
    /// Held for the whole of a suspension or a resumption, so that they do not interleave.
    transition: Mutex<()>,
    /// Notified when a client has suspended the sandbox to disk, after which the supervisor exits.
    shutdown: Notify,
}

impl<'a, I: SandboxInstance> ControlServer<'a, I> {
    /// Creates a server. `lost_variables` tells that the sandbox has run before and was started
    /// without its memory, so that its Python variables are gone.
    pub(crate) fn new(
        instance: &'a I,
        dir: &'a SandboxDir,
        lost_variables: bool,
        limits: &'a Limits,
    ) -> Self {
        let activity = Rc::new(Activity::new());
        let relay = AgentRelay::new(instance, Rc::clone(&activity), lost_variables, limits);
        Self {
            instance,
            dir,
            limits,
            activity,
            relay,
            transition: Mutex::new(()),
            shutdown: Notify::new(),
        }
    }

    /// Serves connections until the sandbox exits or is suspended to disk. The sandbox is suspended
    /// after `idle_timeout` without a call.
    pub(crate) async fn run(&self, listener: &ControlListener, idle_timeout: Option<Duration>) {
        tokio::select! {
            () = self.accept_connections(listener) => {}
            () = self.wait_for_exit() => {}
            () = self.suspend_when_idle(idle_timeout) => {}
            () = self.shutdown.notified() => {}
        }
    }

    async fn accept_connections(&self, listener: &ControlListener) {
        let budget = Budget::new(self.limits, CONTROL_CONNECTIONS);
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok(stream) => {
                        let permit = budget.try_acquire(1);
                        connections.push(self.serve_connection(stream, permit));
                    }
                    // The descriptor table is full, so an immediate retry would fail too.
                    Err(_) => sleep(RETRY_INTERVAL).await,
                },
                Some(()) = connections.next() => {}
            }
        }
    }

    /// Returns when the sandbox exits by itself. An exit during a suspension does not count,
    /// because suspending a VM ends it.
    async fn wait_for_exit(&self) {
        let should_be_alive = |phase: &Phase| {
            matches!(
                phase,
                Phase::Running | Phase::Suspended(Suspension::InMemory)
            )
        };
        loop {
            self.activity.wait_for_phase(should_be_alive).await;
            tokio::select! {
                biased;
                () = self.activity.wait_for_phase(|phase| !should_be_alive(phase)) => {}
                () = self.instance.wait_for_exit() => return,
            }
        }
    }

    /// Suspends the sandbox whenever it has been idle for `idle_timeout`. It returns only after a
    /// suspension to disk.
    async fn suspend_when_idle(&self, idle_timeout: Option<Duration>) {
        while let Some(deadline) =
            idle_timeout.and_then(|timeout| self.activity.last_used().checked_add(timeout))
        {
            if deadline > Instant::now() {
                sleep_until(deadline).await;
                continue;
            }
            if self.activity.is_idle() && self.suspend().await == Ok(Suspension::OnDisk) {
                return;
            }
            self.activity
                .wait_for_phase(|phase| *phase == Phase::Running)
                .await;
            self.activity.mark_used();
        }
        std::future::pending().await
    }

    /// Serves one connection's commands in order. A connection that got no permit is told which
    /// limit it exceeded.
    async fn serve_connection(&self, stream: UnixStream, permit: Result<Permit, Exceeded>) {
        let mut client = BufReader::new(stream);
        let _permit = match permit {
            Ok(permit) => permit,
            Err(limit) => return send_answer(&mut client, exceeded(limit)).await,
        };

        while let Ok(Command { kind }) = wire::receive(&mut client, MAX_SMALL_FRAME_BYTES).await {
            let answer = match kind {
                Some(command::Kind::Attach(attach)) => match self.attach(attach.resume).await {
                    Ok(attached) => answer::Kind::Attached(attached),
                    Err(rejection) => rejection,
                },
                Some(command::Kind::Call(call)) => {
                    let is_reusable = self.relay.call(&mut client, call.timeout_ms).await;
                    if is_reusable {
                        continue;
                    }
                    return;
                }
                Some(command::Kind::Exec(_)) => return self.relay.exec(&mut client).await,
                Some(command::Kind::Suspend(_)) => match self.suspend().await {
                    Ok(Suspension::InMemory) => answer::Kind::Done(Empty {}),
                    Ok(Suspension::OnDisk) => {
                        send_answer(&mut client, answer::Kind::Done(Empty {})).await;
                        self.shutdown.notify_one();
                        return;
                    }
                    Err(rejection) => rejection,
                },
                None => failed("its supervisor is an older weir, which lacks this command"),
            };
            send_answer(&mut client, answer).await;
        }
    }

    /// Handles the `Attach` command, a connection's handshake, which returns the sandbox's limits
    /// and may resume the sandbox.
    async fn attach(&self, resume: bool) -> CommandResult<Attached> {
        // This waits for a suspension in progress, so that the answer reflects its outcome.
        let _transition = self.transition.lock().await;
        let phase = self.activity.phase();
        match phase {
            Phase::Running => {}
            _ if !resume => return Err(answer::Kind::Suspended(Empty {})),
            Phase::Suspended(Suspension::InMemory) => {
                self.instance.resume().await.map_err(failed)?;
                let _ = fs::remove_file(self.dir.suspended_marker());
                self.activity.set_phase(Phase::Running);
                tracing::debug!("resumed the sandbox");
            }
            // The sandbox is on disk. This process is about to exit, and the client will then start
            // a new supervisor.
            _ => std::future::pending().await,
        }
        self.activity.mark_used();

        // Beyond an operation's own timeout, a call can spend this long in the supervisor.
        let overhead_ms = [OPERATION_WAIT, INTERRUPT_GRACE, REPLY_WAIT]
            .iter()
            .map(|wait| self.limits.get(*wait))
            .sum();
        Ok(Attached {
            terms: Some(self.relay.call_limits()),
            resumed: phase != Phase::Running,
            patience_ms: overhead_ms,
        })
    }

    /// Interrupts the calls in progress, waits for them to end, and has the backend suspend the
    /// sandbox.
    async fn suspend(&self) -> CommandResult<Suspension> {
        let _transition = self.transition.lock().await;
        if let Phase::Suspended(suspension) = self.activity.phase() {
            return Ok(suspension);
        }

        recreate_file(&self.dir.suspended_marker()).map_err(failed)?;
        self.activity.set_phase(Phase::Suspending);
        self.activity.wait_until_idle().await;
        self.relay.wait_for_interrupts().await;

        match self.instance.suspend().await {
            Ok(suspension) => {
                self.activity.set_phase(Phase::Suspended(suspension));
                tracing::debug!(?suspension, "suspended the sandbox");
                Ok(suspension)
            }
            Err(error) => {
                let _ = fs::remove_file(self.dir.suspended_marker());
                self.activity.set_phase(Phase::Running);
                Err(failed(error))
            }
        }
    }
}
