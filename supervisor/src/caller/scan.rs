//! This module scans /proc for the processes that have certain sockets open.
//!
//! A socket identifies a caller only if all the processes that have it open run the same program.
//! Otherwise any of those programs could be the one that uses it.

use std::collections::HashMap;
use std::ops::ControlFlow;

use weir_limits::process::ANCESTORS;

use super::addrs::SocketAddrs;
use super::processes::{OpenSocket, ProcFs, ProcessInfo};
use super::source::KernelTables;

/// The result of a search for a caller.
#[derive(Clone, Copy)]
pub(super) enum SearchResult<T> {
    /// The caller was found.
    Found(T),
    /// The answer depends on processes that this search skipped.
    NeedsFullSearch,
    /// No process has the socket open, several programs do, or the search was cancelled.
    Unknown,
}

/// The processes seen so far that have one socket open.
#[derive(Clone, Copy)]
enum SocketOwners {
    Nobody,
    /// All owners run the same program. `last_pid` saves a comparison for a process with several
    /// descriptors.
    OneProgram {
        first: OpenSocket,
        last_pid: u32,
    },
    SeveralPrograms,
}

/// The state of one scan.
struct ProcScan<'a> {
    processes: &'a ProcFs,
    /// The owners of each socket that is being looked for, by its inode.
    owners: HashMap<u32, SocketOwners>,
    /// The processes whose descriptors were not all read.
    skipped: Vec<u32>,
}

/// The processes of a scan, split by whether they fit in its limit on descriptors.
struct ScanPlan {
    /// The processes with the fewest descriptors, in the order of their ids.
    small: Vec<ProcessInfo>,
    large: Vec<ProcessInfo>,
}

/// Returns the owner of each connection's socket, in the order of `connections`. A `None` among
/// them is a cancelled lookup, whose result is `Unknown`.
///
/// The scan blocks, reads about `max_descriptors` descriptors, and stops early once `is_cancelled`
/// returns true.
pub(super) fn find_owners(
    connections: &[Option<SocketAddrs>],
    is_cancelled: &dyn Fn() -> bool,
    tables: &KernelTables,
    max_descriptors: u64,
) -> Vec<SearchResult<OpenSocket>> {
    let inodes: Vec<_> = connections
        .iter()
        .map(|addrs| addrs.and_then(|addrs| tables.sockets.inode(addrs)))
        .collect();
    let owners = inodes
        .iter()
        .flatten()
        .map(|inode| (*inode, SocketOwners::Nobody))
        .collect();
    let mut scan = ProcScan {
        processes: &tables.processes,
        owners,
        skipped: Vec::new(),
    };

    if scan.owners.is_empty() || scan.run(is_cancelled, max_descriptors).is_break() {
        return vec![SearchResult::Unknown; connections.len()];
    }
    inodes
        .into_iter()
        .map(|inode| inode.map_or(SearchResult::Unknown, |inode| scan.result(inode)))
        .collect()
}

