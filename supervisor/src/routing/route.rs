//! This module defines [`Route`], the proof that one client connection may reach one destination.
//!
//! A generation is one loaded configuration. After a reload has replaced it, each route is
//! evaluated again.

use std::sync::{Arc, Mutex};

use weir_advisor::AdvisorMode;
use weir_l7::Authority;
use weir_limits::lock;
use weir_net::Destination;
use weir_policy::{ConnectionMode, Grant};

use crate::admission::per_host::HostPermit;
use crate::error::{ErrorKind, ProxyError};
use crate::generation::Generation;
use crate::ports::is_web_port;
use crate::upstream::connections::{UpstreamConnections, UpstreamTarget};

/// The permission for one client connection to reach one destination. Only the router can create
/// it.
///
/// A route records the number of the generation that allowed it, and does not keep that generation
/// alive.
pub(crate) struct Route {
    /// The host and port that the client asked for.
    pub(crate) authority: Authority,
    /// The policy's rules for this caller and destination.
    pub(crate) grant: Grant,
    /// This is the grant's mode, unless middleware must see everything that is sent.
    pub(crate) connection_mode: ConnectionMode,
    /// The resolved and checked addresses.
    pub(crate) destination: Destination,
    pub(crate) connections: Arc<UpstreamConnections>,
    pub(crate) generation_number: u64,
    pub(super) basis: RouteBasis,
    /// This counts the connection against its host's share of the connection limit.
    pub(super) host_permit: Arc<HostPermit>,
    /// This caches the route as it was evaluated again after the latest reload.
    pub(super) renewed: Mutex<Option<Arc<Route>>>,
}

/// Says what a destination is evaluated under.
#[derive(Clone, Copy)]
pub(crate) enum RouteBasis {
    /// The policy decides as it is written.
    Policy,
    /// `--learn` or `--ask` allows the destination in the absence of a rule, as though `--allow`
    /// named it.
    Advisor(AdvisorMode),
}

/// A route together with the generation that allowed it.
///
/// A request takes one snapshot, and reads its rules, middleware and credentials from it. The
/// stages therefore cannot see different generations.
pub(crate) struct RouteSnapshot {
    pub(crate) route: Arc<Route>,
    pub(crate) generation: Arc<Generation>,
}

/// Caches the route that a connection used last, because its next request usually has the same
/// destination.
#[derive(Default)]
pub(crate) struct RouteCache(Mutex<Option<Arc<Route>>>);

impl Route {
    /// Returns an error of this kind that names the policy entry which allowed the route.
    pub(crate) fn error(&self, kind: impl Into<ErrorKind>) -> ProxyError {
        ProxyError::new(kind.into(), Some(self.grant.source().clone()))
    }

    /// Returns what the upstream stage needs in order to connect, with or without TLS.
    pub(crate) fn upstream(&self, tls: bool) -> UpstreamTarget<'_> {
        UpstreamTarget {
            authority: &self.authority,
            destination: &self.destination,
            connections: &self.connections,
            tls,
        }
    }

    /// Returns whether a rule, a secret or middleware applies to the route, so that its traffic has
    /// to be parsed.
    pub(crate) fn must_inspect(&self, generation: &Generation) -> bool {
        self.connection_mode == ConnectionMode::Inspect
            || generation.credentials.is_bound_to(&self.authority)
            || generation.middleware.select(&self.authority.host).is_some()
    }

    /// Returns whether a protocol other than HTTP may be relayed. `tls` means that the client's TLS
    /// was terminated.
    pub(crate) fn may_relay(&self, generation: &Generation, tls: bool) -> bool {
        let needs_inspection = if tls {
            self.must_inspect(generation)
        } else {
            self.connection_mode == ConnectionMode::Inspect
        };
        // On the web ports, bytes that weir does not recognize might still mean HTTP to the
        // upstream.
        !needs_inspection
            && (self.connection_mode == ConnectionMode::Tunnel || !is_web_port(self.authority.port))
    }

    /// Returns this route, or its cached renewal, if generation `number` is the one that allowed
    /// it.
    pub(super) fn for_generation(self: &Arc<Self>, number: u64) -> Option<Arc<Self>> {
        if self.generation_number == number {
            return Some(Arc::clone(self));
        }
        lock(&self.renewed)
            .clone()
            .filter(|renewed| renewed.generation_number == number)
    }
}

impl RouteCache {
    /// Empties the cache, and returns the route that was in it if that leads to `authority`.
    pub(super) fn take(&self, authority: &Authority) -> Option<Arc<Route>> {
        lock(&self.0)
            .take()
            .filter(|route| route.authority == *authority)
    }

    pub(super) fn put(&self, route: Arc<Route>) {
        *lock(&self.0) = Some(route);
    }

    /// Returns the destination of the cached route.
    pub(super) fn authority(&self) -> Option<Authority> {
        lock(&self.0).as_ref().map(|route| route.authority.clone())
    }
}
