//! Which program is behind a connection, as observed in /proc. Nothing that a process says of itself is used.

mod addrs;
mod hashes;
mod lookups;
mod processes;
mod socket;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustix::fs::{Mode, OFlags};
use weir_audit::CallerProcess;
use weir_limits::process::{ANCESTORS, IDENTIFIERS, IDENTIFY, IDENTITY_WAITERS, QUICK_DESCRIPTORS};
use weir_limits::{Budget, Deadline, Limits};

pub(crate) use self::addrs::SocketAddrs;
use self::hashes::{BinaryHash, BinaryHashCache};
use self::lookups::{LookupQueue, PendingLookup, SearchResult};
use self::processes::ProcFs;
use self::socket::SocketTable;

/// The sockets and processes among which callers are found.
pub struct CallerSource(Option<KernelTables>);

struct KernelTables {
    sockets: SocketTable,
    processes: ProcFs,
    /// The processes before this one are weir's own, and lend no rights.
    first_workload_pid: u32,
}

pub(crate) enum CallerIdentity {
    /// The caller, then its ancestors.
    Observed(Vec<CallerProcess>),
    /// The same, but one of them is no longer the file that was first seen at its path.
    Changed(Vec<CallerProcess>),
    Unknown,
}

pub(crate) struct CallerIdentifier {
    source: CallerSource,
    limits: Limits,
    permits: Budget,
    quick: LookupQueue,
    full: LookupQueue,
    hashes: BinaryHashCache,
}

/// How much of /proc is read. Each kind has a thread to itself, so a quick search never waits for a full one.
#[derive(Clone, Copy, Hash)]
enum SearchDepth {
    Quick,
    Full,
}

/// The caller and then its ancestors, each with its process id.
type Lineage = Vec<(u32, BinaryHash)>;

impl CallerSource {
    /// Those that share this process's network and /proc.
    pub fn on_this_host() -> io::Result<Self> {
        let proc = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self(Some(KernelTables {
            sockets: SocketTable::open()?,
            processes: ProcFs::new(proc),
            first_workload_pid: 1,
        })))
    }

    /// Those of a sandbox, given a `NETLINK_SOCK_DIAG` socket of its network namespace and its own /proc.
    pub fn in_sandbox(sock_diag: OwnedFd, proc: OwnedFd) -> Self {
        Self(Some(KernelTables {
            sockets: SocketTable::new(sock_diag),
            processes: ProcFs::new(proc),
            first_workload_pid: 2,
        }))
    }

    /// For a long-lived sandbox, whose process 2 is weir's agent.
    pub fn under_agent(self) -> Self {
        Self(self.0.map(|tables| KernelTables { first_workload_pid: 3, ..tables }))
    }

    /// Those of a VM, which cannot be seen from here. Each comes named with its connection.
    pub fn in_guest() -> Self {
        Self(None)
    }
}

impl CallerIdentity {
    pub(crate) fn programs(&self) -> &[CallerProcess] {
        match self {
            Self::Observed(programs) | Self::Changed(programs) => programs,
            Self::Unknown => &[],
        }
    }
}

impl CallerIdentifier {
    pub(crate) fn new(source: CallerSource, limits: &Limits) -> Self {
        let permits = Budget::with_wait_queue(limits, IDENTIFIERS, IDENTITY_WAITERS, IDENTIFY);
        let (quick, full) = (LookupQueue::default(), LookupQueue::default());
        Self { source, limits: limits.clone(), permits, quick, full, hashes: BinaryHashCache::new(limits) }
    }

    /// Searches and hashes on workers, so that other connections go on meanwhile.
    pub(crate) async fn identify(self: &Arc<Self>, addrs: SocketAddrs) -> CallerIdentity {
        let deadline = Deadline::total(&self.limits, IDENTIFY);
        let asked = self.quick.enqueue(addrs);
        let Ok(permit) = self.permits.acquire(1).await else { return CallerIdentity::Unknown };
        let observe = async {
            let mut found = self.search(SearchDepth::Quick, asked).await;
            // What follows may be slow, and must not keep other callers from their turn.
            drop(permit);
            if let SearchResult::NeedsFullSearch = found {
                found = self.search(SearchDepth::Full, self.full.enqueue(addrs)).await;
            }
            let SearchResult::Found(lineage) = found else { return None };
            let (mut programs, mut changed) = (Vec::new(), false);
            for (pid, hash) in lineage {
                let binary = hash.wait(&self.limits).await?;
                changed |= binary.changed;
                programs.push(CallerProcess { pid, path: binary.path, sha256: binary.sha256 });
            }
            Some(if changed { CallerIdentity::Changed(programs) } else { CallerIdentity::Observed(programs) })
        };
        deadline.run(Box::pin(observe)).await.ok().flatten().unwrap_or(CallerIdentity::Unknown)
    }

