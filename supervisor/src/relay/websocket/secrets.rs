//! Secrets in a WebSocket session: swapped into the client's text, and scrubbed from the server's.

use std::sync::Arc;

use weir_credentials::{CredentialError, CredentialScope, FrameRedactor, holds_placeholder};
use weir_l7::http::Fields;
use weir_l7::websocket::TextMessage;
use weir_limits::credentials::GROWTH_BYTES;
use weir_limits::{BufferPool, Permit};
use weir_net::{BufferedWriter, TransportError};

use super::Lending;
use super::reply::step;
use crate::Shared;
use crate::refusal::ErrorKind;

/// The loan of an upgrade, which its session keeps.
pub(crate) struct Messages {
    loan: Arc<CredentialScope>,
    swaps: bool,
    refuses_binary: bool,
}

impl Lending<'_> {
    /// `None` if the messages after an upgrade can go unseen.
    pub(crate) fn messages(&self) -> Option<Messages> {
        let (bound, swaps) = (self.loan.is_bound(), self.rules.rewrite_messages);
        // `--allow` has no place for the setting, and means that everything may pass.
        let refuses_binary = bound && !self.rules.allow_uninspected && self.route.grant.matches_policy_file();
        (bound || swaps).then(|| Messages { loan: Arc::clone(&self.loan), swaps, refuses_binary })
    }
}

impl Messages {
    /// The text that goes upstream, and the room for what secrets have added to it.
    pub(crate) async fn text(
        &self,
        text: TextMessage,
        shared: &Shared,
    ) -> Result<(TextMessage, Option<Permit>), ErrorKind> {
        let length = text.as_str().len();
        if !(self.swaps && holds_placeholder(text.as_str().as_bytes())) {
            return Ok((text, None));
        }
        let scratch = shared.pools.scratch(length + shared.limits.size(GROWTH_BYTES)).await;
        let mut scratch = scratch.map_err(ErrorKind::Overloaded)?;
        // A session outlives reloads, and must not go on sending a secret that one has replaced or withdrawn.
        let loan = self.loan.with_credentials(&shared.generation().credentials);
        let Some(swapped) = loan.inject_message(text.as_str()).await? else { return Ok((text, None)) };
        scratch.shrink_to(swapped.len().saturating_sub(length));
        let text = text.with_text(swapped, &shared.limits).map_err(|error| ErrorKind::Client(error.into()))?;
        Ok((text, Some(scratch)))
    }

    pub(crate) fn binary(&self) -> Result<(), ErrorKind> {
        if self.refuses_binary { Err(CredentialError::BinaryMessage.into()) } else { Ok(()) }
    }

    /// The fields of the 101 as middleware may know them, if they could hold a secret.
    pub(crate) fn scrubbed(&self, fields: &Fields) -> Option<Fields> {
        self.loan.redactor(false).map(|scrub| scrub.redact_fields(fields))
    }

    pub(crate) fn scrubs(&self) -> bool {
        self.loan.is_bound()
    }

    /// Writes some of the server's `frames` without the secrets in them.
    pub(crate) async fn relay(
        &self,
        (scrub, frames): (&mut FrameRedactor, &[u8]),
        to: &mut BufferedWriter,
        buffers: &BufferPool,
    ) -> Result<(), TransportError> {
        let (most, _room) = step(buffers);
        for piece in frames.chunks(most) {
            let mut clean = Vec::new();
            self.loan.redact_frames(scrub, piece, &mut clean);
            to.write(&clean, &[]).await?;
        }
        Ok(())
    }
}
