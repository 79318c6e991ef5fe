//! A registered service: what it offers, and the calls that it is asked.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Request;
use prost::Message;
use tokio::sync::OnceCell;
use weir_limits::middleware::{MANIFEST_BYTES, RESULT_BYTES, STAGE_TIMEOUT};
use weir_limits::{Deadline, Layer, Limits, Permit, Settings};
use weir_proto::middleware::{
    MiddlewareManifest, SupervisorMiddlewareOperation, SupervisorMiddlewarePhase, ValidateConfigResponse,
};

use crate::context::MiddlewareContext;
use crate::error::{ChainErrorKind, GrpcError, ManifestError, StageError};
use crate::registration::{Registration, is_payload, timeout};
use crate::remote::channel::Channel;
use crate::remote::envelope::{Config, Envelope};
use crate::remote::grpc::Call;
use crate::remote::signing_key::Tokens;
use crate::runner::MiddlewareRunner;

pub(crate) struct Service {
    pub(crate) registration: Arc<Registration>,
    pub(crate) channel: Channel,
    tokens: Option<Tokens>,
    limits: Limits,
    /// The operator's, which caps each binding's.
    pub(crate) timeout: Duration,
    manifest: OnceCell<Manifest>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Http,
    WebSocket,
}

/// The time that an evaluation gets, for each operation that the service binds.
pub(crate) struct Manifest([Option<Duration>; 2]);

/// An encoded result, and the scratch for it and for what is decoded from it.
pub(crate) struct Received {
    pub(crate) bytes: Bytes,
    _room: Permit,
}

impl Service {
    pub(crate) fn new(registration: &Arc<Registration>, settings: &Settings, environment: &MiddlewareContext) -> Self {
        let MiddlewareContext { limits, sandbox_id: sandbox, signing_key: key, connector: connect } = environment;
        let usual = Duration::from_millis(settings.get(STAGE_TIMEOUT));
        let own = registration.timeout.unwrap_or(usual);
        let signing = key.as_ref().zip(registration.audience.as_ref());
        Self {
            registration: Arc::clone(registration),
            channel: Channel::new(registration, connect, limits),
            tokens: signing.map(|(key, audience)| Tokens::new(key, audience, sandbox)),
            limits: limits.clone(),
            timeout: if settings.layer(STAGE_TIMEOUT) == Layer::Policy { own.min(usual) } else { own },
            manifest: OnceCell::new(),
        }
    }

    /// False only if the service has said so.
    pub(crate) fn may_bind(&self, operation: Operation) -> bool {
        self.manifest.get().is_none_or(|manifest| manifest.timeout(operation).is_some())
    }

    /// Asked for until it has once been given, so that a service which starts late is taken into use.
    pub(crate) async fn manifest(&self) -> Result<&Manifest, StageError> {
        let describe = async || Ok(self.accept(&self.describe().await.map_err(StageError::DescribeFailed)?)?);
        let described = self.deadline().run(self.manifest.get_or_try_init(describe)).await;
        described.map_err(|late| StageError::DescribeFailed(late.into()))?
    }

