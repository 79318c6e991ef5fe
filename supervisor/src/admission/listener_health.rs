//! This module retries failed accepts, and keeps the counts that `/readyz` and `/metrics` report
//! about them.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A listener pauses for this long after a failed accept, which would otherwise fail again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Records the accept errors of all listeners.
#[derive(Default)]
pub(crate) struct ListenerHealth {
    accept_errors: AtomicU64,
    /// The number of listeners that are waiting to retry.
    failing_listeners: AtomicU64,
}

impl ListenerHealth {
    /// Calls `accept` until it succeeds, so that a listener survives errors such as a full file
    /// descriptor table.
    pub(crate) async fn accept_with_retry<T>(
        &self,
        mut accept: impl AsyncFnMut() -> io::Result<T>,
    ) -> T {
        loop {
            match accept().await {
                Ok(accepted) => return accepted,
                // The client gave up while it was in the backlog, which says nothing about the
                // listener.
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::debug!(%error, "accept failed; retrying");
                    self.accept_errors.fetch_add(1, Relaxed);
                    let _failing = FailingGuard::new(self);
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }

    /// Returns how many accepts have failed since the start.
    pub(crate) fn accept_errors(&self) -> u64 {
        self.accept_errors.load(Relaxed)
    }

    /// Returns whether some listener's latest accept failed.
    pub(crate) fn is_failing(&self) -> bool {
        self.failing_listeners.load(Relaxed) > 0
    }
}

/// Counts a listener as failing until it is dropped, which also happens if the wait for a retry is
/// cancelled.
struct FailingGuard<'a>(&'a ListenerHealth);

impl<'a> FailingGuard<'a> {
    fn new(health: &'a ListenerHealth) -> Self {
        health.failing_listeners.fetch_add(1, Relaxed);
        Self(health)
    }
}

impl Drop for FailingGuard<'_> {
    fn drop(&mut self) {
        self.0.failing_listeners.fetch_sub(1, Relaxed);
    }
}
