//! A tonic service in memory, which does what it is told and remembers what it was sent.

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
use weir_middleware::{CallError, Connect, Stream};
use weir_net::Pending;
use weir_proto::middleware::web_socket_message_result::Replacement;
use weir_proto::middleware::web_socket_session_event::Event;
pub(super) use weir_proto::middleware::web_socket_session_event_result::Result as Outcome;
use weir_proto::middleware::*;

use super::{OWN_WORDS, allow};
use crate::tests::rig::PIPE;

#[derive(Clone, Default)]
pub(super) struct Guard(Arc<Mutex<Script>>);

/// The services by port, from 1.
pub(super) struct Guards(pub(super) Vec<Guard>);

pub(super) struct Script {
    pub(super) presence: Presence,
    pub(super) manifest: MiddlewareManifest,
    pub(super) accepts_config: bool,
    /// Before each act.
    pub(super) delay: Duration,
    pub(super) preflight: Act,
    /// On a message, or a request that is not an upgrade.
    pub(super) act: Act,
    /// Whether it keeps a stream open after `session_end`.
    pub(super) lingers: bool,
    pub(super) requests: Vec<HttpRequestEvaluation>,
    pub(super) events: Vec<Event>,
    pub(super) connections: Vec<AbortHandle>,
    /// Stops its connections without closing them.
    pub(super) freeze: Arc<Notify>,
}

#[derive(Clone, Copy)]
pub(super) enum Presence {
    Up,
    Down,
    /// A connection attempt gets no answer.
    Lost,
}

#[derive(Clone)]
pub(super) enum Act {
    /// In a session, the same fields of the result that is due.
    Answer(HttpRequestResult),
    /// These, whatever is due.
    Send(Vec<Outcome>),
    Silence,
    Error,
    Die,
}

impl Default for Script {
    fn default() -> Self {
        let binding =
            |operation| MiddlewareBinding { operation, phase: 1, max_payload_bytes: 4 << 20, ..<_>::default() };
        Self {
            presence: Presence::Up,
            manifest: MiddlewareManifest {
                name: OWN_WORDS.into(),
                bindings: [1, 2].map(binding).into(),
                ..<_>::default()
            },
            accepts_config: true,
            delay: Duration::ZERO,
            preflight: Act::Answer(allow()),
            act: Act::Answer(allow()),
            lingers: false,
            requests: Vec::new(),
            events: Vec::new(),
            connections: Vec::new(),
            freeze: Arc::default(),
        }
    }
}

impl Connect for Guards {
    fn connect<'a>(&'a self, to: &'a Authority) -> Pending<'a, Result<Box<dyn Stream>, CallError>> {
        let guard = &self.0[usize::from(to.port) - 1];
        let presence = guard.script().presence;
        Box::pin(async move {
            match presence {
                Presence::Up => Ok(Box::new(guard.accept()) as Box<dyn Stream>),
                Presence::Down => Err(CallError::Connect(ErrorKind::ConnectionRefused)),
                Presence::Lost => std::future::pending().await,
            }
        })
    }
}

