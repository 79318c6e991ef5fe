//! The connections whose caller is sought. One pass over /proc answers all that were waiting when it began.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::KernelTables;
use super::addrs::SocketAddrs;
use super::processes::{OpenSocket, ProcFs, ProcessInfo};
use weir_limits::lock;

/// Its passes must be made one at a time. Lookups that arrive during one gather for the next.
#[derive(Default)]
pub(super) struct LookupQueue {
    /// Each belongs to an open connection, which bounds their number.
    waiting: Mutex<Vec<Weak<PendingLookup>>>,
}

/// Dropping it withdraws the question.
pub(super) struct PendingLookup {
    addrs: SocketAddrs,
    caller: OnceLock<SearchResult<OpenSocket>>,
}

/// What came of a search.
#[derive(Clone, Copy)]
pub(super) enum SearchResult<T> {
    Found(T),
    /// The socket can only be in one of the processes that were passed over.
    NeedsFullSearch,
    Unknown,
}

/// Who has a socket open, of the processes seen so far.
#[derive(Clone, Copy)]
enum SocketOwners {
    Nobody,
    OneProgram {
        first: OpenSocket,
        last: u32,
    },
    /// Any of them could be using it.
    Several,
}

impl LookupQueue {
    pub(super) fn enqueue(&self, addrs: SocketAddrs) -> Arc<PendingLookup> {
        let lookup = Arc::new(PendingLookup { addrs, caller: OnceLock::new() });
        let mut waiting = lock(&self.waiting);
        waiting.retain(is_wanted);
        waiting.push(Arc::downgrade(&lookup));
        lookup
    }

    /// The first process of the one program that holds the client's socket. It blocks, and reads about as many
    /// descriptors as `budget` says.
    pub(super) fn find_owner(
        &self,
        lookup: &Weak<PendingLookup>,
        tables: &KernelTables,
        budget: u64,
    ) -> SearchResult<OpenSocket> {
        if lookup.upgrade().is_some_and(|lookup| lookup.caller.get().is_none()) {
            self.answer_all(tables, budget);
        }
        let Some((addrs, found)) = lookup.upgrade().and_then(|lookup| Some((lookup.addrs, *lookup.caller.get()?)))
        else {
            return SearchResult::Unknown;
        };
        match found {
            // While the answer waited for its turn, the process may have let go of the socket and become another program.
            SearchResult::Found(socket) if !tables.processes.is_still_open(socket) => {
                find_owners(&[Some(addrs)], &|| is_wanted(lookup), tables, budget)
                    .pop()
                    .unwrap_or(SearchResult::Unknown)
            }
            found => found,
        }
    }

    fn answer_all(&self, tables: &KernelTables, budget: u64) {
        let asked = std::mem::take(&mut *lock(&self.waiting));
        let addrs: Vec<_> = asked.iter().map(|lookup| Some(lookup.upgrade()?.addrs)).collect();
        for (lookup, found) in asked.iter().zip(find_owners(&addrs, &|| asked.iter().any(is_wanted), tables, budget)) {
            if let Some(lookup) = lookup.upgrade() {
                lookup.caller.get_or_init(|| found);
            }
        }
    }
}

fn is_wanted(lookup: &Weak<PendingLookup>) -> bool {
    lookup.strong_count() > 0
}

/// Who holds each connection's socket.
fn find_owners(
    connections: &[Option<SocketAddrs>],
    wanted: &dyn Fn() -> bool,
    tables: &KernelTables,
    budget: u64,
) -> Vec<SearchResult<OpenSocket>> {
    let inodes: Vec<_> = connections.iter().map(|addrs| tables.sockets.inode((*addrs)?)).collect();
    let owners = inodes.iter().flatten().map(|inode| (*inode, SocketOwners::Nobody)).collect();
    let mut search = ProcScan { processes: &tables.processes, owners, skipped: Vec::new() };
    let finished = !search.owners.is_empty() && search.run(wanted, budget);
    let found = |inode: Option<u32>| match inode.filter(|_| finished).and_then(|inode| search.owners.get(&inode)) {
        Some(SocketOwners::OneProgram { first, .. }) if search.may_have_inherited(first.pid) => {
            SearchResult::NeedsFullSearch
        }
        Some(SocketOwners::OneProgram { first, .. }) => SearchResult::Found(*first),
        Some(SocketOwners::Nobody) if !search.skipped.is_empty() => SearchResult::NeedsFullSearch,
        _ => SearchResult::Unknown,
    };
    inodes.into_iter().map(found).collect()
}

