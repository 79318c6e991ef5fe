//! [`SessionStage`]: one stage's state within one WebSocket session. For a service, that is its
//! gRPC stream.
//!
//! A stage is one middleware entry of the policy. The preflight is the first event of a session,
//! which asks the stage about the upgrade.

use std::sync::Arc;

use weir_l7::Host;
use weir_proto::middleware::web_socket_session_event::Event;
use weir_proto::middleware::{
    WebSocketSessionEnd, WebSocketSessionEndReason, WebSocketSessionStart,
};

use crate::error::{ChainErrorKind, PayloadKind, StageError};
use crate::payload::{PayloadOrigin, SharedPayload};
use crate::remote::SessionStream;
use crate::remote::closing::ClosingStreams;
use crate::remote::envelope::{RequestMetadata, encode_event};
use crate::runner::MiddlewareRunner;
use crate::stage::{Stage, StageImplementation};
use crate::verdict::StageResult;

/// A stage that takes part in a WebSocket session.
pub(super) struct SessionStage {
    pub(super) stage: Arc<Stage>,
    /// The stream to the service, once the preflight has opened it. A built-in has none.
    stream: Option<SessionStream>,
    closing_streams: ClosingStreams,
}

impl SessionStage {
    /// Creates the state for a stage whose preflight has not run yet.
    pub(super) fn new(stage: &Arc<Stage>, runner: &MiddlewareRunner) -> Self {
        Self {
            stage: Arc::clone(stage),
            stream: None,
            closing_streams: runner.closing_streams.clone(),
        }
    }

    /// Returns whether a stream to a service has been opened.
    pub(super) fn has_stream(&self) -> bool {
        self.stream.is_some()
    }

    /// Asks the stage about the upgrade. A built-in inspects every session.
    pub(super) async fn preflight(
        &mut self,
        runner: &MiddlewareRunner,
        metadata: &RequestMetadata,
        subprotocols: &[String],
    ) -> Result<StageResult, ChainErrorKind> {
        match &self.stage.implementation {
            StageImplementation::Builtin(_) => Ok(StageResult::default()),
            StageImplementation::Remote(remote) => {
                remote
                    .preflight(runner, metadata, subprotocols, &mut self.stream)
                    .await
            }
        }
    }

    /// Sends `session_start` to the service.
    pub(super) fn start(&mut self, subprotocol: &str) {
        let Some(stream) = &mut self.stream else {
            return;
        };
        let event = Event::SessionStart(WebSocketSessionStart {
            selected_subprotocol: subprotocol.into(),
        });
        // If the stream has failed, the first message will report that.
        let is_last = false;
        stream
            .call
            .send_without_waiting(&encode_event(event), is_last);
    }

    /// Evaluates one text message, and checks the size of its replacement.
    pub(super) async fn evaluate_message(
        &mut self,
        runner: &MiddlewareRunner,
        host: &Host,
        sequence: u64,
        text: &SharedPayload,
    ) -> Result<StageResult, ChainErrorKind> {
        let result = match &self.stage.implementation {
            StageImplementation::Builtin(builtin) => {
                builtin
                    .inspect(runner, host, PayloadOrigin::WebSocketMessage, text)
                    .await?
            }
            StageImplementation::Remote(remote) => {
                let stream = self.stream.as_mut().ok_or(StageError::OutOfSequence)?;
                remote
                    .evaluate_message(runner, stream, sequence, text.bytes())
                    .await?
            }
        };
        let replacement_length = result.replacement.as_ref().map_or(0, Vec::len);
        self.stage
            .check_size(PayloadKind::NewMessage, replacement_length, &runner.limits)?;
        Ok(result)
    }

    /// Sends `session_end` to the service, and closes the stream in the background.
    pub(super) fn end(self, reason: WebSocketSessionEndReason) {
        let Some(SessionStream { mut call, .. }) = self.stream else {
            return;
        };
        let event = Event::SessionEnd(WebSocketSessionEnd {
            reason: reason.into(),
        });
        let is_last = true;
        let was_sent = call.send_without_waiting(&encode_event(event), is_last);
        if was_sent {
            self.closing_streams.close_in_background(call);
        }
    }
}
