//! This module describes how the requests on one client connection get their route.

use std::sync::Arc;

use weir_l7::Authority;

use super::route::{Route, RouteCache};
use super::session::ClientSession;
use crate::error::{ErrorKind, ProxyError};

/// Says how the requests on a connection get their route. `tls` means that the client's TLS is
/// terminated.
pub(crate) enum RoutingMode {
    /// The client is talking to the explicit proxy, and each request names its own destination.
    ForwardProxy { cache: RouteCache },
    /// The connection was allowed when it was opened, and all its requests use that route.
    Routed { route: Arc<Route>, tls: bool },
    /// The destination is fixed, but each request is routed separately. This is for policy.local,
    /// `--learn` and `--ask`.
    Undecided {
        authority: Authority,
        tls: bool,
        cache: RouteCache,
    },
    /// The connection was rejected, and is served only so that its client can read the error.
    Rejected {
        authority: Authority,
        error: ProxyError,
    },
}

impl RoutingMode {
    /// Returns the connection's destination. For the explicit proxy, that is the destination of its
    /// latest request.
    pub(crate) fn authority(&self) -> Option<Authority> {
        match self {
            Self::ForwardProxy { cache } => cache.authority(),
            Self::Routed { route, .. } => Some(route.authority.clone()),
            Self::Undecided { authority, .. } | Self::Rejected { authority, .. } => {
                Some(authority.clone())
            }
        }
    }

    pub(crate) fn is_forward_proxy(&self) -> bool {
        matches!(self, Self::ForwardProxy { .. })
    }

    pub(crate) fn is_tls(&self) -> bool {
        matches!(
            self,
            Self::Routed { tls: true, .. } | Self::Undecided { tls: true, .. }
        )
    }

    /// Runs `wait` on a connection that has no open request. Returns `None` if a reload denies the
    /// connection first.
    pub(crate) async fn unless_revoked<T>(
        &self,
        session: &ClientSession,
        wait: impl Future<Output = T>,
    ) -> Option<T> {
        let Self::Routed { route, .. } = self else {
            return Some(wait.await);
        };
        tokio::select! {
            biased;
            output = wait => Some(output),
            () = session.revoked_while_idle(route) => None,
        }
    }

    /// Records an error that happened before there was a valid request, and returns the error to
    /// send to the client.
    ///
    /// A connection that has already been rejected keeps its first error, and gets no second
    /// record.
    pub(crate) fn reject(&self, session: &ClientSession, kind: ErrorKind) -> ProxyError {
        match self {
            Self::ForwardProxy { .. } => session.reject(None, kind),
            Self::Routed { route, .. } => {
                let error = route.error(kind);
                session.record_reset(route, &error);
                error
            }
            Self::Undecided { authority, .. } => session.reject(Some(authority), kind),
            Self::Rejected { error, .. } => error.clone(),
        }
    }
}
