//! This module provides an in-memory tonic middleware service, which follows a script and records
//! what it is sent.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::sync::{Notify, mpsc};
use tokio::task::AbortHandle;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use weir_l7::Authority;
use weir_middleware::{GrpcError, ServiceConnector, ServiceStream};
use weir_net::BoxedFuture;
use weir_proto::middleware::web_socket_message_result::Replacement;
use weir_proto::middleware::web_socket_session_event::Event;
pub(super) use weir_proto::middleware::web_socket_session_event_result::Result as Outcome;
use weir_proto::middleware::*;

use super::results::{SERVICE_TEXT, allow};
use crate::tests::harness::PIPE_BYTES;

/// The size of the largest gRPC message in the middleware protocol: a payload of 4 MiB and
/// everything around it.
pub(super) const MAX_ENVELOPE_BYTES: usize = 4_493_376;

/// A middleware service. Clones share one script.
#[derive(Clone, Default)]
pub(super) struct MockService(Arc<Mutex<Script>>);

/// Connects to mock services by port. Port 1 is the first service.
pub(super) struct MockConnector(pub(super) Vec<MockService>);

/// Says how a mock service behaves, and holds what it has received.
pub(super) struct Script {
    pub(super) availability: Availability,
    pub(super) manifest: MiddlewareManifest,
    pub(super) accepts_config: bool,
    /// The service waits this long before each response.
    pub(super) delay: Duration,
    pub(super) preflight: Behavior,
    /// This is the behaviour for a message, or for a request that is not an upgrade.
    pub(super) behavior: Behavior,
    /// Whether the service keeps a stream open after `session_end`.
    pub(super) lingers: bool,
    pub(super) requests: Vec<HttpRequestEvaluation>,
    pub(super) events: Vec<Event>,
    pub(super) connections: Vec<AbortHandle>,
    /// Notifying this stops the service's connections without closing them.
    pub(super) freeze: Arc<Notify>,
}

#[derive(Clone, Copy)]
pub(super) enum Availability {
    Up,
    Down,
    /// A connection attempt never completes.
    Unreachable,
}

#[derive(Clone)]
pub(super) enum Behavior {
    /// The service returns this result. In a session, its fields are copied into the kind of result
    /// that is due.
    Respond(HttpRequestResult),
    /// The service sends these results, whatever kind is due.
    Send(Vec<Outcome>),
    Hang,
    Error,
    Crash,
}

impl Default for Script {
    fn default() -> Self {
        let binding = |operation: SupervisorMiddlewareOperation| MiddlewareBinding {
            operation: operation.into(),
            phase: SupervisorMiddlewarePhase::PreCredentials.into(),
            max_payload_bytes: 4 << 20,
            ..<_>::default()
        };
        Self {
            availability: Availability::Up,
            manifest: MiddlewareManifest {
                name: SERVICE_TEXT.into(),
                bindings: [
                    SupervisorMiddlewareOperation::HttpRequest,
                    SupervisorMiddlewareOperation::WebsocketMessage,
                ]
                .map(binding)
                .into(),
                ..<_>::default()
            },
            accepts_config: true,
            delay: Duration::ZERO,
            preflight: Behavior::Respond(allow()),
            behavior: Behavior::Respond(allow()),
            lingers: false,
            requests: Vec::new(),
            events: Vec::new(),
            connections: Vec::new(),
            freeze: Arc::default(),
        }
    }
}

impl ServiceConnector for MockConnector {
    fn connect<'a>(
        &'a self,
        to: &'a Authority,
    ) -> BoxedFuture<'a, Result<Box<dyn ServiceStream>, GrpcError>> {
        let service = &self.0[usize::from(to.port) - 1];
        let availability = service.script().availability;
        Box::pin(async move {
            match availability {
                Availability::Up => Ok(Box::new(service.accept()) as Box<dyn ServiceStream>),
                Availability::Down => Err(GrpcError::Connect(ErrorKind::ConnectionRefused)),
                Availability::Unreachable => std::future::pending().await,
            }
        })
    }
}

