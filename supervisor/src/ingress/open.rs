//! This module decides on a whole connection, and records that decision.

use std::sync::Arc;

use weir_advisor::AdvisorMode;
use weir_l7::Authority;
use weir_policy::ConnectionMode;

use crate::error::ProxyError;
use crate::routing::route::Route;
use crate::routing::session::ClientSession;
use crate::upstream::connector::Connector;

/// Gets a route for a connection, and writes the audit record of its being allowed or denied.
///
/// `opened_by` is set if `--learn` or `--ask` allows the destination.
pub(super) async fn open_route(
    session: &ClientSession,
    connector: &Connector,
    authority: &Authority,
    opened_by: Option<AdvisorMode>,
) -> Result<Arc<Route>, ProxyError> {
    let result = route_and_dial(session, connector, authority, opened_by).await;
    let reporter = session.reporter();
    let mut context = session.audit_context(Some(authority));
    match &result {
        Ok(route) => {
            // Nothing shows what a tunnel carries, so it is recorded as a change.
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
    opened_by: Option<AdvisorMode>,
) -> Result<Arc<Route>, ProxyError> {
    let route = session.route(authority, opened_by).await?;
    let may_speak_first = match route.connection_mode {
        ConnectionMode::Tunnel => true,
        // An upstream that has a pooled connection is known to speak HTTP.
        ConnectionMode::Sniff => !connector.has_idle(&route.destination),
        ConnectionMode::Inspect => false,
    };
    if may_speak_first {
        let upstream = connector.connect_raw(route.upstream(false), Vec::new()).await;
        route.connections.put_exclusive(upstream.map_err(|error| route.error(error))?);
    }
    Ok(Arc::new(route))
}