/// One search of /proc for some sockets.
struct ProcScan<'a> {
    processes: &'a ProcFs,
    /// By inode.
    owners: HashMap<u32, SocketOwners>,
    /// The processes whose descriptors were not all read.
    skipped: Vec<u32>,
}

impl ProcScan<'_> {
    /// False if it was given up.
    fn run(&mut self, wanted: &dyn Fn() -> bool, budget: u64) -> bool {
        let processes = self.processes;
        let (small, crowded) = within_budget(processes.list_processes(), budget);
        if !small
            .iter()
            .all(|process| processes.for_each_socket(process.pid, wanted, |socket| self.record_owner(socket)))
        {
            return false;
        }
        // A socket keeps its descriptor's number when it is inherited, so that is where a crowded process would have it.
        let first = |owners: &SocketOwners| {
            if let SocketOwners::OneProgram { first, .. } = owners { Some(*first) } else { None }
        };
        let found: Vec<_> = self.owners.values().filter_map(first).collect();
        for ProcessInfo { pid, descriptors } in crowded {
            if descriptors <= found.len() as u64 {
                if !processes.for_each_socket(pid, wanted, |socket| self.record_owner(socket)) {
                    return false;
                }
                continue;
            }
            self.skipped.push(pid);
            for socket in found
                .iter()
                .map(|socket| OpenSocket { pid, ..*socket })
                .filter(|socket| processes.is_still_open(*socket))
            {
                self.record_owner(socket);
            }
        }
        true
    }

    /// Whether an ancestor was passed over. It may hold the socket too, under another number after a redirection.
    fn may_have_inherited(&self, pid: u32) -> bool {
        let ancestors = std::iter::successors(Some(pid), |&pid| self.processes.parent(pid));
        let most = usize::try_from(weir_limits::process::ANCESTORS.row().ceiling).unwrap_or(usize::MAX);
        !self.skipped.is_empty() && ancestors.take(most).any(|ancestor| self.skipped.contains(&ancestor))
    }

    fn record_owner(&mut self, socket: OpenSocket) {
        if let Some(owners) = self.owners.get_mut(&socket.inode) {
            *owners = owners.with_owner(socket, self.processes);
        }
    }
}

/// Splits processes into those with the fewest descriptors, up to `budget` in all, and the rest. The first are in the
/// order of their ids.
fn within_budget(mut all: Vec<ProcessInfo>, budget: u64) -> (Vec<ProcessInfo>, Vec<ProcessInfo>) {
    all.sort_by_key(|process| process.descriptors);
    let mut total = 0;
    let fits = |process: &&ProcessInfo| {
        total += process.descriptors;
        total <= budget
    };
    let crowded = all.split_off(all.iter().take_while(fits).count());
    all.sort_by_key(|process| process.pid);
    (all, crowded)
}

