//! Sharing the reactor while a large body is copied in or out.

use tokio::task::yield_now;

/// What one task copies or checks before the others get a turn.
pub(crate) const TURN_BYTES: usize = 64 * 1024;

/// Counts what a task has done since it last yielded. The runtime counts only system calls, and a task whose peer is
/// fast can move megabytes in those that it allows.
#[derive(Default)]
pub(crate) struct Pacer {
    spent: usize,
}

impl Pacer {
    /// Notes work on so many bytes, and yields once that comes to a turn.
    pub(crate) async fn spend(&mut self, bytes: usize) {
        self.spent += bytes;
        if self.spent >= TURN_BYTES {
            self.spent = 0;
            yield_now().await;
        }
    }
}
