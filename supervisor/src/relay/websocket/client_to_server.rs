//! From the client to the origin. Text is admitted, assembled, judged and forwarded; all else streams.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weir_l7::websocket::{
    ClientDecoder, ClientEvent, FrameError, OutgoingPayload, TextAssembler, TextMessage, TextPlan,
};
use weir_limits::bodies::WEBSOCKET_TEXT;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::websocket::{ASSEMBLY_IDLE, ASSEMBLY_TOTAL, FORWARD};
use weir_limits::{Deadline, Limits, Permit, Reservation};
use weir_middleware::{BufferedPayload, MiddlewareSession as Stages, SharedPayload};
use weir_net::{BufferedReader, BufferedWriter, TransportError};
use weir_policy::{MessageRules, RuleSource, Verdict};

use super::Socket;
use crate::held::{Pacer, TURN_BYTES};
use crate::lending::Messages;
use crate::lock;
use crate::refusal::{ErrorKind, ProxyError, StreamError};

/// What handling a frame, and setting up an inflater, cost in terms of bytes copied.
const FRAME_COST: usize = 256;
const INFLATER_COST: usize = 8 * 1024;

pub(super) struct Upward<'a> {
    socket: &'a Socket<'a>,
    limits: &'a Limits,
    from: &'a mut BufferedReader,
    to: &'a mut BufferedWriter,
    decoder: &'a mut ClientDecoder,
    stages: Option<&'a mut Stages>,
    /// The assembly permit and the deadline of text that has been written and not yet flushed.
    unflushed: Option<(Permit, Deadline<'a>)>,
    pacer: Pacer,
}

/// A text message that is being read. It owns its permits, so that they go with it to a worker.
struct PartialText {
    assembly: TextAssembler,
    room: Reservation,
    _inflater: Option<Permit>,
}

/// A whole text message, and the room that it takes.
struct HeldText {
    text: TextMessage,
    room: Reservation,
}

impl BufferedPayload for HeldText {
    fn bytes(&self) -> &[u8] {
        self.text.as_str().as_bytes()
    }
}

impl<'a> Upward<'a> {
    pub(super) fn new(
        socket: &'a Socket<'a>,
        (from, to): (&'a mut BufferedReader, &'a mut BufferedWriter),
        decoder: &'a mut ClientDecoder,
        stages: Option<&'a mut Stages>,
    ) -> Self {
        let limits = &socket.session.shared.limits;
        Self { socket, limits, from, to, decoder, stages, unflushed: None, pacer: Pacer::default() }
    }

    /// Relays until the client hangs up. Whatever ends it returns every permit.
    pub(super) async fn run(mut self) -> Result<(), ProxyError> {
        loop {
            // The server would ignore whatever follows a close frame, so it is dropped unread.
            if self.decoder.is_closed() {
                self.from.consume(self.from.bytes().len());
            }
            let Some((event, used)) = self.decoder.decode(self.from.bytes(), self.limits).map_err(client)? else {
                self.flush().await?;
                let between_frames = self.decoder.is_between_frames();
                match self.socket.more(self.from, between_frames).await.map_err(client)? {
                    true => continue,
                    false if between_frames => return Ok(self.to.shutdown().await.map_err(origin)?),
                    false => return Err(client(FrameError::Truncated).into()),
                }
            };
            match event {
                ClientEvent::TextStart(plan) => {
                    self.from.consume(used);
                    self.message(plan).await?;
                    self.pacer.spend(FRAME_COST).await;
                    continue;
                }
                ClientEvent::BinaryStart(_) => self.binary_begins()?,
                ClientEvent::Binary(_) | ClientEvent::Control(_) | ClientEvent::Close(_) => {}
                ClientEvent::Text(_) | ClientEvent::TextEnd => return Err(client(FrameError::Sequence).into()),
            }
            if self.unflushed.is_some() {
                self.flush().await?;
            }
            self.to.write(&self.from.bytes()[..used], &[]).await.map_err(origin)?;
            self.from.consume(used);
            self.pacer.spend(FRAME_COST + used).await;
        }
    }

    fn binary_begins(&mut self) -> Result<(), ProxyError> {
        let judged = lock(&self.socket.upgrade.rules).as_deref().and_then(MessageRules::evaluate_binary);
        judged.map_or(Ok(()), |judged| self.socket.obey(judged))?;
        self.socket.upgrade.secrets.as_ref().map_or(Ok(()), Messages::binary)?;
        if let Some(stages) = &mut self.stages {
            self.socket
                .session
                .shared
                .noted(&self.socket.session.attempt(Some(&self.socket.route.to)), &mut stages.skip_binary_message());
        }
        Ok(())
    }

