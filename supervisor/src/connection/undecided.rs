//! Connections that weir serves before it has a route: those to policy.local, and under `--learn` or `--ask` those
//! that no rule allows. Nothing is resolved or dialled until it is known what the client wants.

use std::sync::Arc;

use weir_advisor::{Answer, LOCAL_HOST, Mode, Need};
use weir_l7::Authority;
use weir_l7::http::Opening;
use weir_limits::advisor::FIRST_BYTES;
use weir_limits::egress::TUNNEL_IDLE;
use weir_net::{Reader, Wire};

use super::{open_as, opening_within, play_server, sniff};
use crate::Session;
use crate::entrance::Entrance;
use crate::refusal::{Broken, Cause, Refusal};
use crate::route::Latest;

/// Ports on which the client speaks first, however long it takes to.
const WEB_PORTS: [u16; 2] = [80, 443];

pub(super) async fn applies(session: &Session, to: &Authority) -> bool {
    let Some(mode) = session.shared.mode_for(to) else { return to.host.as_str() == LOCAL_HOST };
    match session.grant(to, None).await {
        Ok(grant) => mode == Mode::Learn && !grant.from_file() && grant.source().is_allow_flag(),
        Err(refusal) => matches!(refusal.cause, Cause::Policy(reason) if reason.lacks_a_rule()),
    }
}

pub(super) async fn carry(session: &Arc<Session>, mut wire: Wire, to: Authority) {
    let patience = if WEB_PORTS.contains(&to.port) { TUNNEL_IDLE } else { FIRST_BYTES };
    match (opening_within(&mut wire.reader, patience).await, session.shared.mode_for(&to)) {
        (Ok(None), _) => {}
        (Ok(Some(opening)), _) if opening != Opening::Other => requests(session, wire, to, opening).await,
        (Err(broken), _) if broken.exceeded().is_none_or(|late| late.limit() != FIRST_BYTES) => wire.abort(),
        (_, Some(mode)) => whole(session, wire, to, mode).await,
        (_, None) => wire.abort(),
    }
}

/// Plays the server. Each request is then decided by itself.
async fn requests(session: &Arc<Session>, wire: Wire, to: Authority, opening: Opening) {
    let tls = opening == Opening::Tls;
    play_server(session, wire, Entrance::Undecided { to, tls, latest: Latest::default() }, tls).await;
}

/// Decides on a connection that is not HTTP, or whose client waits for the server to speak.
async fn whole(session: &Arc<Session>, mut wire: Wire, to: Authority, mode: Mode) {
    let (advisor, need) = (&session.shared.advisor, Need::new(session.program(), &to, None));
    let mut opened_by = Some(mode);
    if let (Mode::Ask, Err(Refusal { cause, .. })) = (mode, session.grant(&to, None).await) {
        let why = cause.to_string();
        let answer = tokio::select! {
            answer = advisor.ask(&need, &why) => answer,
            _ = departure(&mut wire.reader) => return drop(session.refuse(Some(&to), cause)),
        };
        match answer {
            Ok(Answer::Once) => {}
            Ok(Answer::Always) => opened_by = None,
            refused => {
                session.refuse(Some(&to), refused.map_or_else(Cause::Unanswered, |_| Cause::Declined));
                return wire.abort();
            }
        }
    }
    let Ok(route) = open_as(session, &to, opened_by).await else { return wire.abort() };
    if mode == Mode::Learn {
        // A client that was only slow must not be learnt as one that may send anything.
        match sniff(&mut wire, &route).await {
            Ok(Some(Opening::Other)) => advisor.learn(&need),
            Ok(Some(opening)) => {
                drop(route);
                return requests(session, wire, to, opening).await;
            }
            Ok(None) | Err(_) => return,
        }
    }
    super::carry(session, wire, route).await;
}

/// Ends if a client that has sent nothing leaves.
async fn departure(reader: &mut Reader) -> Result<(), Broken> {
    if reader.bytes().is_empty() && !reader.fill().await? { Ok(()) } else { std::future::pending().await }
}
