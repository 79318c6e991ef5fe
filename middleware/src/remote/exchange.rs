//! [`Exchange`]: sends one message to a service and receives its result, within the stage's timeout
//! and with memory reserved for the result.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use weir_limits::middleware::{RESULT_BYTES, STAGE_TIMEOUT};
use weir_limits::{Deadline, Permit};

use super::envelope::Envelope;
use super::grpc::GrpcCall;
use super::manifest::Operation;
use crate::error::{ChainErrorKind, GrpcError, StageError};
use crate::runner::MiddlewareRunner;

/// One round trip to a service. Its timeout starts when it is created.
pub(super) struct Exchange<'a> {
    runner: &'a MiddlewareRunner,
    timeout: Duration,
    deadline: Deadline<'a>,
}

/// A result that has not been decoded yet.
pub(super) struct EncodedResult {
    pub(super) bytes: Bytes,
    /// The scratch memory for these bytes, and for what is decoded from them.
    _reservation: Permit,
}

impl<'a> Exchange<'a> {
    /// Starts the timeout.
    pub(super) fn new(runner: &'a MiddlewareRunner, timeout: Duration) -> Self {
        Self {
            runner,
            timeout,
            deadline: Deadline::within(&runner.limits, STAGE_TIMEOUT, timeout),
        }
    }

    /// Runs `step`, counting its time towards the exchange's timeout.
    pub(super) async fn within_timeout<T>(
        &self,
        step: impl Future<Output = Result<T, GrpcError>>,
    ) -> Result<T, GrpcError> {
        self.deadline.run(step).await?
    }

    /// Sends `envelope` on `call`, and reads one result. For an HTTP request, the call must then
    /// end.
    pub(super) async fn run(
        mut self,
        call: &mut GrpcCall,
        operation: Operation,
        envelope: &Envelope<'_>,
    ) -> Result<EncodedResult, ChainErrorKind> {
        let is_unary = operation == Operation::Http;
        self.within_timeout(call.send(&envelope.parts(), is_unary))
            .await?;
        let length = self.within_timeout(call.read_length()).await?;
        self.runner
            .limits
            .check(RESULT_BYTES, length)
            .map_err(StageError::Limit)?;

        // A replacement body is decoded in place, but a replacement message is copied.
        let scratch_bytes = if is_unary { length } else { 2 * length };
        let reservation = self.reserve_scratch(scratch_bytes).await?;

        let bytes = self.within_timeout(call.read_exact(length)).await?;
        if is_unary {
            self.within_timeout(call.finish()).await?;
        }
        Ok(EncodedResult {
            bytes,
            _reservation: reservation,
        })
    }

    /// Reserves scratch memory, and restarts the timeout if that meant waiting.
    ///
    /// The wait is not the service's fault. If it counted as the service's timeout, a lack of
    /// memory would let traffic past a stage that fails open, which is one whose own failure does
    /// not stop the traffic.
    async fn reserve_scratch(&mut self, bytes: usize) -> Result<Permit, ChainErrorKind> {
        let runner = self.runner;
        let mut pending = pin!(runner.reserve_scratch(bytes));
        if let Some(outcome) = pending.as_mut().now_or_never() {
            return outcome;
        }
        let reservation = pending.await?;
        *self = Self::new(runner, self.timeout);
        Ok(reservation)
    }
}
