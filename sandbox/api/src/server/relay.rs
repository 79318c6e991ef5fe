//! Passing a call to the agent and its reply back, in pieces. Of what the sandbox sends, only a length is read here.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};
use weir_limits::Permit;
use weir_limits::backend::{FILE_BYTES, INTERRUPT_GRACE, REPLY_WAIT};
use weir_proto::control::{Answer, Empty, Reply, Request, Terms, answer, request};

use super::{Client, ControlServer, Phase, exceeded, failed, tell};
use crate::SandboxInstance;
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};

impl<M: SandboxInstance> ControlServer<'_, M> {
    /// Whether the connection can carry another command.
    pub(super) async fn call(&self, client: &mut Client, timeout_ms: u64) -> bool {
        let mut terms = self.terms();
        if timeout_ms != 0 {
            terms.timeout_ms = terms.timeout_ms.min(timeout_ms);
        }
        let (forwarded, answered) = (Cell::new(false), Cell::new(false));
        let call = async {
            let (length, _permit) = self.admit(client).await?;
            let exchange = async {
                let mut agent = self.forward(client, length, &terms).await?;
                forwarded.set(true);
                let (mut length, mut filled, mut is_suspending) = ([0; 4], 0, false);
                while filled < length.len() {
                    tokio::select! {
                        count = agent.read(&mut length[filled..]) => match count.map_err(broken)? {
                            0 => return Err(broken(io::ErrorKind::UnexpectedEof.into())),
                            count => filled += count,
                        },
                        // A caller that hangs up closes the agent's stream, which interrupts the code.
                        _ = client.fill_buf() => return Err(failed("the call was given up")),
                        // So does the end of our half alone, after which the agent can still say what the code did.
                        () = self.until(|phase| *phase != Phase::Running), if !is_suspending => {
                            is_suspending = true;
                            let _ = agent.shutdown().await;
                        }
                    }
                }
                answered.set(true);
                let answer = if is_suspending { answer::Kind::RelayedAtSuspension } else { answer::Kind::Relayed };
                let before = framed(answer(Empty {}))?;
                wire::relay(before, u32::from_be_bytes(length), &mut agent, client).await.map_err(broken)
            };
            self.within(Duration::from_millis(terms.timeout_ms), exchange).await
        };
        let Err(refusal) = self.while_running(call, &forwarded).await else { return true };
        if !answered.get() {
            tell(client, refusal).await;
        }
        false
    }

    pub(super) async fn exec(&self, client: &mut Client) {
        let answered = Cell::new(false);
        let session = async {
            let (length, _permit) = self.admit(client).await?;
            let mut agent = self.within(Duration::ZERO, self.forward(client, length, &self.terms())).await?;
            answered.set(true);
            client.write_all(&framed(answer::Kind::Relayed(Empty {}))?).await.map_err(broken)?;
            let ((mut input, mut to_client), (mut output, mut to_agent)) =
                (tokio::io::split(&mut *client), tokio::io::split(&mut agent));
            let upward = async {
                // Once the command has ended its input has nowhere to go, but its last output is still wanted.
                if tokio::io::copy(&mut input, &mut to_agent).await.is_err() {
                    let _ = tokio::io::copy(&mut input, &mut tokio::io::sink()).await;
                }
            };
            tokio::select! {
                () = upward => Ok(()),
                _ = tokio::io::copy(&mut output, &mut to_client) => Ok(()),
            }
        };
        if let Err(refusal) = self.while_running(session, &Cell::new(false)).await
            && !answered.get()
        {
            tell(client, refusal).await;
        }
    }

    /// Lets the agent finish interrupting the calls that were cut off. Frozen half way, it would wake to find their
    /// grace spent, and kill the interpreter. An agent that does not reply is suspended as it is.
    pub(super) async fn settle(&self) {
        let settle = async {
            let mut agent = self.machine.open_agent_stream().await.map_err(failed)?;
            wire::send(&mut agent, &self.terms()).await.map_err(broken)?;
            wire::send(&mut agent, &Request { kind: Some(request::Kind::Settle(Empty {})) }).await.map_err(broken)?;
            wire::receive::<Reply>(&mut agent, MAX_SMALL_FRAME_BYTES).await.map_err(broken)
        };
        let _ = self.within(Duration::ZERO, settle).await;
    }

    /// Reads the request's length, and waits for a turn.
    async fn admit(&self, client: &mut Client) -> Result<(u32, Permit), answer::Kind> {
        let length = client.read_u32().await.map_err(broken)?;
        let carried = u64::from(length).saturating_sub(MAX_SMALL_FRAME_BYTES);
        self.limits.check_within(FILE_BYTES, carried, self.limits.get(FILE_BYTES)).map_err(exceeded)?;
        Ok((length, self.operations.acquire(1).await.map_err(exceeded)?))
    }

    async fn forward(&self, client: &mut Client, length: u32, terms: &Terms) -> Result<M::Stream, answer::Kind> {
        let mut agent = self.machine.open_agent_stream().await.map_err(failed)?;
        let before = wire::append(Vec::new(), terms).map_err(broken)?;
        wire::relay(before, length, client, &mut agent).await.map_err(broken)?;
        Ok(agent)
    }

    /// The agent keeps to the operation's time. This is for one that does not.
    async fn within<T>(
        &self,
        operation: Duration,
        work: impl Future<Output = Result<T, answer::Kind>>,
    ) -> Result<T, answer::Kind> {
        let allowed = operation + self.limits.time(INTERRUPT_GRACE) + self.limits.time(REPLY_WAIT);
        timeout(allowed, work).await.map_err(|_| exceeded(self.limits.hit(REPLY_WAIT)))?
    }

    /// A suspension refuses `work` at once, unless the agent has its request. It may then have had effects, and gets
    /// the time to report them.
    async fn while_running(
        &self,
        work: impl Future<Output = Result<(), answer::Kind>>,
        forwarded: &Cell<bool>,
    ) -> Result<(), answer::Kind> {
        let _call = self.calls.read().await;
        let suspension = async {
            self.until(|phase| *phase != Phase::Running).await;
            if !forwarded.get() {
                return answer::Kind::Suspended(Empty {});
            }
            sleep(self.limits.time(INTERRUPT_GRACE) + self.limits.time(REPLY_WAIT)).await;
            failed("it was suspended during the call, which may have had effects, and its agent did not reply")
        };
        let outcome = tokio::select! {
            biased;
            refusal = suspension => Err(refusal),
            outcome = work => outcome,
        };
        self.last_used.set(Instant::now());
        outcome
    }
}

fn framed(answer: answer::Kind) -> Result<Vec<u8>, answer::Kind> {
    wire::append(Vec::new(), &Answer { kind: Some(answer) }).map_err(broken)
}

fn broken(_: io::Error) -> answer::Kind {
    failed("its agent hung up during the call")
}
