//! inference.local: a name that the supervisor serves itself, by calling the operator's model.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use weir_credentials::CredentialError;
use weir_l7::http::Request;
use weir_limits::credentials::{INFERENCE_CALL, INFERENCE_CHUNKS, INFERENCE_IDLE, INFERENCE_REQUEST_BYTES};
use weir_limits::{Deadline, Limits};

use super::{Body, Lending, Lent};
use crate::body::{RequestBody, ResponseWriter};
use crate::forward::Forward;
use crate::held::BufferedBody;
use crate::refusal::{ErrorKind, Unserved};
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
        mut body: Body<'_, impl RequestBody, impl ResponseWriter>,
    ) -> Result<Box<Lent>, ErrorKind> {
        let (shared, call) = (self.shared, self.credentials.route_inference(request).map_err(CredentialError::from)?);
        let (to, tls) = call.upstream();
        let destination = shared.network.check_service(to).await;
        let route = self.route.onward(to, destination.map_err(|error| ErrorKind::Model(Unserved::Address(error)))?);
        let mut lent = self.lent(call.upstream_head(request, route.is_protected(tls))?, call.redactor())?;

        body.hold(shared, request, INFERENCE_REQUEST_BYTES).await?;
        let chunks = shared.limits.check(INFERENCE_CHUNKS, body.upload.chunks());
        chunks.map_err(|exceeded| ErrorKind::Client(exceeded.into()))?;
        if let Some(length) = body.held.as_ref().map(|held| held.bytes.len()) {
            let scratch =
                shared.pools.scratch_for(&to.host, call.scratch_bytes(length)).await.map_err(ErrorKind::Overloaded)?;
            let (credentials, head) = (Arc::clone(&self.credentials), request.clone());
            let set_model = move |bytes: &[u8]| {
                (credentials.route_inference(&head).and_then(|call| call.rewrite_body(bytes)), scratch)
            };
            let (bytes, scratch) = BufferedBody::read_with(body.held, shared, &to.host, set_model).await?;
            if let Some(held) = body.held {
                held.rewrite(bytes.map_err(CredentialError::from)?, scratch);
                held.trailers = None;
            }
        }
        lent.describe(request, body.held.as_ref());
        lent.model = Some(Model { route, tls, generates: call.may_stream() });
        Ok(lent)
    }
}

impl Model {
    pub(super) fn redirect<'a>(&'a self, forward: &mut Forward<'a>) {
        (forward.route, forward.tls, forward.stall) = (&self.route, self.tls, INFERENCE_IDLE);
    }

    /// Ends once a call has had its time. A generation may go on for as long as it moves.
    pub(super) async fn overdue(model: Option<&Self>, limits: &Limits) -> ErrorKind {
        if model.is_none_or(|model| model.generates) {
            return pending().await;
        }
        let Err(late) = Box::pin(Deadline::total(limits, INFERENCE_CALL).run(pending::<Infallible>())).await;
        ErrorKind::Upstream(late.into())
    }
}
