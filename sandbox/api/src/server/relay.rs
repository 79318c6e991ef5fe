//! Relays a client's request to the agent, which is weir's process inside the sandbox, and the
//! agent's reply back. The supervisor's own response, which precedes the reply or rejects the call,
//! is the *answer*.
//!
//! Frames are streamed in chunks and never parsed. The only bytes from the sandbox that the
//! supervisor interprets are a reply's length prefix; the client validates the rest.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use weir_limits::backend::{
    FILE_BYTES, INTERRUPT_GRACE, OPERATION_WAIT, OPERATION_WAITERS, OPERATIONS, REPLY_WAIT,
};
use weir_limits::{Budget, Limits, Permit};
use weir_proto::control::{Answer, Empty, Reply, Request, Terms as CallLimits, answer, request};

use super::activity::Activity;
use super::answers::{ClientStream, CommandResult, exceeded, failed, send_answer};
use crate::instance::SandboxInstance;
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};

/// Relays calls and `exec` sessions to one sandbox's agent, within the budget of concurrent
/// operations.
pub(super) struct AgentRelay<'a, I> {
    instance: &'a I,
    activity: Rc<Activity>,
    /// Whether an earlier run of the sandbox had Python variables that this run lacks. The agent
    /// reports that to the client.
    lost_variables: bool,
    limits: &'a Limits,
    operations: Budget,
}

/// A request that has its permit, and whose body is still to be read from the client.
struct AdmittedRequest {
    length: u32,
    _permit: Permit,
}

/// The start of the agent's reply.
struct ReplyStart {
    length: u32,
    /// Whether a suspension began while the agent was working on the call.
    was_suspending: bool,
}

impl<'a, I: SandboxInstance> AgentRelay<'a, I> {
    pub(super) fn new(
        instance: &'a I,
        activity: Rc<Activity>,
        lost_variables: bool,
        limits: &'a Limits,
    ) -> Self {
        let operations =
            Budget::with_wait_queue(limits, OPERATIONS, OPERATION_WAITERS, OPERATION_WAIT);
        Self {
            instance,
            activity,
            lost_variables,
            limits,
            operations,
        }
    }

    /// Returns the limits that the agent applies to a call with the default timeout.
    pub(super) fn call_limits(&self) -> CallLimits {
        CallLimits {
            cold: self.lost_variables,
            ..wire::default_call_limits(self.limits)
        }
    }

    /// Relays one call, where a `timeout_ms` of zero means the default. Returns whether the
    /// connection can carry another command.
    pub(super) async fn call(&self, client: &mut ClientStream, timeout_ms: u64) -> bool {
        let mut call_limits = self.call_limits();
        if timeout_ms != 0 {
            call_limits.timeout_ms = call_limits.timeout_ms.min(timeout_ms);
        }

        let reached_agent = Cell::new(false);
        // Once the answer has begun, a rejection can no longer be sent in its place.
        let answer_started = Cell::new(false);
        let call = async {
            let request = self.admit(client).await?;
            let exchange = async {
                let mut agent = self.forward_request(client, &request, &call_limits).await?;
                reached_agent.set(true);
                let reply = self.wait_for_reply(client, &mut agent).await?;

                answer_started.set(true);
                let answer = if reply.was_suspending {
                    answer::Kind::RelayedAtSuspension(Empty {})
                } else {
                    answer::Kind::Relayed(Empty {})
                };
                wire::relay_frame(encode_answer(answer)?, reply.length, &mut agent, client)
                    .await
                    .map_err(agent_hung_up)
            };
            self.with_reply_timeout(Duration::from_millis(call_limits.timeout_ms), exchange)
                .await
        };

        let Err(rejection) = self.run_unless_suspended(call, &reached_agent).await else {
            return true;
        };
        if !answer_started.get() {
            send_answer(client, rejection).await;
        }
        false
    }

    /// Relays an `exec` session in both directions, until either side closes it or a suspension
    /// hangs it up.
    pub(super) async fn exec(&self, client: &mut ClientStream) {
        let answer_started = Cell::new(false);
        let session = async {
            let request = self.admit(client).await?;
            let call_limits = self.call_limits();
            let agent = self
                .with_reply_timeout(
                    Duration::ZERO,
                    self.forward_request(client, &request, &call_limits),
                )
                .await?;
            answer_started.set(true);
            client
                .write_all(&encode_answer(answer::Kind::Relayed(Empty {}))?)
                .await
                .map_err(agent_hung_up)?;

            let (mut from_client, mut to_client) = tokio::io::split(&mut *client);
            let (mut from_agent, mut to_agent) = tokio::io::split(agent);
            let copy_input = async {
                // Once the command has exited, its input is discarded, so that its last output is
                // still delivered.
                if tokio::io::copy(&mut from_client, &mut to_agent)
                    .await
                    .is_err()
                {
                    let _ = tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await;
                }
            };
            tokio::select! {
                () = copy_input => Ok(()),
                _ = tokio::io::copy(&mut from_agent, &mut to_client) => Ok(()),
            }
        };

        // A session has no result to report, so a suspension never waits for it.
        let reached_agent = Cell::new(false);
        let outcome = self.run_unless_suspended(session, &reached_agent).await;
        if let Err(rejection) = outcome
            && !answer_started.get()
        {
            send_answer(client, rejection).await;
        }
    }

