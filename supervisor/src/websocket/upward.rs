//! From the client to the origin. Text is admitted, assembled, judged and forwarded; all else streams.

use weir_l7::websocket::{Assembly, Decoder, Event, FrameError, Plan, Text};
use weir_limits::bodies::WEBSOCKET_TEXT;
use weir_limits::websocket::{ASSEMBLY_IDLE, ASSEMBLY_TOTAL, FORWARD};
use weir_limits::{Deadline, Limits, Permit};
use weir_middleware::Session as Stages;
use weir_net::{Reader, WireError, Writer};
use weir_policy::{MessageRules, Source, Verdict};

use super::Socket;
use crate::lending::Messages;
use crate::lock;
use crate::refusal::{Broken, Cause, Refusal};

pub(super) struct Upward<'a> {
    socket: &'a Socket<'a>,
    limits: &'a Limits,
    from: &'a mut Reader,
    to: &'a mut Writer,
    decoder: &'a mut Decoder,
    stages: Option<&'a mut Stages>,
    /// The assembly permit and the deadline of text that has been written and not yet flushed.
    unflushed: Option<(Permit, Deadline<'a>)>,
}

impl<'a> Upward<'a> {
    pub(super) fn new(
        socket: &'a Socket<'a>,
        (from, to): (&'a mut Reader, &'a mut Writer),
        decoder: &'a mut Decoder,
        stages: Option<&'a mut Stages>,
    ) -> Self {
        Self { socket, limits: &socket.session.shared.limits, from, to, decoder, stages, unflushed: None }
    }

    /// Relays until the client hangs up. Whatever ends it returns every permit.
    pub(super) async fn run(mut self) -> Result<(), Refusal> {
        loop {
            let Some((event, used)) = self.decoder.step(self.from.bytes(), self.limits).map_err(client)? else {
                self.flush().await?;
                let between_frames = self.decoder.is_between_frames();
                match self.socket.more(self.from, between_frames).await.map_err(client)? {
                    true => continue,
                    false if between_frames => return Ok(self.to.shutdown().await.map_err(origin)?),
                    false => return Err(client(FrameError::Truncated).into()),
                }
            };
            match event {
                Event::TextBegins(plan) => {
                    self.from.consume(used);
                    self.message(plan).await?;
                    continue;
                }
                Event::BinaryBegins(_) => self.binary_begins()?,
                Event::Binary(_) | Event::Control(_) | Event::Close(_) => {}
                Event::Text(_) | Event::TextEnds => return Err(client(FrameError::Sequence).into()),
            }
            if self.unflushed.is_some() {
                self.flush().await?;
            }
            self.to.write(&self.from.bytes()[..used], &[]).await.map_err(origin)?;
            self.from.consume(used);
        }
    }

    fn binary_begins(&mut self) -> Result<(), Refusal> {
        let judged = lock(&self.socket.upgrade.rules).as_deref().and_then(MessageRules::binary);
        judged.map_or(Ok(()), |judged| self.socket.obey(judged))?;
        self.socket.upgrade.secrets.as_ref().map_or(Ok(()), Messages::binary)?;
        if let Some(stages) = &mut self.stages {
            self.socket
                .session
                .shared
                .noted(&self.socket.session.attempt(Some(&self.socket.route.to)), &mut stages.binary());
        }
        Ok(())
    }

    /// One text message, from its first header. Budgets are taken in the order of [`weir_limits::Pools`].
    async fn message(&mut self, plan: Plan) -> Result<(), Refusal> {
        let shared = &*self.socket.session.shared;
        // Small messages that came in one read share a permit and leave in one write.
        let (permit, earlier) = match self.unflushed.take_if(|_| plan.is_within(self.from.bytes())) {
            Some((permit, deadline)) => (permit, Some(deadline)),
            None => {
                self.flush().await?;
                (shared.assemblies.acquire(1).await.map_err(Cause::Overloaded)?, None)
            }
        };
        let (work, capacity) = match self.stages.as_ref().filter(|stages| stages.is_active()) {
            Some(stages) => (Some(shared.middleware.admit().await?), stages.capacity(self.limits)),
            None => (None, 0),
        };
        let mut room = shared.pools.body(WEBSOCKET_TEXT, plan.room().max(capacity)).await.map_err(Cause::Overloaded)?;

        let Some(mut text) = self.assemble(plan).await? else { return Ok(()) };
        room.shrink_to(text.as_str().len().max(capacity));
        self.socket.judge(&text).await?;
        if work.is_some() {
            text = Box::pin(self.through_stages(text)).await?;
            room.shrink_to(text.as_str().len());
        }

        let (text, _growth) = match &self.socket.upgrade.secrets {
            Some(secrets) => Box::pin(secrets.text(text, shared)).await?,
            None => (text, None),
        };

        let deadline = earlier.unwrap_or_else(|| Deadline::total(self.limits, FORWARD));
        let payload = text.encode(self.to.staged());
        within(&deadline, self.to.write(&payload, &[])).await?;
        self.unflushed = Some((permit, deadline));
        // The next message may wait for work, and must not keep this one waiting too.
        if work.is_some() {
            self.flush().await?;
        }
        Ok(())
    }

