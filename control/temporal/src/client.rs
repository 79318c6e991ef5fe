//! This module makes unary gRPC calls to Temporal over tonic's `Channel`, which connects on first
//! use and reconnects after a failure.

use std::sync::Mutex;

use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Request, Status};
use tonic_prost::ProstCodec;
use weir_limits::delegate::{TEMPORAL_CALL, TEMPORAL_REPLY_BYTES};
use weir_limits::{Deadline, Limits, lock};

use crate::connector::TemporalConnector;
use crate::server::TemporalServer;

const SERVICE: &str = "/temporal.api.workflowservice.v1.WorkflowService";

/// A client for Temporal's `WorkflowService`.
pub(crate) struct TemporalClient {
    server: TemporalServer,
    limits: Limits,
    /// The channel is created by the first call. It is discarded when a call times out, because no
    /// keep-alive pings are sent and its connection may be dead.
    channel: Mutex<Option<Channel>>,
}

impl TemporalClient {
    pub(crate) fn new(server: TemporalServer, limits: &Limits) -> Self {
        Self {
            server,
            limits: limits.clone(),
            channel: Mutex::default(),
        }
    }

    /// Returns the namespace, which most requests carry in a field.
    pub(crate) fn namespace(&self) -> String {
        self.server.namespace.clone()
    }

    /// Calls the RPC named `method`, and waits at most `temporal.call` for its response.
    pub(crate) async fn call<R>(
        &self,
        method: &str,
        message: impl Message + 'static,
    ) -> Result<R, Status>
    where
        R: Message + Default + 'static,
    {
        let deadline = Deadline::total(&self.limits, TEMPORAL_CALL);
        let exceeded = match deadline.run(self.send(method, message)).await {
            // tonic enforces the request's timeout too, and may notice it first.
            Ok(Err(_)) if deadline.remaining().is_zero() => self.limits.hit(TEMPORAL_CALL),
            Ok(result) => return result,
            Err(exceeded) => exceeded,
        };
        *lock(&self.channel) = None;
        Err(Status::deadline_exceeded(format!(
            "Temporal did not answer: {exceeded}"
        )))
    }

    async fn send<R>(&self, method: &str, message: impl Message + 'static) -> Result<R, Status>
    where
        R: Message + Default + 'static,
    {
        let path = PathAndQuery::try_from(format!("{SERVICE}/{method}"))
            .map_err(|_| Status::internal(method))?;
        let mut request = Request::new(message);
        *request.metadata_mut() = self.server.metadata.clone();
        // Temporal rejects a poll that has no timeout, and answers a poll of an empty queue just
        // before the timeout.
        request.set_timeout(self.limits.time(TEMPORAL_CALL));

        let mut grpc = Grpc::new(self.channel())
            .max_decoding_message_size(self.limits.size(TEMPORAL_REPLY_BYTES));
        grpc.ready()
            .await
            .map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc
            .unary(request, path, ProstCodec::default())
            .await?
            .into_inner())
    }

    fn channel(&self) -> Channel {
        let create = || {
            let connector = TemporalConnector::new(&self.server, &self.limits);
            Channel::builder(self.server.origin.clone()).connect_with_connector_lazy(connector)
        };
        lock(&self.channel).get_or_insert_with(create).clone()
    }
}
