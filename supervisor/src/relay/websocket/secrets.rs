//! This module injects secrets into a WebSocket client's text messages, and redacts them from the
//! server's frames.
//!
//! The sandbox has only a placeholder for each secret. Injecting replaces the placeholder with the
//! secret, and redacting does the reverse.

use std::sync::Arc;

use weir_credentials::{CredentialError, CredentialScope, FrameRedactor, contains_placeholder};
use weir_l7::http::Fields;
use weir_l7::websocket::TextMessage;
use weir_limits::credentials::GROWTH_BYTES;
use weir_limits::{BufferPool, Permit};
use weir_net::{BufferedWriter, TransportError};

use crate::error::ErrorKind;
use crate::resources::Resources;
use crate::response::redact::RedactionBuffer;
use crate::routing::session::ClientSession;

/// Describes how one WebSocket session uses secrets.
pub(crate) struct MessageSecrets {
    /// The secrets that the upgrade request was allowed to use.
    pub(crate) scope: Arc<CredentialScope>,
    /// Whether placeholders in text messages are replaced with their secrets.
    pub(crate) injects: bool,
    /// Whether binary messages are rejected, because they cannot be inspected.
    pub(crate) rejects_binary: bool,
}

impl MessageSecrets {
    /// Returns the text to send upstream, and the reservation for the bytes that secrets have added
    /// to it.
    pub(super) async fn inject(
        &self,
        text: TextMessage,
        session: &ClientSession,
    ) -> Result<(TextMessage, Option<Permit>), ErrorKind> {
        if !(self.injects && contains_placeholder(text.as_str().as_bytes())) {
            return Ok((text, None));
        }
        let Resources { limits, pools, .. } = session.resources();
        let length = text.as_str().len();
        let mut scratch = pools
            .scratch(length + limits.size(GROWTH_BYTES))
            .await
            .map_err(ErrorKind::Overloaded)?;

        // A session outlives reloads, and must not keep sending a secret that a reload has replaced
        // or withdrawn.
        let scope = self
            .scope
            .with_credentials(&session.router().generations.current().credentials);
        let Some(injected) = scope.inject_message(text.as_str()).await? else {
            return Ok((text, None));
        };
        scratch.shrink_to(injected.len().saturating_sub(length));
        let text = text
            .with_text(injected, limits)
            .map_err(ErrorKind::client)?;
        Ok((text, Some(scratch)))
    }

    /// Returns an error if the client may not send binary messages.
    pub(super) fn check_binary(&self) -> Result<(), ErrorKind> {
        if self.rejects_binary {
            Err(CredentialError::BinaryMessage.into())
        } else {
            Ok(())
        }
    }

    /// Returns a redacted copy of the header `fields` of the server's response to the upgrade, or
    /// `None` if there is no secret that they could contain.
    pub(super) fn redact_fields(&self, fields: &Fields) -> Option<Fields> {
        // Only an object store, such as S3, needs redaction that keeps lengths, and none speaks
        // WebSocket.
        let is_object_store = false;
        let redactor = self.scope.redactor(is_object_store)?;
        Some(redactor.redact_fields(fields))
    }

    /// Returns whether the server's frames have to be redacted.
    pub(super) fn needs_redaction(&self) -> bool {
        self.scope.destination_has_secrets()
    }

    /// Writes some of the server's `frames` to the client, with secrets redacted.
    pub(super) async fn write_redacted(
        &self,
        redactor: &mut FrameRedactor,
        frames: &[u8],
        client: &mut BufferedWriter,
        buffers: &BufferPool,
    ) -> Result<(), TransportError> {
        let buffer = RedactionBuffer::reserve(buffers);
        for chunk in frames.chunks(buffer.max_input_bytes) {
            let mut redacted = Vec::new();
            self.scope.redact_frames(redactor, chunk, &mut redacted);
            client.write(&redacted, &[]).await?;
        }
        Ok(())
    }
}
