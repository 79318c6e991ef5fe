//! Deciding on a destination: the caller, then the policy, and only then DNS.

use std::path::PathBuf;

use weir_advisor::Mode;
use weir_credentials::{Fault, INFERENCE_HOST};
use weir_l7::Authority;
use weir_middleware::Chain;
use weir_net::{Destination, Reach};
use weir_policy::{Caller, Grant, Reason, Transport};

use crate::Session;
use crate::forward::Links;
use crate::identity::Identity;
use crate::lending::is_inference;
use crate::refusal::{Cause, Refusal};
use crate::seats::Share;

/// Permission for one connection to reach one destination.
pub(crate) struct Route {
    pub(crate) to: Authority,
    pub(crate) grant: Grant,
    /// The grant's, unless middleware must see all that is sent.
    pub(crate) transport: Transport,
    pub(crate) destination: Destination,
    pub(crate) links: Links,
    _share: Option<Share>,
}

impl Session {
    pub(crate) async fn route(&self, to: &Authority) -> Result<Route, Refusal> {
        self.route_as(to, None).await
    }

    /// What the policy gives this caller, or would give it if a mode had opened the destination.
    pub(crate) async fn grant(&self, to: &Authority, opened_by: Option<Mode>) -> Result<Grant, Refusal> {
        let shared = &*self.shared;
        let identity = match &shared.identifier {
            Some(identifier) => Some(self.identity.get_or_init(|| identifier.identify(self.ends)).await),
            None => None,
        };
        let paths: Vec<PathBuf> = self.programs().iter().map(|program| program.path.to_path_buf()).collect();
        let caller = match identity {
            None => Caller::Unchecked,
            Some(Identity::Observed(_)) => Caller::Programs(&paths),
            Some(Identity::Changed(_) | Identity::Unknown) => Caller::Unknown,
        };
        let grant = match opened_by {
            _ if is_inference(to) => Ok(Grant::local(INFERENCE_HOST)),
            Some(mode) => shared.policy.connect_opened(to, caller, mode.flag()),
            None => shared.policy.connect(to, caller),
        };
        grant.map_err(|denial| {
            let changed = denial.reason == Reason::CallerUnknown && matches!(identity, Some(Identity::Changed(_)));
            let cause = if changed { Cause::ProgramChanged } else { Cause::Policy(denial.reason) };
            Refusal::new(cause, denial.source)
        })
    }

    pub(crate) async fn route_as(&self, to: &Authority, opened_by: Option<Mode>) -> Result<Route, Refusal> {
        let (shared, grant, is_local) = (&*self.shared, self.grant(to, opened_by).await?, is_inference(to));
        let refuse = |cause| Refusal::new(cause, Some(grant.source().clone()));
        let chain = shared.middleware.select(&to.host);
        let transport = match (grant.transport(), chain.as_ref().and_then(Chain::forbids_tunnels)) {
            (Transport::Tunnel, Some(stop)) => {
                return Err(Refusal { source: Some(grant.source().clone()), ..stop.into() });
            }
            (_, Some(_)) => Transport::Inspect,
            (granted, None) => granted,
        };
        if grant.is_unguarded() && shared.lender.current().binds(to) {
            return Err(refuse(Fault::Unguarded.into()));
        }
        let share = shared.seats.share(to).map_err(|exceeded| refuse(Cause::Overloaded(exceeded)))?;
        let reach = Reach {
            allowed_ips: grant.allowed_ips(),
            named_exactly: grant.named_exactly(),
            from_file: grant.from_file(),
            host_port: grant.is_host_port(),
        };
        let mut destination = match is_local {
            true => Destination::local(to.clone()),
            false => shared.network.check(to, reach).await.map_err(|error| refuse(Cause::Address(error)))?,
        };
        if grant.is_tcp() {
            destination.keep_to_addresses();
        }
        Ok(Route { to: to.clone(), grant, transport, destination, links: Links::default(), _share: Some(share) })
    }
}

impl Route {
    /// The way to a service that the supervisor calls for the client of this route.
    pub(crate) fn onward(&self, to: &Authority, destination: Destination) -> Self {
        let (to, grant, links) = (to.clone(), self.grant.clone(), Links::default());
        Self { to, grant, transport: self.transport, destination, links, _share: None }
    }

    /// Whether a secret may be sent: with TLS, or else to a private address and not where TLS was surely meant.
    pub(crate) fn is_protected(&self, tls: bool) -> bool {
        tls || !(self.destination.is_public() || self.to.port == 443)
    }

    /// A refusal of traffic on this route.
    pub(crate) fn refuse(&self, cause: impl Into<Cause>) -> Refusal {
        Refusal::new(cause.into(), Some(self.grant.source().clone()))
    }
}
