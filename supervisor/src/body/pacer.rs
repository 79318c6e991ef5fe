//! This module keeps tasks that copy large bodies from monopolizing the single reactor thread.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

/// A task copies or checks this many bytes before it lets other tasks run.
pub(crate) const TURN_BYTES: usize = 64 * 1024;

/// A thread that keeps the core for this long after [`offer_core`] is computing, not answering.
const BUSY_NEIGHBOUR: Duration = Duration::from_millis(1);

/// How long the reactor stops offering its core after it has lost it to a busy thread.
const OFFER_BACKOFF: Duration = Duration::from_millis(50);

thread_local! {
    /// The time before which [`offer_core`] does nothing.
    static NEXT_OFFER: Cell<Option<Instant>> = const { Cell::new(None) };

    /// Orders the tasks of this thread that wait for another turn. Tokio's mutex is first in, first
    /// out.
    static TURN_QUEUE: Arc<Mutex<()>> = Arc::default();
}

/// Counts the bytes that a task has processed since it last yielded.
///
/// Tokio's own cooperative scheduling counts only I/O calls, and a task with a fast peer can move
/// megabytes within that allowance.
#[derive(Default)]
pub(crate) struct Pacer {
    spent: usize,
}

impl Pacer {
    /// Accounts for work on `bytes` bytes, and waits for another turn once the total reaches
    /// [`TURN_BYTES`].
    pub(crate) async fn spend(&mut self, bytes: usize) {
        self.spent += bytes;
        if self.spent >= TURN_BYTES {
            self.spent = 0;
            next_turn().await;
        }
    }
}

/// Waits until the reactor has polled for I/O once for each task that is ahead, and once more.
///
/// With a plain yield, every bulk copy would take a turn between two polls, and a small request
/// would wait for all of them at each of its steps. This way it waits for about one.
async fn next_turn() {
    let queue = TURN_QUEUE.with(Arc::clone);
    // The lock is held by a task of its own, so a caller that stops polling this future can't block
    // the queue.
    let turn = tokio::spawn(async move {
        let _first_in_queue = queue.lock().await;
        offer_core();
        tokio::task::yield_now().await;
    });
    // The task fails only when the runtime shuts down.
    let _ = turn.await;
}

/// Lets another thread that is waiting for this core run.
///
/// A reactor with bulk work never sleeps, so a client that it has just woken on the same core would
/// wait for the kernel's next tick. A thread that is computing would take a whole time slice at
/// every offer, so offers stop for a while once that has happened.
fn offer_core() {
    let offered_at = Instant::now();
    if NEXT_OFFER.get().is_some_and(|next| offered_at < next) {
        return;
    }
    std::thread::yield_now();
    if offered_at.elapsed() >= BUSY_NEIGHBOUR {
        NEXT_OFFER.set(Some(Instant::now() + OFFER_BACKOFF));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_small_task_waits_for_one_bulk_turn_however_many_copies_there_are() {
        const COPIES: usize = 32;
        const STEPS: usize = 100;
        let turns = Arc::new([const { AtomicUsize::new(0) }; COPIES]);
        for copy in 0..COPIES {
            let turns = Arc::clone(&turns);
            tokio::spawn(async move {
                loop {
                    Pacer::default().spend(TURN_BYTES).await;
                    turns[copy].fetch_add(1, Ordering::Relaxed);
                }
            });
        }

        for _ in 0..STEPS {
            tokio::task::yield_now().await;
        }
        let turns = turns.each_ref().map(|count| count.load(Ordering::Relaxed));
        assert!(turns.iter().sum::<usize>() <= STEPS, "{turns:?}");
        assert!(
            turns.iter().all(|count| *count >= 2),
            "every copy advances: {turns:?}"
        );
    }
}
