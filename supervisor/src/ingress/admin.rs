//! This module serves the admin endpoints: `/healthz`, `/readyz` and `/metrics`.
//!
//! Each connection carries one request. The listener has its own budget, so it responds while the
//! proxy is full.

use std::sync::Arc;

use tokio::net::TcpListener;
use weir_l7::http::{Fields, Framing, RequestHead, Response};
use weir_limits::process::{ADMIN_CONNECTIONS, ADMIN_EXCHANGE};
use weir_limits::{Budget, BufferPool, Deadline, Limits};
use weir_net::BufferedStream;

use crate::admission::connections::ConnectionAdmission;
use crate::admission::listener_health::ListenerHealth;
use crate::codec::http1::read_head;
use crate::error::StreamError;
use crate::generation::GenerationStore;
use crate::report::metrics::{self, SupervisorMetrics};
use crate::report::reporter::Reporter;

/// Serves the admin endpoints for a process that has limits and no supervisor.
pub async fn serve_standalone_admin(limits: &Limits, listener: TcpListener) -> ! {
    let server = AdminServer {
        buffers: BufferPool::new(limits),
        health: Arc::default(),
        supervisor: None,
    };
    Arc::new(server).serve(listener).await
}

/// Serves the admin endpoints.
pub(crate) struct AdminServer {
    pub(crate) buffers: BufferPool,
    pub(crate) health: Arc<ListenerHealth>,
    /// This is `None` in a process that has no supervisor.
    pub(crate) supervisor: Option<SupervisorStatus>,
}

/// The parts of a supervisor that the admin endpoints report on.
pub(crate) struct SupervisorStatus {
    pub(crate) admission: Arc<ConnectionAdmission>,
    pub(crate) generations: Arc<GenerationStore>,
    pub(crate) reporter: Arc<Reporter>,
}

impl AdminServer {
    /// Accepts connections forever. A connection over `admin.connections` is closed at once.
    pub(crate) async fn serve(self: &Arc<Self>, listener: TcpListener) -> ! {
        let budget = Budget::new(self.buffers.limits(), ADMIN_CONNECTIONS);
        loop {
            let (stream, _) = self
                .health
                .accept_with_retry(async || listener.accept().await)
                .await;
            let Ok(permit) = budget.try_acquire(1) else {
                continue;
            };
            let stream = BufferedStream::new(stream, &self.buffers);
            let server = Arc::clone(self);
            tokio::spawn(async move {
                let deadline = Deadline::total(server.buffers.limits(), ADMIN_EXCHANGE);
                let result = deadline.run(server.serve_request(stream)).await;
                if let Err(error) = result.map_err(StreamError::from).flatten() {
                    tracing::debug!(%error, "an admin request failed");
                }
                drop(permit);
            });
        }
    }

    /// Renders the metrics in Prometheus's text format.
    pub(crate) fn metrics(&self) -> String {
        let supervisor = self
            .supervisor
            .as_ref()
            .map(|supervisor| SupervisorMetrics {
                reporter: Arc::clone(&supervisor.reporter),
                generation_number: supervisor.generations.number(),
                accept_errors: self.health.accept_errors(),
            });
        metrics::render(self.buffers.limits(), supervisor)
    }

    async fn serve_request(&self, mut stream: BufferedStream) -> Result<(), StreamError> {
        let limits = self.buffers.limits();
        let head = read_head(&mut stream.reader, |scanner, bytes| {
            RequestHead::parse(scanner, bytes, limits)
        })
        .await?;
        let RequestHead::Request(request) = head else {
            return Ok(());
        };

        let (status, body) = match request.target.path() {
            "/healthz" => (200, "ok\n".to_owned()),
            "/readyz" => match self.why_not_ready() {
                Some(reason) => (503, format!("{reason}\n")),
                None => (200, "ready\n".to_owned()),
            },
            "/metrics" => (200, self.metrics()),
            _ => (404, "try /healthz, /readyz or /metrics\n".to_owned()),
        };

        let mut fields = Fields::default();
        fields.append("Content-Type", b"text/plain; version=0.0.4; charset=utf-8")?;
        let framing = Framing::Length(body.len() as u64);
        let connection_close = true;
        Response::new(status, fields, framing).encode(
            framing,
            connection_close,
            stream.writer.staged(),
        );
        if !Response::is_bodiless(status, &request.method) {
            stream.writer.staged().extend_from_slice(body.as_bytes());
        }
        let linger = true;
        stream.close(linger).await;
        Ok(())
    }

    /// Returns the reason why the supervisor would not serve a new connection, or `None` if it is
    /// ready.
    fn why_not_ready(&self) -> Option<&'static str> {
        let admission = &self.supervisor.as_ref()?.admission;
        if self.health.is_failing() {
            Some("a listener can't accept")
        } else if admission.is_draining() {
            Some("draining")
        } else if !admission.has_capacity() {
            Some("egress.connections is used up")
        } else {
            None
        }
    }
}
