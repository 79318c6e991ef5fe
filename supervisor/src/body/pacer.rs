//! This module keeps a task that copies a large body from monopolizing the single reactor thread.

use tokio::task::yield_now;

/// A task copies or checks this many bytes before it lets other tasks run.
pub(crate) const TURN_BYTES: usize = 64 * 1024;

/// Counts the bytes that a task has processed since it last yielded.
///
/// Tokio's own cooperative scheduling counts only I/O calls, and a task with a fast peer can move megabytes within
/// that allowance.
#[derive(Default)]
pub(crate) struct Pacer {
    spent: usize,
}

impl Pacer {
    /// Accounts for work on `bytes` bytes, and yields once the total reaches [`TURN_BYTES`].
    pub(crate) async fn spend(&mut self, bytes: usize) {
        self.spent += bytes;
        if self.spent >= TURN_BYTES {
            self.spent = 0;
            yield_now().await;
        }
    }
}
