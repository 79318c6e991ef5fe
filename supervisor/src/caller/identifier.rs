//! This module runs the steps that identify a connection's caller, within their limits and one
//! timeout.
//!
//! A quick search reads only the processes that have few descriptors, which is almost always
//! enough. If it is not, a full search reads all of them.

#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};

use weir_audit::CallerProcess;
use weir_limits::process::{ANCESTORS, IDENTIFIERS, IDENTIFY, IDENTITY_WAITERS, QUICK_DESCRIPTORS};
use weir_limits::{Budget, Deadline, Limits};

use super::addrs::SocketAddrs;
use super::hashes::{BinaryHash, BinaryHashCache};
use super::lookups::{LookupQueue, PendingLookup};
use super::scan::SearchResult;
use super::source::{CallerSource, KernelTables};

/// The programs behind a connection.
pub(crate) enum CallerIdentity {
    /// These are the caller and then its ancestors.
    Observed(Vec<CallerProcess>),
    /// These are the caller and then its ancestors, but one of their executables has been replaced
    /// since it was first seen at its path.
    Changed(Vec<CallerProcess>),
    /// The caller could not be identified.
    Unknown,
}

/// Identifies the callers of one supervisor's connections.
pub(crate) struct CallerIdentifier {
    source: CallerSource,
    limits: Limits,
    /// Each connection holds one of these permits during its quick search.
    permits: Budget,
    quick_queue: LookupQueue,
    full_queue: LookupQueue,
    hashes: BinaryHashCache,
}

/// How much of /proc a search reads.
///
/// This is also the key of the worker's job. Searches of one depth therefore run one at a time, and
/// a quick search never waits for a full one.
#[derive(Clone, Copy, Hash)]
enum SearchDepth {
    Quick,
    Full,
}

/// The caller or one of its ancestors, whose executable may not have been hashed yet.
struct ObservedProcess {
    pid: u32,
    hash: BinaryHash,
}

impl CallerIdentity {
    /// Returns the caller and then its ancestors, or nothing if the caller is unknown.
    pub(crate) fn programs(&self) -> &[CallerProcess] {
        match self {
            Self::Observed(programs) | Self::Changed(programs) => programs,
            Self::Unknown => &[],
        }
    }
}

impl CallerIdentifier {
    /// Creates an identifier that looks for callers in `source`.
    pub(crate) fn new(source: CallerSource, limits: &Limits) -> Self {
        Self {
            source,
            limits: limits.clone(),
            permits: Budget::with_wait_queue(limits, IDENTIFIERS, IDENTITY_WAITERS, IDENTIFY),
            quick_queue: LookupQueue::default(),
            full_queue: LookupQueue::default(),
            hashes: BinaryHashCache::new(limits),
        }
    }

    /// Identifies the caller of a connection. Any failure or timeout leaves the caller unknown.
    ///
    /// The searching and hashing run on workers, so other connections are served in the meantime.
    pub(crate) async fn identify(self: &Arc<Self>, addrs: SocketAddrs) -> CallerIdentity {
        let deadline = Deadline::total(&self.limits, IDENTIFY);
        // The lookup is queued before the wait for a permit, so that a scan for another connection
        // can answer it.
        let lookup = self.quick_queue.enqueue(addrs);
        let Ok(permit) = self.permits.acquire(1).await else {
            return CallerIdentity::Unknown;
        };

        let identify = async {
            let mut result = self.search(SearchDepth::Quick, lookup).await;
            // The remaining steps may be slow, and must not delay the quick searches of other
            // connections.
            drop(permit);
            if let SearchResult::NeedsFullSearch = result {
                result = self
                    .search(SearchDepth::Full, self.full_queue.enqueue(addrs))
                    .await;
            }
            match result {
                SearchResult::Found(lineage) => self.wait_for_hashes(lineage).await,
                SearchResult::NeedsFullSearch | SearchResult::Unknown => CallerIdentity::Unknown,
            }
        };
        deadline
            .run(Box::pin(identify))
            .await
            .unwrap_or(CallerIdentity::Unknown)
    }

    async fn wait_for_hashes(&self, lineage: Vec<ObservedProcess>) -> CallerIdentity {
        let mut programs = Vec::new();
        let mut any_changed = false;
        for process in lineage {
            let Some(binary) = process.hash.wait(&self.limits).await else {
                return CallerIdentity::Unknown;
            };
            any_changed |= binary.changed;
            programs.push(CallerProcess {
                pid: process.pid,
                path: binary.path,
                sha256: binary.sha256,
            });
        }
        if any_changed {
            CallerIdentity::Changed(programs)
        } else {
            CallerIdentity::Observed(programs)
        }
    }

    /// Runs a search on a worker. The worker has only a weak reference, so dropping this future
    /// cancels `lookup`.
    async fn search(
        self: &Arc<Self>,
        depth: SearchDepth,
        lookup: Arc<PendingLookup>,
    ) -> SearchResult<Vec<ObservedProcess>> {
        let identifier = Arc::clone(self);
        let weak_lookup = Arc::downgrade(&lookup);
        let job = self.limits.lookup_workers().run(depth, move || {
            identifier.search_blocking(depth, &weak_lookup)
        });
        job.await.unwrap_or(SearchResult::Unknown)
    }

    fn search_blocking(
        &self,
        depth: SearchDepth,
        lookup: &Weak<PendingLookup>,
    ) -> SearchResult<Vec<ObservedProcess>> {
        let Some(tables) = &self.source.tables else {
            return SearchResult::Unknown;
        };
        let owner = match depth {
            SearchDepth::Quick => {
                self.quick_queue
                    .find_owner(lookup, tables, self.limits.get(QUICK_DESCRIPTORS))
            }
            SearchDepth::Full => self.full_queue.find_owner(lookup, tables, u64::MAX),
        };
        match owner {
            SearchResult::Found(socket) => match self.lineage(socket.pid, tables) {
                Some(lineage) => SearchResult::Found(lineage),
                None => SearchResult::Unknown,
            },
            SearchResult::NeedsFullSearch => SearchResult::NeedsFullSearch,
            SearchResult::Unknown => SearchResult::Unknown,
        }
    }

    /// Returns the caller and then its ancestors, and starts to hash any executable that is not in
    /// the cache.
    fn lineage(&self, caller_pid: u32, tables: &KernelTables) -> Option<Vec<ObservedProcess>> {
        // The walk stops below weir's own processes, and at the limit on ancestors.
        let parent = |pid: &u32| {
            tables
                .processes
                .parent(*pid)
                .filter(|parent| *parent >= tables.first_workload_pid)
        };
        let mut lineage = Vec::new();
        for (distance, pid) in std::iter::successors(Some(caller_pid), parent).enumerate() {
            if self.limits.check(ANCESTORS, distance).is_err() {
                break;
            }
            match tables.processes.executable(pid) {
                Some(executable) => {
                    let hash = self.hashes.get_or_start(executable.path, executable.file)?;
                    lineage.push(ObservedProcess { pid, hash });
                }
                None if pid == caller_pid => return None,
                // An ancestor that may not be inspected, such as root's login daemon, is skipped.
                // No rule can match it, but its own ancestors are still listed.
                None => {}
            }
        }
        Some(lineage)
    }
}
