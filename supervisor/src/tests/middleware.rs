//! Middleware, against a tonic service that behaves as each test tells it to.

mod budgets;
mod failures;
mod guard;
mod requests;
mod sessions;

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;
use weir_audit::Log;
use weir_limits::{Kind, Limit, Settings};
use weir_middleware::{Environment, Registry, Section};
use weir_policy::Policy;
use weir_proto::middleware::{Decision, HttpRequestResult};

use self::guard::{Guard, Guards};
use super::rig::{Peer, Rig, settle};
use super::websocket::{open, upgrade};

const ENDPOINTS: &str = "[
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: full },
    { host: plain.test, ports: [25, 80] },
    { host: graphql.test, port: 80, protocol: websocket, enforcement: enforce,
      rules: [{ allow: { method: GET, path: / } }, { allow: { operation_type: subscription } }] },
    { host: audit.test, port: 80, protocol: json-rpc, enforcement: audit, rules: [{ allow: { method: read } }] },
    { host: rpc.test, port: 80, protocol: json-rpc, enforcement: enforce, rules: [{ allow: { method: read } }] }]";
const HOST: &str = "rest.test";
const CLOSED: &str = "fail_closed";
const OPEN: &str = "fail_open";
const MIB: usize = 1 << 20;
/// What a service puts wherever it may write freely.
const OWN_WORDS: &str = "the service's own words";

/// A supervisor whose stages `s0`, `s1`… are the services `g0`, `g1`…, for every host.
struct Bench {
    rig: Rig,
    guards: Vec<Guard>,
    policy: String,
    log: NamedTempFile,
}

/// A request as the origin got it, or else the status and the JSON that the client got.
type Fate = Result<(String, String), (u16, Value)>;

impl Bench {
    /// One stage for each of `modes`.
    async fn new(modes: &[&str]) -> Self {
        Self::with(modes, "", &[]).await
    }

    /// `keys` go into each registration, and `figures` are the operator's limits.
    async fn with(modes: &[&str], keys: &str, figures: &[(&str, &str)]) -> Self {
        let stage = |(n, mode)| {
            let rest = "config: { level: 2 }, endpoints: { include: ['**'] }";
            format!("  s{n}: {{ middleware: g{n}, order: {n}, on_error: {mode}, {rest} }}\n")
        };
        let stages: String = modes.iter().enumerate().rev().map(stage).collect();
        let entry = format!("{{ binaries: [{{ path: '/**' }}], endpoints: {ENDPOINTS} }}");
        let policy = format!("version: 1\nnetwork_policies:\n  all: {entry}\nnetwork_middlewares:\n{stages}");
        let log = NamedTempFile::new().unwrap();
        let rig = Rig::with_parts(&policy, figures, |parts| {
            parts.log = Some(Log::start(log.reopen().unwrap(), "box", "host", parts.buffers.limits()).unwrap());
        });
        let mut bench = Self { rig, guards: Vec::new(), policy, log };
        bench.guards = modes.iter().map(|_| Guard::default()).collect();
        assert_eq!(bench.register(keys).await, []);
        bench
    }

    /// Puts a new registry of `self.guards` in force. Gives why any is not ready, and whether that is a mistake.
    async fn register(&self, keys: &str) -> Vec<(String, bool)> {
        let size = if keys.contains("max_payload_bytes") { "" } else { "max_payload_bytes = 4194304" };
        let registration = |n| {
            let text = format!("name = 'g{n}'\ngrpc_endpoint = 'http://g:{}'\nallow_insecure_transport = true", n + 1);
            let section: Section = toml::from_str(&format!("{text}\n{size}\n{keys}")).unwrap();
            Arc::new(section.register(Path::new(""), [].into_iter()).unwrap())
        };
        let registrations: Vec<_> = (0..self.guards.len()).map(registration).collect();
        let environment = Environment {
            limits: self.rig.supervisor.0.limits.clone(),
            sandbox: "box".into(),
            key: None,
            connect: Arc::new(Guards(self.guards.clone())),
        };
        let policy = Policy::parse("test.yaml", self.policy.as_bytes(), &Settings::default()).unwrap();
        let registry = Registry::new(&policy, &registrations, &environment).unwrap();
        let setbacks = registry.prepare().await.iter().map(|one| (one.fault.to_string(), one.is_mistake())).collect();
        self.rig.replace_middleware(registry);
        setbacks
    }

