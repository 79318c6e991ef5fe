//! Connections that weir serves before it has a route: those to policy.local, and under `--learn` or `--ask` those
//! that no rule allows. Nothing is resolved or dialled until it is known what the client wants.

use std::sync::Arc;

use weir_advisor::{Answer, LOCAL_HOST, Mode, Need};
use weir_l7::Authority;
use weir_l7::http::Opening;
use weir_limits::advisor::FIRST_BYTES;
use weir_limits::egress::TUNNEL_IDLE;
use weir_net::{Reader, Wire};

use super::sniff::{Unknown, is_web_port, opening_within};
use super::{open_as, play_server};
use crate::Session;
use crate::entrance::Entrance;
use crate::refusal::{Broken, Cause, Refusal};
use crate::route::Latest;

pub(super) async fn applies(session: &Session, to: &Authority) -> bool {
    let Some(mode) = session.shared.mode_for(to) else { return to.host.as_str() == LOCAL_HOST };
    match session.grant(to, None).await {
        Ok(grant) => mode == Mode::Learn && !grant.from_file() && grant.source().is_allow_flag(),
        Err(refusal) => matches!(refusal.cause, Cause::Policy(reason) if reason.lacks_a_rule()),
    }
}

pub(super) async fn carry(session: &Arc<Session>, wire: Wire, to: Authority) {
    if let Some((wire, entrance)) = sort(session, wire, to, false).await {
        let tls = entrance.is_tls();
        play_server(session, wire, entrance, tls).await;
    }
}

/// Gives the stream back, with the way that its requests find their routes, if it carries HTTP or begins TLS.
/// Anything else is decided as a whole. With `tls`, weir has terminated the client's TLS.
pub(super) async fn sort(session: &Session, mut wire: Wire, to: Authority, tls: bool) -> Option<(Wire, Entrance)> {
    let is_web = is_web_port(to.port);
    let opening = opening_within(&mut wire.reader, if is_web { TUNNEL_IDLE } else { FIRST_BYTES }).await;
    match (opening, session.shared.mode_for(&to)) {
        (Ok(None), _) => {}
        (Ok(Some(opening)), _) if opening != Opening::Other || is_web => {
            return Some((wire, each_request(to, tls || opening == Opening::Tls)));
        }
        (Err(broken), _) if broken.exceeded().is_none_or(|late| late.limit() != FIRST_BYTES) => wire.abort(),
        (_, Some(mode)) => return whole(session, wire, to, tls, mode).await,
        (_, None) => wire.abort(),
    }
    None
}

/// The entrance at which each request is decided by itself.
fn each_request(to: Authority, tls: bool) -> Entrance {
    Entrance::Undecided { to, tls, latest: Latest::default() }
}

/// Decides on a connection that is not HTTP, or whose client waits for the server to speak.
async fn whole(session: &Session, mut wire: Wire, to: Authority, tls: bool, mode: Mode) -> Option<(Wire, Entrance)> {
    let (advisor, need) = (&session.shared.advisor, Need::new(session.program(), &to, None));
    let mut opened_by = Some(mode);
    if let (Mode::Ask, Err(Refusal { cause, .. })) = (mode, session.grant(&to, None).await) {
        let why = cause.to_string();
        let answer = tokio::select! {
            answer = advisor.ask(&need, &why) => answer,
            _ = departure(&mut wire.reader) => {
                session.refuse(Some(&to), cause);
                return None;
            }
        };
        match answer {
            Ok(Answer::Once) => {}
            Ok(Answer::Always) => opened_by = None,
            refused => {
                session.refuse(Some(&to), refused.map_or_else(Cause::Unanswered, |_| Cause::Declined));
                wire.abort();
                return None;
            }
        }
    }
    let Ok(route) = open_as(session, &to, opened_by).await else {
        wire.abort();
        return None;
    };
    // A client that was only slow must not be learnt as one that may send anything.
    let learn = || {
        if mode == Mode::Learn {
            advisor.learn(&need);
        }
    };
    let (wire, opening) = Unknown { session, route: &route, tls, unreachable: None }.sort(wire, learn).await?;
    let tls = tls || opening == Opening::Tls;
    Some((wire, if mode == Mode::Learn { each_request(to, tls) } else { Entrance::Opened { route, tls } }))
}

/// Ends if a client that has sent nothing leaves.
async fn departure(reader: &mut Reader) -> Result<(), Broken> {
    if reader.bytes().is_empty() && !reader.fill().await? { Ok(()) } else { std::future::pending().await }
}
