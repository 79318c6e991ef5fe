//! This module defines [`ClientSession`], through which every stage gets routes and reports
//! decisions for one client.
//!
//! The caller is the process that opened the connection. A grant is the policy's permission for
//! that caller to reach a host, and a route adds the host's checked addresses.

use std::path::Path;
use std::sync::Arc;

use tokio::sync::OnceCell;
use weir_advisor::{Advisor, AdvisorMode};
use weir_audit::CallerProcess;
use weir_l7::Authority;
use weir_limits::Limits;
use weir_policy::Grant;

use super::route::{Route, RouteBasis, RouteCache, RouteSnapshot};
use super::router::{RouteQuery, Router};
use crate::caller::{CallerIdentifier, CallerIdentity, SocketAddrs};
use crate::error::{ErrorKind, ProxyError};
use crate::report::context::AuditContext;
use crate::report::reporter::Reporter;
use crate::resources::Resources;

/// The services that all client sessions use.
pub(crate) struct SessionServices {
    pub(crate) resources: Resources,
    pub(crate) router: Router,
    pub(crate) reporter: Arc<Reporter>,
    /// This is `None` if callers are not identified.
    pub(crate) identifier: Option<Arc<CallerIdentifier>>,
}

/// The state of one client connection that does not depend on its protocol: its addresses and its
/// caller.
pub(crate) struct ClientSession {
    services: Arc<SessionServices>,
    addrs: SocketAddrs,
    /// The caller is identified when the policy first needs it.
    identity: OnceCell<CallerIdentity>,
    /// This caches the latest route that `--learn` allowed.
    learned_route: RouteCache,
}

impl ClientSession {
    /// Creates a session. `identity` is given if the caller is already known, as it is for a VM's
    /// connections.
    pub(crate) fn new(
        services: &Arc<SessionServices>,
        addrs: SocketAddrs,
        identity: Option<CallerIdentity>,
    ) -> Self {
        Self {
            services: Arc::clone(services),
            addrs,
            identity: OnceCell::new_with(identity),
            learned_route: RouteCache::default(),
        }
    }

    pub(crate) fn resources(&self) -> &Resources {
        &self.services.resources
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.services.resources.limits
    }

    pub(crate) fn router(&self) -> &Router {
        &self.services.router
    }

    pub(crate) fn reporter(&self) -> &Reporter {
        &self.services.reporter
    }

    pub(crate) fn advisor(&self) -> &Advisor {
        &self.services.router.advisor
    }

    /// Returns the path of the caller's executable, if the caller has been identified.
    pub(crate) fn caller_path(&self) -> Option<&Path> {
        self.programs().first().map(|program| &*program.path)
    }

    fn programs(&self) -> &[CallerProcess] {
        self.identity.get().map_or(&[], CallerIdentity::programs)
    }

    /// Identifies the caller if that has not been done yet, and builds the query for a route.
    async fn query<'a>(&'a self, authority: &'a Authority, basis: RouteBasis) -> RouteQuery<'a> {
        let identity = match &self.services.identifier {
            Some(identifier) => Some(
                self.identity
                    .get_or_init(|| identifier.identify(self.addrs))
                    .await,
            ),
            None => None,
        };
        RouteQuery {
            authority,
            identity,
            basis,
        }
    }

    /// Evaluates a destination under the current policy, without resolving it.
    pub(crate) async fn grant(
        &self,
        authority: &Authority,
        basis: RouteBasis,
    ) -> Result<Grant, ProxyError> {
        let query = self.query(authority, basis).await;
        query.evaluate(&self.router().generations.current().policy)
    }

    /// Evaluates a destination, resolves it and checks its addresses.
    pub(crate) async fn route(
        &self,
        authority: &Authority,
        basis: RouteBasis,
    ) -> Result<Route, ProxyError> {
        let query = self.query(authority, basis).await;
        self.router().route(query).await
    }

    /// Returns the route in `cache` if it leads to `authority`, and otherwise creates and caches a
    /// new one.
    pub(crate) async fn cached_route(
        &self,
        cache: &RouteCache,
        authority: &Authority,
        basis: RouteBasis,
    ) -> Result<Arc<Route>, ProxyError> {
        let route = match cache.take(authority) {
            Some(route) => route,
            None => Arc::new(Box::pin(self.route(authority, basis)).await?),
        };
        cache.put(Arc::clone(&route));
        Ok(route)
    }

    /// Returns a route to a destination that only `--learn` allows.
    pub(crate) async fn learned_route(
        &self,
        authority: &Authority,
    ) -> Result<Arc<Route>, ProxyError> {
        self.cached_route(
            &self.learned_route,
            authority,
            RouteBasis::Advisor(AdvisorMode::Learn),
        )
        .await
    }

    /// Returns the current generation, together with `route` as that generation evaluates it.
    pub(crate) async fn snapshot(&self, route: &Arc<Route>) -> Result<RouteSnapshot, ProxyError> {
        self.router().renew(route, self.identity.get()).await
    }

    /// Returns whether the current generation lets `route` relay a protocol other than HTTP.
    pub(crate) fn may_relay(&self, route: &Route, tls: bool) -> bool {
        route.may_relay(&self.router().generations.current(), tls)
    }

    /// Waits until a reload denies `route`, or until `recheck` rejects the route as a reload has
    /// left it.
    pub(crate) async fn revoked(
        &self,
        route: &Arc<Route>,
        mut recheck: impl FnMut(&RouteSnapshot) -> Result<(), ProxyError>,
    ) -> ProxyError {
        let mut reloads = self.router().generations.subscribe();
        let mut checked_number = route.generation_number;
        loop {
            // This cannot fail, because the session keeps the sender alive.
            let _ = reloads
                .wait_for(|current| current.number != checked_number)
                .await
                .map(drop);

            let snapshot = match Box::pin(self.snapshot(route)).await {
                Ok(snapshot) => snapshot,
                Err(error) => return error,
            };
            if let Err(error) = recheck(&snapshot) {
                return error;
            }
            checked_number = snapshot.route.generation_number;
        }
    }

    /// Waits until a reload denies the route of a connection that has no open request, and records
    /// the reset.
    pub(crate) async fn revoked_while_idle(&self, route: &Arc<Route>) {
        let error = self.revoked(route, |_| Ok(())).await;
        self.record_reset(route, &error.into_revoked());
    }

    /// Returns the context for reporting a decision about this client.
    pub(crate) fn audit_context<'a>(
        &'a self,
        authority: Option<&'a Authority>,
    ) -> AuditContext<'a> {
        AuditContext {
            programs: self.programs(),
            authority,
            ..self.reporter().context(self.addrs.client)
        }
    }

    /// Records the rejection of a connection that has no route, and returns the error.
    pub(crate) fn reject(&self, authority: Option<&Authority>, kind: ErrorKind) -> ProxyError {
        let error = ProxyError::from(kind);
        self.reporter()
            .record_error(&self.audit_context(authority), &error);
        error
    }

    /// Records the abnormal end of a connection that was allowed.
    pub(crate) fn record_reset(&self, route: &Route, error: &ProxyError) {
        self.reporter()
            .record_reset(&self.audit_context(Some(&route.authority)), error);
    }
}
