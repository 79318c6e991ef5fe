//! inference.local: a name that the supervisor serves itself, by calling the operator's model.

use std::convert::Infallible;
use std::future::pending;

use weir_credentials::Fault;
use weir_l7::http::Request;
use weir_limits::credentials::{INFERENCE_CALL, INFERENCE_CHUNKS, INFERENCE_IDLE, INFERENCE_REQUEST_BYTES};
use weir_limits::{Deadline, Limits};

use super::{Body, Lending, Lent};
use crate::body::{Reply, Upload};
use crate::forward::Forward;
use crate::refusal::{Cause, Unserved};
use crate::route::Route;

/// Where one call goes.
pub(super) struct Model {
    route: Route,
    tls: bool,
    generates: bool,
}

impl Lending<'_> {
    pub(super) async fn call_model(
        &self,
        request: &mut Request,
        mut body: Body<'_, impl Upload, impl Reply>,
    ) -> Result<Box<Lent>, Cause> {
        let (shared, call) = (self.shared, self.credentials.call(request).map_err(Fault::from)?);
        let (to, tls) = call.upstream();
        let destination = shared.network.check_service(to).await;
        let route = self.route.onward(to, destination.map_err(|error| Cause::Model(Unserved::Address(error)))?);
        let mut lent = self.lent(call.head(request, route.is_protected(tls))?, call.scrub())?;

        body.hold(shared, request, INFERENCE_REQUEST_BYTES).await?;
        let chunks = shared.limits.check(INFERENCE_CHUNKS, body.upload.chunks());
        chunks.map_err(|exceeded| Cause::Client(exceeded.into()))?;
        if let Some(held) = body.held {
            let scratch = shared.pools.scratch(call.scratch(held.bytes.len())).await.map_err(Cause::Overloaded)?;
            held.rewrite(call.body(&held.bytes).map_err(Fault::from)?, scratch);
            held.trailers = None;
        }
        lent.describe(request, body.held.as_ref());
        lent.model = Some(Model { route, tls, generates: call.generates() });
        Ok(lent)
    }
}

impl Model {
    pub(super) fn redirect<'a>(&'a self, forward: &mut Forward<'a>) {
        (forward.route, forward.tls, forward.stall) = (&self.route, self.tls, INFERENCE_IDLE);
    }

    /// Ends once a call has had its time. A generation may go on for as long as it moves.
    pub(super) async fn overdue(model: Option<&Self>, limits: &Limits) -> Cause {
        if model.is_none_or(|model| model.generates) {
            return pending().await;
        }
        let Err(late) = Box::pin(Deadline::total(limits, INFERENCE_CALL).run(pending::<Infallible>())).await;
        Cause::Upstream(late.into())
    }
}