impl Guard {
    pub(super) fn script(&self) -> MutexGuard<'_, Script> {
        self.0.lock().unwrap()
    }

    pub(super) fn answers(&self, result: HttpRequestResult) {
        self.script().act = Act::Answer(result);
    }

    /// The reason in each `session_end` so far.
    pub(super) fn endings(&self) -> Vec<WebSocketSessionEndReason> {
        let reason = |event: &Event| if let Event::SessionEnd(end) = event { Some(end.reason()) } else { None };
        self.script().events.iter().filter_map(reason).collect()
    }

    fn accept(&self) -> DuplexStream {
        let ((client, mut near), (mut far, server)) = (duplex(PIPE), duplex(PIPE));
        let incoming = stream::iter([Ok::<_, Infallible>(server)]).chain(stream::pending());
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(self.clone(), incoming));
        let freeze = Arc::clone(&self.script().freeze);
        let wire = tokio::spawn(async move {
            tokio::select! {
                _ = copy_bidirectional(&mut near, &mut far) => {}
                () = freeze.notified() => std::future::pending().await,
            }
        });
        self.script().connections.push(wire.abort_handle());
        client
    }

    async fn perform(&self, act: Act) -> Result<Act, Status> {
        let delay = self.script().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        match act {
            Act::Answer(_) | Act::Send(_) => return Ok(act),
            Act::Error => return Err(Status::internal(OWN_WORDS)),
            Act::Die => self.script().connections.iter().for_each(AbortHandle::abort),
            Act::Silence => {}
        }
        std::future::pending().await
    }

    async fn request(self, request: HttpRequestEvaluation) -> Result<HttpRequestResult, Status> {
        let is_upgrade = request.headers.iter().any(|header| header.name == "sec-websocket-key");
        self.script().requests.push(request);
        if is_upgrade {
            return Ok(allow());
        }
        let act = self.script().act.clone();
        let Act::Answer(result) = self.perform(act).await? else { panic!("that is for sessions") };
        Ok(result)
    }

    async fn session(self, mut events: Streaming<WebSocketSessionEvent>, results: Results) {
        while let Ok(Some(WebSocketSessionEvent { event: Some(event) })) = events.message().await {
            self.script().events.push(event.clone());
            let (act, sequence) = match event {
                Event::Preflight(_) => (self.script().preflight.clone(), None),
                Event::Message(message) => (self.script().act.clone(), Some(message.sequence)),
                Event::SessionStart(_) | Event::SessionEnd(_) => continue,
            };
            let outcomes = match self.perform(act).await {
                Ok(Act::Answer(result)) => vec![in_session(result, sequence)],
                Ok(Act::Send(outcomes)) => outcomes,
                other => return drop(results.send(Err(other.err().unwrap())).await),
            };
            for outcome in outcomes {
                drop(results.send(Ok(WebSocketSessionEventResult { result: Some(outcome) })).await);
            }
        }
        if self.script().lingers {
            results.closed().await;
        }
    }
}

type Results = mpsc::Sender<Result<WebSocketSessionEventResult, Status>>;

/// The result for the message `sequence`, or else for a preflight.
pub(super) fn in_session(result: HttpRequestResult, sequence: Option<u64>) -> Outcome {
    let HttpRequestResult { decision, reason, reason_code, findings, metadata, body, has_body, .. } = result;
    let Some(sequence) = sequence else {
        let action = if decision == Decision::Deny as i32 { WebSocketPreflightAction::Deny as i32 } else { decision };
        return Outcome::PreflightDecision(WebSocketPreflightDecision {
            action,
            reason,
            reason_code,
            findings,
            metadata,
        });
    };
    let replacement = has_body.then(|| Replacement::Text(String::from_utf8(body.into()).unwrap()));
    let result = WebSocketMessageResult { sequence, decision, replacement, reason, reason_code, findings, metadata };
    Outcome::MessageResult(result)
}

/// A function as a method of the service.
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

fn grpc<R: prost::Message + 'static, A: prost::Message + Default + 'static>() -> Grpc<ProstCodec<R, A>> {
    Grpc::new(ProstCodec::default()).max_decoding_message_size(4_493_376)
}

impl tower_service::Service<http::Request<Body>> for Guard {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: http::Request<Body>) -> Self::Future {
        let guard = self.clone();
        Box::pin(async move {
            let describe = |(): ()| std::future::ready(Ok(guard.script().manifest.clone()));
            let validate = |_: ValidateConfigRequest| {
                std::future::ready(Ok(ValidateConfigResponse {
                    valid: guard.script().accepts_config,
                    reason: OWN_WORDS.into(),
                }))
            };
            let session = |events| {
                let (sender, mut results) = mpsc::channel(16);
                tokio::spawn(guard.clone().session(events, sender));
                std::future::ready(Ok(stream::poll_fn(move |cx| results.poll_recv(cx))))
            };
            Ok(match call.uri().path().strip_prefix("/openshell.middleware.v1.SupervisorMiddleware/").unwrap() {
                "Describe" => grpc().unary(Method(describe), call).await,
                "ValidateConfig" => grpc().unary(Method(validate), call).await,
                "EvaluateHttpRequest" => grpc().unary(Method(|request| guard.clone().request(request)), call).await,
                "EvaluateWebSocketSession" => grpc().streaming(Method(session), call).await,
                other => panic!("no method {other}"),
            })
        })
    }
}
