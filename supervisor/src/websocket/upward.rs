//! From the client to the origin. Text is admitted, assembled, judged and forwarded; all else streams.

use weir_l7::websocket::{Assembly, Decoder, Event, FrameError, Plan, Text};
use weir_limits::bodies::WEBSOCKET_TEXT;
use weir_limits::websocket::{ASSEMBLY_IDLE, ASSEMBLY_TOTAL, FORWARD};
use weir_limits::{Deadline, Limits, Permit};
use weir_net::{Reader, WireError, Writer};
use weir_policy::{Source, Verdict};

use super::Socket;
use crate::refusal::{Broken, Cause, Refusal};

pub(super) struct Upward<'a> {
    socket: &'a Socket<'a>,
    limits: &'a Limits,
    from: &'a mut Reader,
    to: &'a mut Writer,
    decoder: &'a mut Decoder,
    /// The assembly permit and the deadline of text that has been written and not yet flushed.
    unflushed: Option<(Permit, Deadline<'a>)>,
}

impl<'a> Upward<'a> {
    pub(super) fn new(
        socket: &'a Socket<'a>,
        from: &'a mut Reader,
        to: &'a mut Writer,
        decoder: &'a mut Decoder,
    ) -> Self {
        Self { socket, limits: &socket.session.shared.limits, from, to, decoder, unflushed: None }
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

    fn binary_begins(&self) -> Result<(), Refusal> {
        self.socket.upgrade.rules.binary().map_or(Ok(()), |judged| self.obey(judged))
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
        let mut room = shared.pools.body(WEBSOCKET_TEXT, plan.room()).await.map_err(Cause::Overloaded)?;

        let Some(text) = self.assemble(plan).await? else { return Ok(()) };
        room.shrink_to(text.as_str().len());
        let text = self.inspect(text).await?;

        let deadline = earlier.unwrap_or_else(|| Deadline::total(self.limits, FORWARD));
        let payload = text.encode(self.to.staged());
        within(&deadline, self.to.write(&payload, &[])).await?;
        self.unflushed = Some((permit, deadline));
        Ok(())
    }

    /// `None` if the client closes the session before the message's end.
    async fn assemble(&mut self, plan: Plan) -> Result<Option<Text>, Cause> {
        let _inflater = self.scratch(plan.scratch()).await?;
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

    /// Everything between a whole message and its forwarding. Gives the text that is to go on.
    async fn inspect(&self, text: Text) -> Result<Text, Refusal> {
        self.judge(&text).await?;
        Ok(text)
    }

    async fn judge(&self, text: &Text) -> Result<(), Refusal> {
        let rules = &self.socket.upgrade.rules;
        let _parser = self.scratch(rules.scratch(text, self.limits)).await?;
        self.obey(rules.text(text, self.limits))
    }

    /// The upgrade has a record, so a message that is plainly allowed gets none.
    fn obey(&self, (verdict, source): (Verdict, Source)) -> Result<(), Refusal> {
        match verdict {
            Verdict::Allow => {}
            Verdict::Audit(reason) => self.socket.session.shared.allowed(&self.socket.message(), &source, Some(reason)),
            Verdict::Deny(reason) => return Err(Refusal { cause: Cause::Policy(reason), source: Some(source) }),
        }
        Ok(())
    }

    async fn scratch(&self, bytes: Option<usize>) -> Result<Option<Permit>, Cause> {
        let Some(bytes) = bytes else { return Ok(None) };
        self.socket.session.shared.pools.scratch(bytes).await.map(Some).map_err(Cause::Overloaded)
    }

    async fn flush(&mut self) -> Result<(), Cause> {
        match self.unflushed.take() {
            Some((_permit, deadline)) => within(&deadline, self.to.flush()).await,
            None => self.to.flush().await.map_err(origin),
        }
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
