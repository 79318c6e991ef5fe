//! Connections from the host to a server in the sandbox. They are relayed unseen, within the same budget as egress.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::net::TcpListener;
use weir_limits::{Deadline, egress};
use weir_net::{AsyncTransport, BufferedStream};

use crate::{Supervisor, tunnel};

impl Supervisor {
    /// Joins each connection to a listener to one that `connect` makes to its port. Without that, the client is reset.
    pub async fn serve_published<S: AsyncTransport, F>(
        &self,
        mut listeners: Vec<(TcpListener, u16)>,
        connect: impl Fn(u16) -> F,
    ) -> !
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
    {
        loop {
            let any = |context: &mut Context<'_>| {
                let mut polls = listeners
                    .iter()
                    .map(|(listener, port)| listener.poll_accept(context).map_ok(|(client, _)| (client, *port)));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            };
            let (client, port) = self.0.accepted(async || poll_fn(any).await).await;
            // So that a busy port does not starve the others.
            listeners.rotate_left(1);
            let (shared, connecting) = (Arc::clone(&self.0), connect(port));
            tokio::spawn(async move {
                let _ = client.set_nodelay(true);
                let mut client = BufferedStream::new(client, &shared.buffers);
                let wire = |server| BufferedStream::new(server, &shared.buffers);
                let Ok(_seat) = shared.seats.admit().await else { return client.abort() };
                let connected = Deadline::total(&shared.limits, egress::CONNECT).run(connecting).await;
                let Ok(Ok(mut server)) = connected.map(|stream| stream.map(wire)) else { return client.abort() };
                if tunnel::both_ways(&mut client, &mut server, &shared.limits).await.is_err() {
                    client.abort();
                    server.abort();
                }
            });
            // As for any listener: the new task takes its place, or is shed, before the next is accepted.
            tokio::task::yield_now().await;
        }
    }
}
