//! Middleware, against a tonic service that behaves as each test tells it to.

mod budgets;
mod failures;
mod mock_service;
mod requests;
mod sessions;

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;
use weir_audit::AuditLog;
use weir_limits::{Limit, LimitKind, Settings};
use weir_middleware::{MiddlewareContext, RegistrationConfig, Registry};
use weir_policy::Policy;
use weir_proto::middleware::{Decision, HttpRequestResult};

use self::mock_service::{MockConnector, MockService};
use super::harness::{Peer, TestHarness, run_until_idle};
use super::websocket::{open_raw_websocket, upgrade_request};

const ENDPOINTS: &str = "[
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: full },
    { host: plain.test, ports: [25, 80] },
    { host: graphql.test, port: 80, protocol: websocket, enforcement: enforce,
      rules: [{ allow: { method: GET, path: / } }, { allow: { operation_type: subscription } }] },
    { host: audit.test, port: 80, protocol: json-rpc, enforcement: audit, rules: [{ allow: { method: read } }] },
    { host: rpc.test, port: 80, protocol: json-rpc, enforcement: enforce, rules: [{ allow: { method: read } }] }]";
const HOST: &str = "rest.test";
const FAIL_CLOSED: &str = "fail_closed";
const FAIL_OPEN: &str = "fail_open";
const MIB: usize = 1 << 20;
/// What a service puts wherever it may write freely.
const SERVICE_TEXT: &str = "the service's own words";

/// A supervisor whose stages `s0`, `s1`… are the services `g0`, `g1`…, for every host.
struct MiddlewareHarness {
    proxy: TestHarness,
    services: Vec<MockService>,
    policy: String,
    log: NamedTempFile,
}

/// A request as the origin got it, or else the status and the JSON that the client got.
type PostOutcome = Result<(String, String), (u16, Value)>;

impl MiddlewareHarness {
    /// One stage for each of `modes`.
    async fn new(modes: &[&str]) -> Self {
        Self::with_config(modes, "", &[]).await
    }

    /// `keys` go into each registration, and `figures` are the operator's limits.
    async fn with_config(modes: &[&str], registration_keys: &str, limits: &[(&str, &str)]) -> Self {
        let stage = |(n, mode)| {
            let rest = "config: { level: 2 }, endpoints: { include: ['**'] }";
            format!("  s{n}: {{ middleware: g{n}, order: {n}, on_error: {mode}, {rest} }}\n")
        };
        let stages: String = modes.iter().enumerate().rev().map(stage).collect();
        let entry = format!("{{ binaries: [{{ path: '/**' }}], endpoints: {ENDPOINTS} }}");
        let policy = format!("version: 1\nnetwork_policies:\n  all: {entry}\nnetwork_middlewares:\n{stages}");
        let log = NamedTempFile::new().unwrap();
        let proxy = TestHarness::with_parts(&policy, limits, |parts| {
            parts.log = Some(AuditLog::start(log.reopen().unwrap(), "box", "host", parts.buffers.limits()).unwrap());
        });
        let mut harness = Self { proxy, services: Vec::new(), policy, log };
        harness.services = modes.iter().map(|_| MockService::default()).collect();
        assert_eq!(harness.register(registration_keys).await, []);
        harness
    }

    /// Puts a new registry of `self.guards` in force. Gives why any is not ready, and whether that is a mistake.
    async fn register(&self, registration_keys: &str) -> Vec<(String, bool)> {
        let size = if registration_keys.contains("max_payload_bytes") { "" } else { "max_payload_bytes = 4194304" };
        let registration = |n| {
            let text = format!("name = 'g{n}'\ngrpc_endpoint = 'http://g:{}'\nallow_insecure_transport = true", n + 1);
            let section: RegistrationConfig = toml::from_str(&format!("{text}\n{size}\n{registration_keys}")).unwrap();
            Arc::new(section.register(Path::new(""), [].into_iter()).unwrap())
        };
        let registrations: Vec<_> = (0..self.services.len()).map(registration).collect();
        let environment = MiddlewareContext {
            limits: self.proxy.resources().limits.clone(),
            sandbox_id: "box".into(),
            signing_key: None,
            connector: Arc::new(MockConnector(self.services.clone())),
        };
        let policy = Policy::parse("test.yaml", self.policy.as_bytes(), &Settings::default()).unwrap();
        let registry = Registry::new(&policy, &registrations, &environment).unwrap();
        let failures =
            registry.prepare().await.iter().map(|one| (one.error.to_string(), one.is_misconfigured())).collect();
        self.proxy.replace_middleware(registry);
        failures
    }

