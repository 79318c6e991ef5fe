//! A WebSocket under middleware: the preflight, one stream for each stage, and each text message's way through them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use weir_l7::http::Request;
use weir_l7::{Authority, Host};
use weir_limits::middleware::{
    CHAIN_TIMEOUT, CLOSE_TIMEOUT, PREFLIGHT_TIMEOUT, SELECTED_SUBPROTOCOL_BYTES, SUBPROTOCOL_BYTES, SUBPROTOCOLS,
};
use weir_limits::{Budget, Deadline, Exceeded, Limits, Permit};
use weir_proto::middleware::web_socket_session_event::Event;
use weir_proto::middleware::{WebSocketSessionEnd, WebSocketSessionStart};

use crate::EndReason;
use crate::chain::Chain;
use crate::error::{ChainError, ChainErrorKind, PayloadKind, StageError};
use crate::finding::{Gap, StageFinding};
use crate::remote::envelope::{Envelope, Subject, event};
use crate::remote::grpc::Call;
use crate::remote::result::{Answer, Ruling};
use crate::remote::service::{Operation, Turn};
use crate::runner::{MiddlewareRunner, SharedPayload};
use crate::stage::{Engine, Stage};

/// The stages that asked to see one WebSocket. Dropping it ends their streams and returns its place.
pub struct MiddlewareSession {
    host: Host,
    watchers: Vec<Watcher>,
    place: Option<Permit>,
    sequence: u64,
    started: bool,
}

/// One text message, part of the way through its session's stages.
pub struct MessageEvaluation<'a> {
    session: &'a mut MiddlewareSession,
    runner: &'a MiddlewareRunner,
    next: usize,
    deadline: Deadline<'a>,
}

/// One stage's part in a session.
struct Watcher {
    stage: Arc<Stage>,
    /// For a service: its stream, and the time that it gets for each message.
    stream: Option<(Call, Duration)>,
    limits: Limits,
    closing: Budget,
}

impl Chain {
    /// Asks all stages at once about an upgrade. `None` if none of them is to see its messages.
    pub async fn preflight(
        &self,
        runner: &MiddlewareRunner,
        to: &Authority,
        tls: bool,
        request: &Request,
        notes: &mut Vec<StageFinding>,
    ) -> Result<Option<MiddlewareSession>, ChainError> {
        let limits = &runner.limits;
        let (bound, unbound): (Vec<_>, Vec<_>) = self.stages.iter().partition(|one| one.may_bind(Operation::WebSocket));
        notes.extend(unbound.iter().map(|stage| stage.note(Gap::Unbound, None)));
        if bound.is_empty() {
            return Ok(None);
        }
        let subprotocols = subprotocols(request, limits).map_err(ChainErrorKind::Subprotocols)?;
        // A built-in accepts every session, which is no work.
        let calls_a_service = !bound.iter().all(|stage| stage.is_builtin());
        let _work = if calls_a_service { Some(runner.admit(&to.host).await?) } else { None };
        let place = match runner.sessions.try_acquire(1) {
            Ok(place) => place,
            Err(full) => {
                let forgiven =
                    bound.iter().map(|stage| stage.on_error(StageError::Limit(full).into(), Gap::Capacity, None));
                notes.append(&mut forgiven.collect::<Result<_, _>>()?);
                return Ok(None);
            }
        };

        let subject = Subject::new(&self.sandbox, if tls { "wss" } else { "ws" }, to, request);
        let mut watchers: Vec<_> = bound.iter().map(|stage| Watcher::new(stage, runner)).collect();
        let deadline = Deadline::total(limits, PREFLIGHT_TIMEOUT);
        let asked = watchers
            .iter_mut()
            .zip(&bound)
            .map(|(watcher, stage)| runner.until(&deadline, stage, watcher.preflight(runner, &subject, &subprotocols)));
        let answers = join_all(asked).await;

        let mut session = MiddlewareSession {
            host: to.host.clone(),
            watchers: Vec::new(),
            place: Some(place),
            sequence: 0,
            started: false,
        };
        let mut stops = Vec::new();
        for (watcher, answer) in watchers.into_iter().zip(answers) {
            stops.extend(session.enrol(watcher, answer, notes).err());
        }
        match stops.into_iter().min_by_key(|stop| stop.kind != ChainErrorKind::Denied) {
            Some(stop) => {
                session.end(stop.kind.into());
                Err(stop)
            }
            None => Ok(session.is_active().then_some(session)),
        }
    }
}

