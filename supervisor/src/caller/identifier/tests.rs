//! These tests identify real processes that connect over loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use weir_limits::{Layer, Settings};

use super::*;

/// Returns an identifier for this host, with these values for its limits.
fn identifier(limit_values: &[(&str, &str)]) -> Arc<CallerIdentifier> {
    let mut settings = Settings::default();
    for (id, value) in limit_values {
        settings.set(Layer::Operator, id, value).unwrap();
    }
    Arc::new(CallerIdentifier::new(
        CallerSource::on_this_host().unwrap(),
        &Limits::new(&settings),
    ))
}

fn accept(listener: &TcpListener) -> (TcpStream, SocketAddrs) {
    let (stream, client) = listener.accept().unwrap();
    (
        stream,
        SocketAddrs {
            client,
            server: listener.local_addr().unwrap(),
        },
    )
}

/// Runs curl under two shells, and returns the file names of the programs that are identified
/// behind its connection.
async fn lineage(limit_values: &[(&str, &str)]) -> Vec<String> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // Each `; true` keeps a shell from replacing itself with its last command.
    let script = format!(
        "bash -c 'curl -s --noproxy \"*\" {}; true'; true",
        listener.local_addr().unwrap()
    );
    let mut shell = Command::new("bash")
        .args(["-c", &script])
        .stdin(Stdio::null())
        .spawn()
        .unwrap();
    let (stream, addrs) = accept(&listener);
    let identity = identifier(limit_values).identify(addrs).await;
    drop(stream);
    shell.wait().unwrap();
    identity
        .programs()
        .iter()
        .map(|program| program.path.file_name().unwrap().display().to_string())
        .collect()
}

#[tokio::test]
async fn the_number_of_ancestors_is_bounded() {
    // The limit counts ancestors only, so curl itself is always listed.
    assert_eq!(
        lineage(&[("identity.ancestors", "2")]).await,
        ["curl", "bash", "bash"]
    );
    assert_eq!(
        lineage(&[("identity.ancestors", "1")]).await,
        ["curl", "bash"]
    );
}

#[tokio::test]
async fn a_full_search_finds_what_a_quick_one_does_not() {
    // A quick search that may read no descriptors finds nothing, which forces the full search.
    assert_eq!(
        lineage(&[
            ("identity.ancestors", "0"),
            ("identity.quick_descriptors", "0")
        ])
        .await,
        ["curl"]
    );
}

#[tokio::test]
async fn a_remote_caller_is_not_mistaken_for_a_listener_on_its_port() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // No local socket has this pair of addresses, as if the client were on another machine. Asked
    // for such a connection, the kernel returns the listener on the client's port.
    let addrs = SocketAddrs {
        client: listener.local_addr().unwrap(),
        server: "127.0.0.1:9".parse().unwrap(),
    };
    assert!(matches!(
        identifier(&[]).identify(addrs).await,
        CallerIdentity::Unknown
    ));
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_gets_no_permit_leaves_the_caller_unknown() {
    let identifier = identifier(&[
        ("identity.concurrent_lookups", "1"),
        ("identity.lookup_waiters", "1"),
    ]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (_stream, addrs) = accept(&listener);
    let _busy = identifier.permits.try_acquire(1).unwrap();
    let outcomes = tokio::join!(identifier.identify(addrs), identifier.identify(addrs));
    assert!(matches!(
        outcomes,
        (CallerIdentity::Unknown, CallerIdentity::Unknown)
    ));
    // `IDENTIFY` is the timeout of a lookup, and `IDENTITY_WAITERS` is the length of the queue.
    let hits = [IDENTIFY, IDENTITY_WAITERS].map(|limit| identifier.limits.reading(limit).hits);
    assert_eq!(
        hits,
        [1, 1],
        "one timed out in the queue, and the other found it full"
    );
}
