//! This module defines an admitted client connection, as the HTTP/1 and HTTP/2 front ends see it.

use std::sync::Arc;

use weir_limits::Deadline;
use weir_limits::http::KEEP_ALIVE;

use super::client_token::ClientToken;
use crate::admission::connections::ConnectionPermit;
use crate::admission::streams::StreamAdmission;
use crate::pipeline::Pipeline;
use crate::relay::websocket::WebSocketRelay;
use crate::routing::mode::RoutingMode;
use crate::routing::session::ClientSession;

/// The services that the HTTP front ends use.
pub(crate) struct HttpServices {
    pub(crate) client_token: ClientToken,
    pub(crate) streams: Arc<StreamAdmission>,
    pub(crate) pipeline: Pipeline,
    pub(crate) websockets: WebSocketRelay,
}

/// A client connection that has been admitted. The tasks of its HTTP/2 streams share it.
pub(super) struct ClientConnection {
    pub(super) session: ClientSession,
    pub(super) permit: ConnectionPermit,
    pub(super) http: Arc<HttpServices>,
}

impl ClientConnection {
    /// Waits for `next_request` on a connection that has no open request.
    ///
    /// Returns `None` if the connection must close instead, because the keep-alive timeout expired,
    /// a reload denied it, or admission control evicted it.
    pub(super) async fn while_idle<T>(
        &self,
        routing: &RoutingMode,
        next_request: impl Future<Output = T>,
    ) -> Option<T> {
        let keep_alive = Deadline::idle(self.session.limits(), KEEP_ALIVE);
        let wait = routing.unless_revoked(&self.session, keep_alive.run(next_request));
        let unless_evicted = self.permit.while_idle(routing.authority(), wait).await;
        let unless_revoked = unless_evicted?;
        let unless_timed_out = unless_revoked?;
        unless_timed_out.ok()
    }
}