    /// `None` if the client closes the session before the message's end.
    async fn assemble(&mut self, plan: Plan) -> Result<Option<Text>, Cause> {
        let _inflater = self.socket.scratch(plan.scratch()).await?;
        let deadline = Deadline::new(self.limits, ASSEMBLY_IDLE, ASSEMBLY_TOTAL);
        let mut assembly = Assembly::new(plan);
        loop {
            let Some((event, used)) = self.decoder.step(self.from.bytes(), self.limits).map_err(client)? else {
                // Pings that have come in between go on now: the client may be waiting for their pongs.
                within(&deadline, self.to.flush()).await?;
                if !deadline.run(self.from.fill()).await.map_err(client)?.map_err(client)? {
                    return Err(client(FrameError::Truncated));
                }
                self.socket.silence.broken();
                continue;
            };
            match event {
                Event::Text(piece) => assembly.push(&piece, self.limits).map_err(client)?,
                Event::TextEnds => return assembly.finish(self.limits).map(Some).map_err(client),
                Event::Control(frame) | Event::Close(frame) => within(&deadline, self.to.write(frame, &[])).await?,
                Event::TextBegins(_) | Event::BinaryBegins(_) | Event::Binary(_) => {
                    return Err(client(FrameError::Sequence));
                }
            }
            self.from.consume(used);
            if self.decoder.is_closed() {
                return Ok(None);
            }
        }
    }

    /// Gives the text that middleware leaves, which has been judged again after each change.
    async fn through_stages(&mut self, mut text: Text) -> Result<Text, Refusal> {
        let (socket, mut notes) = (self.socket, Vec::new());
        let Some(stages) = &mut self.stages else { return Ok(text) };
        let mut message = stages.message(&socket.session.shared.middleware);
        loop {
            let changed = message.next_change(text.as_str(), &mut notes).await;
            socket.session.shared.noted(&socket.message(), &mut notes);
            let Some(replacement) = changed? else { return Ok(text) };
            text = text.replaced(replacement, self.limits).map_err(client)?;
            socket.judge(&text).await?;
        }
    }

    async fn flush(&mut self) -> Result<(), Cause> {
        match self.unflushed.take() {
            Some((_permit, deadline)) => within(&deadline, self.to.flush()).await,
            None => self.to.flush().await.map_err(origin),
        }
    }
}

impl Socket<'_> {
    async fn judge(&self, text: &Text) -> Result<(), Refusal> {
        let (rules, limits) = (lock(&self.upgrade.rules).clone(), &self.session.shared.limits);
        let Some(rules) = rules else { return Ok(()) };
        let _parser = self.scratch(rules.scratch(text, limits)).await?;
        self.obey(rules.text(text, limits))
    }

    /// The upgrade has a record, so a message that is plainly allowed gets none.
    fn obey(&self, (verdict, source): (Verdict, Source)) -> Result<(), Refusal> {
        match verdict {
            Verdict::Allow => {}
            Verdict::Audit(reason) => self.session.shared.allowed(&self.message(), &source, Some(reason)),
            Verdict::Deny(reason) => return Err(Refusal::new(Cause::Policy(reason), Some(source))),
        }
        Ok(())
    }

    async fn scratch(&self, bytes: Option<usize>) -> Result<Option<Permit>, Cause> {
        let Some(bytes) = bytes else { return Ok(None) };
        self.session.shared.pools.scratch(bytes).await.map(Some).map_err(Cause::Overloaded)
    }
}

/// A write that is given up is the origin's failure, which keeps a close frame from following half of it.
async fn within(deadline: &Deadline<'_>, write: impl Future<Output = Result<(), WireError>>) -> Result<(), Cause> {
    deadline.run(write).await.map_err(origin)?.map_err(origin)
}

fn client(error: impl Into<Broken>) -> Cause {
    Cause::Client(error.into())
}

fn origin(error: impl Into<Broken>) -> Cause {
    Cause::Upstream(error.into())
}
