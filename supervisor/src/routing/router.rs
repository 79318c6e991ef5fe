//! This module creates routes. It evaluates the policy before it resolves a name, so a denied name
//! never reaches DNS.
//!
//! The policy's permission for one caller to reach one host is a grant, and a route is a grant
//! together with the host's checked addresses. Both come from one generation, which is one loaded
//! configuration.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use weir_advisor::{Advisor, AdvisorMode, POLICY_LOCAL_HOST, is_forbidden_host};
use weir_credentials::{CredentialError, INFERENCE_HOST, is_inference};
use weir_l7::{Authority, Host};
use weir_limits::lock;
use weir_middleware::Chain;
use weir_net::{AddressRules, Destination, DestinationError, Network};
use weir_policy::{Caller, ConnectionMode, DenyReason, Grant, Policy};

use super::route::{Route, RouteBasis, RouteSnapshot};
use crate::admission::connections::ConnectionAdmission;
use crate::caller::CallerIdentity;
use crate::error::{ErrorKind, ProxyError};
use crate::generation::{Generation, GenerationStore, NumberedGeneration};

/// Decides which destinations a caller may reach, and creates a [`Route`] to each one that is
/// allowed.
pub(crate) struct Router {
    pub(crate) generations: Arc<GenerationStore>,
    pub(crate) network: Arc<Network>,
    pub(crate) admission: Arc<ConnectionAdmission>,
    pub(crate) advisor: Arc<Advisor>,
}

/// A request for a route.
#[derive(Clone, Copy)]
pub(super) struct RouteQuery<'a> {
    pub(super) authority: &'a Authority,
    /// The caller, or `None` if callers are not identified and so `binaries` rules are off.
    pub(super) identity: Option<&'a CallerIdentity>,
    pub(super) basis: RouteBasis,
}

impl Router {
    /// Returns the `--learn` or `--ask` mode, if one is on and it is permitted to allow this
    /// destination.
    pub(crate) fn advisor_mode(&self, authority: &Authority) -> Option<AdvisorMode> {
        let mode = self.advisor.mode()?;
        let host = authority.host.as_str();
        if host == POLICY_LOCAL_HOST || is_forbidden_host(host) {
            None
        } else {
            Some(mode)
        }
    }

    /// Returns whether `name` is `host` without its DNS search domain, as `api` is for
    /// `api.corp.example`.
    pub(crate) fn is_short_name(&self, name: &Host, host: &Host) -> bool {
        self.network.is_short_name(name, host)
    }

    /// Creates a route under the current generation.
    pub(super) async fn route(&self, query: RouteQuery<'_>) -> Result<Route, ProxyError> {
        let route = self
            .build_route(query, self.generations.numbered(), None)
            .await?;
        if route.generation_number == self.generations.number() {
            return Ok(route);
        }
        // A reload happened during the DNS lookup.
        Box::pin(self.build_route(query, self.generations.numbered(), Some(&route))).await
    }

    /// Reads the current generation once, and evaluates `route` again if an earlier generation
    /// allowed it.
    pub(super) async fn renew(
        &self,
        route: &Arc<Route>,
        identity: Option<&CallerIdentity>,
    ) -> Result<RouteSnapshot, ProxyError> {
        let current = self.generations.numbered();
        if let Some(route) = route.for_generation(current.number) {
            return Ok(RouteSnapshot {
                route,
                generation: current.generation,
            });
        }

        let query = RouteQuery {
            authority: &route.authority,
            identity,
            basis: route.basis,
        };
        let renewed =
            Arc::new(Box::pin(self.build_route(query, current.clone(), Some(route))).await?);
        *lock(&route.renewed) = Some(Arc::clone(&renewed));
        Ok(RouteSnapshot {
            route: renewed,
            generation: current.generation,
        })
    }

