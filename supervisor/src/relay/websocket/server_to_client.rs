//! This module streams the server's frames to the client in an inspected WebSocket session.
//!
//! Frames are not buffered or evaluated. Their boundaries are tracked, and any secret that may be
//! sent to this server is redacted from them.

use weir_credentials::FrameRedactor;
use weir_l7::websocket::{FrameError, FrameTracker};
use weir_net::{BufferedReader, BufferedWriter};

use super::context::RelayContext;
use crate::error::ErrorKind;

/// Relays the server's frames until it closes the connection, or until a frame ends after
/// `context.closing` is set.
pub(super) async fn relay_server_frames(
    context: &RelayContext<'_>,
    server: &mut BufferedReader,
    client: &mut BufferedWriter,
    tracker: &mut FrameTracker,
) -> Result<(), ErrorKind> {
    let buffers = &context.session.resources().buffers;
    let secrets = context
        .inspection
        .secrets
        .as_ref()
        .filter(|secrets| secrets.needs_redaction());
    let mut redactor = FrameRedactor::default();
    loop {
        let length = if context.closing.initialized() {
            tracker.finish_frame(server.bytes())
        } else {
            tracker
                .advance(server.bytes())
                .map_err(ErrorKind::upstream)?
        };

        let frames = &server.bytes()[..length];
        let written = match secrets {
            Some(secrets) => {
                secrets
                    .write_redacted(&mut redactor, frames, client, buffers)
                    .await
            }
            None => client.write(frames, &[]).await,
        };
        written.map_err(ErrorKind::client)?;
        server.consume(length);
        client.flush().await.map_err(ErrorKind::client)?;
        if length > 0 && !server.bytes().is_empty() {
            continue;
        }

        let at_frame_boundary = tracker.is_between_frames();
        let has_more = tokio::select! {
            biased;
            _ = context.closing.wait(), if at_frame_boundary => return Ok(()),
            filled = context.fill(server, at_frame_boundary) => filled.map_err(ErrorKind::Upstream)?,
        };
        if !has_more {
            return if at_frame_boundary {
                Ok(())
            } else {
                Err(ErrorKind::upstream(FrameError::Truncated))
            };
        }
    }
}
