//! The connections whose caller is sought. One pass over /proc answers all that were waiting when it began.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::Tables;
use super::processes::{Held, Process, Processes};
use crate::{Ends, lock};

/// Its passes must be made one at a time. Lookups that arrive during one gather for the next.
#[derive(Default)]
pub(super) struct Lookups {
    /// Each belongs to an open connection, which bounds their number.
    waiting: Mutex<Vec<Weak<Lookup>>>,
}

/// Dropping it withdraws the question.
pub(super) struct Lookup {
    ends: Ends,
    caller: OnceLock<Found<Held>>,
}

/// What came of a search.
#[derive(Clone, Copy)]
pub(super) enum Found<T> {
    Here(T),
    /// The socket can only be in one of the processes that were passed over.
    Elsewhere,
    Unknown,
}

/// Who has a socket open, of the processes seen so far.
#[derive(Clone, Copy)]
enum Holders {
    Nobody,
    OneProgram {
        first: Held,
        last: u32,
    },
    /// Any of them could be using it.
    Several,
}

impl Lookups {
    pub(super) fn ask(&self, ends: Ends) -> Arc<Lookup> {
        let lookup = Arc::new(Lookup { ends, caller: OnceLock::new() });
        let mut waiting = lock(&self.waiting);
        waiting.retain(is_wanted);
        waiting.push(Arc::downgrade(&lookup));
        lookup
    }

    /// The first process of the one program that holds the client's socket. It blocks, and reads about as many
    /// descriptors as `budget` says.
    pub(super) fn caller(&self, lookup: &Weak<Lookup>, tables: &Tables, budget: u64) -> Found<Held> {
        if lookup.upgrade().is_some_and(|lookup| lookup.caller.get().is_none()) {
            self.answer_all(tables, budget);
        }
        let Some((ends, found)) = lookup.upgrade().and_then(|lookup| Some((lookup.ends, *lookup.caller.get()?))) else {
            return Found::Unknown;
        };
        match found {
            // While the answer waited for its turn, the process may have let go of the socket and become another program.
            Found::Here(held) if !tables.processes.still(held) => {
                pass(&[Some(ends)], &|| is_wanted(lookup), tables, budget).pop().unwrap_or(Found::Unknown)
            }
            found => found,
        }
    }

    fn answer_all(&self, tables: &Tables, budget: u64) {
        let asked = std::mem::take(&mut *lock(&self.waiting));
        let ends: Vec<_> = asked.iter().map(|lookup| Some(lookup.upgrade()?.ends)).collect();
        for (lookup, found) in asked.iter().zip(pass(&ends, &|| asked.iter().any(is_wanted), tables, budget)) {
            if let Some(lookup) = lookup.upgrade() {
                lookup.caller.get_or_init(|| found);
            }
        }
    }
}

fn is_wanted(lookup: &Weak<Lookup>) -> bool {
    lookup.strong_count() > 0
}

/// Who holds each connection's socket.
fn pass(connections: &[Option<Ends>], wanted: &dyn Fn() -> bool, tables: &Tables, budget: u64) -> Vec<Found<Held>> {
    let inodes: Vec<_> = connections.iter().map(|ends| tables.sockets.inode((*ends)?)).collect();
    let holders = inodes.iter().flatten().map(|inode| (*inode, Holders::Nobody)).collect();
    let mut search = Pass { processes: &tables.processes, holders, passed_over: Vec::new() };
    let finished = !search.holders.is_empty() && search.run(wanted, budget);
    let found = |inode: Option<u32>| match inode.filter(|_| finished).and_then(|inode| search.holders.get(&inode)) {
        Some(Holders::OneProgram { first, .. }) if search.may_have_inherited(first.pid) => Found::Elsewhere,
        Some(Holders::OneProgram { first, .. }) => Found::Here(*first),
        Some(Holders::Nobody) if !search.passed_over.is_empty() => Found::Elsewhere,
        _ => Found::Unknown,
    };
    inodes.into_iter().map(found).collect()
}

/// One search of /proc for some sockets.
struct Pass<'a> {
    processes: &'a Processes,
    /// By inode.
    holders: HashMap<u32, Holders>,
    /// The processes whose descriptors were not all read.
    passed_over: Vec<u32>,
}

impl Pass<'_> {
    /// False if it was given up.
    fn run(&mut self, wanted: &dyn Fn() -> bool, budget: u64) -> bool {
        let processes = self.processes;
        let (small, crowded) = within_budget(processes.all(), budget);
        if !small.iter().all(|process| processes.each_socket(process.pid, wanted, |held| self.note(held))) {
            return false;
        }
        // A socket keeps its descriptor's number when it is inherited, so that is where a crowded process would have it.
        let first =
            |holders: &Holders| if let Holders::OneProgram { first, .. } = holders { Some(*first) } else { None };
        let found: Vec<_> = self.holders.values().filter_map(first).collect();
        for Process { pid, descriptors } in crowded {
            if descriptors <= found.len() as u64 {
                if !processes.each_socket(pid, wanted, |held| self.note(held)) {
                    return false;
                }
                continue;
            }
            self.passed_over.push(pid);
            for held in found.iter().map(|held| Held { pid, ..*held }).filter(|held| processes.still(*held)) {
                self.note(held);
            }
        }
        true
    }

    /// Whether an ancestor was passed over. It may hold the socket too, under another number after a redirection.
    fn may_have_inherited(&self, pid: u32) -> bool {
        let ancestors = std::iter::successors(Some(pid), |&pid| self.processes.parent(pid));
        let most = usize::try_from(weir_limits::process::ANCESTORS.row().ceiling).unwrap_or(usize::MAX);
        !self.passed_over.is_empty() && ancestors.take(most).any(|ancestor| self.passed_over.contains(&ancestor))
    }

    fn note(&mut self, held: Held) {
        if let Some(holders) = self.holders.get_mut(&held.inode) {
            *holders = holders.and(held, self.processes);
        }
    }
}

