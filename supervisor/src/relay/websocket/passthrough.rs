//! This module relays a WebSocket session whose messages nothing needs to see.
//!
//! Bytes pass unchanged. Only frame boundaries are tracked, so that a reload can end the session
//! with a close frame.

use std::pin::pin;
use std::sync::Arc;

use tokio::sync::SetOnce;
use weir_l7::websocket::{CloseCode, FrameTracker};
use weir_limits::egress::{CLOSE, TUNNEL_IDLE};
use weir_limits::{Deadline, IdleTimer};
use weir_net::{BufferedReader, BufferedStream, BufferedWriter, TransportError};

use super::close::{Shutdown, shut_down};
use super::session_policy::SessionPolicy;
use crate::error::ErrorKind;
use crate::relay::direction::Direction;
use crate::routing::route::{Route, RouteSnapshot};
use crate::routing::session::ClientSession;

/// The state that both directions share.
struct Passthrough<'a> {
    idle_timer: IdleTimer<'a>,
    /// Once this is set, each direction stops at its next frame boundary.
    closing: SetOnce<()>,
}

/// Relays a session until the peers end it, one of them fails, or a reload revokes it.
pub(super) async fn relay(
    session: &ClientSession,
    mut client: BufferedStream,
    mut server: BufferedStream,
    route: &Arc<Route>,
    policy: &SessionPolicy,
) {
    let passthrough = Passthrough {
        idle_timer: IdleTimer::new(session.limits()),
        closing: SetOnce::new(),
    };
    // Rules cannot be applied to a session that is not being parsed, so it ends if a reload gives
    // it any.
    let recheck = |reloaded: &RouteSnapshot| match policy.recheck(reloaded)? {
        Some(_) => Err(reloaded.route.error(ErrorKind::Revoked(None))),
        None => Ok(()),
    };

    let mut for_client = Shutdown::Reset;
    let mut for_server = Shutdown::Reset;
    let error = {
        let mut both_directions = pin!(async {
            tokio::try_join!(
                passthrough.copy(
                    Direction::UpstreamToClient,
                    &mut server.reader,
                    &mut client.writer
                ),
                passthrough.copy(
                    Direction::ClientToUpstream,
                    &mut client.reader,
                    &mut server.writer
                ),
            )
        });
        tokio::select! {
            biased;
            error = session.revoked(route, recheck) => {
                let _ = passthrough.closing.set(());
                if let Ok(Ok(shutdowns)) = Deadline::total(session.limits(), CLOSE).run(both_directions).await {
                    (for_client, for_server) = shutdowns;
                }
                error.into_revoked()
            }
            result = &mut both_directions => match result {
                Ok(_) => return,
                Err(kind) => route.error(kind),
            },
        }
    };
    session.record_reset(route, &error);
    shut_down(client, for_client, server, for_server).await;
}

impl Passthrough<'_> {
    /// Copies until `reader` ends, which is passed on as a half-close, or until `closing` is set.
    ///
    /// Returns how `writer`'s connection is to be ended if the session has been revoked.
    async fn copy(
        &self,
        direction: Direction,
        reader: &mut BufferedReader,
        writer: &mut BufferedWriter,
    ) -> Result<Shutdown, ErrorKind> {
        let write_error = |error: TransportError| direction.write_error(error);
        let mut tracker = Some(FrameTracker::default());
        loop {
            let length = self.advance(&mut tracker, reader.bytes());
            writer
                .write(&reader.bytes()[..length], &[])
                .await
                .map_err(write_error)?;
            reader.consume(length);
            writer.flush().await.map_err(write_error)?;
            if length > 0 && !reader.bytes().is_empty() {
                continue;
            }

            let may_stop = tracker.as_ref().is_none_or(FrameTracker::is_between_frames);
            let filled = tokio::select! {
                biased;
                _ = self.closing.wait(), if may_stop => {
                    // No close frame can follow bytes that are not frames, or the peer's own close
                    // frame.
                    if tracker.is_none_or(|tracker| tracker.is_closed()) {
                        return Ok(Shutdown::Reset);
                    }
                    return Ok(Shutdown::SendCloseFrame(CloseCode::ServiceRestart));
                }
                filled = self.idle_timer.run(TUNNEL_IDLE, reader.fill()) => filled,
            };
            let filled = filled.map_err(TransportError::from).flatten();
            if !filled.map_err(|error| direction.read_error(error))? {
                // A partial frame header may be left over, and it is passed on too.
                writer
                    .write(reader.bytes(), &[])
                    .await
                    .map_err(write_error)?;
                writer.flush().await.map_err(write_error)?;
                writer.shutdown().await.map_err(write_error)?;
                return Ok(Shutdown::Reset);
            }
            self.idle_timer.reset();
        }
    }

    /// Returns how many of `bytes` can be written now.
    ///
    /// If they do not parse as frames, `tracker` is cleared, and from then on everything is passed
    /// on as it arrives.
    fn advance(&self, tracker: &mut Option<FrameTracker>, bytes: &[u8]) -> usize {
        let Some(frames) = tracker else {
            return bytes.len();
        };
        if self.closing.initialized() {
            return frames.finish_frame(bytes);
        }
        frames.advance(bytes).unwrap_or_else(|_| {
            *tracker = None;
            bytes.len()
        })
    }
}
