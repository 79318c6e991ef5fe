//! This module relays the client's frames to the server in an inspected WebSocket session.
//!
//! A text message is admitted, assembled, evaluated and then forwarded. Binary and control frames
//! are streamed.

use std::sync::atomic::Ordering::Relaxed;

use weir_l7::websocket::{
    ClientDecoder, ClientEvent, FrameError, OutgoingPayload, TextAssembler, TextPlan,
};
use weir_limits::bodies::WEBSOCKET_TEXT;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::websocket::{ASSEMBLY_IDLE, ASSEMBLY_TOTAL, FORWARD};
use weir_limits::{Deadline, Limits, Permit, Reservation, lock};
use weir_middleware::MiddlewareSession;
use weir_net::{BufferedReader, BufferedWriter, TransportError};
use weir_policy::MessageRules;

use super::context::RelayContext;
use super::text::{BufferedText, PartialText, on_worker};
use crate::body::{Pacer, TURN_BYTES};
use crate::error::{ErrorKind, ProxyError};

/// For pacing, handling a frame counts as copying this many bytes.
const FRAME_COST_BYTES: usize = 256;
/// For pacing, setting up a decompressor counts as copying this many bytes.
const INFLATER_COST_BYTES: usize = 8 * 1024;

/// The client-to-server direction of one session.
pub(super) struct ClientToServer<'a> {
    context: &'a RelayContext<'a>,
    limits: &'a Limits,
    client: &'a mut BufferedReader,
    server: &'a mut BufferedWriter,
    decoder: &'a mut ClientDecoder,
    stages: Option<&'a mut MiddlewareSession>,
    unflushed: Option<UnflushedText<'a>>,
    pacer: Pacer,
}

/// The permit and the deadline that cover text which has been written and not yet flushed.
struct UnflushedText<'a> {
    assembly_permit: Permit,
    deadline: Deadline<'a>,
}

impl<'a> ClientToServer<'a> {
    pub(super) fn new(
        context: &'a RelayContext<'a>,
        client: &'a mut BufferedReader,
        server: &'a mut BufferedWriter,
        decoder: &'a mut ClientDecoder,
        stages: Option<&'a mut MiddlewareSession>,
    ) -> Self {
        let limits = context.session.limits();
        Self {
            context,
            limits,
            client,
            server,
            decoder,
            stages,
            unflushed: None,
            pacer: Pacer::default(),
        }
    }

    /// Relays until the client closes its side. However this ends, every permit is released.
    pub(super) async fn run(mut self) -> Result<(), ProxyError> {
        loop {
            // The server would ignore anything that follows a close frame, so it is discarded
            // unparsed.
            if self.decoder.is_closed() {
                self.client.consume(self.client.bytes().len());
            }
            let decoded = self
                .decoder
                .decode(self.client.bytes(), self.limits)
                .map_err(ErrorKind::client)?;
            let Some((event, consumed)) = decoded else {
                if self.flush_and_fill().await? {
                    continue;
                }
                return Ok(self.server.shutdown().await.map_err(ErrorKind::upstream)?);
            };

            match event {
                ClientEvent::TextStart(plan) => {
                    self.client.consume(consumed);
                    self.relay_text_message(plan).await?;
                    self.pacer.spend(FRAME_COST_BYTES).await;
                    continue;
                }
                ClientEvent::BinaryStart(_) => self.check_binary_message()?,
                ClientEvent::Binary(_) | ClientEvent::Control(_) | ClientEvent::Close(_) => {}
                ClientEvent::Text(_) | ClientEvent::TextEnd => {
                    return Err(ErrorKind::client(FrameError::Sequence).into());
                }
            }

            if self.unflushed.is_some() {
                self.flush().await?;
            }
            self.server
                .write(&self.client.bytes()[..consumed], &[])
                .await
                .map_err(ErrorKind::upstream)?;
            self.client.consume(consumed);
            self.pacer.spend(FRAME_COST_BYTES + consumed).await;
        }
    }

