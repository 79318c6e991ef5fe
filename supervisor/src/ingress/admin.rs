//! The admin listener: `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::net::{TcpListener, TcpStream};
use weir_l7::http::{Fields, Framing, RequestHead, Response};
use weir_limits::process::{ADMIN_CONNECTIONS, ADMIN_EXCHANGE};
use weir_limits::{Budget, BufferPool, Deadline, Limits, Permit};
use weir_net::BufferedStream;

use crate::framing::http1::read_head;
use crate::listen::ACCEPT_RETRY;
use crate::metrics::Subject;
use crate::{Shared, Supervisor};

impl Supervisor {
    /// Serves one request on each connection. Its budget is its own, so it answers while the proxy is full.
    pub async fn serve_admin(&self, listener: TcpListener) -> ! {
        accept(self.subject(), &self.0.buffers, async || self.0.accepted(async || listener.accept().await).await.0)
            .await
    }

    /// What `/metrics` serves.
    pub fn metrics(&self) -> String {
        self.subject().metrics()
    }

    fn subject(&self) -> Subject {
        Subject { limits: self.0.limits.clone(), supervisor: Some(Arc::clone(&self.0)) }
    }
}

/// The same pages for a process that has limits and no supervisor.
pub async fn serve_standalone_admin(limits: &Limits, listener: TcpListener) -> ! {
    let next = async || loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    };
    accept(Subject { limits: limits.clone(), supervisor: None }, &BufferPool::new(limits), next).await
}

async fn accept(subject: Subject, buffers: &BufferPool, next: impl AsyncFn() -> TcpStream) -> ! {
    let budget = Budget::new(&subject.limits, ADMIN_CONNECTIONS);
    loop {
        let stream = next().await;
        if let Ok(permit) = budget.try_acquire(1) {
            tokio::spawn(serve(subject.clone(), BufferedStream::new(stream, buffers), permit));
        }
    }
}

async fn serve(subject: Subject, wire: BufferedStream, _permit: Permit) {
    let _ = Deadline::total(&subject.limits, ADMIN_EXCHANGE).run(exchange(&subject, wire)).await;
}

fn why_not_ready(shared: &Shared) -> Option<&'static str> {
    match &shared.seats {
        _ if shared.counters.failing_listeners.load(Relaxed) > 0 => Some("a listener can't accept"),
        seats if seats.is_closing() => Some("draining"),
        seats if !seats.has_room() => Some("egress.connections is used up"),
        _ => None,
    }
}

async fn exchange(subject: &Subject, mut wire: BufferedStream) {
    let head = read_head(&mut wire.reader, |scanner, bytes| RequestHead::parse(scanner, bytes, &subject.limits)).await;
    let Ok(RequestHead::Request(request)) = head else { return };
    let (status, body) = match request.target.path() {
        "/healthz" => (200, "ok\n".to_owned()),
        "/readyz" => match subject.supervisor.as_deref().and_then(why_not_ready) {
            Some(why) => (503, format!("{why}\n")),
            None => (200, "ready\n".to_owned()),
        },
        "/metrics" => (200, subject.metrics()),
        _ => (404, "try /healthz, /readyz or /metrics\n".to_owned()),
    };
    let mut fields = Fields::default();
    let _ = fields.append("Content-Type", b"text/plain; version=0.0.4; charset=utf-8");
    let framing = Framing::Length(body.len() as u64);
    Response::new(status, fields, framing).encode(framing, true, wire.writer.staged());
    if !Response::is_bodiless(status, &request.method) {
        wire.writer.staged().extend_from_slice(body.as_bytes());
    }
    wire.close(true).await;
}
