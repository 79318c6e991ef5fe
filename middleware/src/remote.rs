//! Stages that are gRPC services, speaking `openshell.middleware.v1`.
//!
//! [`RemoteStage`] is one policy entry's use of a service. The layers below it are:
//!
//! - [`service`]: the client for one registered service, which knows its [`manifest`] and adds a
//!   [`caller_token`];
//! - [`exchange`]: one request and its result, under the stage's timeout;
//! - [`envelope`] and [`result`]: the encoding of requests, and the bounded decoding of results;
//! - [`grpc`] and [`channel`]: gRPC framing, on one HTTP/2 connection that a [`connector`] opens.
//!
//! This client is used instead of tonic's because it reserves memory for a result before reading
//! it.
//!
//! A service describes itself in a manifest, which has a binding for each kind of traffic that it
//! handles.

mod caller_token;
mod channel;
pub(crate) mod closing;
pub(crate) mod connector;
pub(crate) mod envelope;
mod exchange;
mod grpc;
pub(crate) mod headers;
pub(crate) mod manifest;
mod random_uuid;
mod result;
pub(crate) mod service;
pub(crate) mod signing_key;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use weir_l7::http::Fields;

use self::envelope::{EncodedConfig, Envelope, RequestMetadata};
use self::exchange::Exchange;
use self::grpc::GrpcCall;
use self::manifest::Operation;
use self::result::ResultDecoder;
use self::service::ServiceClient;
use crate::error::{ChainErrorKind, GrpcError, StageError};
use crate::runner::MiddlewareRunner;
use crate::verdict::{StageResult, StageVerdict};

/// A service, together with the `config` that one policy entry gives it.
pub(crate) struct RemoteStage {
    pub(crate) service: Arc<ServiceClient>,
    pub(crate) config: EncodedConfig,
    /// This is set once the service has accepted the config.
    validated: OnceCell<()>,
}

/// The gRPC stream of one WebSocket session.
pub(crate) struct SessionStream {
    pub(crate) call: GrpcCall,
    /// The timeout for each message.
    timeout: Duration,
}

impl RemoteStage {
    /// Creates a stage whose config has not been validated yet.
    pub(crate) fn new(service: Arc<ServiceClient>, config: EncodedConfig) -> Self {
        Self {
            service,
            config,
            validated: OnceCell::new(),
        }
    }

    /// Fetches the service's manifest and has it validate the config, unless that has succeeded
    /// before.
    ///
    /// Returns the timeout for one evaluation, or `None` if the service has no binding for
    /// `operation`.
    pub(crate) async fn prepare(
        &self,
        operation: Operation,
    ) -> Result<Option<Duration>, StageError> {
        let Some(timeout) = self.service.manifest().await?.timeout(operation) else {
            return Ok(None);
        };
        let validate = async || {
            let response = self.service.validate_config(&self.config).await?;
            if response.valid {
                Ok(())
            } else {
                Err(StageError::ConfigRejected)
            }
        };
        self.service
            .deadline()
            .run(self.validated.get_or_try_init(validate))
            .await
            .map_err(GrpcError::Limit)??;
        Ok(Some(timeout))
    }

    /// Calls `EvaluateHttpRequest`. `timeout` comes from [`RemoteStage::prepare`].
    pub(crate) async fn evaluate_request(
        &self,
        runner: &MiddlewareRunner,
        timeout: Duration,
        metadata: &RequestMetadata,
        fields: &Fields,
        body: &[u8],
    ) -> Result<StageResult, ChainErrorKind> {
        let envelope = Envelope::request(
            self.name(),
            &self.config,
            metadata,
            fields,
            body,
            &runner.limits,
        )
        .map_err(StageError::Limit)?;
        let exchange = Exchange::new(runner, timeout);
        let mut call = exchange
            .within_timeout(self.service.start_call("EvaluateHttpRequest"))
            .await?;
        let response = exchange.run(&mut call, Operation::Http, &envelope).await?;
        Ok(self.decoder(runner).decode_request_result(response.bytes)?)
    }

    /// Opens a stream of `EvaluateWebSocketSession` and sends the preflight on it, which asks about
    /// the upgrade.
    ///
    /// The stream is stored in `stream` as soon as it is open, so that the caller can end it
    /// properly even if the preflight fails or is cancelled. No stream is opened if the service has
    /// no binding for WebSockets.
    pub(crate) async fn preflight(
        &self,
        runner: &MiddlewareRunner,
        metadata: &RequestMetadata,
        subprotocols: &[String],
        stream: &mut Option<SessionStream>,
    ) -> Result<StageResult, ChainErrorKind> {
        let Some(timeout) = self.prepare(Operation::WebSocket).await? else {
            return Ok(StageResult {
                verdict: StageVerdict::Skip,
                ..StageResult::default()
            });
        };
        let envelope = Envelope::preflight(
            self.name(),
            &self.config,
            metadata,
            subprotocols,
            &runner.limits,
        )
        .map_err(StageError::Limit)?;
        let exchange = Exchange::new(runner, timeout);
        let call = exchange
            .within_timeout(self.service.start_call("EvaluateWebSocketSession"))
            .await?;
        let stream = stream.insert(SessionStream { call, timeout });
        let response = exchange
            .run(&mut stream.call, Operation::WebSocket, &envelope)
            .await?;
        Ok(self
            .decoder(runner)
            .decode_preflight_result(response.bytes)?)
    }

    /// Sends one text message on a session's stream, and reads its result.
    pub(crate) async fn evaluate_message(
        &self,
        runner: &MiddlewareRunner,
        stream: &mut SessionStream,
        sequence: u64,
        text: &[u8],
    ) -> Result<StageResult, ChainErrorKind> {
        let envelope = Envelope::message(sequence, text);
        let response = Exchange::new(runner, stream.timeout)
            .run(&mut stream.call, Operation::WebSocket, &envelope)
            .await?;
        Ok(self
            .decoder(runner)
            .decode_message_result(response.bytes, sequence)?)
    }

    fn name(&self) -> &str {
        &self.service.registration.name
    }

    fn decoder<'a>(&'a self, runner: &'a MiddlewareRunner) -> ResultDecoder<'a> {
        ResultDecoder {
            service_name: self.name(),
            limits: &runner.limits,
        }
    }
}