    /// Flushes, and then reads more from the client. Returns false if the client has closed at a
    /// frame boundary.
    async fn flush_and_fill(&mut self) -> Result<bool, ErrorKind> {
        self.flush().await?;
        let at_frame_boundary = self.decoder.is_between_frames();
        let has_more = self
            .context
            .fill(self.client, at_frame_boundary)
            .await
            .map_err(ErrorKind::Client)?;
        if !has_more && !at_frame_boundary {
            return Err(ErrorKind::client(FrameError::Truncated));
        }
        Ok(has_more)
    }

    /// Checks that a binary message may be sent, and records that middleware does not see it.
    fn check_binary_message(&mut self) -> Result<(), ProxyError> {
        let RelayContext {
            session,
            route,
            inspection,
            ..
        } = self.context;
        let decision = lock(&inspection.rules)
            .as_deref()
            .and_then(MessageRules::evaluate_binary);
        if let Some((verdict, rule)) = decision {
            self.context.apply_verdict(verdict, rule)?;
        }
        if let Some(secrets) = &inspection.secrets {
            secrets.check_binary()?;
        }
        if let Some(stages) = &mut self.stages {
            let context = session.audit_context(Some(&route.authority));
            session
                .reporter()
                .record_findings(&context, &mut stages.skip_binary_message());
        }
        Ok(())
    }

    /// Relays one text message whose first frame header has been read.
    ///
    /// Permits are acquired in the order that [`weir_limits::BodyPools`] prescribes, which prevents
    /// deadlock.
    async fn relay_text_message(&mut self, plan: TextPlan) -> Result<(), ProxyError> {
        let context = self.context;
        let host = &context.route.authority.host;

        // Small messages that arrived in one read share a permit and a deadline, and leave in one
        // write.
        let (assembly_permit, shared_deadline) = if plan.is_complete_in(self.client.bytes())
            && let Some(unflushed) = self.unflushed.take()
        {
            (unflushed.assembly_permit, Some(unflushed.deadline))
        } else {
            self.flush().await?;
            (
                context
                    .assemblies
                    .acquire_for(host, 1)
                    .await
                    .map_err(ErrorKind::Overloaded)?,
                None,
            )
        };
        let mut work_permit = None;
        let mut max_replacement_bytes = 0;
        if let Some(stages) = &self.stages
            && stages.is_active()
        {
            work_permit = Some(context.middleware.admit(host).await?);
            max_replacement_bytes = stages.max_payload_bytes(self.limits);
        }
        let size = plan.max_len().max(max_replacement_bytes);
        let reservation = context
            .session
            .resources()
            .pools
            .body_for(host, WEBSOCKET_TEXT, size)
            .await;
        let reservation = reservation.map_err(ErrorKind::Overloaded)?;

        let Some(mut message) = self.assemble(plan, reservation).await? else {
            return Ok(());
        };
        message.shrink_reservation(max_replacement_bytes);
        message = message.evaluate(context).await?;
        if work_permit.is_some()
            && let Some(stages) = &mut self.stages
        {
            message = Box::pin(message.run_middleware(context, stages)).await?;
            message.shrink_reservation(0);
        }

        let BufferedText {
            text,
            reservation: _reservation,
        } = message;
        let (text, _growth_reservation) = match &context.inspection.secrets {
            Some(secrets) => Box::pin(secrets.inject(text, context.session)).await?,
            None => (text, None),
        };

        let deadline = shared_deadline.unwrap_or_else(|| Deadline::total(self.limits, FORWARD));
        let payload = text.encode_incrementally(self.server.staged());
        self.write_payload(payload, &deadline).await?;
        self.unflushed = Some(UnflushedText {
            assembly_permit,
            deadline,
        });
        // The next message may have to wait for a middleware permit, and must not delay this one.
        if work_permit.is_some() {
            self.flush().await?;
        }
        Ok(())
    }

