//! The last stage of a request: secrets go into a copy of it, which nothing but the origin sees.

#[path = "inference.rs"]
mod inference;
#[path = "../relay/websocket/secrets.rs"]
mod messages;
#[path = "../response/redact.rs"]
mod reply;

use std::sync::Arc;
use std::time::SystemTime;

use weir_credentials::{CredentialError, CredentialScope, Credentials, Redactor, holds_placeholder, is_inference};
use weir_l7::http::{Framing, Request};
use weir_limits::credentials::{BODY_BYTES, GROWTH_BYTES, HELD, SIGNED_BYTES};
use weir_limits::{Limit, Permit};
use weir_net::Upstream;
use weir_policy::CredentialRules;

use self::inference::Model;
pub(crate) use self::messages::Messages;
use self::reply::Scrubbed;
use crate::body::{RequestBody, ResponseWriter};
use crate::forward::Forward;
use crate::held::{BodyLimit, BufferedBody};
use crate::refusal::{ErrorKind, Unserved};
use crate::route::Route;
use crate::{Shared, Supervisor};

/// A request that credentials have something to do with.
pub(crate) struct Lending<'a> {
    shared: &'a Shared,
    route: &'a Route,
    credentials: Arc<Credentials>,
    rules: CredentialRules<'a>,
    loan: Arc<CredentialScope>,
}

/// What goes upstream in place of the client's request. It may hold secrets, so it is never shown or recorded.
pub(crate) struct Lent {
    request: Request,
    scrub: Option<Redactor>,
    model: Option<Model>,
    /// For the second head, and for what scrubbing holds back.
    _room: Permit,
}

/// A request's body, which an earlier stage may have held already.
pub(crate) struct Body<'a, U, R> {
    pub(crate) held: &'a mut Option<BufferedBody>,
    pub(crate) upload: &'a mut U,
    pub(crate) reply: &'a mut R,
}

impl Supervisor {
    /// Waits for a refresh that is under way, which may be about to save the only valid refresh token.
    pub async fn save_tokens(&self) {
        self.0.tokens.wait_for_rotations().await;
    }
}

impl<'a> Lending<'a> {
    /// `None` for a request that goes on as it is.
    pub(crate) fn plan(shared: &'a Shared, route: &'a Route, request: &mut Request, tls: bool) -> Option<Box<Self>> {
        let (credentials, rules) =
            (Arc::clone(&shared.generation().credentials), route.grant.credential_rules(&request.target));
        let opted_in = rules.rewrite_body || rules.rewrite_messages || rules.signing.is_some();
        if !(opted_in || is_inference(&route.to) || credentials.applies_to(&route.to, request)) {
            return None;
        }
        let loan =
            CredentialScope::new(&credentials, &shared.tokens, &route.to, &request.target, route.is_protected(tls));
        if request.websocket && loan.is_bound() {
            // The server's text could not be scrubbed if it were compressed.
            request.fields.remove("Sec-WebSocket-Extensions");
        }
        Some(Box::new(Self { shared, route, credentials, rules, loan: Arc::new(loan) }))
    }