impl SocketOwners {
    fn with_owner(self, socket: OpenSocket, processes: &ProcFs) -> Self {
        let path = |pid| processes.executable(pid).map(|(path, _)| path);
        let is_like = |first: OpenSocket| path(socket.pid).is_none_or(|other| Some(other) == path(first.pid));
        match self {
            Self::Nobody => Self::OneProgram { first: socket, last: socket.pid },
            Self::OneProgram { first, last } if last == socket.pid || is_like(first) => {
                Self::OneProgram { first, last: socket.pid }
            }
            _ => Self::Several,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::process::{Child, Command, Stdio};

    use super::*;
    use crate::caller::CallerSource;

    /// A shell that has connected on descriptor 3, and whose `script` has copied a line of its input there.
    struct Client {
        shell: Child,
        addrs: SocketAddrs,
        _accepted: TcpStream,
    }

    impl Client {
        fn new(script: &str) -> Self {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let server = listener.local_addr().unwrap();
            let script = format!("exec 3<>/dev/tcp/127.0.0.1/{}; {script}", server.port());
            let mut shell = Command::new("bash")
                .args(["-c", &script])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            shell.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
            let (mut accepted, client) = listener.accept().unwrap();
            accepted.read_exact(&mut [0]).unwrap();
            Self { shell, addrs: SocketAddrs { client, server }, _accepted: accepted }
        }
    }

    impl Drop for Client {
        fn drop(&mut self) {
            self.shell.wait().unwrap();
        }
    }

    fn caller(lookups: &LookupQueue, lookup: &Arc<PendingLookup>) -> Option<u32> {
        let tables = CallerSource::on_this_host().unwrap().0.unwrap();
        if let SearchResult::Found(socket) = lookups.find_owner(&Arc::downgrade(lookup), &tables, u64::MAX) {
            Some(socket.pid)
        } else {
            None
        }
    }

    #[test]
    fn one_pass_gives_each_waiting_connection_its_own_caller() {
        let scripts = ["exec cat >&3", "exec cat >&3", "(read; echo >&3; read); true", "cat >&3; true"];
        let (clients, lookups) = (scripts.map(Client::new), LookupQueue::default());
        let [one, other, forked, shared] = clients.each_ref().map(|client| lookups.enqueue(client.addrs));
        assert_eq!(caller(&lookups, &one), Some(clients[0].shell.id()));
        assert!(matches!(other.caller.get(), Some(SearchResult::Found(socket)) if socket.pid == clients[1].shell.id()));
        assert!(matches!(forked.caller.get(), Some(SearchResult::Found(_))), "two processes of one program");
        assert!(matches!(shared.caller.get(), Some(SearchResult::Unknown)), "two programs");
    }

    #[test]
    fn a_quick_search_skips_a_process_with_many_descriptors() {
        let all = [(1, 300), (2, 9000), (3, 12), (4, 200)].map(|(pid, descriptors)| ProcessInfo { pid, descriptors });
        let read = |budget| within_budget(all.into(), budget).0.iter().map(|process| process.pid).collect::<Vec<_>>();
        assert_eq!([read(512), read(511)], [vec![1, 3, 4], vec![3, 4]]);
    }

    #[test]
    fn a_connection_that_comes_after_a_pass_gets_another() {
        let lookups = LookupQueue::default();
        for client in std::iter::repeat_n("exec cat >&3", 2).map(Client::new) {
            assert_eq!(caller(&lookups, &lookups.enqueue(client.addrs)), Some(client.shell.id()));
        }
    }

    #[test]
    fn an_answer_that_has_waited_holds_only_if_the_process_still_has_the_socket() {
        for (change, known) in [("3>&-", false), ("4>&3 3>&-", true)] {
            let mut client = Client::new(&format!("read; echo >&3; read; exec {change}; exec cat"));
            let lookups = LookupQueue::default();
            let lookup = lookups.enqueue(client.addrs);
            assert_eq!(caller(&lookups, &lookup), Some(client.shell.id()));
            client.shell.stdin.as_mut().unwrap().write_all(b"\n\n").unwrap();
            client.shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            assert_eq!(caller(&lookups, &lookup), known.then(|| client.shell.id()), "{change}");
        }
    }

    #[test]
    fn cancelled_lookups_do_not_accumulate() {
        let (lookups, address) = (LookupQueue::default(), "127.0.0.1:9".parse().unwrap());
        (0..100).for_each(|_| drop(lookups.enqueue(SocketAddrs { client: address, server: address })));
        assert_eq!(lock(&lookups.waiting).len(), 1);
    }
}