/// Splits processes into those with the fewest descriptors, up to `budget` in all, and the rest. The first are in the
/// order of their ids.
fn within_budget(mut all: Vec<Process>, budget: u64) -> (Vec<Process>, Vec<Process>) {
    all.sort_by_key(|process| process.descriptors);
    let mut total = 0;
    let fits = |process: &&Process| {
        total += process.descriptors;
        total <= budget
    };
    let crowded = all.split_off(all.iter().take_while(fits).count());
    all.sort_by_key(|process| process.pid);
    (all, crowded)
}

impl Holders {
    fn and(self, held: Held, processes: &Processes) -> Self {
        let path = |pid| processes.executable(pid).map(|(path, _)| path);
        let is_like = |first: Held| path(held.pid).is_none_or(|other| Some(other) == path(first.pid));
        match self {
            Self::Nobody => Self::OneProgram { first: held, last: held.pid },
            Self::OneProgram { first, last } if last == held.pid || is_like(first) => {
                Self::OneProgram { first, last: held.pid }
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
    use crate::identity::Callers;

    /// A shell that has connected on descriptor 3, and whose `script` has copied a line of its input there.
    struct Client {
        shell: Child,
        ends: Ends,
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
            Self { shell, ends: Ends { client, server }, _accepted: accepted }
        }
    }

    impl Drop for Client {
        fn drop(&mut self) {
            self.shell.wait().unwrap();
        }
    }

    fn caller(lookups: &Lookups, lookup: &Arc<Lookup>) -> Option<u32> {
        let tables = Callers::on_this_host().unwrap().0.unwrap();
        if let Found::Here(held) = lookups.caller(&Arc::downgrade(lookup), &tables, u64::MAX) {
            Some(held.pid)
        } else {
            None
        }
    }

    #[test]
    fn one_pass_gives_each_waiting_connection_its_own_caller() {
        let scripts = ["exec cat >&3", "exec cat >&3", "(read; echo >&3; read); true", "cat >&3; true"];
        let (clients, lookups) = (scripts.map(Client::new), Lookups::default());
        let [one, other, forked, shared] = clients.each_ref().map(|client| lookups.ask(client.ends));
        assert_eq!(caller(&lookups, &one), Some(clients[0].shell.id()));
        assert!(matches!(other.caller.get(), Some(Found::Here(held)) if held.pid == clients[1].shell.id()));
        assert!(matches!(forked.caller.get(), Some(Found::Here(_))), "two processes of one program");
        assert!(matches!(shared.caller.get(), Some(Found::Unknown)), "two programs");
    }

    #[test]
    fn a_quick_search_passes_over_a_crowded_process() {
        let all = [(1, 300), (2, 9000), (3, 12), (4, 200)].map(|(pid, descriptors)| Process { pid, descriptors });
        let read = |budget| within_budget(all.into(), budget).0.iter().map(|process| process.pid).collect::<Vec<_>>();
        assert_eq!([read(512), read(511)], [vec![1, 3, 4], vec![3, 4]]);
    }

    #[test]
    fn a_connection_that_comes_after_a_pass_gets_another() {
        let lookups = Lookups::default();
        for client in std::iter::repeat_n("exec cat >&3", 2).map(Client::new) {
            assert_eq!(caller(&lookups, &lookups.ask(client.ends)), Some(client.shell.id()));
        }
    }

    #[test]
    fn an_answer_that_has_waited_holds_only_if_the_process_still_has_the_socket() {
        for (change, known) in [("3>&-", false), ("4>&3 3>&-", true)] {
            let mut client = Client::new(&format!("read; echo >&3; read; exec {change}; exec cat"));
            let lookups = Lookups::default();
            let lookup = lookups.ask(client.ends);
            assert_eq!(caller(&lookups, &lookup), Some(client.shell.id()));
            client.shell.stdin.as_mut().unwrap().write_all(b"\n\n").unwrap();
            client.shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            assert_eq!(caller(&lookups, &lookup), known.then(|| client.shell.id()), "{change}");
        }
    }

    #[test]
    fn withdrawn_lookups_do_not_pile_up() {
        let (lookups, address) = (Lookups::default(), "127.0.0.1:9".parse().unwrap());
        (0..100).for_each(|_| drop(lookups.ask(Ends { client: address, server: address })));
        assert_eq!(lock(&lookups.waiting).len(), 1);
    }
}