    /// Makes what goes upstream. A head that is refused is refused before its body is asked for.
    pub(crate) async fn lend(
        self: Box<Self>,
        request: &mut Request,
        mut body: Body<'_, impl RequestBody, impl ResponseWriter>,
    ) -> Result<Box<Lent>, ErrorKind> {
        if is_inference(&self.route.to) {
            return self.call_model(request, body).await;
        }
        let (shared, loan) = (self.shared, &self.loan);
        let mut signer = self.rules.signing.map(|rules| loan.signer(request, rules)).transpose()?.flatten();
        if let Some(signer) = signer.as_mut().filter(|_| body.held.is_some()) {
            signer.discard_client_hash();
        }
        let sent = loan.inject_head(request, signer.is_some()).await?.unwrap_or_else(|| request.clone());
        let mut lent = self.lent(sent, loan.redactor(signer.as_ref().is_some_and(|signer| signer.is_s3())))?;

        if signer.as_ref().is_some_and(|signer| signer.hashes_body()) {
            body.hold(shared, request, SIGNED_BYTES).await?;
        } else if self.rules.rewrite_body
            && let Some(held) = body.hold(shared, request, BODY_BYTES).await?
            && holds_placeholder(&held.bytes)
        {
            let scratch = shared.pools.scratch(held.bytes.len() + shared.limits.size(GROWTH_BYTES)).await;
            let scratch = scratch.map_err(ErrorKind::Overloaded)?;
            held.rewrite(loan.inject_body(&request.fields, &held.bytes).await?, scratch);
            // What a swap in the body fetched may come back too.
            lent.scrub = loan.redactor(false);
        }
        lent.describe(request, body.held.as_ref());
        if let Some(signer) = signer {
            let limits = shared.limits.clone();
            let sign =
                move |bytes: &[u8]| signer.sign(&mut lent.request, bytes, SystemTime::now(), &limits).map(|()| lent);
            return Ok(BufferedBody::read_with(body.held, shared, &self.route.to.host, sign)
                .await?
                .map_err(CredentialError::from)?);
        }
        Ok(lent)
    }

    fn lent(&self, request: Request, scrub: Option<Redactor>) -> Result<Box<Lent>, ErrorKind> {
        let head: usize = request.fields.iter().map(|(name, value)| name.len() + value.len()).sum();
        let size = request.target.as_str().len() + head + scrub.as_ref().map_or(0, Redactor::max_buffered_bytes);
        let room = self.shared.buffers.reserve(size).map_err(ErrorKind::Overloaded)?;
        Ok(Box::new(Lent { request, scrub, model: None, _room: room }))
    }
}

impl<U: RequestBody, R: ResponseWriter> Body<'_, U, R> {
    /// The whole body, within `limit`, unless there is none. Room is taken only if no earlier stage took any.
    async fn hold(
        &mut self,
        shared: &Shared,
        request: &mut Request,
        limit: Limit,
    ) -> Result<Option<&mut BufferedBody>, ErrorKind> {
        if let Some(held) = &*self.held {
            shared.limits.check(limit, held.bytes.len()).map_err(|exceeded| ErrorKind::Client(exceeded.into()))?;
        } else if !request.framing.is_empty() {
            let plan = (HELD, BodyLimit { limit, bytes: shared.limits.get(limit) });
            *self.held = Some(BufferedBody::request(shared, plan, request, self.upload, self.reply).await?);
        }
        Ok(self.held.as_mut())
    }
}

impl Lent {
    /// Makes the head agree with the body as it is now.
    fn describe(&mut self, request: &Request, held: Option<&BufferedBody>) {
        self.request.expects_continue = request.expects_continue;
        self.request.framing = match (request.framing, held) {
            (Framing::Length(_), Some(held)) => Framing::Length(held.bytes.len() as u64),
            (framing, _) => framing,
        };
    }
}

/// Runs `forward` with what was lent in place of the client's request, and scrubs the reply.
pub(crate) async fn forward(
    forward: Forward<'_>,
    mut lent: Option<Box<Lent>>,
    upload: &mut impl RequestBody,
    reply: &mut impl ResponseWriter,
) -> Result<Option<Upstream>, ErrorKind> {
    let (shared, scrub) = (forward.shared, lent.as_mut().and_then(|lent| lent.scrub.take()));
    let model = lent.as_ref().and_then(|lent| lent.model.as_ref());
    let mut reply = Scrubbed::new(reply, &shared.buffers, scrub, model.is_some());
    let mut forward = Forward { request: lent.as_ref().map_or(forward.request, |lent| &lent.request), ..forward };
    if let Some(model) = model {
        model.redirect(&mut forward);
    }
    let forwarded = tokio::select! {
        biased;
        forwarded = forward.run(upload, &mut reply) => forwarded,
        cause = Model::overdue(model, &shared.limits) => Err(cause),
    };
    match forwarded.map_err(|cause| reply.blame(cause)) {
        Err(cause) if model.is_some() => {
            let cause = Unserved::of(cause);
            Box::pin(reply.explain(cause)).await;
            Err(cause)
        }
        other => other,
    }
}
