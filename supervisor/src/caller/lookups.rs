//! This module batches the connections whose callers are being looked up.
//!
//! A scan of /proc costs about the same for many sockets as for one. So each scan answers every
//! lookup that was waiting when it began, and lookups that arrive in the meantime wait for the next
//! scan.

#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, OnceLock, Weak};

use weir_limits::lock;

use super::addrs::SocketAddrs;
use super::processes::OpenSocket;
use super::scan::{SearchResult, find_owners};
use super::source::KernelTables;

/// The lookups that wait for the next scan. Only one thread at a time may call
/// [`LookupQueue::find_owner`].
#[derive(Default)]
pub(super) struct LookupQueue {
    /// Each lookup belongs to an open connection, which bounds their number.
    waiting: Mutex<Vec<Weak<PendingLookup>>>,
}

/// The lookup of one connection's caller. Dropping it cancels the lookup.
pub(super) struct PendingLookup {
    addrs: SocketAddrs,
    result: OnceLock<SearchResult<OpenSocket>>,
}

impl LookupQueue {
    /// Adds a connection to the next scan.
    pub(super) fn enqueue(&self, addrs: SocketAddrs) -> Arc<PendingLookup> {
        let lookup = Arc::new(PendingLookup {
            addrs,
            result: OnceLock::new(),
        });
        let mut waiting = lock(&self.waiting);
        waiting.retain(|other| !is_cancelled(other));
        waiting.push(Arc::downgrade(&lookup));
        lookup
    }

    /// Returns the first process of the one program that has the client's socket open.
    ///
    /// Unless an earlier scan has answered `lookup` already, this blocks while it reads about
    /// `max_descriptors` descriptors.
    pub(super) fn find_owner(
        &self,
        lookup: &Weak<PendingLookup>,
        tables: &KernelTables,
        max_descriptors: u64,
    ) -> SearchResult<OpenSocket> {
        // No strong reference is held during a scan, so that the scan notices when the lookup is
        // cancelled.
        if lookup
            .upgrade()
            .is_some_and(|pending| pending.result.get().is_none())
        {
            self.answer_all(tables, max_descriptors);
        }
        let (addrs, result) = match lookup.upgrade() {
            Some(pending) => (pending.addrs, pending.result.get().copied()),
            None => return SearchResult::Unknown,
        };

        match result {
            // Since the scan, the process may have closed the socket and executed another program.
            Some(SearchResult::Found(socket)) if !tables.processes.is_still_open(socket) => {
                let mut results = find_owners(
                    &[Some(addrs)],
                    &|| is_cancelled(lookup),
                    tables,
                    max_descriptors,
                );
                results.pop().unwrap_or(SearchResult::Unknown)
            }
            Some(result) => result,
            None => SearchResult::Unknown,
        }
    }

    /// Scans once for every waiting lookup, and stores each result in its lookup.
    fn answer_all(&self, tables: &KernelTables, max_descriptors: u64) {
        let batch = std::mem::take(&mut *lock(&self.waiting));
        let connections: Vec<_> = batch
            .iter()
            .map(|lookup| lookup.upgrade().map(|pending| pending.addrs))
            .collect();
        let all_cancelled = || batch.iter().all(is_cancelled);

        let results = find_owners(&connections, &all_cancelled, tables, max_descriptors);
        for (lookup, result) in batch.iter().zip(results) {
            if let Some(pending) = lookup.upgrade() {
                pending.result.get_or_init(|| result);
            }
        }
    }
}

fn is_cancelled(lookup: &Weak<PendingLookup>) -> bool {
    lookup.strong_count() == 0
}
