//! This module assembles a supervisor. It is the one place that decides which stage gets which
//! state.

use std::sync::Arc;

use tokio::sync::watch;
use weir_advisor::Advisor;
use weir_audit::AuditLog;
use weir_credentials::TokenCache;
use weir_limits::{Budget, BufferPool, http2};
use weir_middleware::MiddlewareRunner;
use weir_net::{CertificateAuthority, Network};

use crate::admission::connections::ConnectionAdmission;
use crate::admission::listener_health::ListenerHealth;
use crate::admission::streams::StreamAdmission;
use crate::caller::{CallerIdentifier, CallerSource};
use crate::dns::NameServer;
use crate::generation::{Generation, GenerationStore};
use crate::ingress::admin::{AdminServer, SupervisorStatus};
use crate::ingress::client::HttpServices;
use crate::ingress::client_token::ClientToken;
use crate::ingress::connection::ConnectionHandler;
use crate::ingress::listener::Acceptor;
use crate::ingress::tls::TlsTerminator;
use crate::pipeline::Pipeline;
use crate::pipeline::dispatch::Dispatcher;
use crate::pipeline::inject::Injector;
use crate::relay::websocket::WebSocketRelay;
use crate::report::context::CliCommand;
use crate::report::reporter::Reporter;
use crate::resources::Resources;
use crate::response::sse_sessions::SseSessions;
use crate::routing::router::Router;
use crate::routing::session::SessionServices;
use crate::upstream::connector::Connector;

/// The inputs from which a supervisor is built.
pub struct SupervisorParts {
    /// The configuration to start with.
    pub generation: Generation,
    /// The buffer pool, which also supplies the limits. `network` must use the same pool.
    pub buffers: BufferPool,
    /// The resolver and dialer for upstreams.
    pub network: Network,
    /// The CA that issues certificates for the hosts whose TLS is terminated.
    pub ca: CertificateAuthority,
    /// The audit log, if there is one.
    pub log: Option<AuditLog>,
    /// The sockets and processes among which callers are identified. `None` turns `binaries` rules
    /// off.
    pub callers: Option<CallerSource>,
    /// The command that runs the supervisor, which determines the flags that hints may suggest.
    pub command: CliCommand,
}

/// The handles that the methods of `Supervisor` work through. No stage has access to this struct.
pub(crate) struct Components {
    pub(crate) acceptor: Arc<Acceptor>,
    pub(crate) admin: Arc<AdminServer>,
    pub(crate) sessions: Arc<SessionServices>,
    pub(crate) generations: Arc<GenerationStore>,
    pub(crate) network: Arc<Network>,
    pub(crate) tokens: Arc<TokenCache>,
}

impl Components {
    pub(super) fn assemble(parts: SupervisorParts) -> Self {
        let SupervisorParts {
            generation,
            buffers,
            network,
            ca,
            log,
            callers,
            command,
        } = parts;
        let resources = Resources::new(buffers);
        let limits = &resources.limits;

        // Each of these is used by more than one stage.
        let generations = Arc::new(GenerationStore::new(generation));
        let network = Arc::new(network);
        let advisor = Arc::new(Advisor::new(limits));
        let reporter = Arc::new(Reporter::new(limits, log, Arc::clone(&advisor), command));
        let admission = Arc::new(ConnectionAdmission::new(limits));
        let health = Arc::new(ListenerHealth::default());
        let http2_connections = Budget::new(limits, http2::CONNECTIONS);
        let connector = Arc::new(Connector::new(
            Arc::clone(&network),
            http2_connections.clone(),
            limits,
        ));
        let tokens = Arc::new(TokenCache::new(Arc::clone(&network), limits));

        let injector = Injector {
            tokens: Arc::clone(&tokens),
            network: Arc::clone(&network),
        };
        let http = Arc::new(http_services(&resources, injector, Arc::clone(&connector)));
        let tls = TlsTerminator {
            ca,
            connector: Arc::clone(&connector),
            http2_connections: http2_connections.clone(),
        };
        let handler = ConnectionHandler {
            connector,
            tls,
            http2_connections,
        };
        let name_server = NameServer::new(
            limits,
            Arc::clone(&network),
            Arc::clone(&generations),
            Arc::clone(&advisor),
            Arc::clone(&reporter),
        );

        let admin = Arc::new(AdminServer {
            buffers: resources.buffers.clone(),
            health: Arc::clone(&health),
            supervisor: Some(SupervisorStatus {
                admission: Arc::clone(&admission),
                generations: Arc::clone(&generations),
                reporter: Arc::clone(&reporter),
            }),
        });

        let router = Router {
            generations: Arc::clone(&generations),
            network: Arc::clone(&network),
            admission: Arc::clone(&admission),
            advisor,
        };
        let identifier = callers.map(|source| Arc::new(CallerIdentifier::new(source, limits)));
        let sessions = Arc::new(SessionServices {
            resources,
            router,
            reporter,
            identifier,
        });

        let acceptor = Arc::new(Acceptor {
            admission,
            health,
            suspended: watch::Sender::new(false),
            sessions: Arc::clone(&sessions),
            name_server,
            handler,
            http,
        });
        Self {
            acceptor,
            admin,
            sessions,
            generations,
            network,
            tokens,
        }
    }
}

/// Assembles the pipeline and the other services that the HTTP front ends use.
fn http_services(
    resources: &Resources,
    injector: Injector,
    connector: Arc<Connector>,
) -> HttpServices {
    let middleware = Arc::new(MiddlewareRunner::new(&resources.limits, &resources.pools));
    let sse_sessions = Arc::new(SseSessions::default());
    let dispatcher = Dispatcher {
        injector,
        connector,
        middleware: Arc::clone(&middleware),
        sse_sessions: Arc::clone(&sse_sessions),
    };
    HttpServices {
        client_token: ClientToken::default(),
        streams: Arc::new(StreamAdmission::new(&resources.buffers)),
        websockets: WebSocketRelay::new(&resources.limits, Arc::clone(&middleware)),
        pipeline: Pipeline {
            middleware,
            dispatcher,
            sse_sessions,
        },
    }
}
