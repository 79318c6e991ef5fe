//! Connections that weir serves before it has a route: those to policy.local, and under `--learn` or `--ask` those
//! that no rule allows. Nothing is resolved or dialled until it is known what the client wants.

use std::sync::Arc;

use weir_advisor::{AdvisorMode, Answer, MissingRule, POLICY_LOCAL_HOST};
use weir_l7::Authority;
use weir_l7::http::SniffedProtocol;
use weir_limits::advisor::FIRST_BYTES;
use weir_limits::egress::TUNNEL_IDLE;
use weir_net::{BufferedReader, BufferedStream};

use super::sniff::{Unknown, is_web_port, opening_within};
use super::{open_as, play_server};
use crate::ClientSession;
use crate::entrance::RoutingMode;
use crate::refusal::{ErrorKind, ProxyError, StreamError};
use crate::route::Latest;

pub(super) async fn applies(session: &ClientSession, to: &Authority) -> bool {
    let Some(mode) = session.shared.mode_for(to) else { return to.host.as_str() == POLICY_LOCAL_HOST };
    match session.grant(to, None).await {
        Ok(grant) => mode == AdvisorMode::Learn && !grant.matches_policy_file() && grant.source().is_allow_flag(),
        Err(refusal) => matches!(refusal.cause, ErrorKind::Policy(reason) if reason.is_missing_rule()),
    }
}

pub(super) async fn carry(session: &Arc<ClientSession>, wire: BufferedStream, to: Authority) {
    if let Some((wire, entrance)) = sort(session, wire, to, false).await {
        let tls = entrance.is_tls();
        play_server(session, wire, entrance, tls).await;
    }
}

/// Gives the stream back, with the way that its requests find their routes, if it carries HTTP or begins TLS.
/// Anything else is decided as a whole. With `tls`, weir has terminated the client's TLS.
pub(super) async fn sort(
    session: &ClientSession,
    mut wire: BufferedStream,
    to: Authority,
    tls: bool,
) -> Option<(BufferedStream, RoutingMode)> {
    let is_web = is_web_port(to.port);
    let opening = opening_within(&mut wire.reader, if is_web { TUNNEL_IDLE } else { FIRST_BYTES }).await;
    match (opening, session.shared.mode_for(&to)) {
        (Ok(None), _) => {}
        (Ok(Some(opening)), _) if opening != SniffedProtocol::Other || is_web => {
            return Some((wire, each_request(to, tls || opening == SniffedProtocol::Tls)));
        }
        (Err(broken), _) if broken.exceeded().is_none_or(|late| late.limit() != FIRST_BYTES) => wire.abort(),
        (_, Some(mode)) => return whole(session, wire, to, tls, mode).await,
        (_, None) => wire.abort(),
    }
    None
}

/// The entrance at which each request is decided by itself.
fn each_request(to: Authority, tls: bool) -> RoutingMode {
    RoutingMode::Undecided { to, tls, latest: Latest::default() }
}

/// Decides on a connection that is not HTTP, or whose client waits for the server to speak.
async fn whole(
    session: &ClientSession,
    mut wire: BufferedStream,
    to: Authority,
    tls: bool,
    mode: AdvisorMode,
) -> Option<(BufferedStream, RoutingMode)> {
    let (advisor, need) = (&session.shared.advisor, MissingRule::new(session.program(), &to, None));
    let mut opened_by = Some(mode);
    if let (AdvisorMode::Ask, Err(ProxyError { cause, .. })) = (mode, session.grant(&to, None).await) {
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
                session.refuse(Some(&to), refused.map_or_else(ErrorKind::Unanswered, |_| ErrorKind::Declined));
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
        if mode == AdvisorMode::Learn {
            advisor.learn(&need);
        }
    };
    let (wire, opening) = Unknown { session, route: &route, tls, unreachable: None }.sort(wire, learn).await?;
    let tls = tls || opening == SniffedProtocol::Tls;
    Some((wire, if mode == AdvisorMode::Learn { each_request(to, tls) } else { RoutingMode::Opened { route, tls } }))
}

/// Ends if a client that has sent nothing leaves.
async fn departure(reader: &mut BufferedReader) -> Result<(), StreamError> {
    if reader.bytes().is_empty() && !reader.fill().await? { Ok(()) } else { std::future::pending().await }
}
