//! This module provides a supervisor whose middleware stages are mock services.
//!
//! A stage is one middleware entry of the policy. Its `on_error` mode says whether traffic passes
//! (fails open) or is denied (fails closed) when its service fails.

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

use super::mock_service::{MockConnector, MockService};
use super::results::SERVICE_TEXT;
use crate::tests::harness::{Peer, TestHarness, policy_allowing, run_until_idle, status_of};
use crate::tests::websocket_peers::{WebSocketPair, upgrade_request};

const ENDPOINTS: &str = "[
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: full },
    { host: plain.test, ports: [25, 80] },
    { host: graphql.test, port: 80, protocol: websocket, enforcement: enforce,
      rules: [{ allow: { method: GET, path: / } }, { allow: { operation_type: subscription } }] },
    { host: audit.test, port: 80, protocol: json-rpc, enforcement: audit, rules: [{ allow: { method: read } }] },
    { host: rpc.test, port: 80, protocol: json-rpc, enforcement: enforce, rules: [{ allow: { method: read } }] }]";
pub(super) const HOST: &str = "rest.test";
pub(super) const FAIL_CLOSED: &str = "fail_closed";
pub(super) const FAIL_OPEN: &str = "fail_open";
pub(super) const MIB: usize = 1 << 20;

/// A supervisor whose middleware stages `s0`, `s1`, ... call the mock services `g0`, `g1`, ... for
/// every host.
pub(super) struct MiddlewareHarness {
    pub(super) proxy: TestHarness,
    pub(super) services: Vec<MockService>,
    pub(super) policy: String,
    log: NamedTempFile,
}

/// This is the head and body that the upstream received, or else the status and JSON of the
/// client's error response.
type PostOutcome = Result<(String, String), (u16, Value)>;

impl MiddlewareHarness {
    /// Creates a harness with one stage for each `on_error` mode in `modes`.
    pub(super) async fn new(modes: &[&str]) -> Self {
        Self::with_config(modes, "", &[]).await
    }

    /// Like `new`, but adds `registration_keys` to each service's TOML table, and sets the
    /// operator's `limits`.
    pub(super) async fn with_config(
        modes: &[&str],
        registration_keys: &str,
        limits: &[(&str, &str)],
    ) -> Self {
        let stage = |(n, mode)| {
            let rest = "config: { level: 2 }, endpoints: { include: ['**'] }";
            format!("  s{n}: {{ middleware: g{n}, order: {n}, on_error: {mode}, {rest} }}\n")
        };
        let stages: String = modes.iter().enumerate().rev().map(stage).collect();
        let policy = format!(
            "{}network_middlewares:\n{stages}",
            policy_allowing(ENDPOINTS)
        );
        let log = NamedTempFile::new().unwrap();
        let proxy = TestHarness::with_parts(&policy, limits, |parts| {
            parts.log = Some(
                AuditLog::start(log.reopen().unwrap(), "box", "host", parts.buffers.limits())
                    .unwrap(),
            );
        });
        let mut harness = Self {
            proxy,
            services: Vec::new(),
            policy,
            log,
        };
        harness.services = modes.iter().map(|_| MockService::default()).collect();
        assert_eq!(harness.register(registration_keys).await, []);
        harness
    }

    /// Starts a generation with a new registry of `self.services`.
    ///
    /// For each service that is not ready, this returns the error and whether it is a
    /// misconfiguration.
    pub(super) async fn register(&self, registration_keys: &str) -> Vec<(String, bool)> {
        let size = if registration_keys.contains("max_payload_bytes") {
            ""
        } else {
            "max_payload_bytes = 4194304"
        };
        let registration = |n| {
            let text = format!(
                "name = 'g{n}'\ngrpc_endpoint = 'http://g:{}'\nallow_insecure_transport = true",
                n + 1
            );
            let section: RegistrationConfig =
                toml::from_str(&format!("{text}\n{size}\n{registration_keys}")).unwrap();
            Arc::new(section.register(Path::new(""), [].into_iter()).unwrap())
        };
        let registrations: Vec<_> = (0..self.services.len()).map(registration).collect();
        let context = MiddlewareContext {
            limits: self.proxy.resources().limits.clone(),
            sandbox_id: "box".into(),
            signing_key: None,
            connector: Arc::new(MockConnector(self.services.clone())),
        };
        let policy =
            Policy::parse("test.yaml", self.policy.as_bytes(), &Settings::default()).unwrap();
        let registry = Registry::new(&policy, &registrations, &context).unwrap();
        let failures = registry
            .prepare()
            .await
            .iter()
            .map(|failure| (failure.error.to_string(), failure.is_misconfigured()))
            .collect();
        self.proxy.replace_middleware(registry);
        failures
    }