    /// A client that sends a POST, and gives all that it is answered.
    async fn start_post(&self, host: &str, headers: &str, body: &str) -> JoinHandle<String> {
        self.start_raw(host, post_head(host, headers, body.len()) + body).await
    }

    async fn start_raw(&self, host: &str, request: String) -> JoinHandle<String> {
        let mut client = self.proxy.connect(host).await;
        tokio::spawn(async move {
            // A refusal may come before all of it has been taken.
            let _ = client.0.write_all(request.as_bytes()).await;
            client.read_to_end().await
        })
    }

    async fn outcome(&mut self, mut client: JoinHandle<String>) -> PostOutcome {
        tokio::select! {
            upstream = self.proxy.accept_upstream() => {
                let received = serve_one_request(upstream).await;
                assert!(client.await.unwrap().starts_with("HTTP/1.1 204"));
                Ok(received)
            }
            response = &mut client => {
                let response = response.unwrap();
                assert!(!response.contains(SERVICE_TEXT), "{response}");
                let (head, json) = response.split_once("\r\n\r\n").unwrap();
                Err((head[9..12].parse().unwrap(), serde_json::from_str(json).unwrap()))
            }
        }
    }

    async fn post(&mut self, body: &str) -> PostOutcome {
        self.post_to(HOST, "", body).await
    }

    async fn post_to(&mut self, host: &str, headers: &str, body: &str) -> PostOutcome {
        let client = self.start_post(host, headers, body).await;
        self.outcome(client).await
    }

    /// The body that the origin gets, or the status of the refusal.
    async fn forwarded_body(&mut self, body: &str) -> Result<String, u16> {
        self.post(body).await.map(|(_, body)| body).map_err(|(status, _)| status)
    }

    async fn open_websocket(&mut self) -> (Peer, Peer) {
        open_raw_websocket(&mut self.proxy, HOST).await
    }

    /// The refusal of an upgrade with these `fields`.
    async fn rejected_upgrade(&self, headers: &str) -> (u16, Value) {
        let mut client = self.proxy.connect(HOST).await;
        client.send(upgrade_request(HOST, headers)).await;
        client.read_error().await
    }

    fn in_use(&self, id: &str) -> u64 {
        self.proxy.meter(id).in_use
    }

    /// Checks that every permit is back and that no service's words were kept, and gives the audit log.
    async fn finish_and_read_log(self) -> String {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        run_until_idle().await;
        let tracked = Limit::all().filter(|limit| {
            ["middleware.", "websocket.", "memory.scratch", "memory.bodies"].iter().any(|id| limit.id().starts_with(id))
                || limit.row().kind == LimitKind::Share
        });
        tracked.for_each(|limit| assert_eq!(self.in_use(limit.id()), 0, "{}", limit.id()));
        assert!(self.proxy.close_log());
        let log = std::fs::read_to_string(self.log.path()).unwrap();
        assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
        assert!(!log.contains(SERVICE_TEXT) && !self.proxy.summary().contains(SERVICE_TEXT), "{log}");
        log
    }
}

fn post_head(host: &str, headers: &str, length: usize) -> String {
    format!("POST / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n{headers}Content-Length: {length}\r\n\r\n")
}

/// Reads one request, and answers 204.
async fn serve_one_request(mut upstream: Peer) -> (String, String) {
    let head = upstream.read_head().await;
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    upstream.0.read_exact(&mut body).await.unwrap();
    upstream.send("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await;
    (head, String::from_utf8(body).unwrap())
}

fn allow() -> HttpRequestResult {
    HttpRequestResult { decision: Decision::Allow.into(), reason: SERVICE_TEXT.into(), ..<_>::default() }
}

fn deny() -> HttpRequestResult {
    HttpRequestResult { decision: Decision::Deny.into(), reason_code: "not_today".into(), ..replace(SERVICE_TEXT) }
}

fn replace(body: &str) -> HttpRequestResult {
    HttpRequestResult { has_body: true, body: body.to_owned().into(), ..allow() }
}
