//! The connections whose caller is sought. One pass over /proc answers all that were waiting when it began.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::processes::{Held, Processes};
use super::socket::SocketTable;
use crate::{Ends, lock};

#[derive(Default)]
pub(super) struct Lookups {
    /// Each has a turn or waits for one, which bounds their number.
    waiting: Mutex<Vec<Weak<Lookup>>>,
    /// Those that arrive during a pass gather for the next.
    passing: Mutex<()>,
}

/// Dropping it withdraws the question.
pub(super) struct Lookup {
    ends: Ends,
    caller: OnceLock<Option<Held>>,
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

    /// The first process of the one program that holds the client's socket. Blocks.
    pub(super) fn caller(&self, lookup: &Weak<Lookup>, sockets: &SocketTable, processes: &Processes) -> Option<u32> {
        let is_open = || lookup.upgrade().is_some_and(|lookup| lookup.caller.get().is_none());
        if is_open() {
            let _alone = lock(&self.passing);
            if is_open() {
                self.answer_all(sockets, processes);
            }
        }
        let (ends, held) = lookup.upgrade().and_then(|lookup| Some((lookup.ends, (*lookup.caller.get()?)?)))?;
        // While the answer waited for its turn, the process may have let go of the socket and become another program.
        if processes.still(held) {
            return Some(held.pid);
        }
        let again = pass(&[Some(ends)], &|| is_wanted(lookup), sockets, processes).pop()??;
        Some(again.pid)
    }

    fn answer_all(&self, sockets: &SocketTable, processes: &Processes) {
        let asked = std::mem::take(&mut *lock(&self.waiting));
        let ends: Vec<_> = asked.iter().map(|lookup| Some(lookup.upgrade()?.ends)).collect();
        for (lookup, held) in asked.iter().zip(pass(&ends, &|| asked.iter().any(is_wanted), sockets, processes)) {
            if let Some(lookup) = lookup.upgrade() {
                lookup.caller.get_or_init(|| held);
            }
        }
    }
}

pub(super) fn is_wanted(lookup: &Weak<Lookup>) -> bool {
    lookup.strong_count() > 0
}

/// Who holds each connection's socket.
fn pass(
    connections: &[Option<Ends>],
    wanted: &dyn Fn() -> bool,
    sockets: &SocketTable,
    processes: &Processes,
) -> Vec<Option<Held>> {
    let inodes: Vec<_> = connections.iter().map(|ends| sockets.inode((*ends)?)).collect();
    let mut sought: HashMap<_, _> = inodes.iter().flatten().map(|inode| (*inode, Holders::Nobody)).collect();
    let whole = !sought.is_empty()
        && processes.each_socket(wanted, |held| {
            sought.entry(held.inode).and_modify(|holders| *holders = holders.and(held, processes));
        });
    let holder = |inode: Option<u32>| match sought.get(&inode?) {
        Some(Holders::OneProgram { first, .. }) if whole => Some(*first),
        _ => None,
    };
    inodes.into_iter().map(holder).collect()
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
    use crate::identity::{Callers, Tables};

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
        let Tables { sockets, processes, .. } = Callers::on_this_host().unwrap().0.unwrap();
        lookups.caller(&Arc::downgrade(lookup), &sockets, &processes)
    }

    #[test]
    fn one_pass_gives_each_waiting_connection_its_own_caller() {
        let scripts = ["exec cat >&3", "exec cat >&3", "(read; echo >&3; read); true", "cat >&3; true"];
        let (clients, lookups) = (scripts.map(Client::new), Lookups::default());
        let [one, other, forked, shared] = clients.each_ref().map(|client| lookups.ask(client.ends));
        assert_eq!(caller(&lookups, &one), Some(clients[0].shell.id()));
        assert_eq!(other.caller.get().unwrap().unwrap().pid, clients[1].shell.id());
        assert!(forked.caller.get().unwrap().is_some(), "two processes of one program");
        assert!(shared.caller.get().unwrap().is_none(), "two programs");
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
