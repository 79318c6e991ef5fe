//! What a session was opened on, which each reload is held against.

use weir_l7::Target;
use weir_middleware::Chain;
use weir_policy::{MessageRules, Verdict};

use crate::Shared;
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::Route;

pub(crate) struct Terms {
    target: Target,
    chain: Option<Chain>,
    /// Whether a secret is bound to the destination, and whether placeholders in messages are swapped.
    secrets: (bool, bool),
}

impl Terms {
    pub(crate) fn new(shared: &Shared, route: &Route, target: &Target) -> Self {
        let generation = shared.generation();
        Self {
            target: target.clone(),
            chain: generation.middleware.select(&route.to.host),
            secrets: (
                generation.credentials.is_bound_to(&route.to),
                route.grant.credential_rules(target).rewrite_messages,
            ),
        }
    }

    /// The rules for the session's messages from now on. Stages and secrets join a session only at its upgrade, so
    /// one that would now have others has to be opened again.
    pub(crate) fn renew(&self, shared: &Shared, route: &Route) -> Result<Option<MessageRules>, ProxyError> {
        let decision = route.grant.evaluate_request("GET", &self.target, true);
        if let Verdict::Deny(reason) = decision.verdict {
            return Err(ProxyError::new(ErrorKind::Policy(reason), Some(decision.source)));
        }
        let now = Self::new(shared, route, &self.target);
        match now.chain == self.chain && now.secrets == self.secrets {
            true => Ok(route.grant.message_rules(&self.target)),
            false => Err(route.refuse(ErrorKind::Revoked(None))),
        }
    }
}
