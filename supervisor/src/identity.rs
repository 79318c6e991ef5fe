//! Which program is behind a connection, as observed in /proc. Nothing that a process says of itself is used.

mod hashes;
mod lookups;
mod processes;
mod socket;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustix::fs::{Mode, OFlags};
use weir_audit::Program;
use weir_limits::process::{ANCESTORS, IDENTIFIERS, IDENTIFY, IDENTITY_WAITERS, QUICK_DESCRIPTORS};
use weir_limits::{Budget, Deadline, Limits};

use self::hashes::{Hashes, Sight};
use self::lookups::{Found, Lookup, Lookups};
use self::processes::Processes;
use self::socket::SocketTable;
use crate::Ends;

/// The sockets and processes among which callers are found.
pub struct Callers(Option<Tables>);

struct Tables {
    sockets: SocketTable,
    processes: Processes,
    /// The processes before this one are weir's own, and lend no rights.
    first_foreign: u32,
}

pub(crate) enum Identity {
    /// The caller, then its ancestors.
    Observed(Vec<Program>),
    /// The same, but one of them is no longer the file that was first seen at its path.
    Changed(Vec<Program>),
    Unknown,
}

pub(crate) struct Identifier {
    callers: Callers,
    limits: Limits,
    turns: Budget,
    quick: Lookups,
    full: Lookups,
    hashes: Hashes,
}

/// How much of /proc is read. Each kind has a thread to itself, so a quick search never waits for a full one.
#[derive(Clone, Copy, Hash)]
enum Search {
    Quick,
    Full,
}

/// The caller and then its ancestors, each with its process id.
type Lineage = Vec<(u32, Sight)>;

impl Callers {
    /// Those that share this process's network and /proc.
    pub fn on_this_host() -> io::Result<Self> {
        let proc = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self(Some(Tables { sockets: SocketTable::open()?, processes: Processes::new(proc), first_foreign: 1 })))
    }

    /// Those of a sandbox, given a `NETLINK_SOCK_DIAG` socket of its network namespace and its own /proc.
    pub fn in_sandbox(sock_diag: OwnedFd, proc: OwnedFd) -> Self {
        Self(Some(Tables { sockets: SocketTable::new(sock_diag), processes: Processes::new(proc), first_foreign: 2 }))
    }

    /// For a long-lived sandbox, whose process 2 is weir's agent.
    pub fn under_agent(self) -> Self {
        Self(self.0.map(|tables| Tables { first_foreign: 3, ..tables }))
    }

    /// Those of a VM, which cannot be seen from here. Each comes named with its connection.
    pub fn in_guest() -> Self {
        Self(None)
    }
}

impl Identity {
    pub(crate) fn programs(&self) -> &[Program] {
        match self {
            Self::Observed(programs) | Self::Changed(programs) => programs,
            Self::Unknown => &[],
        }
    }
}

impl Identifier {
    pub(crate) fn new(callers: Callers, limits: &Limits) -> Self {
        let turns = Budget::with_line(limits, IDENTIFIERS, IDENTITY_WAITERS, IDENTIFY);
        let (quick, full) = (Lookups::default(), Lookups::default());
        Self { callers, limits: limits.clone(), turns, quick, full, hashes: Hashes::new(limits) }
    }

    /// Searches and hashes on workers, so that other connections go on meanwhile.
    pub(crate) async fn identify(self: &Arc<Self>, ends: Ends) -> Identity {
        let deadline = Deadline::total(&self.limits, IDENTIFY);
        let asked = self.quick.ask(ends);
        let Ok(turn) = self.turns.acquire(1).await else { return Identity::Unknown };
        let observe = async {
            let mut found = self.search(Search::Quick, asked).await;
            // What follows may be slow, and must not keep other callers from their turn.
            drop(turn);
            if let Found::Elsewhere = found {
                found = self.search(Search::Full, self.full.ask(ends)).await;
            }
            let Found::Here(lineage) = found else { return None };
            let (mut programs, mut changed) = (Vec::new(), false);
            for (pid, sight) in lineage {
                let seen = sight.finish(&self.limits).await?;
                changed |= seen.changed;
                programs.push(Program { pid, path: seen.path, sha256: seen.sha256 });
            }
            Some(if changed { Identity::Changed(programs) } else { Identity::Observed(programs) })
        };
        deadline.run(Box::pin(observe)).await.ok().flatten().unwrap_or(Identity::Unknown)
    }