fn subprotocols(request: &Request, limits: &Limits) -> Result<Vec<String>, Exceeded> {
    let offered = || request.fields.list("sec-websocket-protocol");
    limits.check(SUBPROTOCOLS, offered().count())?;
    limits.check(SUBPROTOCOL_BYTES, offered().map(<[u8]>::len).sum())?;
    Ok(offered().map(|name| String::from_utf8_lossy(name).into()).collect())
}

impl From<ChainErrorKind> for EndReason {
    fn from(halt: ChainErrorKind) -> Self {
        if halt == ChainErrorKind::Denied { Self::MiddlewareDenial } else { Self::MiddlewareFailure }
    }
}

impl MiddlewareSession {
    fn enrol(
        &mut self,
        watcher: Watcher,
        answer: Result<Answer, ChainErrorKind>,
        notes: &mut Vec<StageFinding>,
    ) -> Result<(), ChainError> {
        let stage = Arc::clone(&watcher.stage);
        let mut answer = match answer {
            Ok(answer) => answer,
            Err(halt) => {
                watcher.end(EndReason::MiddlewareFailure);
                return stage.on_error(halt, Gap::Socket, None).map(|note| notes.push(note));
            }
        };
        match answer.ruling {
            Ruling::Skip if watcher.stream.is_none() => notes.push(stage.note(Gap::Unbound, None)),
            Ruling::Skip => watcher.end(EndReason::StageSkipped),
            Ruling::Allow | Ruling::Deny(_) => self.watchers.push(watcher),
        }
        stage.heed(&mut answer, None, notes)
    }

    /// Whether any stage still sees its messages, each of which then needs a unit of work.
    pub fn is_active(&self) -> bool {
        !self.watchers.is_empty()
    }

    /// The most that a replacement may be.
    pub fn max_payload_bytes(&self, limits: &Limits) -> usize {
        let most = self.watchers.iter().map(|watcher| watcher.stage.capacity(limits)).max();
        usize::try_from(most.unwrap_or_default()).unwrap_or(usize::MAX)
    }

    /// Tells the stages that the origin has accepted the upgrade.
    pub fn start(&mut self, subprotocol: &[u8], limits: &Limits) -> Result<(), ChainError> {
        limits.check(SELECTED_SUBPROTOCOL_BYTES, subprotocol.len()).map_err(ChainErrorKind::Subprotocols)?;
        let selected_subprotocol = String::from_utf8_lossy(subprotocol).into();
        let start = event(Event::SessionStart(WebSocketSessionStart { selected_subprotocol }));
        // A stream that has broken fails at the first message.
        for (call, _) in self.watchers.iter_mut().filter_map(|watcher| watcher.stream.as_mut()) {
            call.tell(&start, false);
        }
        self.started = true;
        Ok(())
    }

    /// Counts a binary message, which no stage sees, and gives what to record of that.
    pub fn skip_binary_message(&mut self) -> Vec<StageFinding> {
        self.sequence += 1;
        self.watchers.iter().map(|watcher| watcher.stage.note(Gap::Binary, Some(self.sequence))).collect()
    }

    /// Counts a text message and starts its clock. The caller holds a unit of work, and room for a replacement.
    pub fn evaluate_message<'a>(&'a mut self, runner: &'a MiddlewareRunner) -> MessageEvaluation<'a> {
        self.sequence += 1;
        MessageEvaluation { session: self, runner, next: 0, deadline: Deadline::total(&runner.limits, CHAIN_TIMEOUT) }
    }

    /// Tells each stage that is left why the session is over, and returns its place.
    pub fn end(&mut self, reason: EndReason) {
        self.watchers.drain(..).for_each(|watcher| watcher.end(reason));
        self.place = None;
    }
}

impl Drop for MiddlewareSession {
    fn drop(&mut self) {
        self.end(if self.started { EndReason::Cancellation } else { EndReason::UpstreamRejected });
    }
}

