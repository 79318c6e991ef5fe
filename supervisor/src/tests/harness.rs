//! A supervisor whose every connection ends in the test.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use weir_l7::Host;
use weir_limits::{BufferPool, Layer, Limit, Limits, MeterReading, Settings};
use weir_net::{
    BoxedFuture, BufferedStream, CertificateAuthority, Dialer, DnsLookup, Network, NetworkConfig, ResolvedAddresses,
};
use weir_policy::Policy;

use crate::listen::{ListenerKind, spawn};
use crate::{CliCommand, Generation, SocketAddrs, Supervisor, SupervisorParts};

/// What each direction of an in-memory connection holds, like a socket's buffer.
pub(crate) const PIPE_BYTES: usize = 64 * 1024;

const ENDPOINTS: &str = "[
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: read-write },
    { host: other.test, port: 80, protocol: rest, enforcement: enforce, access: read-write },
    { host: plain.test, ports: [25, 80] },
    { host: tunnel.test, port: 80, tls: skip }]";

pub(crate) struct TestHarness {
    pub(crate) supervisor: Supervisor,
    /// The names that were looked up upstream.
    pub(crate) lookups: Arc<Mutex<Vec<String>>>,
    dialed: mpsc::Receiver<DuplexStream>,
}

/// The test's end of a connection.
pub(crate) struct Peer<S = DuplexStream>(pub(crate) BufReader<S>);

#[derive(Clone)]
struct MockNetwork {
    lookups: Arc<Mutex<Vec<String>>>,
    dialed: mpsc::Sender<DuplexStream>,
}

impl DnsLookup for MockNetwork {
    fn lookup<'a>(&'a self, host: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        self.lookups.lock().unwrap().push(host.to_string());
        Box::pin(async {
            Some(ResolvedAddresses { addresses: vec![[192, 0, 2, 1].into()], ttl: Duration::from_secs(60) })
        })
    }
}

impl Dialer for MockNetwork {
    fn dial<'a>(&'a self, _: SocketAddr, buffers: &'a BufferPool) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        let (local_end, test_end) = duplex(PIPE_BYTES);
        self.dialed.try_send(test_end).unwrap();
        Box::pin(async { Ok(BufferedStream::new(local_end, buffers)) })
    }
}

impl TestHarness {
    /// With two REST hosts, one without a protocol and a tunnel, all on port 80, and the third on 25 too.
    pub(crate) fn new(limit_values: &[(&str, &str)]) -> Self {
        Self::with_endpoints(ENDPOINTS, limit_values)
    }

    /// `endpoints` is a YAML flow list, open to every program. `figures` are the operator's limits.
    pub(crate) fn with_endpoints(endpoints: &str, limit_values: &[(&str, &str)]) -> Self {
        let entry = format!("{{ binaries: [{{ path: '/**' }}], endpoints: {endpoints} }}");
        Self::with_policy(&format!("version: 1\nnetwork_policies:\n  all: {entry}\n"), limit_values)
    }

    pub(crate) fn with_policy(policy: &str, limit_values: &[(&str, &str)]) -> Self {
        Self::with_parts(policy, limit_values, |_| ())
    }

    pub(crate) fn with_parts(
        policy: &str,
        limit_values: &[(&str, &str)],
        adjust: impl FnOnce(&mut SupervisorParts),
    ) -> Self {
        let mut settings = Settings::default();
        limit_values.iter().for_each(|(id, value)| settings.set(Layer::Operator, id, value).unwrap());
        let policy = Policy::parse("test.yaml", policy.as_bytes(), &settings).unwrap();
        let limits = Limits::new(policy.settings());
        let (buffers, (sender, dialed)) = (BufferPool::new(&limits), mpsc::channel(4096));
        let mock_network = MockNetwork { lookups: Arc::default(), dialed: sender };
        let network =
            Network::with_transport(mock_network.clone(), mock_network.clone(), NetworkConfig::default(), &buffers);
        let ca = CertificateAuthority::new("test", &limits).unwrap();
        let mut parts = SupervisorParts {
            generation: Generation::of(policy),
            buffers,
            network,
            ca,
            log: None,
            callers: None,
            command: CliCommand::Run,
        };
        adjust(&mut parts);
        Self { supervisor: Supervisor::new(parts), lookups: mock_network.lookups, dialed }
    }

    pub(crate) fn replace_credentials(&self, credentials: weir_credentials::Credentials) {
        self.replace(Generation { credentials: Arc::new(credentials), ..(*self.supervisor.generation()).clone() });
    }

