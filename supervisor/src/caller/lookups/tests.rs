//! These tests look up the owners of sockets that real shells have opened.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use super::*;
use crate::caller::source::CallerSource;

/// A shell that has connected on descriptor 3, and is running a script.
struct ShellClient {
    shell: Child,
    addrs: SocketAddrs,
    _accepted: TcpStream,
}

impl ShellClient {
    /// Starts the shell, and waits until `script` has answered a line of input by writing to
    /// descriptor 3.
    fn start(script: &str) -> Self {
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
        Self {
            shell,
            addrs: SocketAddrs { client, server },
            _accepted: accepted,
        }
    }
}

impl Drop for ShellClient {
    fn drop(&mut self) {
        self.shell.wait().unwrap();
    }
}

/// Returns the id of the process that a full search finds for `lookup`.
fn owner_pid(queue: &LookupQueue, lookup: &Arc<PendingLookup>) -> Option<u32> {
    let tables = CallerSource::on_this_host().unwrap().tables.unwrap();
    match queue.find_owner(&Arc::downgrade(lookup), &tables, u64::MAX) {
        SearchResult::Found(socket) => Some(socket.pid),
        SearchResult::NeedsFullSearch | SearchResult::Unknown => None,
    }
}

#[test]
fn one_pass_gives_each_waiting_connection_its_own_caller() {
    // In the first two scripts, cat replaces the shell and keeps its pid. In the third, the shell
    // shares the socket with a subshell, and in the fourth with cat. A socket has an owner only if
    // all the processes that hold it run the same program.
    let scripts = [
        "exec cat >&3",
        "exec cat >&3",
        "(read; echo >&3; read); true",
        "cat >&3; true",
    ];
    let clients = scripts.map(ShellClient::start);
    let queue = LookupQueue::default();
    let [first, second, forked, shared] =
        clients.each_ref().map(|client| queue.enqueue(client.addrs));

    // Only the first lookup is searched for, but the scan answers the others too.
    assert_eq!(owner_pid(&queue, &first), Some(clients[0].shell.id()));
    let Some(SearchResult::Found(socket)) = second.result.get() else {
        panic!("the second lookup has no owner")
    };
    assert_eq!(socket.pid, clients[1].shell.id());
    assert!(
        matches!(forked.result.get(), Some(SearchResult::Found(_))),
        "two processes run one program"
    );
    assert!(
        matches!(shared.result.get(), Some(SearchResult::Unknown)),
        "two programs share the socket"
    );
}

#[test]
fn a_connection_that_comes_after_a_pass_gets_another() {
    let queue = LookupQueue::default();
    for _ in 0..2 {
        let client = ShellClient::start("exec cat >&3");
        assert_eq!(
            owner_pid(&queue, &queue.enqueue(client.addrs)),
            Some(client.shell.id())
        );
    }
}

#[test]
fn an_answer_that_has_waited_holds_only_if_the_process_still_has_the_socket() {
    // The first redirection closes the socket, and the second moves it to another descriptor.
    for (redirection, keeps_socket) in [("3>&-", false), ("4>&3 3>&-", true)] {
        let mut client = ShellClient::start(&format!(
            "read; echo >&3; read; exec {redirection}; exec cat"
        ));
        let queue = LookupQueue::default();
        let lookup = queue.enqueue(client.addrs);
        assert_eq!(owner_pid(&queue, &lookup), Some(client.shell.id()));

        // The shell reads one line, redirects and becomes cat, which echoes the other line.
        client
            .shell
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b"\n\n")
            .unwrap();
        client
            .shell
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut [0])
            .unwrap();
        let expected = if keeps_socket {
            Some(client.shell.id())
        } else {
            None
        };
        // The lookup already has a result, so this call has to notice that the descriptor is gone.
        assert_eq!(owner_pid(&queue, &lookup), expected, "{redirection}");
    }
}

#[test]
fn cancelled_lookups_do_not_accumulate() {
    let queue = LookupQueue::default();
    let address = "127.0.0.1:9".parse().unwrap();
    for _ in 0..100 {
        drop(queue.enqueue(SocketAddrs {
            client: address,
            server: address,
        }));
    }
    // Each `enqueue` removes the cancelled lookups before it, so only the last one is left.
    assert_eq!(lock(&queue.waiting).len(), 1);
}
