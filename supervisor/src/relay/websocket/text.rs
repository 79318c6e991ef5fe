//! This module takes one buffered WebSocket text message through the policy's rules and through
//! middleware.
//!
//! A message owns its reservations, so that they move with it when a large message is processed on
//! a worker thread.

use std::sync::Arc;

use weir_l7::websocket::{FrameError, TextAssembler, TextMessage};
use weir_limits::{Limits, Permit, Reservation, lock};
use weir_middleware::{BufferedPayload, MiddlewareSession, SharedPayload};

use super::context::RelayContext;
use crate::body::TURN_BYTES;
use crate::error::{ErrorKind, ProxyError};
use crate::resources::Resources;

/// A text message that is still being read.
pub(super) struct PartialText {
    pub(super) assembler: TextAssembler,
    pub(super) reservation: Reservation,
    pub(super) _inflater_reservation: Option<Permit>,
}

/// A complete text message, together with the reservation that accounts for it.
pub(super) struct BufferedText {
    pub(super) text: TextMessage,
    pub(super) reservation: Reservation,
}

impl PartialText {
    /// Decompresses the input that was too much to decompress on the reactor.
    pub(super) fn inflate_backlog(mut self, limits: &Limits) -> Result<Self, FrameError> {
        self.assembler.inflate_backlog(limits)?;
        Ok(self)
    }

    /// Finishes decompressing the message, and validates its UTF-8.
    pub(super) fn finish(self, limits: &Limits) -> Result<BufferedText, FrameError> {
        Ok(BufferedText {
            text: self.assembler.finish(limits)?,
            reservation: self.reservation,
        })
    }
}

impl BufferedPayload for BufferedText {
    fn bytes(&self) -> &[u8] {
        self.text.as_str().as_bytes()
    }
}

impl BufferedText {
    /// Shrinks the reservation to the message's length, but not below `min_bytes`.
    pub(super) fn shrink_reservation(&mut self, min_bytes: usize) {
        self.reservation
            .shrink_to(self.bytes().len().max(min_bytes));
    }

    /// Evaluates the message under the session's current rules, and returns it if it may be
    /// forwarded.
    pub(super) async fn evaluate(self, context: &RelayContext<'_>) -> Result<Self, ProxyError> {
        let Resources { limits, pools, .. } = context.session.resources();
        let Some(rules) = lock(&context.inspection.rules).clone() else {
            return Ok(self);
        };
        let Some(scratch_bytes) = rules.scratch_bytes(&self.text, limits) else {
            // These rules do not parse the message.
            let (verdict, rule) = rules.evaluate_text(&self.text, limits);
            context.apply_verdict(verdict, rule)?;
            return Ok(self);
        };

        let length = self.bytes().len();
        let limits = limits.clone();
        let job = move || (rules.evaluate_text(&self.text, &limits), self);
        let output =
            Box::pin(pools.compute(&context.route.authority.host, length, scratch_bytes, job))
                .await;
        let ((verdict, rule), message) = output.map_err(ErrorKind::Overloaded)?;
        context.apply_verdict(verdict, rule)?;
        Ok(message)
    }

    /// Runs each middleware stage on the message, and evaluates the message again after each
    /// change.
    pub(super) async fn run_middleware(
        self,
        context: &RelayContext<'_>,
        stages: &mut MiddlewareSession,
    ) -> Result<Self, ProxyError> {
        let mut evaluation = stages.evaluate_message(context.middleware);
        let mut findings = Vec::new();
        let mut message = self;
        loop {
            let shared = Arc::new(message);
            let payload = Arc::clone(&shared) as SharedPayload;
            let change = evaluation.next_change(&payload, &mut findings).await;
            drop(payload);
            context
                .session
                .reporter()
                .record_findings(&context.message_audit_context(), &mut findings);
            let change = change?;

            // A worker still has a reference only after a timeout, and that has ended the session
            // above.
            message = Arc::into_inner(shared).ok_or(ErrorKind::Cancelled)?;
            let Some(replacement) = change else {
                return Ok(message);
            };
            message = if replacement.len() > TURN_BYTES {
                on_worker(context, |limits| message.with_text(replacement, limits)).await?
            } else {
                message
                    .with_text(replacement, context.session.limits())
                    .map_err(ErrorKind::client)?
            };
            message = message.evaluate(context).await?;
        }
    }

    fn with_text(self, bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        Ok(Self {
            text: self.text.with_text(bytes, limits)?,
            reservation: self.reservation,
        })
    }
}

/// Runs `job`, which decompresses or validates a large message, on a worker thread.
pub(super) async fn on_worker<T: Send + 'static>(
    context: &RelayContext<'_>,
    job: impl FnOnce(&Limits) -> Result<T, FrameError> + Send + 'static,
) -> Result<T, ErrorKind> {
    let limits = context.session.limits();
    let job_limits = limits.clone();
    let output = Box::pin(
        limits
            .workers()
            .run(&context.route.authority.host, move || job(&job_limits)),
    )
    .await;
    output
        .map_err(ErrorKind::Overloaded)?
        .map_err(ErrorKind::client)
}