    pub(crate) fn replace_middleware(&self, registry: weir_middleware::Registry) {
        self.replace(Generation { middleware: Arc::new(registry), ..(*self.supervisor.generation()).clone() });
    }

    fn replace(&self, generation: Generation) {
        self.supervisor.0.replace(generation);
    }

    pub(crate) fn meter(&self, id: &str) -> MeterReading {
        self.supervisor.0.limits.reading(Limit::find(id).unwrap())
    }

    pub(crate) fn open_connection(&self, listener: ListenerKind) -> Peer {
        let ((local_end, test_end), shared) = (duplex(PIPE_BYTES), Arc::clone(&self.supervisor.0));
        let ends = SocketAddrs { client: "127.0.0.1:1".parse().unwrap(), server: "127.0.0.1:2".parse().unwrap() };
        let wire = BufferedStream::new(local_end, &shared.buffers);
        spawn(&shared, wire, (ends, None), listener);
        Peer(BufReader::new(test_end))
    }

    /// A client that has asked for `host`, on port 80 unless it has another, and the head of the answer.
    pub(crate) async fn try_connect(&self, host: &str) -> (Peer, String) {
        let mut client = self.open_connection(ListenerKind::Proxy);
        let port = if host.contains(':') { "" } else { ":80" };
        client.send(format!("CONNECT {host}{port} HTTP/1.1\r\n\r\n")).await;
        let head = client.read_head().await;
        (client, head)
    }

    pub(crate) async fn connect(&self, host: &str) -> Peer {
        let (client, head) = self.try_connect(host).await;
        assert_eq!(head, "HTTP/1.1 200 Connection Established\r\n\r\n");
        client
    }

    /// The origin's end of the next connection that the supervisor makes.
    pub(crate) async fn accept_upstream(&mut self) -> Peer {
        let dialed = timeout(Duration::from_secs(3600), self.dialed.recv()).await.expect("nothing was dialled");
        Peer(BufReader::new(dialed.unwrap()))
    }

    pub(crate) async fn has_dialed(&self) -> bool {
        run_until_idle().await;
        !self.dialed.is_empty()
    }

    /// A client whose GET has reached a new origin, which has read it.
    pub(crate) async fn start_get(&mut self, host: &str) -> (Peer, Peer) {
        let mut client = self.connect(host).await;
        client.send(get_request(host)).await;
        let mut upstream = self.accept_upstream().await;
        assert_eq!(upstream.read_head().await, get_request(host));
        (client, upstream)
    }
}

pub(crate) fn get_request(host: &str) -> String {
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n")
}

/// Lets every task run until it waits. A paused clock moves only then.
pub(crate) async fn run_until_idle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// What `work` gives, and how many whole seconds it took.
pub(crate) async fn timed<T>(work: impl Future<Output = T>) -> (T, u64) {
    let started = Instant::now();
    (work.await, started.elapsed().as_secs())
}

impl<S: AsyncRead + AsyncWrite + Unpin> Peer<S> {
    pub(crate) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
    }

    pub(crate) async fn half_close(&mut self) {
        self.0.shutdown().await.unwrap();
    }

    /// Up to and with the blank line, or whatever came before the end.
    pub(crate) async fn read_head(&mut self) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && self.0.read_line(&mut head).await.unwrap() > 0 {}
        head
    }

    pub(crate) async fn expect(&mut self, expected: impl AsRef<[u8]>) {
        let mut bytes = vec![0; expected.as_ref().len()];
        self.0.read_exact(&mut bytes).await.unwrap();
        assert_eq!(bytes.escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
    }

    /// Everything up to the connection's end.
    pub(crate) async fn read_to_end(&mut self) -> String {
        let mut rest = String::new();
        tokio::io::AsyncReadExt::read_to_string(&mut self.0, &mut rest).await.unwrap();
        rest
    }

    /// Whether nothing has come, not even the end.
    pub(crate) async fn is_silent(&mut self) -> bool {
        timeout(Duration::from_millis(1), self.0.fill_buf()).await.is_err()
    }

    /// The status and the JSON of a refusal, which also ends the connection.
    pub(crate) async fn read_error(&mut self) -> (u16, Value) {
        let head = self.read_head().await;
        assert!(head.contains("Connection: close"), "{head}");
        (head[9..12].parse().unwrap(), serde_json::from_str(&self.read_to_end().await).unwrap())
    }

    /// The status of a refusal and the id of the limit that it names.
    pub(crate) async fn read_limit_error(&mut self) -> (u16, String) {
        let (status, document) = self.read_error().await;
        (status, document["limit"].as_str().unwrap_or_else(|| panic!("no limit in {document}")).to_owned())
    }
}
