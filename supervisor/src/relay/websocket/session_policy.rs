//! This module decides whether an open WebSocket session may continue after a reload.

use weir_l7::Target;
use weir_middleware::Chain;
use weir_policy::{MessageRules, Verdict};

use crate::error::{ErrorKind, ProxyError};
use crate::routing::route::RouteSnapshot;

/// The configuration under which a session was opened, against which each reload is compared.
pub(crate) struct SessionPolicy {
    /// The target of the upgrade request.
    target: Target,
    chain: Option<Chain>,
    /// Whether some secret may be sent to the destination, so that the server's frames are
    /// redacted.
    has_bound_secret: bool,
    /// Whether secrets are injected into the client's messages.
    injects_secrets: bool,
}

impl SessionPolicy {
    pub(crate) fn new(snapshot: &RouteSnapshot, target: &Target) -> Self {
        let RouteSnapshot { route, generation } = snapshot;
        Self {
            target: target.clone(),
            chain: generation.middleware.select(&route.authority.host),
            has_bound_secret: generation.credentials.is_bound_to(&route.authority),
            injects_secrets: route.grant.credential_rules(target).rewrite_messages,
        }
    }

    /// Returns the rules for the session's messages after a reload, or an error if the session must
    /// end.
    ///
    /// Middleware and secrets are attached to a session only at its upgrade. If they have changed,
    /// the session ends, so that the client opens a new one.
    pub(crate) fn recheck(
        &self,
        reloaded: &RouteSnapshot,
    ) -> Result<Option<MessageRules>, ProxyError> {
        let route = &reloaded.route;
        let is_websocket_upgrade = true;
        let decision = route
            .grant
            .evaluate_request("GET", &self.target, is_websocket_upgrade);
        if let Verdict::Deny(reason) = decision.verdict {
            return Err(ProxyError::new(
                ErrorKind::Policy(reason),
                Some(decision.source),
            ));
        }

        let current = Self::new(reloaded, &self.target);
        let is_unchanged = current.chain == self.chain
            && current.has_bound_secret == self.has_bound_secret
            && current.injects_secrets == self.injects_secrets;
        if !is_unchanged {
            return Err(route.error(ErrorKind::Revoked(None)));
        }
        Ok(route.grant.message_rules(&self.target))
    }
}