    async fn search(self: &Arc<Self>, search: SearchDepth, asked: Arc<PendingLookup>) -> SearchResult<Lineage> {
        let (identifier, lookup) = (Arc::clone(self), Arc::downgrade(&asked));
        let job = self.limits.lookup_workers().run(search, move || identifier.observe(search, &lookup));
        job.await.unwrap_or(SearchResult::Unknown)
    }

    fn observe(&self, search: SearchDepth, lookup: &Weak<PendingLookup>) -> SearchResult<Lineage> {
        let Some(tables) = &self.source.0 else { return SearchResult::Unknown };
        let caller = match search {
            SearchDepth::Quick => self.quick.find_owner(lookup, tables, self.limits.get(QUICK_DESCRIPTORS)),
            SearchDepth::Full => self.full.find_owner(lookup, tables, u64::MAX),
        };
        match caller {
            SearchResult::Found(socket) => {
                self.lineage(socket.pid, tables).map_or(SearchResult::Unknown, SearchResult::Found)
            }
            SearchResult::NeedsFullSearch => SearchResult::NeedsFullSearch,
            SearchResult::Unknown => SearchResult::Unknown,
        }
    }

    fn lineage(
        &self,
        caller: u32,
        KernelTables { processes, first_workload_pid, .. }: &KernelTables,
    ) -> Option<Lineage> {
        let line =
            std::iter::successors(Some(caller), |pid| processes.parent(*pid).filter(|pid| pid >= first_workload_pid));
        let mut lineage = Vec::new();
        for (generation, pid) in line.enumerate() {
            if self.limits.check(ANCESTORS, generation).is_err() {
                break;
            }
            // An ancestor that we may not look into, such as root's login daemon, lends nothing and hides nothing.
            match processes.executable(pid) {
                Some((path, file)) => lineage.push((pid, self.hashes.get_or_start(path, file)?)),
                None if pid == caller => return None,
                None => {}
            }
        }
        Some(lineage)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::process::{Command, Stdio};

    use weir_limits::{Layer, Settings};

    use super::*;

    fn identifier(values: &[(&str, &str)]) -> Arc<CallerIdentifier> {
        let mut settings = Settings::default();
        values.iter().for_each(|(id, value)| settings.set(Layer::Operator, id, value).unwrap());
        Arc::new(CallerIdentifier::new(CallerSource::on_this_host().unwrap(), &Limits::new(&settings)))
    }

    fn accept(listener: &TcpListener) -> (TcpStream, SocketAddrs) {
        let (stream, client) = listener.accept().unwrap();
        (stream, SocketAddrs { client, server: listener.local_addr().unwrap() })
    }

    /// The file names of the programs behind a connection from curl, under two shells.
    async fn lineage(values: &[(&str, &str)]) -> Vec<String> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let script = format!("bash -c 'curl -s --noproxy \"*\" {}; true'; true", listener.local_addr().unwrap());
        let mut shell = Command::new("bash").args(["-c", &script]).stdin(Stdio::null()).spawn().unwrap();
        let (stream, addrs) = accept(&listener);
        let identity = identifier(values).identify(addrs).await;
        drop(stream);
        shell.wait().unwrap();
        identity.programs().iter().map(|program| program.path.file_name().unwrap().display().to_string()).collect()
    }

    #[tokio::test]
    async fn the_number_of_ancestors_is_bounded() {
        assert_eq!(lineage(&[("identity.ancestors", "2")]).await, ["curl", "bash", "bash"]);
        assert_eq!(lineage(&[("identity.ancestors", "1")]).await, ["curl", "bash"]);
    }

    #[tokio::test]
    async fn a_full_search_finds_what_a_quick_one_does_not() {
        assert_eq!(lineage(&[("identity.ancestors", "0"), ("identity.quick_descriptors", "0")]).await, ["curl"]);
    }

    #[tokio::test]
    async fn a_remote_caller_is_not_mistaken_for_a_listener_on_its_port() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let addrs = SocketAddrs { client: listener.local_addr().unwrap(), server: "127.0.0.1:9".parse().unwrap() };
        assert!(matches!(identifier(&[]).identify(addrs).await, CallerIdentity::Unknown));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lookup_that_gets_no_permit_leaves_the_caller_unknown() {
        let identifier = identifier(&[("identity.concurrent_lookups", "1"), ("identity.lookup_waiters", "1")]);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (_stream, addrs) = accept(&listener);
        let _busy = identifier.permits.try_acquire(1).unwrap();
        let outcomes = tokio::join!(identifier.identify(addrs), identifier.identify(addrs));
        assert!(matches!(outcomes, (CallerIdentity::Unknown, CallerIdentity::Unknown)));
        let hits = [IDENTIFY, IDENTITY_WAITERS].map(|limit| identifier.limits.reading(limit).hits);
        assert_eq!(hits, [1, 1], "one waited in vain, and one was shed");
    }
}