    /// Builds a route. Given a `previous` route, this keeps its addresses and its permit, and so
    /// waits for nothing.
    async fn build_route(
        &self,
        query: RouteQuery<'_>,
        current: NumberedGeneration,
        previous: Option<&Route>,
    ) -> Result<Route, ProxyError> {
        let authority = query.authority;
        let NumberedGeneration { number, generation } = current;
        let grant = query.evaluate(&generation.policy)?;
        let connection_mode = connection_mode(&generation, &grant, authority)?;
        // A slow DNS lookup must not keep an old generation alive.
        drop(generation);

        let error = |kind| ProxyError::new(kind, Some(grant.source().clone()));
        let host_permit = match previous {
            Some(previous) => Arc::clone(&previous.host_permit),
            None => {
                let permit = self.admission.admit_to_host(&authority.host);
                Arc::new(permit.map_err(|exceeded| error(ErrorKind::Overloaded(exceeded)))?)
            }
        };
        let destination = self.check_addresses(authority, &grant, previous).await;
        let destination = destination.map_err(|cause| error(ErrorKind::Address(cause)))?;

        let connections = match previous {
            Some(previous) if previous.destination == destination => {
                Arc::clone(&previous.connections)
            }
            _ => Arc::default(),
        };
        Ok(Route {
            authority: authority.clone(),
            grant,
            connection_mode,
            destination,
            connections,
            generation_number: number,
            basis: query.basis,
            host_permit,
            renewed: Mutex::default(),
        })
    }

    /// Resolves the destination, unless a `previous` route has its addresses, and checks that
    /// `grant` allows them.
    async fn check_addresses(
        &self,
        authority: &Authority,
        grant: &Grant,
        previous: Option<&Route>,
    ) -> Result<Destination, DestinationError> {
        let rules = AddressRules {
            allowed_ips: grant.allowed_ips(),
            exact_host: grant.is_named_exactly(),
            from_policy_file: grant.matches_policy_file(),
            is_host_port: grant.is_host_port(),
        };
        let mut destination = if is_inference(authority) {
            Destination::local(authority.clone())
        } else if let Some(previous) = previous {
            self.network
                .recheck_destination(&previous.destination, rules)
                .await?
        } else {
            self.network.check_destination(authority, rules).await?
        };
        if grant.is_tcp() {
            destination.require_connect_by_address();
        }
        Ok(destination)
    }
}

impl RouteQuery<'_> {
    /// Evaluates the connection under `policy`, without resolving anything.
    pub(super) fn evaluate(&self, policy: &Policy) -> Result<Grant, ProxyError> {
        // The supervisor serves inference.local itself, so that host needs no rule.
        if is_inference(self.authority) {
            return Ok(Grant::local(INFERENCE_HOST));
        }

        let paths: Vec<PathBuf>;
        let caller = match self.identity {
            None => Caller::Unchecked,
            Some(CallerIdentity::Observed(programs)) => {
                paths = programs
                    .iter()
                    .map(|program| program.path.to_path_buf())
                    .collect();
                Caller::Programs(&paths)
            }
            Some(CallerIdentity::Changed(_) | CallerIdentity::Unknown) => Caller::Unknown,
        };
        let decision = match self.basis {
            RouteBasis::Advisor(mode) => {
                policy.evaluate_connection_as_allowed(self.authority, caller, mode.flag())
            }
            RouteBasis::Policy => policy.evaluate_connection(self.authority, caller),
        };

        decision.map_err(|denial| {
            let kind = match (denial.reason, self.identity) {
                (DenyReason::CallerUnknown, Some(CallerIdentity::Changed(_))) => {
                    ErrorKind::ProgramChanged
                }
                (reason, _) => ErrorKind::Policy(reason),
            };
            ProxyError::new(kind, denial.source)
        })
    }
}

/// Returns how the connection is to be handled, or an error if it would bypass middleware or expose
/// a credential.
fn connection_mode(
    generation: &Generation,
    grant: &Grant,
    authority: &Authority,
) -> Result<ConnectionMode, ProxyError> {
    let chain = generation.middleware.select(&authority.host);
    let mode = match (
        grant.connection_mode(),
        chain.as_ref().and_then(Chain::tunnel_error),
    ) {
        (ConnectionMode::Tunnel, Some(error)) => {
            return Err(ProxyError {
                rule: Some(grant.source().clone()),
                ..error.into()
            });
        }
        (_, Some(_)) => ConnectionMode::Inspect,
        (granted, None) => granted,
    };
    if grant.is_unsafe_for_credentials() && generation.credentials.is_bound_to(authority) {
        return Err(ProxyError::new(
            CredentialError::UninspectedEndpoint.into(),
            Some(grant.source().clone()),
        ));
    }
    Ok(mode)
}
