//! A request under middleware: admitted, held, passed through each stage, and judged again after each change.

use std::sync::Arc;

use weir_l7::ContentError;
use weir_l7::jsonrpc::RequestIds;
use weir_limits::middleware::{CALL_ID_BYTES, PAYLOAD_BYTES};
use weir_middleware::{Chain, ChainError, ChainErrorKind, MiddlewareSession, RequestChange, SharedPayload};
use weir_policy::{BodyInspection, DenyReason};

use super::Exchange;
use super::clear::Cleared;
use crate::body::{RequestBody, ResponseWriter};
use crate::held::{BodyLimit, BufferedBody};
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::Route;

impl Exchange<'_> {
    /// Does for a request under `chain` all that needs its body.
    pub(super) async fn through_stages(
        &mut self,
        (route, chain): (&Route, &Chain),
        inspection: Option<&BodyInspection>,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Cleared, ProxyError> {
        let (shared, mut notes) = (&*self.session.shared, Vec::new());
        let planned = chain.body_limit(self.request.framing, &shared.limits, &mut notes);
        shared.noted(&self.attempt(), &mut notes);
        let Some(capacity) = planned.map_err(|stop| self.halted(stop))? else {
            return self.without_stages(route, inspection, upload, reply).await;
        };

        let (limit, bytes) = inspection.map_or((PAYLOAD_BYTES, capacity), BodyInspection::body_limit);
        let work = shared.middleware.admit(&route.to.host).await.map_err(|stop| self.halted(stop))?;
        let plan = (work, capacity, BodyLimit { limit, bytes });
        let held = match BufferedBody::for_stages(shared, plan, &mut self.request, upload, reply).await {
            Ok(held) if held.trailers.is_some() => return Err(self.halted(ChainErrorKind::Trailers.into())),
            Ok(held) => Some(held),
            Err(cause) => {
                let overflow = cause.exceeded().filter(|exceeded| exceeded.limit() == PAYLOAD_BYTES);
                return Err(
                    overflow.map_or_else(|| self.stopped(cause), |past| self.halted(chain.overflow_error(past)))
                );
            }
        };
        let mut cleared = match inspection {
            Some(inspection) => self.judge_body(route, inspection, held).await?,
            None => Cleared { held, ..Cleared::default() },
        };

        // A refusal answers the client's own calls. The ids in a changed body would be the stage's text.
        let few = |calls: &RequestIds| shared.limits.check(CALL_ID_BYTES, calls.ids().map(str::len).sum()).is_ok();
        let calls = cleared.awaited.take().filter(few);
        let passed = self.each_stage((route, chain), inspection, cleared).await;
        self.unanswered = calls.filter(|_| passed.is_err()).map(|calls| (calls, None));
        passed
    }

    async fn each_stage(
        &mut self,
        (route, chain): (&Route, &Chain),
        inspection: Option<&BodyInspection>,
        mut cleared: Cleared,
    ) -> Result<Cleared, ProxyError> {
        let (shared, mut notes) = (&*self.session.shared, Vec::new());
        let mut pass = chain.evaluate_request(&shared.middleware, &route.to, self.tls, &self.request);
        while let Some(held) = cleared.held.take() {
            let held = Arc::new(held);
            let change = pass.next_change(&mut self.request, &(Arc::clone(&held) as SharedPayload), &mut notes).await;
            shared.noted(&self.attempt(), &mut notes);
            let change = change.map_err(|stop| self.halted(stop))?;
            // A worker keeps its share only after a time-out, which has ended the request above.
            let held = cleared.held.insert(Arc::into_inner(held).ok_or(ErrorKind::Cancelled)?);
            match change {
                None => break,
                Some(RequestChange::Body(bytes)) => held.bytes = bytes,
                Some(RequestChange::Fields) => {}
            }
            if let Some(inspection) = inspection {
                let judged = self.judge_body(route, inspection, cleared.held).await.map_err(rewritten)?;
                cleared = Cleared { awaited: None, ..judged };
            }
        }
        Ok(Cleared { held: cleared.held.filter(|held| !held.bytes.is_empty()).map(BufferedBody::fitted), ..cleared })
    }

    /// Asks the stages about an upgrade, and gives those that are to see its messages.
    pub(super) async fn preflight(
        &self,
        route: &Route,
        chain: &Chain,
    ) -> Result<Option<MiddlewareSession>, ProxyError> {
        let (shared, mut notes) = (&*self.session.shared, Vec::new());
        let session = chain.preflight(&shared.middleware, &route.to, self.tls, &self.request, &mut notes).await;
        shared.noted(&self.attempt(), &mut notes);
        session.map_err(|stop| self.halted(stop))
    }

    fn halted(&self, stop: ChainError) -> ProxyError {
        ProxyError { source: self.allowed_by.as_ref().map(|(source, _)| source.clone()), ..stop.into() }
    }
}

/// The policy's refusal of what a stage wrote.
fn rewritten(refusal: ProxyError) -> ProxyError {
    match refusal.cause {
        ErrorKind::Policy(DenyReason::InvalidContent(ContentError::HeaderMismatch)) => refusal,
        ErrorKind::Policy(reason) => ProxyError { cause: ErrorKind::Rewritten(reason), ..refusal },
        _ => refusal,
    }
}
