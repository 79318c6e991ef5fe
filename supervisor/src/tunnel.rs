//! Bytes relayed untouched, each direction to its own end.

use std::sync::Arc;

use weir_limits::egress::TUNNEL_IDLE;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::{Limits, Silence};
use weir_net::{Reader, Wire, WireError, Writer};
use weir_policy::Transport;

use crate::Session;
use crate::refusal::{Broken, Cause};
use crate::route::Route;

/// Relays to the upstream that was dialled for this connection, or to a new one.
pub(crate) async fn open(session: &Session, client: Wire, route: &Arc<Route>) {
    let upstream = match route.links.take_own() {
        Some(upstream) => Ok(upstream),
        None => Box::pin(session.shared.network.dial(&route.destination)).await,
    };
    match upstream {
        Ok(upstream) => relay(session, client, upstream.wire, route).await,
        Err(error) => {
            session.shared.refused(&session.attempt(Some(&route.to)), &route.refuse(error));
            client.abort();
        }
    }
}

/// A close of one direction is passed on as that. A failure of either resets both.
async fn relay(session: &Session, mut client: Wire, mut upstream: Wire, route: &Arc<Route>) {
    session.shared.tunnelled(&session.attempt(Some(&route.to)), route);
    let unseen =
        |now: &Route| if now.transport == Transport::Inspect { Err(now.refuse(Cause::NotHttp)) } else { Ok(()) };
    let relayed = tokio::select! {
        biased;
        refusal = session.revoked(route, unseen) => Err(refusal.after_reload()),
        relayed = both_ways(&mut client, &mut upstream, &session.shared.limits) => relayed.map_err(|cause| route.refuse(cause)),
    };
    if let Err(refusal) = relayed {
        session.shared.cut(&session.attempt(Some(&route.to)), &refusal);
        client.abort();
        upstream.abort();
    }
}

pub(crate) async fn both_ways(client: &mut Wire, upstream: &mut Wire, limits: &Limits) -> Result<(), Cause> {
    let silence = Silence::new(limits);
    let relayed = tokio::try_join!(
        direction(&mut client.reader, &mut upstream.writer, &silence, [Cause::Client, Cause::Upstream]),
        direction(&mut upstream.reader, &mut client.writer, &silence, [Cause::Upstream, Cause::Client]),
    );
    relayed.map(drop)
}

async fn direction(
    from: &mut Reader,
    to: &mut Writer,
    silence: &Silence<'_>,
    [source, sink]: [fn(Broken) -> Cause; 2],
) -> Result<(), Cause> {
    loop {
        pass_on(from, to, silence).await.map_err(|error| sink(error.into()))?;
        let filled = silence.run(TUNNEL_IDLE, from.fill()).await.map_err(WireError::from).flatten();
        if !filled.map_err(|error| source(error.into()))? {
            return to.shutdown().await.map_err(|error| sink(error.into()));
        }
        silence.broken();
    }
}

/// Sends what has been read and, if that looks like the start of a bulk transfer, the rest of it.
async fn pass_on(from: &mut Reader, to: &mut Writer, silence: &Silence<'_>) -> Result<(), WireError> {
    let length = from.bytes().len();
    to.write(from.bytes(), &[]).await?;
    to.flush().await?;
    from.consume(length);
    if length >= from.limits().size(RELAY_BUFFER) / 2 {
        Box::pin(to.splice(from, || silence.broken())).await?;
    }
    Ok(())
}
