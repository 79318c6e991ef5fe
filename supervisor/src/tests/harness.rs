//! This module provides a supervisor whose clients and upstreams are all in-memory streams that the
//! test controls.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream,
    duplex,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use weir_credentials::Credentials;
use weir_l7::Host;
use weir_limits::{BufferPool, Layer, Limit, Limits, MeterReading, Settings};
use weir_middleware::Registry;
use weir_net::{
    BoxedFuture, BufferedStream, CertificateAuthority, Dialer, DnsLookup, Network, NetworkConfig,
    ResolvedAddresses,
};
use weir_policy::Policy;

use crate::caller::SocketAddrs;
use crate::ingress::listener::AcceptedConnection;
use crate::resources::Resources;
use crate::{CliCommand, Generation, ListenerKind, Supervisor, SupervisorParts};

/// Each direction of an in-memory connection buffers this many bytes, like a socket's buffer.
pub(crate) const PIPE_BYTES: usize = 64 * 1024;

const DEFAULT_ENDPOINTS: &str = "[
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: read-write },
    { host: other.test, port: 80, protocol: rest, enforcement: enforce, access: read-write },
    { host: plain.test, ports: [25, 80] },
    { host: tunnel.test, port: 80, tls: skip }]";

/// A supervisor on a mock network. Each constructor takes `limits`, the operator's settings as
/// pairs of id and value.
pub(crate) struct TestHarness {
    pub(crate) supervisor: Supervisor,
    /// The names that the supervisor has resolved.
    pub(crate) lookups: Arc<Mutex<Vec<String>>>,
    /// The upstream ends of the connections that the supervisor has dialed.
    dialed: mpsc::Receiver<DuplexStream>,
}

/// The test's end of a connection, on which it acts as a client or as an upstream.
pub(crate) struct Peer<S = DuplexStream> {
    pub(crate) stream: BufReader<S>,
}

/// Resolves every name to one documentation address, and hands each dialed connection to the test.
#[derive(Clone)]
struct MockNetwork {
    lookups: Arc<Mutex<Vec<String>>>,
    dialed: mpsc::Sender<DuplexStream>,
}

impl DnsLookup for MockNetwork {
    fn lookup<'a>(&'a self, host: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        self.lookups.lock().unwrap().push(host.to_string());
        let resolved = ResolvedAddresses {
            addresses: vec![[192, 0, 2, 1].into()],
            ttl: Duration::from_secs(60),
        };
        Box::pin(async { Some(resolved) })
    }
}

impl Dialer for MockNetwork {
    fn dial<'a>(
        &'a self,
        _: SocketAddr,
        buffers: &'a BufferPool,
    ) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        let (supervisor_end, test_end) = duplex(PIPE_BYTES);
        self.dialed.try_send(test_end).unwrap();
        Box::pin(async { Ok(BufferedStream::new(supervisor_end, buffers)) })
    }
}

impl TestHarness {
    /// Creates a harness whose policy has [`DEFAULT_ENDPOINTS`].
    pub(crate) fn new(limits: &[(&str, &str)]) -> Self {
        Self::with_endpoints(DEFAULT_ENDPOINTS, limits)
    }

    /// Creates a harness whose policy lets every program reach `endpoints`, which is a YAML flow
    /// list.
    pub(crate) fn with_endpoints(endpoints: &str, limits: &[(&str, &str)]) -> Self {
        Self::with_parts(&policy_allowing(endpoints), limits, |_| ())
    }

    /// Creates a harness from a policy's text. `adjust` can replace any of the supervisor's parts.
    pub(crate) fn with_parts(
        policy: &str,
        limits: &[(&str, &str)],
        adjust: impl FnOnce(&mut SupervisorParts),
    ) -> Self {
        let mut settings = Settings::default();
        for (id, value) in limits {
            settings.set(Layer::Operator, id, value).unwrap();
        }
        let policy = Policy::parse("test.yaml", policy.as_bytes(), &settings).unwrap();
        let limits = Limits::new(policy.settings());
        let buffers = BufferPool::new(&limits);

        let (sender, dialed) = mpsc::channel(4096);
        let mock = MockNetwork {
            lookups: Arc::default(),
            dialed: sender,
        };
        let mut parts = SupervisorParts {
            generation: Generation::from_policy(policy),
            network: Network::with_transport(
                mock.clone(),
                mock.clone(),
                NetworkConfig::default(),
                &buffers,
            ),
            buffers,
            ca: CertificateAuthority::new("test", &limits).unwrap(),
            log: None,
            callers: None,
            command: CliCommand::Run,
        };
        adjust(&mut parts);
        Self {
            supervisor: Supervisor::new(parts),
            lookups: mock.lookups,
            dialed,
        }
    }

