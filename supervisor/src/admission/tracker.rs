//! This module tracks open connections, so that shutdown is woken when the last one closes.

use std::pin::pin;

use tokio::sync::{broadcast, watch};

/// Signals when every [`TrackerGuard`] that it issued has been dropped.
pub(crate) struct ConnectionTracker {
    /// No value is ever sent on this channel. Its receivers are the guards, and it closes when the
    /// last is dropped.
    open: watch::Sender<()>,
    /// This channel sends a guard to every listener. A listener drops the guard when it has nothing
    /// left to accept.
    backlog_checks: broadcast::Sender<TrackerGuard>,
}

/// Counts as one open connection until it is dropped.
#[derive(Clone)]
pub(crate) struct TrackerGuard {
    _open: watch::Receiver<()>,
}

/// Lets one listener tell the tracker that its backlog is empty.
pub(crate) struct BacklogWatch(broadcast::Receiver<TrackerGuard>);

impl ConnectionTracker {
    pub(super) fn new() -> Self {
        Self {
            open: watch::Sender::new(()),
            backlog_checks: broadcast::Sender::new(1),
        }
    }

    pub(super) fn track(&self) -> TrackerGuard {
        TrackerGuard {
            _open: self.open.subscribe(),
        }
    }

    /// Registers a listener. It must wait for each connection through [`BacklogWatch::accept`].
    pub(crate) fn watch_backlog(&self) -> BacklogWatch {
        BacklogWatch(self.backlog_checks.subscribe())
    }

    /// Waits until every listener has emptied its backlog and every connection has closed.
    pub(crate) async fn all_closed(&self) {
        // The channel keeps the guard until each listener has received it. With no listeners, it is
        // dropped here.
        let _ = self.backlog_checks.send(self.track());
        self.open.closed().await;
    }
}

impl BacklogWatch {
    /// Runs `accept`, and answers the tracker's checks whenever that has no connection to return.
    pub(crate) async fn accept<T>(&mut self, accept: impl Future<Output = T>) -> T {
        let mut accept = pin!(accept);
        loop {
            tokio::select! {
                biased;
                connection = &mut accept => return connection,
                _guard = self.0.recv() => {}
            }
        }
    }
}