    async fn search(self: &Arc<Self>, search: Search, asked: Arc<Lookup>) -> Found<Lineage> {
        let (identifier, lookup) = (Arc::clone(self), Arc::downgrade(&asked));
        let job = self.limits.lookup_workers().run(search, move || identifier.observe(search, &lookup));
        job.await.unwrap_or(Found::Unknown)
    }

    fn observe(&self, search: Search, lookup: &Weak<Lookup>) -> Found<Lineage> {
        let Some(tables) = &self.callers.0 else { return Found::Unknown };
        let caller = match search {
            Search::Quick => self.quick.caller(lookup, tables, self.limits.get(QUICK_DESCRIPTORS)),
            Search::Full => self.full.caller(lookup, tables, u64::MAX),
        };
        match caller {
            Found::Here(held) => self.lineage(held.pid, tables).map_or(Found::Unknown, Found::Here),
            Found::Elsewhere => Found::Elsewhere,
            Found::Unknown => Found::Unknown,
        }
    }

    fn lineage(&self, caller: u32, Tables { processes, first_foreign, .. }: &Tables) -> Option<Lineage> {
        let line = std::iter::successors(Some(caller), |pid| processes.parent(*pid).filter(|pid| pid >= first_foreign));
        let mut lineage = Vec::new();
        for (generation, pid) in line.enumerate() {
            if self.limits.check(ANCESTORS, generation).is_err() {
                break;
            }
            // An ancestor that we may not look into, such as root's login daemon, lends nothing and hides nothing.
            match processes.executable(pid) {
                Some((path, file)) => lineage.push((pid, self.hashes.look(path, file)?)),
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

    fn identifier(figures: &[(&str, &str)]) -> Arc<Identifier> {
        let mut settings = Settings::default();
        figures.iter().for_each(|(id, figure)| settings.set(Layer::Operator, id, figure).unwrap());
        Arc::new(Identifier::new(Callers::on_this_host().unwrap(), &Limits::new(&settings)))
    }

    fn accept(listener: &TcpListener) -> (TcpStream, Ends) {
        let (stream, client) = listener.accept().unwrap();
        (stream, Ends { client, server: listener.local_addr().unwrap() })
    }

    /// The file names of the programs behind a connection from curl, under two shells.
    async fn lineage(figures: &[(&str, &str)]) -> Vec<String> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let script = format!("bash -c 'curl -s --noproxy \"*\" {}; true'; true", listener.local_addr().unwrap());
        let mut shell = Command::new("bash").args(["-c", &script]).stdin(Stdio::null()).spawn().unwrap();
        let (stream, ends) = accept(&listener);
        let identity = identifier(figures).identify(ends).await;
        drop(stream);
        shell.wait().unwrap();
        identity.programs().iter().map(|program| program.path.file_name().unwrap().display().to_string()).collect()
    }

    #[tokio::test]
    async fn only_so_many_ancestors_are_seen() {
        assert_eq!(lineage(&[("identity.ancestors", "2")]).await, ["curl", "bash", "bash"]);
        assert_eq!(lineage(&[("identity.ancestors", "1")]).await, ["curl", "bash"]);
    }

    #[tokio::test]
    async fn a_full_search_finds_what_a_quick_one_does_not() {
        assert_eq!(lineage(&[("identity.ancestors", "0"), ("identity.quick_descriptors", "0")]).await, ["curl"]);
    }

    #[tokio::test]
    async fn a_caller_from_elsewhere_is_not_taken_for_a_listener_on_its_port() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ends = Ends { client: listener.local_addr().unwrap(), server: "127.0.0.1:9".parse().unwrap() };
        assert!(matches!(identifier(&[]).identify(ends).await, Identity::Unknown));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lookup_that_gets_no_turn_leaves_the_caller_unknown() {
        let identifier = identifier(&[("identity.concurrent_lookups", "1"), ("identity.lookup_waiters", "1")]);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (_stream, ends) = accept(&listener);
        let _busy = identifier.turns.try_acquire(1).unwrap();
        let outcomes = tokio::join!(identifier.identify(ends), identifier.identify(ends));
        assert!(matches!(outcomes, (Identity::Unknown, Identity::Unknown)));
        let hits = [IDENTIFY, IDENTITY_WAITERS].map(|limit| identifier.limits.reading(limit).hits);
        assert_eq!(hits, [1, 1], "one waited in vain, and one was shed");
    }
}