    /// Starts a new generation that differs only in its credentials.
    pub(crate) fn replace_credentials(&self, credentials: Credentials) {
        let current = Generation::clone(&self.supervisor.generation());
        self.supervisor.components.generations.replace(Generation {
            credentials: Arc::new(credentials),
            ..current
        });
    }

    /// Starts a new generation that differs only in its middleware.
    pub(crate) fn replace_middleware(&self, registry: Registry) {
        let current = Generation::clone(&self.supervisor.generation());
        self.supervisor.components.generations.replace(Generation {
            middleware: Arc::new(registry),
            ..current
        });
    }

    pub(crate) fn resources(&self) -> &Resources {
        &self.supervisor.components.sessions.resources
    }

    /// Reads the meter of the limit with this id: the amount in use, its peak, and how often the
    /// limit was hit.
    pub(crate) fn meter(&self, id: &str) -> MeterReading {
        self.resources().limits.reading(Limit::find(id).unwrap())
    }

    /// Returns the text of the summary that would be printed at exit.
    pub(crate) fn summary(&self) -> String {
        self.supervisor.summary().to_string()
    }

    /// Closes the audit log, and returns whether every record was written.
    pub(crate) fn close_log(&self) -> bool {
        self.supervisor
            .components
            .sessions
            .reporter
            .log
            .as_ref()
            .unwrap()
            .close()
    }

    /// Opens a client connection, as though it had been accepted on `listener`.
    pub(crate) fn open_connection(&self, listener: ListenerKind) -> Peer {
        let (supervisor_end, test_end) = duplex(PIPE_BYTES);
        let connection = AcceptedConnection {
            stream: BufferedStream::new(supervisor_end, &self.resources().buffers),
            listener,
            addrs: SocketAddrs {
                client: "127.0.0.1:1".parse().unwrap(),
                server: "127.0.0.1:2".parse().unwrap(),
            },
            identity: None,
        };
        let _may_accept_again = self.supervisor.components.acceptor.spawn(connection);
        Peer::new(test_end)
    }

    /// Sends CONNECT for `host`, on port 80 unless it names another. Returns the client and the
    /// response's head.
    pub(crate) async fn try_connect(&self, host: &str) -> (Peer, String) {
        let mut client = self.open_connection(ListenerKind::Proxy);
        let port = if host.contains(':') { "" } else { ":80" };
        client
            .send(format!("CONNECT {host}{port} HTTP/1.1\r\n\r\n"))
            .await;
        let head = client.read_head().await;
        (client, head)
    }

    /// Returns a client whose CONNECT for `host` has succeeded.
    pub(crate) async fn connect(&self, host: &str) -> Peer {
        let (client, head) = self.try_connect(host).await;
        assert_eq!(head, "HTTP/1.1 200 Connection Established\r\n\r\n");
        client
    }

    /// Returns the upstream's end of the next connection that the supervisor dials.
    pub(crate) async fn accept_upstream(&mut self) -> Peer {
        let dialed = timeout(Duration::from_secs(3600), self.dialed.recv())
            .await
            .expect("nothing was dialed");
        Peer::new(dialed.unwrap())
    }

    /// Returns whether the supervisor has dialed a connection that the test has not accepted.
    pub(crate) async fn has_dialed(&self) -> bool {
        run_until_idle().await;
        !self.dialed.is_empty()
    }