    /// One text message, from its first header. Budgets are taken in the order of [`weir_limits::Pools`].
    async fn message(&mut self, plan: TextPlan) -> Result<(), ProxyError> {
        let (shared, host) = (&*self.socket.session.shared, &self.socket.route.to.host);
        // Small messages that came in one read share a permit and leave in one write.
        let (permit, earlier) = match self.unflushed.take_if(|_| plan.is_complete_in(self.from.bytes())) {
            Some((permit, deadline)) => (permit, Some(deadline)),
            None => {
                self.flush().await?;
                (shared.assemblies.acquire_for(host, 1).await.map_err(ErrorKind::Overloaded)?, None)
            }
        };
        let (work, capacity) = match self.stages.as_ref().filter(|stages| stages.is_active()) {
            Some(stages) => (Some(shared.middleware.admit(host).await?), stages.max_payload_bytes(self.limits)),
            None => (None, 0),
        };
        let room = shared.pools.body_for(host, WEBSOCKET_TEXT, plan.max_len().max(capacity)).await;

        let Some(mut held) = self.assemble(plan, room.map_err(ErrorKind::Overloaded)?).await? else { return Ok(()) };
        held.room.shrink_to(held.bytes().len().max(capacity));
        held = self.socket.judge(held).await?;
        if work.is_some() {
            held = Box::pin(self.through_stages(held)).await?;
            held.room.shrink_to(held.bytes().len());
        }

        let HeldText { text, room: _room } = held;
        let (text, _growth) = match &self.socket.upgrade.secrets {
            Some(secrets) => Box::pin(secrets.text(text, shared)).await?,
            None => (text, None),
        };

        let deadline = earlier.unwrap_or_else(|| Deadline::total(self.limits, FORWARD));
        let payload = text.encode_incrementally(self.to.staged());
        self.send(payload, &deadline).await?;
        self.unflushed = Some((permit, deadline));
        // The next message may wait for work, and must not keep this one waiting too.
        if work.is_some() {
            self.flush().await?;
        }
        Ok(())
    }

    /// Writes the payload that follows a staged header. Other tasks get a turn between its pieces.
    async fn send(&mut self, mut payload: OutgoingPayload, deadline: &Deadline<'_>) -> Result<(), ErrorKind> {
        self.socket.is_mid_message.store(true, Relaxed);
        within(deadline, self.to.write(payload.next_chunk(TURN_BYTES), &[])).await?;
        while !payload.is_finished() {
            self.pacer.spend(TURN_BYTES).await;
            within(deadline, self.to.write(payload.next_chunk(TURN_BYTES), &[])).await?;
        }
        self.socket.is_mid_message.store(false, Relaxed);
        Ok(())
    }

    /// `None` if the client closes the session before the message's end.
    async fn assemble(&mut self, plan: TextPlan, room: Reservation) -> Result<Option<HeldText>, ErrorKind> {
        let mut inflater = None;
        if let Some(state) = plan.scratch_bytes() {
            // A backlog is at most what one read brings.
            let bytes = state + self.limits.size(RELAY_BUFFER);
            let scratch = self.socket.session.shared.pools.scratch_for(&self.socket.route.to.host, bytes).await;
            inflater = Some(scratch.map_err(ErrorKind::Overloaded)?);
            self.pacer.spend(INFLATER_COST).await;
        }
        let deadline = Deadline::new(self.limits, ASSEMBLY_IDLE, ASSEMBLY_TOTAL);
        let mut partial = PartialText { assembly: TextAssembler::new(plan), room, _inflater: inflater };
        loop {
            let Some((event, used)) = self.decoder.decode(self.from.bytes(), self.limits).map_err(client)? else {
                if partial.assembly.has_backlog() {
                    partial = self.socket.on_worker(|limits| partial.catch_up(limits)).await?;
                }
                // Pings that have come in between go on now: the client may be waiting for their pongs.
                within(&deadline, self.to.flush()).await?;
                if !deadline.run(self.from.fill()).await.map_err(client)?.map_err(client)? {
                    return Err(client(FrameError::Truncated));
                }
                self.socket.silence.reset();
                continue;
            };
            match event {
                ClientEvent::Text(piece) => partial.assembly.push_deferring(&piece, self.limits).map_err(client)?,
                ClientEvent::TextEnd if partial.assembly.has_backlog() || partial.assembly.length() > TURN_BYTES => {
                    return self.socket.on_worker(|limits| partial.finish(limits)).await.map(Some);
                }
                ClientEvent::TextEnd => return partial.finish(self.limits).map(Some).map_err(client),
                ClientEvent::Control(frame) | ClientEvent::Close(frame) => {
                    within(&deadline, self.to.write(frame, &[])).await?
                }
                ClientEvent::TextStart(_) | ClientEvent::BinaryStart(_) | ClientEvent::Binary(_) => {
                    return Err(client(FrameError::Sequence));
                }
            }
            self.from.consume(used);
            if self.decoder.is_closed() {
                return Ok(None);
            }
            self.pacer.spend(FRAME_COST + used).await;
        }
    }

