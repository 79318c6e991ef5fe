//! A session whose messages nothing needs to see. Only the ends of its frames are followed, so that it can be closed
//! between two.

use std::sync::Arc;

use tokio::sync::SetOnce;
use weir_l7::websocket::{Boundaries, CloseCode};
use weir_limits::egress::{CLOSE, TUNNEL_IDLE};
use weir_limits::{Deadline, Silence};
use weir_net::{Reader, Wire, WireError, Writer};

use super::{Terms, close};
use crate::Session;
use crate::refusal::{Broken, Cause};
use crate::route::Route;

struct Relay<'a> {
    silence: Silence<'a>,
    /// Set when each direction is to stop at the next boundary.
    closing: SetOnce<()>,
}

pub(super) async fn relay(session: &Session, mut client: Wire, mut upstream: Wire, route: &Arc<Route>, terms: &Terms) {
    let shared = &*session.shared;
    let relay = Relay { silence: Silence::new(&shared.limits), closing: SetOnce::new() };
    let still = |route: &Route| match terms.renew(shared, route)? {
        Some(_) => Err(route.refuse(Cause::Revoked(None))),
        None => Ok(()),
    };
    let (refusal, owed) = {
        let mut both = std::pin::pin!(async {
            tokio::try_join!(
                relay.direction(&mut upstream.reader, &mut client.writer, [Cause::Upstream, Cause::Client]),
                relay.direction(&mut client.reader, &mut upstream.writer, [Cause::Client, Cause::Upstream]),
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
    let code = Some(CloseCode::Restart);
    tokio::join!(Box::pin(close(client, to_client, code, false)), Box::pin(close(upstream, to_upstream, code, true)));
}

impl Relay<'_> {
    /// Relays until `from` ends, which is passed on, or until `closing`. Gives whether a close frame can follow.
    async fn direction(
        &self,
        from: &mut Reader,
        to: &mut Writer,
        [source, sink]: [fn(Broken) -> Cause; 2],
    ) -> Result<bool, Cause> {
        let unwritten = |error: WireError| sink(error.into());
        // What does not parse as frames goes on all the same.
        let mut frames = Some(Boundaries::default());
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
                _ = self.closing.wait(), if frames.as_ref().is_none_or(Boundaries::is_between_frames) => {
                    return Ok(frames.is_some_and(|frames| !frames.is_closed()));
                }
                more = self.silence.run(TUNNEL_IDLE, from.fill()) => more,
            };
            if !more.map_err(|late| source(late.into()))?.map_err(|error| source(error.into()))? {
                to.write(from.bytes(), &[]).await.map_err(unwritten)?;
                to.flush().await.map_err(unwritten)?;
                return to.shutdown().await.map(|()| false).map_err(unwritten);
            }
            self.silence.broken();
        }
    }
}
