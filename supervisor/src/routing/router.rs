//! Deciding on a destination: the caller, then the policy, and only then DNS.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use weir_advisor::{AdvisorMode, POLICY_LOCAL_HOST, is_forbidden_host};
use weir_credentials::{CredentialError, INFERENCE_HOST, is_inference};
use weir_l7::Authority;
use weir_middleware::Chain;
use weir_net::{AddressRules, Destination};
use weir_policy::{Caller, ConnectionMode, DenyReason, Grant};

use crate::caller::CallerIdentity;
use crate::generation::Generation;
use crate::links::Links;
use crate::refusal::{ErrorKind, ProxyError};
use crate::seats::Share;
use crate::{ClientSession, Shared, lock};

/// Permission for one connection to reach one destination.
pub(crate) struct Route {
    pub(crate) to: Authority,
    pub(crate) grant: Grant,
    /// The grant's, unless middleware must see all that is sent.
    pub(crate) transport: ConnectionMode,
    pub(crate) destination: Destination,
    pub(crate) links: Arc<Links>,
    /// The number of the generation that gave it.
    pub(crate) generation: u64,
    opened_by: Option<AdvisorMode>,
    share: Option<Arc<Share>>,
    /// What the latest reload made of it.
    renewed: Mutex<Option<Arc<Route>>>,
}

/// The route that was used last, as the next request usually wants it too.
#[derive(Default)]
pub(crate) struct Latest(Mutex<Option<Arc<Route>>>);

impl Latest {
    pub(crate) async fn or_new(
        &self,
        session: &ClientSession,
        to: &Authority,
        opened_by: Option<AdvisorMode>,
    ) -> Result<Arc<Route>, ProxyError> {
        let kept = lock(&self.0).take().filter(|route| route.to == *to);
        let route = match kept {
            Some(route) => route,
            None => Arc::new(Box::pin(session.route(to, opened_by)).await?),
        };
        *lock(&self.0) = Some(Arc::clone(&route));
        Ok(route)
    }

    pub(crate) fn destination(&self) -> Option<Authority> {
        lock(&self.0).as_ref().map(|route| route.to.clone())
    }
}

impl Shared {
    /// The mode, if there is one and it may open this destination.
    pub(crate) fn mode_for(&self, to: &Authority) -> Option<AdvisorMode> {
        self.advisor.mode().filter(|_| to.host.as_str() != POLICY_LOCAL_HOST && !is_forbidden_host(to.host.as_str()))
    }
}

impl ClientSession {
    /// The route as the generation in force has it.
    pub(crate) async fn renew(&self, route: &Arc<Route>) -> Result<Arc<Route>, ProxyError> {
        let number = self.shared.generation_number();
        if route.generation == number {
            return Ok(Arc::clone(route));
        }
        if let Some(renewed) = lock(&route.renewed).as_ref().filter(|renewed| renewed.generation == number) {
            return Ok(Arc::clone(renewed));
        }
        let renewed = Arc::new(Box::pin(self.decide(&route.to, route.opened_by, Some(route))).await?);
        *lock(&route.renewed) = Some(Arc::clone(&renewed));
        Ok(renewed)
    }

    async fn identity(&self) -> Option<&CallerIdentity> {
        let identifier = self.shared.identifier.as_ref()?;
        Some(self.identity.get_or_init(|| identifier.identify(self.addrs)).await)
    }

    /// What the policy gives this caller, or would give it if a mode had opened the destination.
    pub(crate) async fn grant(&self, to: &Authority, opened_by: Option<AdvisorMode>) -> Result<Grant, ProxyError> {
        let identity = self.identity().await;
        self.grant_under(&self.shared.generation(), identity, to, opened_by)
    }

    fn grant_under(
        &self,
        Generation { policy, .. }: &Generation,
        identity: Option<&CallerIdentity>,
        to: &Authority,
        opened_by: Option<AdvisorMode>,
    ) -> Result<Grant, ProxyError> {
        let paths: Vec<PathBuf> = self.programs().iter().map(|program| program.path.to_path_buf()).collect();
        let caller = match identity {
            None => Caller::Unchecked,
            Some(CallerIdentity::Observed(_)) => Caller::Programs(&paths),
            Some(CallerIdentity::Changed(_) | CallerIdentity::Unknown) => Caller::Unknown,
        };
        let grant = match opened_by {
            _ if is_inference(to) => Ok(Grant::local(INFERENCE_HOST)),
            Some(mode) => policy.evaluate_connection_as_allowed(to, caller, mode.flag()),
            None => policy.evaluate_connection(to, caller),
        };
        grant.map_err(|denial| {
            let changed =
                denial.reason == DenyReason::CallerUnknown && matches!(identity, Some(CallerIdentity::Changed(_)));
            let cause = if changed { ErrorKind::ProgramChanged } else { ErrorKind::Policy(denial.reason) };
            ProxyError::new(cause, denial.source)
        })
    }