impl ProcScan<'_> {
    /// Reads the processes' descriptors, and breaks if the scan is cancelled.
    fn run(&mut self, is_cancelled: &dyn Fn() -> bool, max_descriptors: u64) -> ControlFlow<()> {
        let processes = self.processes;
        let plan = ScanPlan::new(processes.list_processes(), max_descriptors);
        for process in plan.small {
            processes.for_each_socket(process.pid, is_cancelled, |socket| {
                self.record_owner(socket)
            })?;
        }

        let found: Vec<_> = self
            .owners
            .values()
            .filter_map(SocketOwners::first)
            .collect();
        for process in plan.large {
            // Reading all of such a process's descriptors is no more work than checking it for each
            // found socket.
            if process.descriptors <= found.len() as u64 {
                processes.for_each_socket(process.pid, is_cancelled, |socket| {
                    self.record_owner(socket)
                })?;
                continue;
            }

            // An inherited socket keeps its descriptor number, so only that number is checked in
            // this process.
            self.skipped.push(process.pid);
            for socket in &found {
                let inherited = OpenSocket {
                    pid: process.pid,
                    ..*socket
                };
                if processes.is_still_open(inherited) {
                    self.record_owner(inherited);
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn record_owner(&mut self, socket: OpenSocket) {
        if let Some(owners) = self.owners.get_mut(&socket.inode) {
            *owners = owners.with_owner(socket, self.processes);
        }
    }

    fn result(&self, inode: u32) -> SearchResult<OpenSocket> {
        match self.owners.get(&inode) {
            Some(SocketOwners::OneProgram { first, .. })
                if self.has_skipped_ancestor(first.pid) =>
            {
                SearchResult::NeedsFullSearch
            }
            Some(SocketOwners::OneProgram { first, .. }) => SearchResult::Found(*first),
            Some(SocketOwners::Nobody) if !self.skipped.is_empty() => SearchResult::NeedsFullSearch,
            _ => SearchResult::Unknown,
        }
    }

    /// Returns whether the scan skipped an ancestor of `pid`. After a redirection, that ancestor
    /// may have the same socket open under another descriptor number.
    fn has_skipped_ancestor(&self, pid: u32) -> bool {
        if self.skipped.is_empty() {
            return false;
        }
        // The scan does not know the configured limit on ancestors, so it uses the highest value
        // that the limit may have.
        let max_ancestors = usize::try_from(ANCESTORS.row().ceiling).unwrap_or(usize::MAX);
        let ancestors = std::iter::successors(Some(pid), |&pid| self.processes.parent(pid));
        ancestors
            .take(max_ancestors)
            .any(|ancestor| self.skipped.contains(&ancestor))
    }
}

impl ScanPlan {
    /// Picks the processes with the fewest descriptors, up to `max_descriptors` in total.
    fn new(mut processes: Vec<ProcessInfo>, max_descriptors: u64) -> Self {
        processes.sort_by_key(|process| process.descriptors);
        let mut total = 0;
        let mut small_count = 0;
        for process in &processes {
            total += process.descriptors;
            if total > max_descriptors {
                break;
            }
            small_count += 1;
        }

        let large = processes.split_off(small_count);
        processes.sort_by_key(|process| process.pid);
        Self {
            small: processes,
            large,
        }
    }
}

impl SocketOwners {
    fn first(&self) -> Option<OpenSocket> {
        match self {
            Self::OneProgram { first, .. } => Some(*first),
            Self::Nobody | Self::SeveralPrograms => None,
        }
    }

    fn with_owner(self, socket: OpenSocket, processes: &ProcFs) -> Self {
        match self {
            Self::Nobody => Self::OneProgram {
                first: socket,
                last_pid: socket.pid,
            },
            Self::OneProgram { first, last_pid }
                if last_pid == socket.pid
                    || !runs_another_program(socket.pid, first.pid, processes) =>
            {
                Self::OneProgram {
                    first,
                    last_pid: socket.pid,
                }
            }
            _ => Self::SeveralPrograms,
        }
    }
}

/// Returns whether `pid` runs a different executable from `first_pid`. A process that has just
/// exited runs none.
fn runs_another_program(pid: u32, first_pid: u32, processes: &ProcFs) -> bool {
    let path_of = |pid| processes.executable(pid).map(|executable| executable.path);
    match path_of(pid) {
        Some(path) => Some(path) != path_of(first_pid),
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quick_search_skips_a_process_with_many_descriptors() {
        let processes = [(1, 300), (2, 9000), (3, 12), (4, 200)]
            .map(|(pid, descriptors)| ProcessInfo { pid, descriptors });
        let pids_read = |max_descriptors| -> Vec<u32> {
            let plan = ScanPlan::new(processes.into(), max_descriptors);
            plan.small.iter().map(|process| process.pid).collect()
        };
        assert_eq!(pids_read(512), [1, 3, 4]);
        assert_eq!(pids_read(511), [3, 4]);
    }
}
