//! A session whose messages nothing needs to see. Only the ends of its frames are followed, so that it can be closed
//! between two.

use std::sync::Arc;

use tokio::sync::SetOnce;
use weir_l7::websocket::{CloseCode, FrameTracker};
use weir_limits::egress::{CLOSE, TUNNEL_IDLE};
use weir_limits::{Deadline, IdleTimer};
use weir_net::{BufferedReader, BufferedStream, BufferedWriter, TransportError};

use super::{Terms, close};
use crate::ClientSession;
use crate::refusal::{ErrorKind, StreamError};
use crate::route::Route;

struct Relay<'a> {
    silence: IdleTimer<'a>,
    /// Set when each direction is to stop at the next boundary.
    closing: SetOnce<()>,
}

pub(super) async fn relay(
    session: &ClientSession,
    mut client: BufferedStream,
    mut upstream: BufferedStream,
    route: &Arc<Route>,
    terms: &Terms,
) {
    let shared = &*session.shared;
    let relay = Relay { silence: IdleTimer::new(&shared.limits), closing: SetOnce::new() };
    let still = |route: &Route| match terms.renew(shared, route)? {
        Some(_) => Err(route.refuse(ErrorKind::Revoked(None))),
        None => Ok(()),
    };
    let (refusal, owed) = {
        let mut both = std::pin::pin!(async {
            tokio::try_join!(
                relay.direction(&mut upstream.reader, &mut client.writer, [ErrorKind::Upstream, ErrorKind::Client]),
                relay.direction(&mut client.reader, &mut upstream.writer, [ErrorKind::Client, ErrorKind::Upstream]),
            )
        });
        tokio::select! {
            biased;
            refusal = session.revoked(route, still) => {
                let _ = relay.closing.set(());
                (refusal.after_reload(), Deadline::total(&shared.limits, CLOSE).run(both).await.ok().and_then(Result::ok))
            }
            relayed = &mut both => match relayed {
                Ok(_) => return,
                Err(cause) => (route.refuse(cause), None),
            },
        }
    };
    shared.cut(&session.attempt(Some(&route.to)), &refusal);
    let (to_client, to_upstream) = owed.unwrap_or_default();
    let code = Some(CloseCode::ServiceRestart);
    tokio::join!(Box::pin(close(client, to_client, code, false)), Box::pin(close(upstream, to_upstream, code, true)));
}

impl Relay<'_> {
    /// Relays until `from` ends, which is passed on, or until `closing`. Gives whether a close frame can follow.
    async fn direction(
        &self,
        from: &mut BufferedReader,
        to: &mut BufferedWriter,
        [source, sink]: [fn(StreamError) -> ErrorKind; 2],
    ) -> Result<bool, ErrorKind> {
        let unwritten = |error: TransportError| sink(error.into());
        // What does not parse as frames goes on all the same.
        let mut frames = Some(FrameTracker::default());
        loop {
            let followed = frames.as_mut().map(|frames| match self.closing.initialized() {
                true => Ok(frames.finish_frame(from.bytes())),
                false => frames.advance(from.bytes()),
            });
            let length = followed.and_then(Result::ok).unwrap_or_else(|| {
                frames = None;
                from.bytes().len()
            });
            to.write(&from.bytes()[..length], &[]).await.map_err(unwritten)?;
            from.consume(length);
            to.flush().await.map_err(unwritten)?;
            if length > 0 && !from.bytes().is_empty() {
                continue;
            }
            let more = tokio::select! {
                biased;
                _ = self.closing.wait(), if frames.as_ref().is_none_or(FrameTracker::is_between_frames) => {
                    return Ok(frames.is_some_and(|frames| !frames.is_closed()));
                }
                more = self.silence.run(TUNNEL_IDLE, from.fill()) => more,
            };
            if !more.map_err(|late| source(late.into()))?.map_err(|error| source(error.into()))? {
                to.write(from.bytes(), &[]).await.map_err(unwritten)?;
                to.flush().await.map_err(unwritten)?;
                return to.shutdown().await.map(|()| false).map_err(unwritten);
            }
            self.silence.reset();
        }
    }
}
