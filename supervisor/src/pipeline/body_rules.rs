//! This module evaluates a request's body under the policy's rules for JSON-RPC, MCP and GraphQL.

use weir_l7::jsonrpc::RequestIds;
use weir_limits::bodies::INSPECTED;
use weir_policy::{BodyDecision, BodyInspection};

use super::exchange::{DeniedCalls, Exchange};
use crate::body::{BodyLimit, BufferedBody, RequestBody, ResponseWriter, bytes_or_empty};
use crate::error::{ErrorKind, ProxyError};
use crate::resources::Resources;
use crate::routing::route::Route;

/// A request body that the rules have allowed.
#[derive(Default)]
pub(super) struct InspectedBody {
    /// The buffered body, or `None` if it is streamed.
    pub(super) buffered: Option<BufferedBody>,
    /// Whether the response may contain a list of tools, which has to be filtered.
    pub(super) lists_tools: bool,
    /// The ids of the JSON-RPC calls in the body.
    pub(super) request_ids: Option<RequestIds>,
}

/// Buffers and evaluates the body if there is an `inspection`, and otherwise leaves it to be
/// streamed.
pub(super) async fn buffer_and_evaluate(
    exchange: &mut Exchange<'_>,
    route: &Route,
    inspection: Option<&BodyInspection>,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
) -> Result<InspectedBody, ProxyError> {
    let Some(inspection) = inspection else {
        return Ok(InspectedBody::default());
    };
    let buffered = if exchange.request.framing.is_empty() {
        None
    } else {
        let resources = exchange.session.resources();
        let limit = BodyLimit::for_inspection(inspection);
        let read = BufferedBody::read_request(
            resources,
            INSPECTED,
            limit,
            &mut exchange.request,
            body,
            writer,
        );
        let read = Box::pin(read).await;
        Some(read.map_err(|kind| exchange.attribute(kind))?)
    };

    // The ids were needed only to answer a denial, and no memory is reserved for them, so they are
    // freed now.
    let inspected = evaluate_body(exchange, route, inspection, buffered).await?;
    Ok(InspectedBody {
        request_ids: None,
        ..inspected
    })
}

/// Evaluates a buffered body, on a worker thread unless it is small.
pub(super) async fn evaluate_body(
    exchange: &mut Exchange<'_>,
    route: &Route,
    inspection: &BodyInspection,
    buffered: Option<BufferedBody>,
) -> Result<InspectedBody, ProxyError> {
    let Resources { limits, pools, .. } = exchange.session.resources();
    let request = &exchange.request;
    let bytes = bytes_or_empty(buffered.as_ref());
    let input_bytes = bytes.len() + request.target.as_str().len();
    let scratch_bytes = inspection.scratch_bytes(request, bytes, limits);

    // The inline case is written out because it needs none of the copies that a worker's job does.
    let (decision, buffered) =
        if let Some(_inline_permit) = pools.admit_inline(input_bytes, scratch_bytes) {
            (
                route
                    .grant
                    .evaluate_body(inspection, request, bytes, limits),
                buffered,
            )
        } else {
            let grant = route.grant.clone();
            let inspection = inspection.clone();
            let request = request.clone();
            let limits = limits.clone();
            let job = Box::new(move || {
                let decision = grant.evaluate_body(
                    &inspection,
                    &request,
                    bytes_or_empty(buffered.as_ref()),
                    &limits,
                );
                (decision, buffered)
            });
            let output = Box::pin(pools.offload(&route.authority.host, scratch_bytes, job)).await;
            output.map_err(|exceeded| exchange.attribute(ErrorKind::Overloaded(exceeded)))?
        };

    let BodyDecision {
        verdict,
        source,
        request_ids,
        lists_tools,
    } = decision;
    if let Err(error) = exchange.apply_verdict(verdict, source) {
        exchange.denied_calls = request_ids.map(|ids| DeniedCalls {
            ids,
            _reservation: buffered.map(|body| body.shrink_to_fit().into_reservation()),
        });
        return Err(error);
    }
    Ok(InspectedBody {
        buffered,
        lists_tools,
        request_ids,
    })
}
