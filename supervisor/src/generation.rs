//! What a reload replaces, and how open traffic follows it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weir_credentials::Credentials;
use weir_limits::Settings;
use weir_middleware::Registry;
use weir_net::NetworkConfig;
use weir_policy::Policy;

use crate::refusal::ProxyError;
use crate::route::Route;
use crate::{ClientSession, Shared, Supervisor};

/// Everything that decides on traffic, as it was read at one moment. It holds no budget.
#[derive(Clone)]
pub struct Generation {
    /// What is allowed.
    pub policy: Arc<Policy>,
    /// The policy's stages.
    pub middleware: Arc<Registry>,
    /// The providers, and the routes of inference.local.
    pub credentials: Arc<Credentials>,
}

/// The generation in force, and how many have been.
pub(crate) type Numbered = (u64, Arc<Generation>);

#[cfg(test)]
impl Generation {
    /// With no middleware and no credentials.
    pub(crate) fn of(policy: Policy) -> Self {
        Self { policy: Arc::new(policy), middleware: Arc::default(), credentials: Arc::default() }
    }
}

impl Supervisor {
    /// The generation in force.
    pub fn generation(&self) -> Arc<Generation> {
        self.0.generation()
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.0.generation().policy)
    }

    /// Puts all three in force at once, and has open traffic judged again. Permits that are out count against the
    /// new figures.
    pub fn reload(&self, generation: Generation, settings: &Settings, network: NetworkConfig) {
        self.0.limits.apply(settings);
        self.0.network.reconfigure(network);
        self.0.replace(generation);
        self.0.reloaded(None);
    }

    /// Records that a reload was refused, and why.
    pub fn record_failed_reload(&self, cause: &str) {
        self.0.reloaded(Some(cause));
    }
}

impl Shared {
    /// Not to be kept across a long wait.
    pub(crate) fn generation(&self) -> Arc<Generation> {
        Arc::clone(&self.generation.borrow().1)
    }

    pub(crate) fn generation_number(&self) -> u64 {
        self.generation.borrow().0
    }

    pub(crate) fn replace(&self, next: Generation) {
        self.generation.send_modify(|current| *current = (current.0 + 1, Arc::new(next)));
    }

    fn reloaded(&self, refused: Option<&str>) {
        self.counters.reload_refused.store(refused.is_some().into(), Relaxed);
        if let Some(log) = &self.log {
            log.record_reload(self.generation_number(), refused);
        }
    }
}

impl ClientSession {
    /// Ends when a reload denies the route, or `still` refuses it as it then is.
    pub(crate) async fn revoked(
        &self,
        route: &Arc<Route>,
        mut still: impl FnMut(&Route) -> Result<(), ProxyError>,
    ) -> ProxyError {
        let (mut reloads, mut judged) = (self.shared.generation.subscribe(), route.generation);
        loop {
            // The sender is in `shared`, and outlives this.
            let _ = reloads.wait_for(|(number, _)| *number != judged).await.map(drop);
            match Box::pin(self.renew(route)).await.and_then(|renewed| still(&renewed).map(|()| renewed.generation)) {
                Ok(number) => judged = number,
                Err(refusal) => return refusal,
            }
        }
    }

    /// As [`ClientSession::revoked`], for a connection with no request on it. The end is recorded.
    pub(crate) async fn revoked_unused(&self, route: &Arc<Route>) {
        let refusal = self.revoked(route, |_| Ok(())).await;
        self.shared.cut(&self.attempt(Some(&route.to)), &refusal.after_reload());
    }
}
