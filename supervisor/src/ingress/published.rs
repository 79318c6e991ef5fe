//! This module serves published ports, which forward connections from the host to a server in the
//! sandbox.
//!
//! The connections are relayed without inspection, and count against the same budget as outbound
//! connections.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::net::{TcpListener, TcpStream};
use weir_l7::http::RequestLineMatcher;
use weir_limits::egress::CONNECT;
use weir_limits::{BufferPool, Deadline};
use weir_net::{AsyncTransport, BufferedStream};

use crate::admission::connections::{AdmissionTicket, ConnectionAdmission};
use crate::admission::listener_health::ListenerHealth;
use crate::relay::tunnel::copy_bidirectional;

/// Accepts on each listener, and relays to the stream that `connect` opens to the sandbox port that
/// is paired with it.
pub(crate) async fn serve<S: AsyncTransport, F>(
    admission: &Arc<ConnectionAdmission>,
    health: &ListenerHealth,
    buffers: &BufferPool,
    mut listeners: Vec<(TcpListener, u16)>,
    connect: impl Fn(u16) -> F,
) -> !
where
    F: Future<Output = io::Result<S>> + Send + 'static,
{
    loop {
        let accept = async || poll_fn(|cx| poll_accept_any(&listeners, cx)).await;
        let (client, port) = health.accept_with_retry(accept).await;
        // Rotating the order keeps a busy port from starving the others.
        listeners.rotate_left(1);

        let (ticket, may_accept_again) = admission.issue_ticket();
        tokio::spawn(relay(
            Arc::clone(admission),
            ticket,
            buffers.clone(),
            client,
            connect(port),
        ));
        may_accept_again.await;
    }
}

/// Accepts from the first listener that has a connection, and returns it with that listener's
/// sandbox port.
fn poll_accept_any(
    listeners: &[(TcpListener, u16)],
    cx: &mut Context<'_>,
) -> Poll<io::Result<(TcpStream, u16)>> {
    for (listener, port) in listeners {
        if let Poll::Ready(accepted) = listener.poll_accept(cx) {
            return Poll::Ready(accepted.map(|(client, _)| (client, *port)));
        }
    }
    Poll::Pending
}

/// Relays one connection. The client is reset if there is no permit for it or the sandbox's server
/// cannot be reached.
async fn relay<S: AsyncTransport>(
    admission: Arc<ConnectionAdmission>,
    mut ticket: AdmissionTicket,
    buffers: BufferPool,
    client: TcpStream,
    connect: impl Future<Output = io::Result<S>>,
) {
    let limits = buffers.limits();
    if let Err(error) = client.set_nodelay(true) {
        tracing::debug!(%error, "could not set TCP_NODELAY");
    }
    let mut client = BufferedStream::new(client, &buffers);
    let Ok(_permit) = admission.admit(&mut ticket).await else {
        return client.abort();
    };

    let connected = Deadline::total(limits, CONNECT).run(connect).await;
    let mut server = match connected.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
        Ok(server) => BufferedStream::new(server, &buffers),
        Err(error) => {
            // The sandbox may have written the error's text, so only its kind is logged.
            tracing::debug!(error = %error.kind(), "could not connect to a published port");
            return client.abort();
        }
    };
    if let Err(error) = copy_bidirectional(
        &mut client,
        &mut server,
        RequestLineMatcher::NotHttp,
        limits,
    )
    .await
    {
        tracing::debug!(%error, "a connection to a published port failed");
        client.abort();
        server.abort();
    }
}
