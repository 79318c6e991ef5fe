//! This module negotiates the upgrade of a WebSocket whose messages will be parsed.

use std::sync::{Arc, Mutex};

use weir_l7::http::{Fields, Framing, Method, Request, Response};
use weir_l7::websocket::UpgradeOffer;
use weir_middleware::MiddlewareSession;
use weir_policy::{MessageRules, WEBSOCKET_TEXT};

use super::secrets::MessageSecrets;
use crate::body::ResponseWriter;
use crate::error::ErrorKind;
use crate::response::filter::{FilterChain, FilterStep, ResponseFilter};
use crate::routing::route::Route;

/// Everything that applies to the messages of one WebSocket session, and what its handshake agreed
/// on.
pub(crate) struct MessageInspection {
    /// The policy's rules for messages. A reload replaces them.
    pub(super) rules: Mutex<Option<Arc<MessageRules>>>,
    /// The middleware stages that see the text messages. The relay takes them when it starts.
    pub(super) stages: Option<MiddlewareSession>,
    pub(super) secrets: Option<MessageSecrets>,
    offer: UpgradeOffer,
    /// The subprotocol that the upstream selected.
    pub(super) subprotocol: Vec<u8>,
    /// Whether permessage-deflate was agreed.
    pub(super) deflate: bool,
    /// The audit log shows each message as this request: the upgrade's target under the method
    /// `WEBSOCKET_TEXT`.
    pub(super) audited_as: Request,
    pub(super) tls: bool,
}

impl MessageInspection {
    /// Returns the inspection for an allowed upgrade request, or `None` if nothing needs to see its
    /// messages.
    ///
    /// If they will be parsed, this removes the extensions that weir cannot parse from `request`.
    pub(crate) fn prepare(
        route: &Route,
        request: &mut Request,
        tls: bool,
        stages: Option<MiddlewareSession>,
        secrets: Option<MessageSecrets>,
    ) -> Result<Option<Box<Self>>, ErrorKind> {
        let rules = route.grant.message_rules(&request.target);
        if rules.is_none() && stages.is_none() && secrets.is_none() {
            return Ok(None);
        }

        let offer = UpgradeOffer::from_request(&mut request.fields).map_err(ErrorKind::client)?;
        let method = Method::parse(WEBSOCKET_TEXT).map_err(ErrorKind::client)?;
        Ok(Some(Box::new(Self {
            rules: Mutex::new(rules.map(Arc::new)),
            stages,
            secrets,
            offer,
            subprotocol: Vec::new(),
            deflate: false,
            audited_as: Request::new(
                method,
                request.target.clone(),
                Fields::default(),
                Framing::None,
            ),
            tls,
        })))
    }

    /// Validates the upstream's 101 response to `request`, and stores what it agrees on.
    fn accept(&mut self, request: &Request, response: &mut Response) -> Result<(), ErrorKind> {
        self.deflate = self
            .offer
            .check_response(&request.fields, &mut response.fields)
            .map_err(ErrorKind::upstream)?;

        // Middleware is told the subprotocol, so an echoed secret has to be redacted from it first.
        let redacted = self
            .secrets
            .as_ref()
            .and_then(|secrets| secrets.redact_fields(&response.fields));
        let fields = redacted.as_ref().unwrap_or(&response.fields);
        self.subprotocol = fields
            .list("Sec-WebSocket-Protocol")
            .next()
            .unwrap_or_default()
            .into();
        Ok(())
    }
}

/// A response filter that validates the upstream's 101 response before the client sees it.
pub(crate) struct HandshakeFilter<'a> {
    pub(crate) inspection: &'a mut MessageInspection,
    /// The upgrade request, as it was sent upstream.
    pub(crate) request: &'a Request,
}

impl<W: ResponseWriter> ResponseFilter<W> for HandshakeFilter<'_> {
    fn head<'a>(
        &'a mut self,
        head: &'a Response,
        mut next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        if head.status != 101 {
            return FilterStep::Pass;
        }
        let mut head = head.clone();
        match self.inspection.accept(self.request, &mut head) {
            Ok(()) => FilterStep::handle(async move { next.head(&head).await }),
            Err(error) => FilterStep::Fail(error),
        }
    }
}
