//! This pipeline step checks a request's head: that it names the routed destination, and that the
//! rules allow it.

use weir_l7::{Authority, TargetError, default_port};
use weir_limits::policy::PATH_READINGS_BYTES;
use weir_limits::{BufferPool, Permit};
use weir_policy::{BodyInspection, DenyReason, Verdict};

use super::exchange::Exchange;
use crate::error::{ErrorKind, ProxyError};
use crate::routing::mode::RoutingMode;
use crate::routing::route::Route;

/// Checks that the request names the route's destination, and sets its Host header if that is
/// missing or overridden.
///
/// The upstream chooses the site by the Host header, so a different host would bypass the policy.
pub(super) fn check_authority(
    exchange: &mut Exchange<'_>,
    route: &Route,
    routing: &RoutingMode,
) -> Result<(), ProxyError> {
    let host_matches = host_header_matches(exchange, &route.authority);
    // In a request to the explicit proxy, the absolute URL overrides the Host header.
    if !target_matches(exchange, &route.authority) || !(host_matches || routing.is_forward_proxy())
    {
        return Err(route.error(ErrorKind::AuthorityMismatch));
    }
    let request = &mut exchange.request;
    if host_matches && request.fields.get("host").is_some() {
        return Ok(());
    }

    // The URL may name the destination without its search domain, and the upstream should see it as
    // it was written.
    let authority = request
        .absolute
        .as_ref()
        .map_or(&route.authority, |url| &url.authority);
    let host = if authority.port == default_port(exchange.tls) {
        authority.host.to_string()
    } else {
        authority.to_string()
    };
    request
        .fields
        .set("Host", host.as_bytes())
        .map_err(|_| route.error(ErrorKind::AuthorityMismatch))
}

/// Returns whether the request's target names `authority`, or names no host at all.
pub(super) fn target_matches(exchange: &Exchange<'_>, authority: &Authority) -> bool {
    let Some(url) = &exchange.request.absolute else {
        return true;
    };
    url.authority == *authority || is_short_name(exchange, &url.authority, authority)
}

/// Returns whether the request's Host header names `authority`, or is missing.
pub(super) fn host_header_matches(exchange: &Exchange<'_>, authority: &Authority) -> bool {
    let Some(header) = exchange.request.fields.get("host") else {
        return true;
    };
    let port = default_port(exchange.tls);
    if authority.matches_host_header(header, port) {
        return true;
    }
    let Ok(header) = str::from_utf8(header) else {
        return false;
    };
    Authority::parse(header, Some(port))
        .is_ok_and(|named| is_short_name(exchange, &named, authority))
}

/// Returns whether `named` is `authority` without its search domain, as `api:80` is for
/// `api.corp.example:80`.
fn is_short_name(exchange: &Exchange<'_>, named: &Authority, authority: &Authority) -> bool {
    named.port == authority.port
        && exchange
            .session
            .router()
            .is_short_name(&named.host, &authority.host)
}

/// Evaluates the method and the path. Returns the inspection that the body must still pass, if
/// there is one.
pub(super) fn evaluate(
    exchange: &mut Exchange<'_>,
    route: &Route,
) -> Result<Option<BodyInspection>, ProxyError> {
    let request = &exchange.request;
    let decision =
        route
            .grant
            .evaluate_request(request.method.as_str(), &request.target, request.websocket);
    // The policy evaluates each way in which a server could read the path. It has no meters, so
    // exceeding that limit is counted here.
    if decision.verdict == Verdict::Deny(DenyReason::InvalidTarget(TargetError::TooManyReadings)) {
        exchange.session.limits().hit(PATH_READINGS_BYTES);
    }
    exchange.apply_verdict(decision.verdict, decision.source)?;

    if let Some(target) = decision.rewritten_target {
        exchange.request.target = target;
    }
    exchange.inspected_by = decision.inspection.as_ref().map(BodyInspection::engine);
    Ok(decision.inspection)
}

/// Reserves memory for a large head, which is kept until the response ends.
///
/// A small head needs no reservation, and an HTTP/2 stream's permit already covers its head.
pub(super) fn reserve_memory(exchange: &Exchange<'_>) -> Result<Option<Permit>, ProxyError> {
    let request = &exchange.request;
    let size = request.fields.heap_bytes() + request.target.as_str().len();
    if request.http2 || size <= BufferPool::UNPOOLED_BYTES {
        return Ok(None);
    }
    match exchange.session.resources().buffers.reserve(size) {
        Ok(reservation) => Ok(Some(reservation)),
        Err(exceeded) => Err(exchange.attribute(ErrorKind::Overloaded(exceeded))),
    }
}
