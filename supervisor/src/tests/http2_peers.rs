//! This module provides an HTTP/2 client and an HTTP/2 upstream for tests. Both use prior knowledge, without TLS.

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::Request;
use tokio::sync::mpsc;

use super::harness::{TestHarness, run_until_idle};

/// An HTTP/2 client that is connected to one host through the proxy.
pub(super) struct Http2Client {
    pub(super) sender: SendRequest<Bytes>,
    pub(super) host: &'static str,
}

/// The streams that an HTTP/2 upstream has accepted.
type UpstreamStreams = mpsc::Receiver<(Request<RecvStream>, SendResponse<Bytes>)>;

impl Http2Client {
    pub(super) async fn new(harness: &TestHarness, host: &'static str) -> Self {
        let (sender, connection) = h2::client::handshake(harness.connect(host).await.0).await.unwrap();
        tokio::spawn(connection);
        run_until_idle().await;
        Self { sender, host }
    }

    /// Opens a stream. Only a POST is left open for a body.
    pub(super) fn open(&self, method: &str, headers: &[(&str, &str)]) -> (ResponseFuture, SendStream<Bytes>) {
        let request = Request::builder().method(method).uri(format!("http://{}/", self.host));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        self.sender.clone().send_request(request.body(()).unwrap(), method != "POST").unwrap()
    }

    pub(super) fn get(&self) -> ResponseFuture {
        self.open("GET", &[]).0
    }
}

/// Serves HTTP/2 on the next connection that the supervisor dials.
pub(super) async fn accept_http2_upstream(harness: &mut TestHarness) -> UpstreamStreams {
    let mut connection = h2::server::handshake(harness.accept_upstream().await.0).await.unwrap();
    let (streams, upstream) = mpsc::channel(1000);
    tokio::spawn(async move {
        while let Some(Ok(stream)) = connection.accept().await {
            streams.try_send(stream).ok();
        }
    });
    upstream
}