    /// Reads the rest of a text message. Returns `None` if the client sends a close frame before
    /// the message ends.
    async fn assemble(
        &mut self,
        plan: TextPlan,
        reservation: Reservation,
    ) -> Result<Option<BufferedText>, ErrorKind> {
        let context = self.context;
        let inflater_reservation = self.reserve_inflater(&plan).await?;
        let deadline = Deadline::new(self.limits, ASSEMBLY_IDLE, ASSEMBLY_TOTAL);
        let mut partial = PartialText {
            assembler: TextAssembler::new(plan),
            reservation,
            _inflater_reservation: inflater_reservation,
        };
        loop {
            let decoded = self
                .decoder
                .decode(self.client.bytes(), self.limits)
                .map_err(ErrorKind::client)?;
            let Some((event, consumed)) = decoded else {
                if partial.assembler.has_backlog() {
                    partial = on_worker(context, |limits| partial.inflate_backlog(limits)).await?;
                }
                // Pings that arrived between fragments go out now, because the client may be
                // waiting for their pongs.
                write_within(&deadline, self.server.flush()).await?;
                let filled = deadline
                    .run(self.client.fill())
                    .await
                    .map_err(ErrorKind::client)?;
                if !filled.map_err(ErrorKind::client)? {
                    return Err(ErrorKind::client(FrameError::Truncated));
                }
                context.idle_timer.reset();
                continue;
            };

            match event {
                ClientEvent::Text(chunk) => {
                    partial
                        .assembler
                        .push_deferring(&chunk, self.limits)
                        .map_err(ErrorKind::client)?;
                }
                ClientEvent::TextEnd
                    if partial.assembler.has_backlog()
                        || partial.assembler.length() > TURN_BYTES =>
                {
                    return on_worker(context, |limits| partial.finish(limits))
                        .await
                        .map(Some);
                }
                ClientEvent::TextEnd => {
                    return partial
                        .finish(self.limits)
                        .map(Some)
                        .map_err(ErrorKind::client);
                }
                ClientEvent::Control(frame) | ClientEvent::Close(frame) => {
                    write_within(&deadline, self.server.write(frame, &[])).await?;
                }
                ClientEvent::TextStart(_)
                | ClientEvent::BinaryStart(_)
                | ClientEvent::Binary(_) => {
                    return Err(ErrorKind::client(FrameError::Sequence));
                }
            }
            self.client.consume(consumed);
            if self.decoder.is_closed() {
                return Ok(None);
            }
            self.pacer.spend(FRAME_COST_BYTES + consumed).await;
        }
    }

    /// Reserves memory for decompressing a message, if it is compressed.
    async fn reserve_inflater(&mut self, plan: &TextPlan) -> Result<Option<Permit>, ErrorKind> {
        let Some(state_bytes) = plan.scratch_bytes() else {
            return Ok(None);
        };
        // The backlog of compressed input is at most what one read returns.
        let bytes = state_bytes + self.limits.size(RELAY_BUFFER);
        let pools = &self.context.session.resources().pools;
        let reservation = pools
            .scratch_for(&self.context.route.authority.host, bytes)
            .await;
        let reservation = reservation.map_err(ErrorKind::Overloaded)?;
        self.pacer.spend(INFLATER_COST_BYTES).await;
        Ok(Some(reservation))
    }

    /// Writes the payload of a frame whose header is staged, and lets other tasks run between its
    /// chunks.
    async fn write_payload(
        &mut self,
        mut payload: OutgoingPayload,
        deadline: &Deadline<'_>,
    ) -> Result<(), ErrorKind> {
        self.context.is_mid_message.store(true, Relaxed);
        loop {
            write_within(
                deadline,
                self.server.write(payload.next_chunk(TURN_BYTES), &[]),
            )
            .await?;
            if payload.is_finished() {
                break;
            }
            self.pacer.spend(TURN_BYTES).await;
        }
        self.context.is_mid_message.store(false, Relaxed);
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), ErrorKind> {
        match self.unflushed.take() {
            Some(unflushed) => write_within(&unflushed.deadline, self.server.flush()).await,
            None => self.server.flush().await.map_err(ErrorKind::upstream),
        }
    }
}

/// Runs a write to the server under a deadline.
///
/// A timeout counts as the server's failure, which keeps a close frame from following half of the
/// write.
async fn write_within(
    deadline: &Deadline<'_>,
    write: impl Future<Output = Result<(), TransportError>>,
) -> Result<(), ErrorKind> {
    deadline
        .run(write)
        .await
        .map_err(ErrorKind::upstream)?
        .map_err(ErrorKind::upstream)
}
