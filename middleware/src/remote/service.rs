//! [`ServiceClient`]: the gRPC client for one registered service, which every policy entry that
//! names it shares.

use std::sync::Arc;
use std::time::Duration;

use http::Request;
use prost::Message;
use tokio::sync::OnceCell;
use weir_limits::middleware::{MANIFEST_BYTES, STAGE_TIMEOUT};
use weir_limits::{Deadline, Layer, Limits, Settings};
use weir_proto::middleware::{MiddlewareManifest, ValidateConfigResponse};

use super::caller_token::CallerTokens;
use super::channel::ServiceChannel;
use super::envelope::{EncodedConfig, Envelope};
use super::grpc::GrpcCall;
use super::manifest::{Manifest, Operation};
use crate::context::MiddlewareContext;
use crate::error::{GrpcError, ManifestError, StageError};
use crate::registration::Registration;

const GRPC_SERVICE: &str = "openshell.middleware.v1.SupervisorMiddleware";

/// The connection to one service, with the JWTs that authenticate weir to it, and the manifest in
/// which it describes itself.
pub(crate) struct ServiceClient {
    pub(crate) registration: Arc<Registration>,
    channel: ServiceChannel,
    caller_tokens: Option<CallerTokens>,
    limits: Limits,
    /// The operator's timeout for one call. A binding in the manifest may ask for less.
    timeout: Duration,
    manifest: OnceCell<Manifest>,
}

impl ServiceClient {
    /// Creates a client that has not connected yet. `settings` are the policy's limits.
    pub(crate) fn new(
        registration: &Arc<Registration>,
        settings: &Settings,
        context: &MiddlewareContext,
    ) -> Self {
        // A registration's timeout replaces the general one, but a policy can still lower it.
        let general_timeout = Duration::from_millis(settings.get(STAGE_TIMEOUT));
        let mut timeout = registration.timeout.unwrap_or(general_timeout);
        if settings.layer(STAGE_TIMEOUT) == Layer::Policy {
            timeout = timeout.min(general_timeout);
        }

        let caller_tokens = match (&context.signing_key, &registration.audience) {
            (Some(key), Some(audience)) => {
                Some(CallerTokens::new(key, audience, &context.sandbox_id))
            }
            _ => None,
        };
        Self {
            registration: Arc::clone(registration),
            channel: ServiceChannel::new(registration, &context.connector, &context.limits),
            caller_tokens,
            limits: context.limits.clone(),
            timeout,
            manifest: OnceCell::new(),
        }
    }

    /// Connects to the service, unless it is connected already.
    pub(crate) async fn connect(&self) -> Result<(), GrpcError> {
        self.channel.sender().await?;
        Ok(())
    }

    /// Returns true unless the service's manifest is known and has no binding for `operation`.
    pub(crate) fn may_handle(&self, operation: Operation) -> bool {
        self.manifest
            .get()
            .is_none_or(|manifest| manifest.timeout(operation).is_some())
    }

    /// Returns the manifest. Each call asks the service until one succeeds, so a service that
    /// starts late is still used.
    pub(super) async fn manifest(&self) -> Result<&Manifest, StageError> {
        let fetch = async || {
            let described = self.describe().await.map_err(StageError::DescribeFailed)?;
            Ok(self.validate_manifest(&described)?)
        };
        match self
            .deadline()
            .run(self.manifest.get_or_try_init(fetch))
            .await
        {
            Ok(manifest) => manifest,
            Err(timeout) => Err(StageError::DescribeFailed(timeout.into())),
        }
    }

    /// Checks a response to `Describe` against the registration.
    pub(crate) fn validate_manifest(
        &self,
        described: &MiddlewareManifest,
    ) -> Result<Manifest, ManifestError> {
        Manifest::validate(described, &self.registration, self.timeout)
    }

    /// Starts the timeout for one call of `Describe` or `ValidateConfig`.
    pub(crate) fn deadline(&self) -> Deadline<'_> {
        Deadline::within(&self.limits, STAGE_TIMEOUT, self.timeout)
    }

    /// Calls `Describe`. The caller applies the deadline.
    pub(crate) async fn describe(&self) -> Result<MiddlewareManifest, GrpcError> {
        self.call_unary("Describe", &[]).await
    }

    /// Calls `ValidateConfig`. The caller applies the deadline.
    pub(crate) async fn validate_config(
        &self,
        config: &EncodedConfig,
    ) -> Result<ValidateConfigResponse, GrpcError> {
        let envelope = Envelope::validation(&self.registration.name, config);
        self.call_unary("ValidateConfig", &envelope.parts()).await
    }

    /// Makes a unary call whose response is small enough to need no reservation.
    async fn call_unary<M: Message + Default>(
        &self,
        method: &str,
        request: &[&[u8]],
    ) -> Result<M, GrpcError> {
        let mut call = self.start_call(method).await?;
        let is_last = true;
        call.send(request, is_last).await?;
        let length = call.read_length().await?;
        self.limits.check(MANIFEST_BYTES, length)?;
        let response = call.read_exact(length).await?;
        call.finish().await?;
        M::decode(response).map_err(|_| GrpcError::Malformed)
    }

    /// Opens a call of `method`, with a caller token if the service is to get one.
    pub(super) async fn start_call(&self, method: &str) -> Result<GrpcCall, GrpcError> {
        let sender = self.channel.sender().await?;
        let uri = format!("{}/{GRPC_SERVICE}/{method}", self.registration.endpoint());
        let mut request = Request::post(uri)
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        if let Some(tokens) = &self.caller_tokens {
            request = request.header("authorization", tokens.authorization());
        }
        // Only the host name could make the request invalid.
        GrpcCall::open(sender, request.body(()).map_err(|_| GrpcError::Unresolved)?)
    }
}
