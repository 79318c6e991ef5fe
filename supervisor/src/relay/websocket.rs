//! This module relays a WebSocket session after its upgrade.
//!
//! If rules, middleware or secrets apply to the messages, `inspected` parses the session: the
//! client's text messages are buffered and evaluated, and the server's frames are streamed back.
//! Otherwise `passthrough` relays it unchanged.

mod client_to_server;
mod close;
mod context;
mod inspected;
mod passthrough;
pub(crate) mod secrets;
mod server_to_client;
pub(crate) mod session_policy;
mod text;
pub(crate) mod upgrade;

use std::sync::Arc;

use weir_limits::websocket::{ASSEMBLIES, ASSEMBLY_WAIT, ASSEMBLY_WAITERS};
use weir_limits::{Budget, Limits};
use weir_middleware::MiddlewareRunner;
use weir_net::{BufferedStream, Upstream};

use self::context::RelayContext;
use self::session_policy::SessionPolicy;
use self::upgrade::MessageInspection;
use crate::routing::route::Route;
use crate::routing::session::ClientSession;

/// Relays WebSocket sessions.
pub(crate) struct WebSocketRelay {
    /// This budget bounds how many text messages are being assembled at once, across all sessions.
    assemblies: Budget,
    middleware: Arc<MiddlewareRunner>,
}

/// Everything that the pipeline hands to the relay once the upstream has accepted an upgrade.
pub(crate) struct WebSocketHandoff {
    pub(crate) route: Arc<Route>,
    pub(crate) upstream: Upstream,
    pub(crate) policy: Box<SessionPolicy>,
    /// This is `None` if nothing needs to see the messages.
    pub(crate) inspection: Option<Box<MessageInspection>>,
}

impl WebSocketRelay {
    pub(crate) fn new(limits: &Limits, middleware: Arc<MiddlewareRunner>) -> Self {
        let assemblies =
            Budget::with_wait_queue(limits, ASSEMBLIES, ASSEMBLY_WAITERS, ASSEMBLY_WAIT);
        Self {
            assemblies,
            middleware,
        }
    }

    /// Relays one session until it ends.
    pub(crate) async fn run(
        &self,
        session: &ClientSession,
        client: BufferedStream,
        handoff: Box<WebSocketHandoff>,
    ) {
        let route = &handoff.route;
        let Some(mut inspection) = handoff.inspection else {
            return passthrough::relay(
                session,
                client,
                handoff.upstream.stream,
                route,
                &handoff.policy,
            )
            .await;
        };
        let stages = inspection.stages.take();
        let context = RelayContext::new(
            session,
            route,
            &inspection,
            &self.assemblies,
            &self.middleware,
        );
        inspected::relay(
            &context,
            client,
            handoff.upstream.stream,
            &handoff.policy,
            stages,
        )
        .await;
    }
}