impl MockService {
    pub(super) fn script(&self) -> MutexGuard<'_, Script> {
        self.0.lock().unwrap()
    }

    pub(super) fn respond_with(&self, result: HttpRequestResult) {
        self.script().behavior = Behavior::Respond(result);
    }

    /// Returns the reason in each `session_end` event so far.
    pub(super) fn end_reasons(&self) -> Vec<WebSocketSessionEndReason> {
        let reason = |event: &Event| {
            if let Event::SessionEnd(end) = event {
                Some(end.reason())
            } else {
                None
            }
        };
        self.script().events.iter().filter_map(reason).collect()
    }

    fn accept(&self) -> DuplexStream {
        let (client, mut client_side) = duplex(PIPE_BYTES);
        let (mut server_side, server) = duplex(PIPE_BYTES);
        let incoming = stream::iter([Ok::<_, Infallible>(server)]).chain(stream::pending());
        tokio::spawn(
            tonic::transport::Server::builder().serve_with_incoming(self.clone(), incoming),
        );
        let freeze = Arc::clone(&self.script().freeze);
        let relay = tokio::spawn(async move {
            tokio::select! {
                _ = copy_bidirectional(&mut client_side, &mut server_side) => {}
                () = freeze.notified() => std::future::pending().await,
            }
        });
        self.script().connections.push(relay.abort_handle());
        client
    }

    /// Waits for the scripted delay, and then carries out a failure. A behaviour that sends results
    /// is returned to the caller.
    async fn perform(&self, behavior: Behavior) -> Result<Behavior, Status> {
        let delay = self.script().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        match behavior {
            Behavior::Respond(_) | Behavior::Send(_) => return Ok(behavior),
            Behavior::Error => return Err(Status::internal(SERVICE_TEXT)),
            Behavior::Crash => self
                .script()
                .connections
                .iter()
                .for_each(AbortHandle::abort),
            Behavior::Hang => {}
        }
        std::future::pending().await
    }

    async fn evaluate_request(
        self,
        request: HttpRequestEvaluation,
    ) -> Result<HttpRequestResult, Status> {
        let is_upgrade = request
            .headers
            .iter()
            .any(|header| header.name == "sec-websocket-key");
        self.script().requests.push(request);
        if is_upgrade {
            return Ok(allow());
        }
        let behavior = self.script().behavior.clone();
        let Behavior::Respond(result) = self.perform(behavior).await? else {
            panic!("that is for sessions")
        };
        Ok(result)
    }

    async fn evaluate_session(
        self,
        mut events: Streaming<WebSocketSessionEvent>,
        results: ResultSender,
    ) {
        while let Ok(Some(WebSocketSessionEvent { event: Some(event) })) = events.message().await {
            self.script().events.push(event.clone());
            let (behavior, sequence) = match event {
                Event::Preflight(_) => (self.script().preflight.clone(), None),
                Event::Message(message) => (self.script().behavior.clone(), Some(message.sequence)),
                Event::SessionStart(_) | Event::SessionEnd(_) => continue,
            };
            let outcomes = match self.perform(behavior).await {
                Ok(Behavior::Respond(result)) => vec![session_result(result, sequence)],
                Ok(Behavior::Send(outcomes)) => outcomes,
                other => {
                    drop(results.send(Err(other.err().unwrap())).await);
                    return;
                }
            };
            for outcome in outcomes {
                drop(
                    results
                        .send(Ok(WebSocketSessionEventResult {
                            result: Some(outcome),
                        }))
                        .await,
                );
            }
        }
        if self.script().lingers {
            results.closed().await;
        }
    }
}

type ResultSender = mpsc::Sender<Result<WebSocketSessionEventResult, Status>>;

/// Converts `result` into the result for message number `sequence`, or for a preflight if that is
/// `None`.
pub(super) fn session_result(result: HttpRequestResult, sequence: Option<u64>) -> Outcome {
    let HttpRequestResult {
        decision,
        reason,
        reason_code,
        findings,
        metadata,
        body,
        has_body,
        ..
    } = result;
    let Some(sequence) = sequence else {
        let action = if decision == Decision::Deny as i32 {
            WebSocketPreflightAction::Deny as i32
        } else {
            decision
        };
        return Outcome::PreflightDecision(WebSocketPreflightDecision {
            action,
            reason,
            reason_code,
            findings,
            metadata,
        });
    };
    let replacement = if has_body {
        Some(Replacement::Text(String::from_utf8(body.into()).unwrap()))
    } else {
        None
    };
    let result = WebSocketMessageResult {
        sequence,
        decision,
        replacement,
        reason,
        reason_code,
        findings,
        metadata,
    };
    Outcome::MessageResult(result)
}

/// Adapts a function to a method of the gRPC service.
struct Method<F>(F);

impl<A, R, F: FnMut(A) -> Answer, Answer: Future<Output = Result<R, Status>> + Send + 'static>
    tower_service::Service<Request<A>> for Method<F>
{
    type Response = Response<R>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<R>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<A>) -> Self::Future {
        let answer = self.0(request.into_inner());
        Box::pin(async { answer.await.map(Response::new) })
    }
}

fn grpc<R: prost::Message + 'static, A: prost::Message + Default + 'static>()
-> Grpc<ProstCodec<R, A>> {
    Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_ENVELOPE_BYTES)
}

impl tower_service::Service<http::Request<Body>> for MockService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: http::Request<Body>) -> Self::Future {
        let service = self.clone();
        Box::pin(async move {
            let describe = |(): ()| std::future::ready(Ok(service.script().manifest.clone()));
            let validate = |_: ValidateConfigRequest| {
                std::future::ready(Ok(ValidateConfigResponse {
                    valid: service.script().accepts_config,
                    reason: SERVICE_TEXT.into(),
                }))
            };
            let session = |events| {
                let (sender, mut results) = mpsc::channel(16);
                tokio::spawn(service.clone().evaluate_session(events, sender));
                std::future::ready(Ok(stream::poll_fn(move |cx| results.poll_recv(cx))))
            };
            Ok(
                match call
                    .uri()
                    .path()
                    .strip_prefix("/openshell.middleware.v1.SupervisorMiddleware/")
                    .unwrap()
                {
                    "Describe" => grpc().unary(Method(describe), call).await,
                    "ValidateConfig" => grpc().unary(Method(validate), call).await,
                    "EvaluateHttpRequest" => {
                        grpc()
                            .unary(
                                Method(|request| service.clone().evaluate_request(request)),
                                call,
                            )
                            .await
                    }
                    "EvaluateWebSocketSession" => grpc().streaming(Method(session), call).await,
                    other => panic!("no method {other}"),
                },
            )
        })
    }
}