    /// Sends a GET to `host`. Returns the client, and the new upstream that has read the request.
    pub(crate) async fn start_get(&mut self, host: &str) -> (Peer, Peer) {
        let mut client = self.connect(host).await;
        client.send(get_request(host)).await;
        let mut upstream = self.accept_upstream().await;
        assert_eq!(upstream.read_head().await, get_request(host));
        (client, upstream)
    }
}

/// Returns the text of a policy that lets every program reach `endpoints`, which is a YAML flow
/// list.
pub(crate) fn policy_allowing(endpoints: &str) -> String {
    let entry = format!("{{ binaries: [{{ path: '/**' }}], endpoints: {endpoints} }}");
    format!("version: 1\nnetwork_policies:\n  all: {entry}\n")
}

pub(crate) fn get_request(host: &str) -> String {
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n")
}

/// Lets every task run until it is blocked. A paused clock advances only then.
pub(crate) async fn run_until_idle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// Returns the output of `work`, and the number of whole seconds that it took.
pub(crate) async fn timed<T>(work: impl Future<Output = T>) -> (T, u64) {
    let started = Instant::now();
    (work.await, started.elapsed().as_secs())
}

/// Returns the number of whole seconds that `work` takes, and discards its output.
pub(crate) async fn seconds_taken(work: impl Future) -> u64 {
    let (_output, seconds) = timed(work).await;
    seconds
}

impl<S: AsyncRead + AsyncWrite + Unpin> Peer<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self {
            stream: BufReader::new(stream),
        }
    }

    pub(crate) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream.write_all(bytes.as_ref()).await.unwrap();
    }

    pub(crate) async fn half_close(&mut self) {
        self.stream.shutdown().await.unwrap();
    }

    /// Reads up to and including a blank line, or to the end of the stream if that comes first.
    pub(crate) async fn read_head(&mut self) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && self.stream.read_line(&mut head).await.unwrap() > 0 {}
        head
    }

    /// Asserts that the next bytes to arrive are exactly `expected`.
    pub(crate) async fn expect(&mut self, expected: impl AsRef<[u8]>) {
        let mut bytes = vec![0; expected.as_ref().len()];
        self.stream.read_exact(&mut bytes).await.unwrap();
        assert_eq!(
            bytes.escape_ascii().to_string(),
            expected.as_ref().escape_ascii().to_string()
        );
    }

    /// Reads text until the stream ends.
    pub(crate) async fn read_to_end(&mut self) -> String {
        let mut text = String::new();
        self.stream.read_to_string(&mut text).await.unwrap();
        text
    }

    /// Asserts that the stream ends with nothing more to read.
    pub(crate) async fn expect_end(&mut self) {
        assert_eq!(self.read_to_end().await, "");
    }

    /// Returns whether nothing is waiting to be read, not even the end of the stream.
    pub(crate) async fn is_silent(&mut self) -> bool {
        timeout(Duration::from_millis(1), self.stream.fill_buf())
            .await
            .is_err()
    }

    /// Reads an error response, which must also close the connection. Returns its status and its
    /// JSON body.
    pub(crate) async fn read_error(&mut self) -> (u16, Value) {
        let head = self.read_head().await;
        assert!(head.contains("Connection: close"), "{head}");
        (
            status_of(&head),
            serde_json::from_str(&self.read_to_end().await).unwrap(),
        )
    }

    /// Reads an error response, and returns its status.
    pub(crate) async fn read_error_status(&mut self) -> u16 {
        let (status, _document) = self.read_error().await;
        status
    }

    /// Reads an error response, and returns its JSON body.
    pub(crate) async fn read_error_body(&mut self) -> Value {
        let (_status, document) = self.read_error().await;
        document
    }

    /// Asserts that the next response is an error with `status` that names the limit `limit_id`.
    pub(crate) async fn expect_limit_error(&mut self, status: u16, limit_id: &str) {
        let (actual_status, document) = self.read_error().await;
        assert_eq!(
            (actual_status, document["limit"].as_str()),
            (status, Some(limit_id)),
            "{document}"
        );
    }
}

/// Returns the status code in an HTTP/1 response head.
pub(crate) fn status_of(head: &str) -> u16 {
    head["HTTP/1.1 ".len()..][..3].parse().unwrap()
}
