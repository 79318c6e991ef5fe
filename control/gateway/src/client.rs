//! This module is the gRPC client for a gateway, used by both the CLI and a supervisor's link.
//!
//! `connector` opens TLS connections, and `channel` wraps tonic's `Channel`, which connects on
//! first use and reconnects after a failure.

mod channel;
mod connector;
mod error;

use http::HeaderValue;
use tonic::Status;
use weir_limits::gateway::{CALL_TIMEOUT, REPLY_BYTES};
use weir_limits::{Deadline, Limits};

pub use self::channel::AuthenticatedChannel;
use self::connector::GatewayConnector;
pub use self::error::CallError;
use crate::access::GatewayAccess;
use crate::proto::gateway_client::GatewayClient;

/// A client that calls a gateway with one token. Clones share the connection.
///
/// The connection runs on the tokio runtime that makes the first call, so that runtime must outlive
/// the client's use.
#[derive(Clone)]
pub struct Client {
    channel: AuthenticatedChannel,
    limits: Limits,
}

impl Client {
    /// Creates a client without connecting. Fails if the CA or the token in `access` is malformed.
    pub fn new(access: &GatewayAccess, limits: &Limits) -> Result<Self, CallError> {
        let connector = GatewayConnector::new(access, limits).map_err(invalid_access)?;
        let mut authorization =
            HeaderValue::from_str(&format!("Bearer {}", access.token.trim()))
                .map_err(|_| invalid_access("the token holds control characters"))?;
        authorization.set_sensitive(true);
        Ok(Self {
            channel: AuthenticatedChannel::new(connector, authorization, limits),
            limits: limits.clone(),
        })
    }

    /// Returns the generated client, which has a method for each RPC. Pass that method's future to
    /// [`Client::call`].
    pub fn rpc(&self) -> GatewayClient<AuthenticatedChannel> {
        GatewayClient::new(self.channel.clone())
            .max_decoding_message_size(self.limits.size(REPLY_BYTES))
    }

    /// Waits for an RPC for at most `gateway.call_timeout`, and returns its response message.
    pub async fn call<T>(
        &self,
        rpc: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, CallError> {
        match Deadline::total(&self.limits, CALL_TIMEOUT).run(rpc).await {
            Ok(response) => Ok(response?.into_inner()),
            Err(exceeded) => Err(Status::deadline_exceeded(format!(
                "the gateway did not answer: {exceeded}"
            ))
            .into()),
        }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }
}

fn invalid_access(cause: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("in the gateway file, {cause}"))
}
