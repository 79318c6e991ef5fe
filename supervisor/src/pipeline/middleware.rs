//! This module passes a request through its middleware chain, and evaluates the body again after
//! each change.
//!
//! A stage is one middleware entry of the policy, which may allow, deny or rewrite a request. A
//! chain is the stages that apply to one host, and a finding is something that a stage reports for
//! the audit log.

use std::sync::Arc;

use weir_l7::ContentError;
use weir_l7::jsonrpc::RequestIds;
use weir_limits::middleware::{CALL_ID_BYTES, PAYLOAD_BYTES};
use weir_middleware::{
    Chain, ChainError, ChainErrorKind, MiddlewareRunner, MiddlewareSession, RequestChange,
    SharedPayload,
};
use weir_policy::{BodyInspection, DenyReason};

use super::body_rules::{InspectedBody, buffer_and_evaluate, evaluate_body};
use super::exchange::{DeniedCalls, Exchange};
use crate::body::{BodyLimit, BufferedBody, MiddlewareBuffering, RequestBody, ResponseWriter};
use crate::error::{ErrorKind, ProxyError};
use crate::routing::route::Route;

/// Runs the middleware chain that applies to one route.
pub(super) struct MiddlewareStep<'a> {
    pub(super) runner: &'a MiddlewareRunner,
    pub(super) chain: &'a Chain,
    pub(super) route: &'a Route,
}

impl MiddlewareStep<'_> {
    /// Buffers the body, evaluates it under `inspection`, and runs each stage on the request.
    pub(super) async fn process_request(
        &self,
        exchange: &mut Exchange<'_>,
        inspection: Option<&BodyInspection>,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<InspectedBody, ProxyError> {
        let session = exchange.session;
        let mut findings = Vec::new();
        let max_payload =
            self.chain
                .body_limit(exchange.request.framing, session.limits(), &mut findings);
        session
            .reporter()
            .record_findings(&exchange.audit_context(), &mut findings);
        let Some(max_payload_bytes) = max_payload.map_err(|error| exchange.attribute(error))?
        else {
            // No stage will see this request.
            return buffer_and_evaluate(exchange, self.route, inspection, body, writer).await;
        };

        let buffered = Some(
            self.buffer_body(exchange, inspection, max_payload_bytes, body, writer)
                .await?,
        );
        let mut inspected = match inspection {
            Some(inspection) => evaluate_body(exchange, self.route, inspection, buffered).await?,
            None => InspectedBody {
                buffered,
                ..InspectedBody::default()
            },
        };

        // An error response must answer the client's own calls, since the ids in a rewritten body
        // are a stage's text. No reservation accounts for the ids, so they are kept only if they
        // are small.
        let is_small = |ids: &RequestIds| {
            session
                .limits()
                .check(CALL_ID_BYTES, ids.ids().map(str::len).sum())
                .is_ok()
        };
        let original_ids = inspected.request_ids.take().filter(is_small);
        let result = self.run_stages(exchange, inspection, inspected).await;
        exchange.denied_calls = match (&result, original_ids) {
            (Err(_), Some(ids)) => Some(DeniedCalls {
                ids,
                _reservation: None,
            }),
            _ => None,
        };
        result
    }

    /// Acquires a permit for middleware work, and then buffers the body.
    async fn buffer_body(
        &self,
        exchange: &mut Exchange<'_>,
        inspection: Option<&BodyInspection>,
        max_payload_bytes: u64,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<BufferedBody, ProxyError> {
        let limit = match inspection {
            Some(inspection) => BodyLimit::for_inspection(inspection),
            None => BodyLimit {
                limit: PAYLOAD_BYTES,
                max_bytes: max_payload_bytes,
            },
        };
        let work_permit = self.runner.admit(&self.route.authority.host).await;
        let work_permit = work_permit.map_err(|error| exchange.attribute(error))?;
        let buffering = MiddlewareBuffering {
            limit,
            max_replacement_bytes: max_payload_bytes,
            work_permit,
        };

        let resources = exchange.session.resources();
        match BufferedBody::read_for_middleware(
            resources,
            buffering,
            &mut exchange.request,
            body,
            writer,
        )
        .await
        {
            // A stage cannot see trailers, so they would reach the upstream unchecked.
            Ok(buffered) if buffered.trailers.is_some() => {
                Err(exchange.attribute(ChainError::from(ChainErrorKind::Trailers)))
            }
            Ok(buffered) => Ok(buffered),
            Err(kind) => match kind.exceeded() {
                Some(exceeded) if exceeded.limit() == PAYLOAD_BYTES => {
                    Err(exchange.attribute(self.chain.overflow_error(exceeded)))
                }
                _ => Err(exchange.attribute(kind)),
            },
        }
    }

    async fn run_stages(
        &self,
        exchange: &mut Exchange<'_>,
        inspection: Option<&BodyInspection>,
        mut inspected: InspectedBody,
    ) -> Result<InspectedBody, ProxyError> {
        let mut evaluation = self.chain.evaluate_request(
            self.runner,
            &self.route.authority,
            exchange.tls,
            &exchange.request,
        );
        let mut findings = Vec::new();
        while let Some(buffered) = inspected.buffered.take() {
            let shared = Arc::new(buffered);
            let payload = Arc::clone(&shared) as SharedPayload;
            let change = evaluation
                .next_change(&mut exchange.request, &payload, &mut findings)
                .await;
            drop(payload);
            exchange
                .session
                .reporter()
                .record_findings(&exchange.audit_context(), &mut findings);
            let change = change.map_err(|error| exchange.attribute(error))?;

            // A worker still has a reference only after a timeout, and that has ended the request
            // above.
            let buffered = inspected
                .buffered
                .insert(Arc::into_inner(shared).ok_or(ErrorKind::Cancelled)?);
            match change {
                None => break,
                Some(RequestChange::Body(bytes)) => buffered.bytes = bytes,
                Some(RequestChange::Fields) => {}
            }
            if let Some(inspection) = inspection {
                let result =
                    evaluate_body(exchange, self.route, inspection, inspected.buffered).await;
                inspected = InspectedBody {
                    request_ids: None,
                    ..result.map_err(denied_after_rewrite)?
                };
            }
        }

        let nonempty = inspected
            .buffered
            .filter(|buffered| !buffered.bytes.is_empty());
        Ok(InspectedBody {
            buffered: nonempty.map(BufferedBody::shrink_to_fit),
            ..inspected
        })
    }

    /// Asks the stages about a WebSocket upgrade. Returns the session of the stages that will see
    /// its messages, if any.
    pub(super) async fn preflight(
        &self,
        exchange: &Exchange<'_>,
    ) -> Result<Option<MiddlewareSession>, ProxyError> {
        let authority = &self.route.authority;
        let mut findings = Vec::new();
        let result = self
            .chain
            .preflight(
                self.runner,
                authority,
                exchange.tls,
                &exchange.request,
                &mut findings,
            )
            .await;
        exchange
            .session
            .reporter()
            .record_findings(&exchange.audit_context(), &mut findings);
        result.map_err(|error| exchange.attribute(error))
    }
}

/// Marks a denial as being of a body that middleware wrote. A header mismatch keeps its own
/// JSON-RPC error.
fn denied_after_rewrite(error: ProxyError) -> ProxyError {
    match error.kind {
        ErrorKind::Policy(DenyReason::InvalidContent(ContentError::HeaderMismatch)) => error,
        ErrorKind::Policy(reason) => ProxyError {
            kind: ErrorKind::DeniedAfterRewrite(reason),
            ..error
        },
        _ => error,
    }
}
