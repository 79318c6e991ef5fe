//! The way that a connection came in, which says where its requests go.

use std::sync::Arc;

use weir_l7::Authority;

use crate::ClientSession;
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::{Latest, Route};

/// How the requests of a connection find their destination.
pub(crate) enum RoutingMode {
    /// Each names its own.
    Proxy(Latest),
    /// All go where the connection was opened to.
    Opened { route: Arc<Route>, tls: bool },
    /// All go where the connection was opened to, but each has yet to be given a route.
    Undecided { to: Authority, tls: bool, latest: Latest },
    /// Nowhere: the connection is served only so that its client can read why.
    Refused { to: Authority, refusal: ProxyError },
}

impl RoutingMode {
    pub(crate) fn destination(&self) -> Option<Authority> {
        match self {
            Self::Proxy(latest) => latest.destination(),
            Self::Opened { route, .. } => Some(route.to.clone()),
            Self::Undecided { to, .. } | Self::Refused { to, .. } => Some(to.clone()),
        }
    }

    /// Waits for a client that has no request open, unless a reload denies the connection first.
    pub(crate) async fn unless_revoked<T>(&self, session: &ClientSession, next: impl Future<Output = T>) -> Option<T> {
        let Self::Opened { route, .. } = self else { return Some(next.await) };
        tokio::select! {
            biased;
            next = next => Some(next),
            () = session.revoked_unused(route) => None,
        }
    }

    pub(crate) fn is_tls(&self) -> bool {
        matches!(self, Self::Opened { tls: true, .. } | Self::Undecided { tls: true, .. })
    }

    /// Records the refusal of something that never became a request. A refused connection keeps its first reason.
    pub(crate) fn refuse(&self, session: &ClientSession, cause: ErrorKind) -> ProxyError {
        match self {
            Self::Refused { refusal, .. } => refusal.clone(),
            Self::Opened { route, .. } => session.cut(route, cause),
            Self::Undecided { to, .. } => session.refuse(Some(to), cause),
            Self::Proxy(_) => session.refuse(None, cause),
        }
    }
}

impl ClientSession {
    /// Records the refusal of a connection that has no route.
    pub(crate) fn refuse(&self, to: Option<&Authority>, cause: ErrorKind) -> ProxyError {
        let refusal = cause.into();
        self.shared.refused(&self.attempt(to), &refusal);
        refusal
    }

    /// Records the end of a connection that was allowed.
    pub(crate) fn cut(&self, route: &Route, cause: ErrorKind) -> ProxyError {
        let refusal = route.refuse(cause);
        self.shared.cut(&self.attempt(Some(&route.to)), &refusal);
        refusal
    }
}