    /// Gives the text that middleware leaves, which has been judged again after each change.
    async fn through_stages(&mut self, mut held: HeldText) -> Result<HeldText, ProxyError> {
        let (socket, mut notes) = (self.socket, Vec::new());
        let Some(stages) = &mut self.stages else { return Ok(held) };
        let mut message = stages.evaluate_message(&socket.session.shared.middleware);
        loop {
            let shared = Arc::new(held);
            let changed = message.next_change(&(Arc::clone(&shared) as SharedPayload), &mut notes).await;
            socket.session.shared.noted(&socket.message(), &mut notes);
            let changed = changed?;
            // A worker keeps its share only after a time-out, which has ended the session above.
            held = Arc::into_inner(shared).ok_or(ErrorKind::Cancelled)?;
            let Some(replacement) = changed else { return Ok(held) };
            held = if replacement.len() > TURN_BYTES {
                socket.on_worker(|limits| held.replaced(replacement, limits)).await?
            } else {
                held.replaced(replacement, self.limits).map_err(client)?
            };
            held = socket.judge(held).await?;
        }
    }

    async fn flush(&mut self) -> Result<(), ErrorKind> {
        match self.unflushed.take() {
            Some((_permit, deadline)) => within(&deadline, self.to.flush()).await,
            None => self.to.flush().await.map_err(origin),
        }
    }
}

impl PartialText {
    fn catch_up(mut self, limits: &Limits) -> Result<Self, FrameError> {
        self.assembly.inflate_backlog(limits)?;
        Ok(self)
    }

    fn finish(self, limits: &Limits) -> Result<HeldText, FrameError> {
        Ok(HeldText { text: self.assembly.finish(limits)?, room: self.room })
    }
}

impl HeldText {
    fn replaced(self, bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        Ok(Self { text: self.text.with_text(bytes, limits)?, room: self.room })
    }
}

impl Socket<'_> {
    /// Gives the message back if it may go on.
    async fn judge(&self, held: HeldText) -> Result<HeldText, ProxyError> {
        let (rules, shared) = (lock(&self.upgrade.rules).clone(), &self.session.shared);
        let Some(rules) = rules else { return Ok(held) };
        let (judged, held) = match rules.scratch_bytes(&held.text, &shared.limits) {
            Some(scratch) => {
                let (length, limits) = (held.bytes().len(), shared.limits.clone());
                let parse = move || (rules.evaluate_text(&held.text, &limits), held);
                let parsed = Box::pin(shared.pools.compute(&self.route.to.host, length, scratch, parse)).await;
                parsed.map_err(ErrorKind::Overloaded)?
            }
            None => (rules.evaluate_text(&held.text, &shared.limits), held),
        };
        self.obey(judged)?;
        Ok(held)
    }

    /// The upgrade has a record, so a message that is plainly allowed gets none.
    fn obey(&self, (verdict, source): (Verdict, RuleSource)) -> Result<(), ProxyError> {
        match verdict {
            Verdict::Allow => {}
            Verdict::Audit(reason) => self.session.shared.allowed(&self.message(), &source, Some(reason)),
            Verdict::Deny(reason) => return Err(ProxyError::new(ErrorKind::Policy(reason), Some(source))),
        }
        Ok(())
    }

    /// Inflates or checks a large message off the reactor.
    async fn on_worker<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Limits) -> Result<T, FrameError> + Send + 'static,
    ) -> Result<T, ErrorKind> {
        let limits = self.session.shared.limits.clone();
        let job = self.session.shared.limits.workers().run(&self.route.to.host, move || work(&limits));
        Box::pin(job).await.map_err(ErrorKind::Overloaded)?.map_err(client)
    }
}

/// A write that is given up is the origin's failure, which keeps a close frame from following half of it.
async fn within(
    deadline: &Deadline<'_>,
    write: impl Future<Output = Result<(), TransportError>>,
) -> Result<(), ErrorKind> {
    deadline.run(write).await.map_err(origin)?.map_err(origin)
}

fn client(error: impl Into<StreamError>) -> ErrorKind {
    ErrorKind::Client(error.into())
}

fn origin(error: impl Into<StreamError>) -> ErrorKind {
    ErrorKind::Upstream(error.into())
}