    /// Registers the services with no extra keys, and asserts that all of them are ready.
    pub(super) async fn reload(&self) {
        assert_eq!(self.register("").await, []);
    }

    /// Spawns a client that sends a POST. Its task returns the whole response.
    pub(super) async fn start_post(
        &self,
        host: &str,
        headers: &str,
        body: &str,
    ) -> JoinHandle<String> {
        self.start_raw(host, post_head(host, headers, body.len()) + body)
            .await
    }

    pub(super) async fn start_raw(&self, host: &str, request: String) -> JoinHandle<String> {
        let mut client = self.proxy.connect(host).await;
        tokio::spawn(async move {
            // An error response may close the connection before the whole request has been read.
            let _ = client.stream.write_all(request.as_bytes()).await;
            client.read_to_end().await
        })
    }

    /// Serves the client's request if it reaches an upstream, and otherwise parses the client's
    /// error response.
    pub(super) async fn outcome(&mut self, mut client: JoinHandle<String>) -> PostOutcome {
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
                Err((status_of(head), serde_json::from_str(json).unwrap()))
            }
        }
    }

    pub(super) async fn post(&mut self, body: &str) -> PostOutcome {
        self.post_to(HOST, "", body).await
    }

    pub(super) async fn post_to(&mut self, host: &str, headers: &str, body: &str) -> PostOutcome {
        let client = self.start_post(host, headers, body).await;
        self.outcome(client).await
    }

    /// Posts `body`. Returns the body that the upstream receives, or the status of the error
    /// response.
    pub(super) async fn forwarded_body(&mut self, body: &str) -> Result<String, u16> {
        self.post(body)
            .await
            .map(|(_, body)| body)
            .map_err(|(status, _)| status)
    }

    pub(super) async fn open_websocket(&mut self) -> WebSocketPair {
        WebSocketPair::open(&mut self.proxy, HOST).await
    }

    /// Sends an upgrade request with these `headers`, and returns the error response.
    pub(super) async fn rejected_upgrade(&self, headers: &str) -> (u16, Value) {
        let mut client = self.proxy.connect(HOST).await;
        client.send(upgrade_request(HOST, headers)).await;
        client.read_error().await
    }

    /// Sends a plain upgrade request, and returns the status of the error response.
    pub(super) async fn rejected_upgrade_status(&self) -> u16 {
        let (status, _document) = self.rejected_upgrade("").await;
        status
    }

    pub(super) fn in_use(&self, id: &str) -> u64 {
        self.proxy.meter(id).in_use
    }

    /// Asserts that every permit has been released and that no text of a service was kept. Returns
    /// the audit log.
    pub(super) async fn finish_and_read_log(self) -> String {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        run_until_idle().await;
        let tracked = Limit::all().filter(|limit| {
            [
                "middleware.",
                "websocket.",
                "memory.scratch",
                "memory.bodies",
            ]
            .iter()
            .any(|id| limit.id().starts_with(id))
                || limit.row().kind == LimitKind::Share
        });
        for limit in tracked {
            assert_eq!(self.in_use(limit.id()), 0, "{}", limit.id());
        }
        assert!(self.proxy.close_log());
        let log = std::fs::read_to_string(self.log.path()).unwrap();
        assert!(
            log.lines()
                .all(|line| serde_json::from_str::<Value>(line).is_ok()),
            "{log}"
        );
        assert!(
            !log.contains(SERVICE_TEXT) && !self.proxy.summary().contains(SERVICE_TEXT),
            "{log}"
        );
        log
    }
}

pub(super) fn post_head(host: &str, headers: &str, length: usize) -> String {
    format!(
        "POST / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\
         {headers}Content-Length: {length}\r\n\r\n"
    )
}

/// Reads one request, responds with 204, and returns the head and the body.
pub(super) async fn serve_one_request(mut upstream: Peer) -> (String, String) {
    let head = upstream.read_head().await;
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("Content-Length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    upstream.stream.read_exact(&mut body).await.unwrap();
    upstream
        .send("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
        .await;
    (head, String::from_utf8(body).unwrap())
}
