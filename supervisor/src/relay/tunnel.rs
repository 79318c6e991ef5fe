//! This module relays bytes unchanged between a client and an upstream.
//!
//! Each direction runs to its own end, and a half-close is passed on as a half-close. An error in
//! either direction resets both connections.

use std::sync::Arc;

use weir_l7::http::RequestLineMatcher;
use weir_limits::egress::TUNNEL_IDLE;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::{IdleTimer, Limits};
use weir_net::{BufferedReader, BufferedStream, BufferedWriter, TransportError};
use weir_policy::ConnectionMode;

use super::direction::Direction;
use crate::error::ErrorKind;
use crate::routing::route::{Route, RouteSnapshot};
use crate::routing::session::ClientSession;
use crate::upstream::connector::Connector;

/// Relays a connection to the upstream that was dialed for it, or else to a new one.
///
/// With `tls`, the client's TLS has been terminated, and the upstream connection has TLS of its
/// own.
pub(crate) async fn connect_and_relay(
    session: &ClientSession,
    connector: &Connector,
    client: BufferedStream,
    route: &Arc<Route>,
    tls: bool,
) {
    let authority = Some(&route.authority);
    if let Some(chain) = session
        .router()
        .generations
        .current()
        .middleware
        .select(&route.authority.host)
    {
        session.reporter().record_findings(
            &session.audit_context(authority),
            &mut chain.tunnel_findings(),
        );
    }

    let connected = match route.connections.take_exclusive(tls) {
        Some(upstream) => Ok(upstream),
        None => Box::pin(connector.connect_raw(route.upstream(tls), Vec::new())).await,
    };
    let upstream = match connected {
        Ok(upstream) => upstream,
        Err(error) => {
            session
                .reporter()
                .record_error(&session.audit_context(authority), &route.error(error));
            return client.abort();
        }
    };

    // A tunnel that the policy asks for may carry anything. Any other relay must not turn out to
    // carry HTTP.
    let http_detector = match route.connection_mode {
        ConnectionMode::Tunnel => RequestLineMatcher::NotHttp,
        ConnectionMode::Sniff | ConnectionMode::Inspect => RequestLineMatcher::Start,
    };
    let is_allowed = |reloaded: &RouteSnapshot| reloaded.route.may_relay(&reloaded.generation, tls);
    relay(
        session,
        client,
        upstream.stream,
        route,
        http_detector,
        is_allowed,
    )
    .await;
}

/// Relays what follows a 101 response, in a protocol that both sides have agreed on.
pub(crate) async fn relay_upgraded(
    session: &ClientSession,
    client: BufferedStream,
    upstream: BufferedStream,
    route: &Arc<Route>,
) {
    let is_allowed = |reloaded: &RouteSnapshot| !reloaded.route.must_inspect(&reloaded.generation);
    relay(
        session,
        client,
        upstream,
        route,
        RequestLineMatcher::NotHttp,
        is_allowed,
    )
    .await;
}

/// Relays until both directions end, one fails, or a reload denies the route or makes `is_allowed`
/// false.
async fn relay(
    session: &ClientSession,
    mut client: BufferedStream,
    mut upstream: BufferedStream,
    route: &Arc<Route>,
    http_detector: RequestLineMatcher,
    is_allowed: impl Fn(&RouteSnapshot) -> bool,
) {
    // A tunnel that the policy asks for was already recorded as a change when it was opened.
    if route.connection_mode != ConnectionMode::Tunnel {
        session.reporter().record_uninspected_relay(
            &session.audit_context(Some(&route.authority)),
            route.grant.source(),
        );
    }

    let recheck = |reloaded: &RouteSnapshot| {
        if is_allowed(reloaded) {
            Ok(())
        } else {
            Err(reloaded.route.error(ErrorKind::NotHttp))
        }
    };
    let result = tokio::select! {
        biased;
        error = session.revoked(route, recheck) => Err(error.into_revoked()),
        result = copy_bidirectional(&mut client, &mut upstream, http_detector, session.limits()) => {
            result.map_err(|kind| route.error(kind))
        }
    };
    if let Err(error) = result {
        session.record_reset(route, &error);
        client.abort();
        upstream.abort();
    }
}

/// Copies both directions until both have ended.
///
/// The copy fails if `http_detector` finds that the client's first line is an HTTP request line.
/// Pass `RequestLineMatcher::NotHttp` to turn that check off.
pub(crate) async fn copy_bidirectional(
    client: &mut BufferedStream,
    upstream: &mut BufferedStream,
    http_detector: RequestLineMatcher,
    limits: &Limits,
) -> Result<(), ErrorKind> {
    let idle_timer = IdleTimer::new(limits);
    let no_detector = RequestLineMatcher::NotHttp;
    tokio::try_join!(
        copy(
            Direction::ClientToUpstream,
            &mut client.reader,
            &mut upstream.writer,
            http_detector,
            &idle_timer
        ),
        copy(
            Direction::UpstreamToClient,
            &mut upstream.reader,
            &mut client.writer,
            no_detector,
            &idle_timer
        ),
    )?;
    Ok(())
}

async fn copy(
    direction: Direction,
    reader: &mut BufferedReader,
    writer: &mut BufferedWriter,
    mut http_detector: RequestLineMatcher,
    idle_timer: &IdleTimer<'_>,
) -> Result<(), ErrorKind> {
    loop {
        http_detector = http_detector.advance(reader.bytes());
        if http_detector == RequestLineMatcher::Http {
            return Err(ErrorKind::HttpInTunnel);
        }
        // Spliced bytes bypass the detector, so splicing waits until it has decided.
        let may_splice = http_detector.is_decided();
        write_available(reader, writer, may_splice, idle_timer)
            .await
            .map_err(|error| direction.write_error(error))?;

        let filled = idle_timer
            .run(TUNNEL_IDLE, reader.fill())
            .await
            .map_err(TransportError::from)
            .flatten();
        let has_more = filled.map_err(|error| direction.read_error(error))?;
        if !has_more {
            return writer
                .shutdown()
                .await
                .map_err(|error| direction.write_error(error));
        }
        idle_timer.reset();
    }
}

/// Writes what has been read. If that looks like the start of a bulk transfer, the rest of it is
/// spliced.
async fn write_available(
    reader: &mut BufferedReader,
    writer: &mut BufferedWriter,
    may_splice: bool,
    idle_timer: &IdleTimer<'_>,
) -> Result<(), TransportError> {
    let length = reader.bytes().len();
    writer.write(reader.bytes(), &[]).await?;
    writer.flush().await?;
    reader.consume(length);
    if may_splice && length >= reader.limits().size(RELAY_BUFFER) / 2 {
        Box::pin(writer.splice(reader, || idle_timer.reset())).await?;
    }
    Ok(())
}
