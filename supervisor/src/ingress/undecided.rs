//! This module handles connections that are served before they have a route.
//!
//! Those are connections to policy.local, the API that the supervisor itself serves, and
//! connections that no rule allows while `--learn` (allow it and record a rule) or `--ask` (ask the
//! user) is on. Nothing is resolved or dialed until it is known what the client wants.

use weir_advisor::{AdvisorMode, Answer, MissingRule, POLICY_LOCAL_HOST};
use weir_l7::Authority;
use weir_l7::http::SniffedProtocol;
use weir_limits::advisor::FIRST_BYTES;
use weir_limits::egress::TUNNEL_IDLE;
use weir_net::{BufferedReader, BufferedStream};

use super::open::open_route;
use super::sniff::{Sniffer, sniff_client};
use crate::error::ErrorKind;
use crate::ports::is_web_port;
use crate::routing::mode::RoutingMode;
use crate::routing::route::{RouteBasis, RouteCache};
use crate::routing::session::ClientSession;
use crate::upstream::connector::Connector;

/// Returns whether the decision on a connection to `authority` has to wait for what the client
/// sends.
pub(super) async fn applies(session: &ClientSession, authority: &Authority) -> bool {
    let Some(mode) = session.router().advisor_mode(authority) else {
        return authority.host.as_str() == POLICY_LOCAL_HOST;
    };
    match session.grant(authority, RouteBasis::Policy).await {
        // Traffic that only `--allow` permits is learned too.
        Ok(grant) => {
            mode == AdvisorMode::Learn
                && !grant.matches_policy_file()
                && grant.source().is_allow_flag()
        }
        Err(error) => matches!(error.kind, ErrorKind::Policy(reason) if reason.is_missing_rule()),
    }
}

/// Returns the stream and its routing mode if it is to be served as HTTP or TLS, which on ports 80
/// and 443 it always is. Elsewhere, `--learn` or `--ask` decides another protocol once for the
/// whole connection. `None` means that the connection was relayed to its end, rejected or closed.
///
/// With `tls`, the stream is the plaintext inside the client's TLS.
pub(super) async fn sniff_or_relay(
    session: &ClientSession,
    connector: &Connector,
    mut stream: BufferedStream,
    authority: Authority,
    tls: bool,
) -> Option<(BufferedStream, RoutingMode)> {
    let is_web = is_web_port(authority.port);
    let may_be_other_protocol = match sniff_client(
        &mut stream.reader,
        if is_web { TUNNEL_IDLE } else { FIRST_BYTES },
    )
    .await
    {
        Ok(None) => return None,
        Ok(Some(SniffedProtocol::Other)) if !is_web => true,
        Ok(Some(protocol)) => {
            return Some((
                stream,
                route_each_request(authority, tls || protocol == SniffedProtocol::Tls),
            ));
        }
        // A silent client may be waiting for the server to speak first.
        Err(error) => error
            .exceeded()
            .is_some_and(|exceeded| exceeded.limit() == FIRST_BYTES),
    };

    if may_be_other_protocol && let Some(mode) = session.router().advisor_mode(&authority) {
        return decide_connection(session, connector, stream, authority, tls, mode).await;
    }
    stream.abort();
    None
}

fn route_each_request(authority: Authority, tls: bool) -> RoutingMode {
    RoutingMode::Undecided {
        authority,
        tls,
        cache: RouteCache::default(),
    }
}

/// Learns or asks about a connection that is not HTTP, or whose client is waiting for the server to
/// speak.
async fn decide_connection(
    session: &ClientSession,
    connector: &Connector,
    mut stream: BufferedStream,
    authority: Authority,
    tls: bool,
    mode: AdvisorMode,
) -> Option<(BufferedStream, RoutingMode)> {
    let rule = MissingRule::new(session.caller_path(), &authority, None);
    let mut basis = RouteBasis::Advisor(mode);
    if mode == AdvisorMode::Ask
        && let Err(denial) = session.grant(&authority, RouteBasis::Policy).await
    {
        let reason = denial.kind.to_string();
        let answer = tokio::select! {
            answer = session.advisor().ask(&rule, &reason) => answer,
            () = silent_client_closed(&mut stream.reader) => {
                session.reject(Some(&authority), denial.kind);
                return None;
            }
        };
        match answer {
            Ok(Answer::Once) => {}
            // The policy now has the rule.
            Ok(Answer::Always) => basis = RouteBasis::Policy,
            Ok(Answer::No(_)) | Err(_) => {
                let kind = answer
                    .err()
                    .map_or(ErrorKind::UserDenied, ErrorKind::UserUnanswered);
                session.reject(Some(&authority), kind);
                stream.abort();
                return None;
            }
        }
    }

    let Ok(route) = open_route(session, connector, &authority, basis).await else {
        stream.abort();
        return None;
    };
    // The rule is learned only when a relay starts. An HTTP client that was merely slow must not be
    // allowed everything.
    let learn = || {
        if mode == AdvisorMode::Learn {
            session.advisor().learn(&rule);
        }
    };
    let sniffer = Sniffer {
        session,
        connector,
        route: &route,
        tls,
        dial_error: None,
    };
    let (stream, protocol) = sniffer.sniff_or_relay(stream, learn).await?;

    let tls = tls || protocol == SniffedProtocol::Tls;
    let routing = if mode == AdvisorMode::Learn {
        route_each_request(authority, tls)
    } else {
        RoutingMode::Routed { route, tls }
    };
    Some((stream, routing))
}

/// Completes if a client that has sent nothing closes its connection, or if the connection fails.
async fn silent_client_closed(reader: &mut BufferedReader) {
    let has_bytes = !reader.bytes().is_empty() || reader.fill().await.unwrap_or(false);
    if has_bytes {
        std::future::pending().await
    }
}