    pub(crate) fn deadline(&self) -> Deadline<'_> {
        Deadline::within(&self.limits, STAGE_TIMEOUT, self.timeout)
    }

    pub(crate) async fn describe(&self) -> Result<MiddlewareManifest, GrpcError> {
        self.ask("Describe", &[]).await
    }

    pub(crate) async fn validate(&self, config: &Config) -> Result<ValidateConfigResponse, GrpcError> {
        self.ask("ValidateConfig", &Envelope::validation(&self.registration.name, config).parts()).await
    }

    async fn ask<M: Message + Default>(&self, method: &str, request: &[&[u8]]) -> Result<M, GrpcError> {
        let mut call = self.call(method).await?;
        call.send(request, true).await?;
        let length = call.length().await?;
        self.limits.check(MANIFEST_BYTES, length)?;
        let answer = call.read(length).await?;
        call.finish().await?;
        M::decode(answer).map_err(|_| GrpcError::Malformed)
    }

    pub(crate) fn accept(&self, manifest: &MiddlewareManifest) -> Result<Manifest, ManifestError> {
        let mut timeouts = [None; 2];
        for binding in &manifest.bindings {
            let operation = match binding.operation() {
                SupervisorMiddlewareOperation::HttpRequest => Operation::Http,
                SupervisorMiddlewareOperation::WebsocketMessage => Operation::WebSocket,
                SupervisorMiddlewareOperation::Unspecified => return Err(ManifestError::Operation),
            };
            if binding.phase() != SupervisorMiddlewarePhase::PreCredentials {
                return Err(ManifestError::Phase);
            }
            match binding.max_payload_bytes {
                bytes if !is_payload(bytes) => return Err(ManifestError::Payload),
                bytes if bytes < self.registration.max_payload => return Err(ManifestError::BelowRegistration(bytes)),
                _ => {}
            }
            let own = if binding.timeout.is_empty() { Some(self.timeout) } else { timeout(&binding.timeout) };
            if timeouts[operation as usize].replace(own.ok_or(ManifestError::Timeout)?.min(self.timeout)).is_some() {
                return Err(ManifestError::Operation);
            }
        }
        let expected = Some(&manifest.expected_audience).filter(|expected| !expected.is_empty());
        match expected.zip(self.registration.audience.as_ref()) {
            Some((expected, audience)) if expected != audience => Err(ManifestError::Audience),
            _ if manifest.bindings.is_empty() => Err(ManifestError::Empty),
            _ => Ok(Manifest(timeouts)),
        }
    }

    pub(crate) async fn call(&self, method: &str) -> Result<Call, GrpcError> {
        let sender = self.channel.sender().await?;
        let uri = format!("{}/openshell.middleware.v1.SupervisorMiddleware/{method}", self.registration.endpoint());
        let mut request = Request::post(uri).header("content-type", "application/grpc").header("te", "trailers");
        if let Some(tokens) = &self.tokens {
            request = request.header("authorization", tokens.bearer());
        }
        Call::open(sender, request.body(()).map_err(|_| GrpcError::Unresolved)?)
    }
}

impl Manifest {
    pub(crate) fn timeout(&self, operation: Operation) -> Option<Duration> {
        self.0[operation as usize]
    }
}

/// The time of one evaluation.
pub(crate) struct Turn<'a> {
    runner: &'a MiddlewareRunner,
    allowed: Duration,
    deadline: Deadline<'a>,
}

impl<'a> Turn<'a> {
    pub(crate) fn new(runner: &'a MiddlewareRunner, allowed: Duration) -> Self {
        Self { runner, allowed, deadline: Deadline::within(&runner.limits, STAGE_TIMEOUT, allowed) }
    }

    pub(crate) async fn run<T>(&self, work: impl Future<Output = Result<T, GrpcError>>) -> Result<T, GrpcError> {
        self.deadline.run(work).await?
    }

    /// Sends one message and reads its result.
    pub(crate) async fn exchange(
        mut self,
        call: &mut Call,
        operation: Operation,
        envelope: &Envelope<'_>,
    ) -> Result<Received, ChainErrorKind> {
        let unary = operation == Operation::Http;
        self.run(call.send(&envelope.parts(), unary)).await?;
        let length = self.run(call.length()).await?;
        self.runner.limits.check(RESULT_BYTES, length).map_err(StageError::Limit)?;
        // A body is decoded in place, and a text is copied.
        let mut room = pin!(self.runner.scratch(if unary { length } else { 2 * length }));
        let room = match room.as_mut().now_or_never() {
            Some(room) => room?,
            None => {
                // The wait is not the service's doing. As its failure, a lack of memory would get past `fail_open`.
                let room = room.await?;
                self = Self::new(self.runner, self.allowed);
                room
            }
        };
        let rest = async {
            let bytes = call.read(length).await?;
            if unary { call.finish().await.map(|()| bytes) } else { Ok(bytes) }
        };
        Ok(Received { bytes: self.run(rest).await?, _room: room })
    }
}
