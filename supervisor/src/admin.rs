//! The admin listener: `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::net::TcpListener;
use weir_l7::http::{Fields, Framing, RequestHead, Response};
use weir_limits::process::{ADMIN_CONNECTIONS, ADMIN_EXCHANGE};
use weir_limits::{Budget, Deadline, Permit};
use weir_net::Wire;

use crate::http1::read_head;
use crate::{Shared, Supervisor, metrics};

impl Supervisor {
    /// Serves one request on each connection. Its budget is its own, so it answers while the proxy is full.
    pub async fn serve_admin(&self, listener: TcpListener) -> ! {
        let budget = Budget::new(&self.0.limits, ADMIN_CONNECTIONS);
        loop {
            let (stream, _) = self.0.accepted(async || listener.accept().await).await;
            if let Ok(permit) = budget.try_acquire(1) {
                tokio::spawn(serve(Arc::clone(&self.0), Wire::new(stream, &self.0.buffers), permit));
            }
        }
    }
}

async fn serve(shared: Arc<Shared>, wire: Wire, _permit: Permit) {
    let _ = Deadline::total(&shared.limits, ADMIN_EXCHANGE).run(exchange(&shared, wire)).await;
}

async fn exchange(shared: &Arc<Shared>, mut wire: Wire) {
    let head = read_head(&mut wire.reader, |scanner, bytes| RequestHead::parse(scanner, bytes, &shared.limits)).await;
    let Ok(RequestHead::Request(request)) = head else { return };
    let (status, body) = match request.target.path() {
        "/healthz" => (200, "ok\n".to_owned()),
        "/readyz" if shared.counters.failing_listeners.load(Relaxed) > 0 => {
            (503, "a listener can't accept\n".to_owned())
        }
        "/readyz" if shared.seats.is_closing() => (503, "draining\n".to_owned()),
        "/readyz" if !shared.seats.has_room() => (503, "egress.connections is used up\n".to_owned()),
        "/readyz" => (200, "ready\n".to_owned()),
        "/metrics" => (200, metrics::text(shared)),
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