    /// A client that sends a POST, and gives all that it is answered.
    async fn start(&self, host: &str, fields: &str, body: &str) -> JoinHandle<String> {
        self.start_raw(host, head(host, fields, body.len()) + body).await
    }

    async fn start_raw(&self, host: &str, request: String) -> JoinHandle<String> {
        let mut client = self.rig.connect(host).await;
        tokio::spawn(async move {
            // A refusal may come before all of it has been taken.
            let _ = client.0.write_all(request.as_bytes()).await;
            client.rest().await
        })
    }

    async fn finish(&mut self, mut client: JoinHandle<String>) -> Fate {
        tokio::select! {
            origin = self.rig.origin() => {
                let arrival = serve(origin).await;
                assert!(client.await.unwrap().starts_with("HTTP/1.1 204"));
                Ok(arrival)
            }
            answer = &mut client => {
                let answer = answer.unwrap();
                assert!(!answer.contains(OWN_WORDS), "{answer}");
                let (head, json) = answer.split_once("\r\n\r\n").unwrap();
                Err((head[9..12].parse().unwrap(), serde_json::from_str(json).unwrap()))
            }
        }
    }

    async fn post(&mut self, body: &str) -> Fate {
        self.post_to(HOST, "", body).await
    }

    async fn post_to(&mut self, host: &str, fields: &str, body: &str) -> Fate {
        let client = self.start(host, fields, body).await;
        self.finish(client).await
    }

    /// The body that the origin gets, or the status of the refusal.
    async fn arrives(&mut self, body: &str) -> Result<String, u16> {
        self.post(body).await.map(|(_, body)| body).map_err(|(status, _)| status)
    }

    async fn socket(&mut self) -> (Peer, Peer) {
        open(&mut self.rig, HOST).await
    }

    /// The refusal of an upgrade with these `fields`.
    async fn no_socket(&self, fields: &str) -> (u16, Value) {
        let mut client = self.rig.connect(HOST).await;
        client.send(upgrade(HOST, fields)).await;
        client.refusal().await
    }

    fn in_use(&self, id: &str) -> u64 {
        self.rig.reading(id).in_use
    }

    /// Checks that every permit is back and that no service's words were kept, and gives the audit log.
    async fn end(self) -> String {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        settle().await;
        let held = Limit::all().filter(|limit| {
            ["middleware.", "websocket.", "memory.scratch", "memory.bodies"].iter().any(|id| limit.id().starts_with(id))
                || limit.row().kind == Kind::Share
        });
        held.for_each(|limit| assert_eq!(self.in_use(limit.id()), 0, "{}", limit.id()));
        assert!(self.rig.supervisor.0.log.as_ref().unwrap().close());
        let log = std::fs::read_to_string(self.log.path()).unwrap();
        assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
        assert!(!log.contains(OWN_WORDS) && !self.rig.supervisor.summary().to_string().contains(OWN_WORDS), "{log}");
        log
    }
}

fn head(host: &str, fields: &str, length: usize) -> String {
    format!("POST / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n{fields}Content-Length: {length}\r\n\r\n")
}

/// Reads one request, and answers 204.
async fn serve(mut origin: Peer) -> (String, String) {
    let head = origin.head().await;
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    origin.0.read_exact(&mut body).await.unwrap();
    origin.send("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await;
    (head, String::from_utf8(body).unwrap())
}

fn allow() -> HttpRequestResult {
    HttpRequestResult { decision: Decision::Allow.into(), reason: OWN_WORDS.into(), ..<_>::default() }
}

fn deny() -> HttpRequestResult {
    HttpRequestResult { decision: Decision::Deny.into(), reason_code: "not_today".into(), ..replace(OWN_WORDS) }
}

fn replace(body: &str) -> HttpRequestResult {
    HttpRequestResult { has_body: true, body: body.to_owned().into(), ..allow() }
}
