//! This module decides whether a whole connection is allowed, and records that decision. An allowed
//! connection gets a route, which is the policy's permission together with the destination's
//! checked addresses.

use std::sync::Arc;

use weir_l7::Authority;
use weir_policy::ConnectionMode;

use crate::error::ProxyError;
use crate::routing::route::{Route, RouteBasis};
use crate::routing::session::ClientSession;
use crate::upstream::connections::WITHOUT_TLS;
use crate::upstream::connector::Connector;

/// Gets a route for a connection, and writes the audit record of its being allowed or denied.
pub(super) async fn open_route(
    session: &ClientSession,
    connector: &Connector,
    authority: &Authority,
    basis: RouteBasis,
) -> Result<Arc<Route>, ProxyError> {
    let result = route_and_dial(session, connector, authority, basis).await;
    let reporter = session.reporter();
    let mut context = session.audit_context(Some(authority));
    match &result {
        Ok(route) => {
            // Nothing shows what a tunnel carries, so the audit log marks it as traffic that may
            // change something upstream.
            if route.connection_mode == ConnectionMode::Tunnel {
                context.change = reporter.new_change();
            }
            reporter.record_allowed(&context, route.grant.source());
        }
        Err(error) => reporter.record_error(&context, error),
    }
    result
}

/// Gets a route, and dials the upstream at once if it may be one that speaks first.
async fn route_and_dial(
    session: &ClientSession,
    connector: &Connector,
    authority: &Authority,
    basis: RouteBasis,
) -> Result<Arc<Route>, ProxyError> {
    let route = session.route(authority, basis).await?;
    let may_speak_first = match route.connection_mode {
        ConnectionMode::Tunnel => true,
        // An upstream that has a pooled connection is known to speak HTTP.
        ConnectionMode::Sniff => !connector.has_idle(&route.destination),
        ConnectionMode::Inspect => false,
    };
    if may_speak_first {
        let upstream = connector
            .connect_raw(route.upstream(WITHOUT_TLS), Vec::new())
            .await;
        route
            .connections
            .put_exclusive(upstream.map_err(|error| route.error(error))?);
    }
    Ok(Arc::new(route))
}
