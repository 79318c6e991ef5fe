//! Closes the gRPC streams of ended WebSocket sessions gracefully.
//!
//! Dropping a call cancels it, and a server may then discard the messages that it has not read yet,
//! including `session_end`. So a stream is kept open for a moment, until the service ends it.

use tokio::runtime::Handle;
use tokio::sync::watch;
use weir_limits::middleware::{CLOSE_TIMEOUT, CLOSING_STREAMS};
use weir_limits::{Budget, Deadline, Limits};

use super::grpc::GrpcCall;

/// The streams that are waiting for their services to end them. Clones share the same set.
#[derive(Clone)]
pub(crate) struct ClosingStreams {
    limits: Limits,
    budget: Budget,
    /// Each closing stream has a receiver of this channel, so the channel is closed when none is
    /// left.
    open_tasks: watch::Sender<()>,
}

impl ClosingStreams {
    /// Creates an empty set.
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            budget: Budget::new(limits, CLOSING_STREAMS),
            open_tasks: watch::Sender::new(()),
        }
    }

    /// Keeps `call` open until the service ends it, for at most `middleware.close_timeout`. The
    /// call is cancelled at once if too many are closing already, or if there is no runtime.
    pub(crate) fn close_in_background(&self, mut call: GrpcCall) {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        let Ok(permit) = self.budget.try_acquire(1) else {
            return;
        };
        let limits = self.limits.clone();
        let task_guard = self.open_tasks.subscribe();
        runtime.spawn(async move {
            // After a timeout there is nothing to do but to drop the call.
            let _ = Deadline::total(&limits, CLOSE_TIMEOUT)
                .run(call.drain())
                .await;
            drop(permit);
            drop(task_guard);
        });
    }

    /// Waits until no stream is closing.
    pub(crate) async fn wait_until_closed(&self) {
        self.open_tasks.closed().await;
    }
}
