//! The step of the pipeline that judges a body, under the generation that is in force once it has come.

#[path = "mcp_response.rs"]
mod responses;

use std::sync::Arc;

use weir_l7::jsonrpc::RequestIds;
use weir_limits::bodies::INSPECTED;
use weir_middleware::Chain;
use weir_policy::{BodyDecision, BodyInspection, PushRules};

use self::responses::Watched;
use super::Exchange;
use crate::body::{RequestBody, ResponseWriter};
use crate::held::{BodyLimit, BufferedBody, bytes_of};
use crate::push::Resumed;
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::Route;
use crate::websocket::Terms;

/// A request whose body has passed every rule and stage.
#[derive(Default)]
pub(super) struct Cleared {
    /// Unless it is to be streamed.
    pub(super) held: Option<BufferedBody>,
    /// Whether the response's lists of tools are to be filtered.
    pub(super) lists_tools: bool,
    /// The calls that it makes.
    pub(super) awaited: Option<RequestIds>,
}

/// A request that may go upstream.
pub(super) struct Passed {
    pub(super) route: Arc<Route>,
    pub(super) cleared: Cleared,
    pub(super) chain: Option<Chain>,
    /// Set if it asks for a WebSocket.
    pub(super) terms: Option<Box<Terms>>,
}

/// What a body has to pass.
#[derive(Clone, Copy)]
struct Checks<'a> {
    route: &'a Route,
    chain: Option<&'a Chain>,
    inspection: Option<&'a BodyInspection>,
}

impl Exchange<'_> {
    pub(super) async fn clear(
        &mut self,
        mut route: Arc<Route>,
        (mut inspection, mut pushing): (Option<BodyInspection>, Option<PushRules>),
        upload: &mut Resumed<'_, impl RequestBody>,
        reply: &mut impl ResponseWriter,
    ) -> Result<Passed, ProxyError> {
        let shared = &*self.session.shared;
        let chain = shared.generation().middleware.select(&route.to.host);
        let terms = self.request.websocket.then(|| Box::new(Terms::new(shared, &route, &self.request.target)));
        let may_be_response = inspection.as_ref().is_some_and(BodyInspection::is_mcp);
        let watched = &mut Watched::new(upload, may_be_response, &shared.limits);
        let checks = Checks { route: &route, chain: chain.as_ref(), inspection: inspection.as_ref() };
        let mut cleared = match self.check_body(checks, watched, reply).await {
            Ok(cleared) => cleared,
            Err(refusal) => Box::pin(self.replace_response(refusal, checks, watched, reply)).await?,
        };
        // A reload may have come while the body did.
        while route.generation != shared.generation_number() {
            route = self.session.renew(&route).await?;
            (inspection, pushing) = (self.judge_head(&route)?, self.push_rules(&route));
            terms.as_ref().map(|terms| terms.renew(shared, &route)).transpose()?;
            if let Some((rules, start)) = pushing.as_ref().zip(upload.unread_start()) {
                self.judge_refs(rules, start)?;
            }
            cleared = match (&inspection, cleared.held) {
                (Some(inspection), held @ Some(_)) => Box::pin(self.judge_body(&route, inspection, held)).await?,
                (_, None) => Box::pin(self.without_stages(&route, inspection.as_ref(), upload, reply)).await?,
                (None, held) => Cleared { held, ..Cleared::default() },
            };
        }
        if let Some((rules, held)) = pushing.as_ref().zip(cleared.held.as_ref()) {
            self.judge_refs(rules, &held.bytes)?;
        }
        Ok(Passed { route, cleared, chain, terms })
    }

    async fn check_body(
        &mut self,
        Checks { route, chain, inspection }: Checks<'_>,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Cleared, ProxyError> {
        match chain {
            Some(chain) => Box::pin(self.through_stages((route, chain), inspection, upload, reply)).await,
            None => self.without_stages(route, inspection, upload, reply).await,
        }
    }

    /// Holds and judges the body, if rules need it.
    pub(super) async fn without_stages(
        &mut self,
        route: &Route,
        inspection: Option<&BodyInspection>,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Cleared, ProxyError> {
        let Some(inspection) = inspection else { return Ok(Cleared::default()) };
        let ((limit, bytes), mut held) = (inspection.body_limit(), None);
        if !self.request.framing.is_empty() {
            let plan = (INSPECTED, BodyLimit { limit, bytes });
            let read =
                Box::pin(BufferedBody::request(&self.session.shared, plan, &mut self.request, upload, reply)).await;
            held = Some(read.map_err(|cause| self.stopped(cause))?);
        }
        Ok(Cleared { awaited: None, ..self.judge_body(route, inspection, held).await? })
    }

    /// Judges the body as it is now.
    pub(super) async fn judge_body(
        &mut self,
        route: &Route,
        inspection: &BodyInspection,
        held: Option<BufferedBody>,
    ) -> Result<Cleared, ProxyError> {
        let (shared, body) = (&self.session.shared, bytes_of(held.as_ref()));
        let input = body.len() + self.request.target.as_str().len();
        let scratch = inspection.scratch_bytes(&self.request, body, &shared.limits);
        let (ruling, held) = if let Some(_inline) = shared.pools.admit_inline(input, scratch) {
            (route.grant.evaluate_body(inspection, &self.request, body, &shared.limits), held)
        } else {
            let (grant, inspection) = (route.grant.clone(), inspection.clone());
            let (request, limits) = (self.request.clone(), shared.limits.clone());
            let judge =
                Box::new(move || (grant.evaluate_body(&inspection, &request, bytes_of(held.as_ref()), &limits), held));
            let judged = Box::pin(shared.pools.offload(&route.to.host, scratch, judge)).await;
            judged.map_err(|exceeded| self.stopped(ErrorKind::Overloaded(exceeded)))?
        };
        let BodyDecision { verdict, source, request_ids: awaited, lists_tools } = ruling;
        if let Err(refusal) = self.abide(verdict, source) {
            self.unanswered = awaited.map(|awaited| (awaited, held.map(|held| held.fitted().into_room())));
            return Err(refusal);
        }
        Ok(Cleared { held, lists_tools, awaited })
    }
}