impl MessageEvaluation<'_> {
    /// Runs stages until one gives another text, which the caller then judges again. `None` once all have run.
    pub async fn next_change(
        &mut self,
        text: &SharedPayload,
        notes: &mut Vec<StageFinding>,
    ) -> Result<Option<Vec<u8>>, ChainError> {
        let (sequence, session) = (self.session.sequence, &mut *self.session);
        while let Some(watcher) = session.watchers.get_mut(self.next) {
            if let Err(fault) = watcher.stage.fits(PayloadKind::Message, text.bytes().len(), &self.runner.limits) {
                notes.push(watcher.stage.on_error(fault.into(), Gap::Socket, Some(sequence))?);
                self.next += 1;
                continue;
            }
            let stage = Arc::clone(&watcher.stage);
            let asked = watcher.message(self.runner, &session.host, sequence, text);
            match self.runner.until(&self.deadline, &stage, asked).await {
                Ok(mut answer) => {
                    watcher.stage.heed(&mut answer, Some(sequence), notes)?;
                    self.next += 1;
                    if answer.replacement.as_ref().is_some_and(|replacement| replacement != text.bytes()) {
                        return Ok(answer.replacement);
                    }
                }
                Err(halt) => {
                    notes.push(watcher.stage.on_error(halt, Gap::Disabled, Some(sequence))?);
                    session.watchers.remove(self.next).end(EndReason::MiddlewareFailure);
                    session.place.take_if(|_| session.watchers.is_empty());
                }
            }
        }
        Ok(None)
    }
}

impl Watcher {
    fn new(stage: &Arc<Stage>, runner: &MiddlewareRunner) -> Self {
        Self { stage: Arc::clone(stage), stream: None, limits: runner.limits.clone(), closing: runner.closing.clone() }
    }

    async fn preflight(
        &mut self,
        runner: &MiddlewareRunner,
        subject: &Subject,
        subprotocols: &[String],
    ) -> Result<Answer, ChainErrorKind> {
        let Engine::Remote(remote) = &self.stage.engine else { return Ok(Answer::default()) };
        let Some(allowed) = remote.ready(Operation::WebSocket).await? else {
            return Ok(Answer { ruling: Ruling::Skip, ..Answer::default() });
        };
        let envelope = Envelope::preflight(remote.identity(), subject, subprotocols, &self.limits);
        let (envelope, turn) = (envelope.map_err(StageError::Limit)?, Turn::new(runner, allowed));
        let (call, _) = self.stream.insert((turn.run(remote.service.call("EvaluateWebSocketSession")).await?, allowed));
        let received = turn.exchange(call, Operation::WebSocket, &envelope).await?;
        Ok(remote.reader(&self.limits).preflight(received.bytes)?)
    }

    async fn message(
        &mut self,
        runner: &MiddlewareRunner,
        host: &Host,
        sequence: u64,
        text: &SharedPayload,
    ) -> Result<Answer, ChainErrorKind> {
        let answer = match (&self.stage.engine, &mut self.stream) {
            (Engine::Builtin(builtin), _) => builtin.inspect(runner, host, None, text).await?,
            (Engine::Remote(remote), Some((call, allowed))) => {
                let envelope = Envelope::message(sequence, text.bytes());
                let received = Turn::new(runner, *allowed).exchange(call, Operation::WebSocket, &envelope).await?;
                remote.reader(&self.limits).message(received.bytes, sequence)?
            }
            (Engine::Remote(_), None) => return Err(StageError::OutOfSequence.into()),
        };
        self.stage.fits(PayloadKind::NewMessage, answer.replacement.as_ref().map_or(0, Vec::len), &self.limits)?;
        Ok(answer)
    }

    /// The stream is kept a moment longer, since a server may throw away what it has not read of a cancelled call.
    fn end(self, reason: EndReason) {
        let Self { stream: Some((mut call, _)), limits, closing, .. } = self else { return };
        let end = event(Event::SessionEnd(WebSocketSessionEnd { reason: reason.into() }));
        if call.tell(&end, true)
            && let Ok(runtime) = Handle::try_current()
            && let Ok(place) = closing.try_acquire(1)
        {
            runtime
                .spawn(async move { drop((Deadline::total(&limits, CLOSE_TIMEOUT).run(call.drain()).await, place)) });
        }
    }
}