    pub(crate) async fn route(&self, to: &Authority, opened_by: Option<AdvisorMode>) -> Result<Route, ProxyError> {
        // A reload may have come during the look-up.
        let route = self.decide(to, opened_by, None).await?;
        match route.generation == self.shared.generation_number() {
            true => Ok(route),
            false => Box::pin(self.decide(to, opened_by, Some(&route))).await,
        }
    }

    /// With an `earlier` route, this keeps its addresses and its place, and waits for nothing.
    async fn decide(
        &self,
        to: &Authority,
        opened_by: Option<AdvisorMode>,
        earlier: Option<&Route>,
    ) -> Result<Route, ProxyError> {
        let (shared, identity) = (&*self.shared, self.identity().await);
        let (generation, in_force) = shared.generation.borrow().clone();
        let grant = self.grant_under(&in_force, identity, to, opened_by)?;
        let refuse = |cause| ProxyError::new(cause, Some(grant.source().clone()));
        let chain = in_force.middleware.select(&to.host);
        let transport = match (grant.connection_mode(), chain.as_ref().and_then(Chain::tunnel_error)) {
            (ConnectionMode::Tunnel, Some(stop)) => {
                return Err(ProxyError { source: Some(grant.source().clone()), ..stop.into() });
            }
            (_, Some(_)) => ConnectionMode::Inspect,
            (granted, None) => granted,
        };
        if grant.is_unsafe_for_credentials() && in_force.credentials.is_bound_to(to) {
            return Err(refuse(CredentialError::UninspectedEndpoint.into()));
        }
        // A slow look-up must not keep an old generation alive.
        drop((in_force, chain));
        let share = match earlier {
            Some(earlier) => earlier.share.clone(),
            None => Some(Arc::new(shared.seats.share(to).map_err(|exceeded| refuse(ErrorKind::Overloaded(exceeded)))?)),
        };
        let reach = AddressRules {
            allowed_ips: grant.allowed_ips(),
            exact_host: grant.is_named_exactly(),
            from_policy_file: grant.matches_policy_file(),
            is_host_port: grant.is_host_port(),
        };
        let checked = match earlier {
            _ if is_inference(to) => Ok(Destination::local(to.clone())),
            Some(earlier) => shared.network.recheck_destination(&earlier.destination, reach).await,
            None => shared.network.check_destination(to, reach).await,
        };
        let mut destination = checked.map_err(|error| refuse(ErrorKind::Address(error)))?;
        if grant.is_tcp() {
            destination.require_connect_by_address();
        }
        let unmoved = earlier.filter(|earlier| earlier.destination == destination);
        let links = unmoved.map_or_else(Arc::default, |earlier| Arc::clone(&earlier.links));
        Ok(Route {
            to: to.clone(),
            grant,
            transport,
            destination,
            links,
            generation,
            opened_by,
            share,
            renewed: None.into(),
        })
    }
}

impl Route {
    /// The way to a service that the supervisor calls for the client of this route.
    pub(crate) fn onward(&self, to: &Authority, destination: Destination) -> Self {
        let (to, grant, links) = (to.clone(), self.grant.clone(), Arc::default());
        Self { to, grant, destination, links, share: None, renewed: None.into(), ..*self }
    }

    /// Whether a secret may be sent: with TLS, or else to a private address and not where TLS was surely meant.
    pub(crate) fn is_protected(&self, tls: bool) -> bool {
        tls || !(self.destination.is_public() || self.to.port == 443)
    }

    /// A refusal of traffic on this route.
    pub(crate) fn refuse(&self, cause: impl Into<ErrorKind>) -> ProxyError {
        ProxyError::new(cause.into(), Some(self.grant.source().clone()))
    }
}