    /// Waits until the agent has finished interrupting the calls that were abandoned. An agent that
    /// does not reply in time is suspended as it is.
    ///
    /// If the agent were frozen in the middle of an interrupt, it would wake to find the grace
    /// period over, and kill the interpreter.
    pub(super) async fn wait_for_interrupts(&self) {
        let exchange = async {
            let mut agent = self.instance.open_agent_stream().await.map_err(failed)?;
            let request = Request {
                kind: Some(request::Kind::Settle(Empty {})),
            };
            wire::send(&mut agent, &self.call_limits())
                .await
                .map_err(agent_hung_up)?;
            wire::send(&mut agent, &request)
                .await
                .map_err(agent_hung_up)?;
            wire::receive::<Reply>(&mut agent, MAX_SMALL_FRAME_BYTES)
                .await
                .map_err(agent_hung_up)
        };
        let _ = self.with_reply_timeout(Duration::ZERO, exchange).await;
    }

    /// Reads and checks the request's length, and waits for a permit.
    async fn admit(&self, client: &mut ClientStream) -> CommandResult<AdmittedRequest> {
        let length = client.read_u32().await.map_err(agent_hung_up)?;
        // The limit applies to the code or file in the request, so room is allowed for the
        // envelope.
        let payload_bytes = u64::from(length).saturating_sub(MAX_SMALL_FRAME_BYTES);
        self.limits
            .check_within(FILE_BYTES, payload_bytes, self.limits.get(FILE_BYTES))
            .map_err(exceeded)?;
        let permit = self.operations.acquire(1).await.map_err(exceeded)?;
        Ok(AdmittedRequest {
            length,
            _permit: permit,
        })
    }

    /// Opens a stream to the agent, and sends it `call_limits` followed by the client's request.
    async fn forward_request(
        &self,
        client: &mut ClientStream,
        request: &AdmittedRequest,
        call_limits: &CallLimits,
    ) -> CommandResult<I::Stream> {
        let mut agent = self.instance.open_agent_stream().await.map_err(failed)?;
        let limits_frame = wire::append(Vec::new(), call_limits).map_err(agent_hung_up)?;
        wire::relay_frame(limits_frame, request.length, client, &mut agent)
            .await
            .map_err(agent_hung_up)?;
        Ok(agent)
    }

    /// Reads the length prefix of the agent's reply. Meanwhile, the call is interrupted if the
    /// client hangs up or a suspension begins.
    async fn wait_for_reply(
        &self,
        client: &mut ClientStream,
        agent: &mut I::Stream,
    ) -> CommandResult<ReplyStart> {
        let mut prefix = [0; size_of::<u32>()];
        let mut filled = 0;
        let mut was_suspending = false;
        while filled < prefix.len() {
            tokio::select! {
                read = agent.read(&mut prefix[filled..]) => match read.map_err(agent_hung_up)? {
                    0 => return Err(agent_hung_up(io::ErrorKind::UnexpectedEof.into())),
                    count => filled += count,
                },
                // Returning closes the agent's stream, which makes the agent interrupt the code.
                _ = client.fill_buf() => return Err(failed("the call was given up")),
                // A half-close also interrupts the code, and lets the agent report what the code
                // did.
                () = self.activity.wait_for_suspension(), if !was_suspending => {
                    was_suspending = true;
                    let _ = agent.shutdown().await;
                }
            }
        }
        Ok(ReplyStart {
            length: u32::from_be_bytes(prefix),
            was_suspending,
        })
    }

    /// Bounds a wait for the agent. The agent enforces `operation_timeout` itself, so this fires
    /// only for an agent that is stuck or hostile.
    async fn with_reply_timeout<T>(
        &self,
        operation_timeout: Duration,
        work: impl Future<Output = CommandResult<T>>,
    ) -> CommandResult<T> {
        match timeout(operation_timeout + self.interrupt_timeout(), work).await {
            Ok(outcome) => outcome,
            Err(_) => Err(exceeded(self.limits.hit(REPLY_WAIT))),
        }
    }

    /// Runs `work` as a call in progress, and cancels it when a suspension begins.
    ///
    /// Once `reached_agent` is set, the call may have had effects, so the agent first gets time to
    /// report them.
    async fn run_unless_suspended(
        &self,
        work: impl Future<Output = CommandResult<()>>,
        reached_agent: &Cell<bool>,
    ) -> CommandResult<()> {
        let _call = self.activity.begin_call().await;
        let suspension = async {
            self.activity.wait_for_suspension().await;
            if !reached_agent.get() {
                return answer::Kind::Suspended(Empty {});
            }
            sleep(self.interrupt_timeout()).await;
            failed(
                "it was suspended during the call, which may have had effects, and \
                 its agent did not reply",
            )
        };
        let outcome = tokio::select! {
            biased;
            rejection = suspension => Err(rejection),
            outcome = work => outcome,
        };
        self.activity.mark_used();
        outcome
    }

    /// Returns how long the agent may take to interrupt running code and reply.
    fn interrupt_timeout(&self) -> Duration {
        self.limits.time(INTERRUPT_GRACE) + self.limits.time(REPLY_WAIT)
    }
}

fn encode_answer(answer: answer::Kind) -> CommandResult<Vec<u8>> {
    wire::append(Vec::new(), &Answer { kind: Some(answer) }).map_err(agent_hung_up)
}

/// Returns the answer for an I/O error while relaying. If the client's side failed instead, nobody
/// reads the answer.
fn agent_hung_up(error: io::Error) -> answer::Kind {
    tracing::debug!(kind = %error.kind(), "relaying a call failed");
    failed("its agent hung up during the call")
}
